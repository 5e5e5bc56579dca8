"""What the classifier and the regressor share: a value for each group, or for each atom."""

import numpy as np
from jaxtyping import ArrayLike, Float

from mtt.sklearn._base import MeasureEstimator, check_length, weights_of
from mtt.sklearn._data._arguments import Conditions, Measures, by_key
from mtt.sklearn._data._samples import Samples
from mtt.sklearn._influence import influences

PerGroup = np.ndarray | list[np.ndarray]  # a list if there is a value for each atom


class OfValues(MeasureEstimator):
    """An estimator whose targets are a value for each group, or one for each atom."""

    def _by_group(self, values: np.ndarray, samples: Samples) -> PerGroup:
        if self._predictor.coding.schema.kind == "label":
            return values
        return np.split(values, samples.sizes.cumsum()[:-1])

    def _rows(
        self, X: Measures, given: Conditions, method: str | None
    ) -> tuple[np.ndarray, Samples]:
        """Predict a row of numbers or logits for each group, or for each atom."""
        predicted, samples = self._predict(X, given, method)
        assert isinstance(predicted, np.ndarray)
        return predicted, samples

    def _flat(
        self, y: ArrayLike, samples: Samples, sample_weight: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the true value and the weight of each row of predictions."""
        weights = weights_of(sample_weight, samples)
        if self._predictor.coding.schema.kind == "label":
            return np.asarray(by_key(y, samples)), weights
        of_atoms = [
            weight * atoms.weights for weight, atoms in zip(weights, samples.groups, strict=True)
        ]
        return np.concatenate(targets_of_atoms(y, samples)), np.concatenate(of_atoms)

    def _influences(self, X: Measures, given: Conditions) -> list[Float[np.ndarray, "atoms k"]]:
        samples, covariates = self._checked(X, given)
        if self._predictor.coding.schema.kind != "label":
            raise ValueError(
                "influence is for one label for each group, not for one for each atom."
            )
        return influences(self._predictor, samples, covariates)


def targets_of_atoms(y: ArrayLike, samples: Samples) -> list[np.ndarray]:
    """Check that y has an array for each group, with a row for each of its atoms."""
    arrays = [np.asarray(entry) for entry in y]  # pyright: ignore[reportGeneralTypeIssues]
    check_length(arrays, len(samples), "y")
    for i, (array, size) in enumerate(zip(arrays, samples.sizes, strict=True)):
        if array.shape != (size, *arrays[0].shape[1:]):
            raise ValueError(
                f"X[{i}] has {size} atoms, so with a target for each atom y[{i}] must have the "
                f"shape {(int(size), *arrays[0].shape[1:])}, got {array.shape}."
            )
    return arrays


def is_per_atom(y: ArrayLike, samples: Samples) -> bool:
    """A table (groups, k) holds labels. So does a list of rows, unless they match the groups."""
    if np.ndim(y if hasattr(y, "shape") else 0) == 2 or not hasattr(y, "__iter__"):
        return False
    shapes = [np.shape(entry) for entry in y]  # pyright: ignore[reportGeneralTypeIssues]
    if len(set(shapes)) != 1:
        return bool(shapes)
    return len(shapes[0]) > 1 or all(shapes[0] == (size,) for size in samples.sizes)
