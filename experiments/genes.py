"""Claim: from genes alone, `mtt fit` predicts a new cell type's response better than its rivals.

Each cell type of kang.h5ad is held out in turn. No method sees its stimulated cells, and none
chooses a setting on it. docs/results.md describes the data.
"""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import anndata
import numpy as np
from cell_rivals import Cells, Predict, cellot, scgen
from scipy import stats
from scipy.spatial.distance import cdist, pdist
from sklearn.decomposition import PCA

import mtt

METHODS = "blend", "column transport", "transformer", "neighbour transport"
BASELINES = "nearest shift", "mean shift", "no change"
CELLOT_RATES = 1e-3, 1e-4
CELLOT_STEPS = 300, 1000, 3000
SCGEN_EPOCHS = 100

Rival = Callable[[list[Cells], list[Cells], float, Sequence[int]], Iterator[Predict]]


class Study:
    """The cells, by type and condition."""

    def __init__(self, path: Path) -> None:
        self.cells = anndata.read_h5ad(path)
        self.types = sorted(self.cells.obs["cell_type"].unique())
        self.control = {kind: self.expression(kind, "ctrl") for kind in self.types}
        self.treated = {kind: self.expression(kind, "stim") for kind in self.types}
        everything = np.vstack([*self.control.values(), *self.treated.values()])
        self.pca = PCA(30, random_state=0).fit(everything)  # for the scores alone

    def rows(self, kind: str, condition: str) -> np.ndarray:
        """Find the cells of one type in one condition."""
        obs = self.cells.obs
        return np.asarray((obs["cell_type"] == kind) & (obs["condition"] == condition))

    def expression(self, kind: str, condition: str) -> Cells:
        """Return those cells' genes."""
        return self.cells[self.rows(kind, condition)].to_df().to_numpy()

    def scores(self, kind: str, predicted: Cells) -> list[float]:
        """Return the correlation of the effects, and the energy distance in genes and in PCs."""
        before, true = self.control[kind].mean(0, float), self.treated[kind]
        effect, predicted_effect = true.mean(0, float) - before, predicted.mean(0, float) - before
        top = np.argsort(-np.abs(effect))[:50]
        predicts_any = np.abs(predicted_effect[top]).max() > 1e-4
        correlation = np.corrcoef(effect[top], predicted_effect[top])[0, 1] if predicts_any else 0
        in_components = energy(self.pca.transform(predicted), self.pca.transform(true))
        return [float(correlation), energy(predicted, true), in_components]

    def trained(
        self, rival: Rival, without: Sequence[str], rate: float, steps: Sequence[int]
    ) -> Iterator[Predict]:
        """Train a rival on all the other types."""
        kinds = [kind for kind in self.types if kind not in without]
        control, treated = ([side[kind] for kind in kinds] for side in (self.control, self.treated))
        return rival(control, treated, rate, steps)


def energy(x: Cells, y: Cells) -> float:
    """Return the unbiased energy distance between two samples."""
    return float(2 * cdist(x, y).mean() - pdist(x).mean() - pdist(y).mean())


def by_mtt(study: Study, kind: str, steps: int | None, seed: int) -> dict[str, Cells]:
    """Predict one type by the blend, and by some of its methods alone."""
    with tempfile.TemporaryDirectory() as run:
        mtt.fit_table(
            study.cells[study.cells.obs["cell_type"] != kind],
            group="cell_type",
            points="X",
            given="condition",
            control="ctrl",
            out=run,
            steps=steps,
            seed=seed,
            progress=False,
        )
        new = study.cells[study.rows(kind, "ctrl")]
        return {
            method: mtt.predict_table(run, new, method=method).to_df().to_numpy()
            for method in (*METHODS, *BASELINES)
        }


def by_cellot(study: Study, steps: Sequence[int]) -> Iterator[Cells]:
    """Predict each type, with the rate and the steps that do best on the other types in turn."""

    @functools.cache
    def errors(pair: frozenset[str], rate: float) -> list[dict[str, float]]:
        return [
            {kind: energy(predict(study.control[kind]), study.treated[kind]) for kind in pair}
            for predict in study.trained(cellot, sorted(pair), rate, steps)
        ]

    for kind in study.types:

        def validation_error(setting: tuple[float, int], kind: str = kind) -> float:
            rate, stage = setting
            others = (other for other in study.types if other != kind)
            return sum(errors(frozenset([kind, other]), rate)[stage][other] for other in others)

        rate, stage = min(itertools.product(CELLOT_RATES, range(len(steps))), key=validation_error)
        print(f"For {kind}, CellOT takes {steps[stage]:,} steps at the rate {rate:g}.", flush=True)
        (predict,) = study.trained(cellot, [kind], rate, [steps[stage]])
        yield predict(study.control[kind])


def by_scgen(study: Study, steps: int | None) -> Iterator[Cells]:
    """Predict each type, with the published settings."""
    for kind in study.types:
        training_cells = np.count_nonzero(study.cells.obs["cell_type"] != kind)
        (predict,) = study.trained(
            scgen, [kind], 1e-3, [steps or SCGEN_EPOCHS * training_cells // 32]
        )
        yield predict(study.control[kind])


def interval(values: np.ndarray) -> str:
    """Format a mean over the types, with Student's 95% interval."""
    reach = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():.3f} ± {reach:.3f}"


def print_table(first: str, rows: dict[str, np.ndarray]) -> None:
    """Print a row for each array of scores, which has a row for each type."""
    print(f"\n| {first} | Effect correlation | Energy, genes | Energy, 30 PCs |\n|---|---|---|---|")
    for name, scores in rows.items():
        print(f"| {name} | {' | '.join(map(interval, scores.T))} |")


def compare(path: Path, with_rivals: bool, steps: int | None, seed: int) -> None:
    """Print each method's scores, and the blend's paired differences from them."""
    study = Study(path)
    by_type = [by_mtt(study, kind, steps, seed) for kind in study.types]
    predicted = {method: [each[method] for each in by_type] for method in by_type[0]}
    if with_rivals:
        predicted["CellOT"] = list(by_cellot(study, [steps] if steps else CELLOT_STEPS))
        predicted["scGen"] = list(by_scgen(study, steps))

    scores = {
        method: np.array(list(map(study.scores, study.types, cells)))
        for method, cells in predicted.items()
    }
    print_table("Method", scores)
    print_table("The blend minus", {x: scores["blend"] - scores[x] for x in list(scores)[1:]})
    print(
        f"\n| Effect correlation | {' | '.join(study.types)} |\n|{'---|' * (len(study.types) + 1)}"
    )
    for method, rows in scores.items():
        print(f"| {method} | {' | '.join(f'{x:.3f}' for x in rows[:, 0])} |")
