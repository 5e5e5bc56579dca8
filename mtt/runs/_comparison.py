"""A model's figures beside those of the baselines."""

from dataclasses import dataclass
from typing import final

import numpy as np

from mtt._util import markup
from mtt.measure import Measure
from mtt.measure._measure import unchecked
from mtt.runs._data import Data, Targets
from mtt.runs._plan import Plan
from mtt.tables._groups import Groups
from mtt.transport._exact import exact_wasserstein

MODEL = "transformer"
_MOST_FOR_EXACT = 1024  # atoms, above one dimension


@final
@dataclass(frozen=True, repr=False)
class Comparison:
    """The figures of a run on some groups, in the table's units. It prints as a table.

    Attributes:
        figures: For "transformer" and for each baseline, its figures by name. A mean gives all
            groups the same weight. It is empty if nothing was held out.
        groups: The number of groups.
        beaten_by: The baselines that are better than the model on the figure that its loss is for.
        notes: What to know when reading the figures.
    """

    figures: dict[str, dict[str, float]]
    groups: int
    beaten_by: list[str]
    notes: list[str]

    def __repr__(self) -> str:
        if not self.figures:
            return "\n".join(self.notes)
        rows = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            name.ljust(first) + "".join(x.rjust(w + 3) for x, w in zip(cells, widths, strict=True))
            for name, *cells in rows
        ]
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        notes = markup.elements("p", self.notes)
        if not self.figures:
            return notes
        header, *rows = self._cells()
        return markup.table(header, rows) + notes

    def _cells(self) -> list[list[str]]:
        title = f"On {self.groups:,} group{'s' * (self.groups > 1)}"
        rows = [[name, *(f"{x:.4g}" for x in row.values())] for name, row in self.figures.items()]
        return [[title, *self.figures[MODEL]], *rows]


def compare(data: Data, plan: Plan, predicted: dict[str, Targets], notes: list[str]) -> Comparison:
    """Score each method's predictions, and say which wins."""
    figures = {name: _figures(data, y) for name, y in predicted.items()}
    start = {"absolute": "MAE", "squared": "RMSE", "cross-entropy": "accuracy", "w1": "W1"}
    decisive = [name for name in figures[MODEL] if name.startswith(start.get(plan.loss, "W2"))]
    sign = -1 if plan.loss == "cross-entropy" else 1
    verdicts, winners = [], []
    for method, own in figures.items():
        if won := [name for name in decisive if sign * own[name] < sign * figures[MODEL][name]]:
            verdicts.append(f"A baseline wins: {method} beats the {MODEL} on {', '.join(won)}.")
            winners.append(method)
    if any(_is_large(y) for y in (data.y, predicted[MODEL])):
        some = data.y.take(np.arange(min(len(data.y), 8)))
        floor = (
            f"Distances are between subsamples of {_MOST_FOR_EXACT} atoms. That alone puts a "
            f"target at a W2 of about {distances(some, some, 2).mean():.3g} from itself."
        )
        notes = [*notes, floor]
    verdicts = verdicts or [f"No baseline beats the {MODEL} on {', '.join(decisive)}."]
    return Comparison(figures, len(data.inputs), winners, [*verdicts, *notes])


def _figures(data: Data, predicted: Targets) -> dict[str, float]:
    if data.question.kind == "measure":
        return {f"W{p}": float(distances(predicted, data.y, p).mean()) for p in (1, 2)}
    if data.question.classes is not None:
        return {"accuracy": float(data.weights @ (predicted == data.y))}
    figures = {}
    for name, errors in zip(data.question.targets, (predicted - data.y).T, strict=True):
        of = f" of {name}" * (len(data.question.targets) > 1)
        figures["RMSE" + of] = float(np.sqrt(data.weights @ errors**2))
        figures["MAE" + of] = float(data.weights @ np.abs(errors))
    return figures


def distances(a: Groups, b: Groups, p: int) -> np.ndarray:
    """The exact W_p between each group's two measures."""
    pairs = ((_measure(a, i, 0), _measure(b, i, 1)) for i in range(len(a)))
    return np.array([exact_wasserstein(mu, nu, p) for mu, nu in pairs])


def _is_large(y: Targets) -> bool:
    return isinstance(y, Groups) and y.points.shape[1] > 1 and y.sizes.max() > _MOST_FOR_EXACT


def _measure(groups: Groups, group: int, seed: int) -> Measure:
    """In float64, on the host."""
    rows = groups.span(group)
    weights = groups.shares[rows]
    if groups.points.shape[1] > 1 and len(weights) > _MOST_FOR_EXACT:
        rng = np.random.default_rng(seed)
        (rows,), (weights,) = groups.sample(np.array([group]), _MOST_FOR_EXACT, rng)
    return unchecked(groups.points[rows], weights, None)
