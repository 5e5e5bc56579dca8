"""Predicts from the arrays in the `baselines.npz` of such a run."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from sklearn.metrics.pairwise import rbf_kernel

from mtt.distributed import Layout
from mtt.measure import Ragged
from mtt.runs._earlier._recipe import Recipe
from mtt.sklearn import Examples, Given, Predictions

_CONDITION_WEIGHT = 0.25  # in the features of the kernel machine
_EMBEDDED_ATOMS = 256


class SavedBaselines(NamedTuple):
    """The arrays, and the recipe whose scales they are in."""

    arrays: dict[str, np.ndarray]
    recipe: Recipe

    def predict_all(self, examples: Examples, layout: Layout) -> dict[str, Predictions]:
        """Predict by each baseline that the arrays hold. For classes, scores stand for logits."""
        arrays, plan, schema = self.arrays, self.recipe.plan, examples.schema
        inputs = examples.inputs.ragged()
        scaled = replace(inputs, points=plan["x"](inputs.points))
        given = examples.given if plan["c"] is None else plan["c"](examples.given)

        features = np.hstack([self._summaries(scaled), given])
        if schema.kind == "rows":
            features = np.hstack([scaled.points, features[inputs.owners]])
        learned = {"ridge regression": features @ arrays["matrix"] + arrays["bias"]}
        if "supports" in arrays:
            learned["kernel machine"] = self._kernel_machine(scaled, given)
        if schema.kind == "measure":
            return self._measures(learned, inputs, given, schema.number_columns)
        constant = np.tile(arrays["constant"], (len(features), 1))
        if schema.classes is None:
            return {**learned, "mean target": constant}
        return {**learned, "commonest class": np.log(constant + 1e-12)}

    def _summaries(self, scaled: Ragged) -> np.ndarray:
        """Return each group's histogram on the grid, or else its means and deviations."""
        if "grid" not in self.arrays:
            return np.hstack([scaled.mean(scaled.points), scaled.deviations()])
        grid = self.recipe.plan["x"](self.arrays["grid"])
        cells = scaled.owners * len(grid) + KDTree(grid).query(scaled.points)[1]
        return np.bincount(cells, scaled.shares, len(scaled) * len(grid)).reshape(len(scaled), -1)

    def _kernel_machine(self, scaled: Ragged, given: Given) -> np.ndarray:
        arrays = self.arrays
        if "landmarks" in arrays:
            size = min(int(scaled.sizes.max()), _EMBEDDED_ATOMS)
            draw = scaled.sample(np.arange(len(scaled)), size, np.random.default_rng(0))
            kernel = arrays["landmarks"], float(arrays["atom_gamma"])
            means = [
                w @ rbf_kernel(scaled.points[rows], *kernel) for rows, w in zip(*draw, strict=True)
            ]
            summaries = np.array(means) @ arrays["whitening"]
        else:
            summaries = self._summaries(scaled)
        features = np.hstack([summaries, _CONDITION_WEIGHT * given])
        gram = rbf_kernel(features, arrays["supports"], float(arrays["group_gamma"]))
        return gram @ arrays["duals"] + arrays["level"]

    def _measures(
        self, learned: dict[str, np.ndarray], inputs: Ragged, given: Given, is_number: np.ndarray
    ) -> dict[str, Predictions]:
        arrays, found = self.arrays, {}
        for name, values in learned.items():
            if "grid" in arrays:
                found[name] = _on_points(arrays["grid"], np.maximum(values, 0))
            else:  # the values are the means
                shifts = values - inputs.mean(inputs.points)
                found[name] = replace(inputs, points=inputs.points + shifts[inputs.owners])
        for prefix, conditions in [("", given), ("pooled ", given[:, ~is_number])]:
            if prefix + "shifts" in arrays:
                own = {x.removeprefix(prefix): y for x, y in arrays.items() if x.startswith(prefix)}
                found |= {
                    prefix + name: nu for name, nu in _shifted(own, inputs, conditions).items()
                }
        pooled = _on_points(arrays["points"], np.tile(arrays["shares"], (len(inputs), 1)))
        return found | {"no change": inputs, "mean target": pooled}


def _shifted(arrays: dict[str, np.ndarray], inputs: Ragged, given: Given) -> dict[str, Ragged]:
    def nearest(rows: np.ndarray, row: np.ndarray) -> np.ndarray:
        distances = np.square(rows - row).sum(1)
        return distances == distances.min()

    def moved(x: np.ndarray, mean: np.ndarray, c: np.ndarray) -> dict[str, np.ndarray]:
        kinds = nearest(arrays["conditions"], c)
        alike = kinds[arrays["kinds"]]
        shifts = arrays["shifts"][alike]
        images = {
            "mean shift": x + shifts.mean(0),
            "nearest shift": x + shifts[nearest(arrays["means"][alike], mean)].mean(0),
        }
        if "maps" in arrays:
            linear = arrays["maps"][kinds].mean(0)
            images["Gaussian transport"] = mean + shifts.mean(0) + (x - mean) @ linear
        return images

    by_group = list(map(moved, inputs.split(inputs.points), inputs.mean(inputs.points), given))
    return {
        name: replace(inputs, points=np.vstack([images[name] for images in by_group]))
        for name in by_group[0]
    }


def _on_points(points: np.ndarray, weights: np.ndarray) -> Ragged:
    """Return measures on the same points, from a row of weights for each."""
    count, size = weights.shape
    weights = np.where(weights.any(1, keepdims=True), weights, 1)
    shares = (weights / weights.sum(1, keepdims=True)).ravel()
    return Ragged(size * np.arange(count + 1), np.tile(points, (count, 1)), shares)
