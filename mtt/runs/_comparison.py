"""A model's figures beside those of the baselines."""

from dataclasses import dataclass
from typing import final

import numpy as np

from mtt._util import markup
from mtt.evaluation import evaluate
from mtt.runs._data import Data, Targets
from mtt.runs._plan import Plan
from mtt.runs._tasks import for_scoring, one_each
from mtt.tables._groups import Groups
from mtt.tasks import Dataset

MODEL = "transformer"
_MOST_FOR_EXACT = 1024  # atoms, above one dimension
_DECISIVE = {"absolute": "MAE", "squared": "RMSE", "cross-entropy": "accuracy", "w1": "W1"}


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

    >>> mtt.Comparison({"transformer": {"MAE": 1}, "mean target": {"MAE": 2}}, 30, [], [])
    On 30 groups   MAE
    transformer      1
    mean target      2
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
        title = "On 1 group" if self.groups == 1 else f"On {self.groups:,} groups"
        rows = [[name, *(f"{x:.4g}" for x in row.values())] for name, row in self.figures.items()]
        return [[title, *self.figures[MODEL]], *rows]


def compare(data: Data, plan: Plan, predicted: dict[str, Targets], notes: list[str]) -> Comparison:
    """Score each method's predictions with `evaluate`, and say which wins."""
    max_atoms = _MOST_FOR_EXACT if data.inputs.dim > 1 else None
    held_out = for_scoring(data, max_atoms)
    figures = {method: _figures(data, held_out, y) for method, y in predicted.items()}

    decisive = [name for name in figures[MODEL] if name.startswith(_DECISIVE.get(plan.loss, "W2"))]
    sign = -1 if plan.loss == "cross-entropy" else 1
    verdicts = []
    winners = []
    for method, own in figures.items():
        won = [name for name in decisive if sign * own[name] < sign * figures[MODEL][name]]
        if won:
            verdicts.append(f"A baseline wins: {method} beats the {MODEL} on {', '.join(won)}.")
            winners.append(method)
    if not verdicts:
        verdicts.append(f"No baseline beats the {MODEL} on {', '.join(decisive)}.")
    if _is_subsampled(data.y) or _is_subsampled(predicted[MODEL]):
        notes = [*notes, _noise_floor(data)]
    return Comparison(figures, len(data.inputs), winners, [*verdicts, *notes])


def _figures(data: Data, held_out: Dataset, predicted: Targets) -> dict[str, float]:
    """The report's metrics, under the names that a table's users know."""
    question = data.question
    predictions = one_each(data, predicted)
    if question.kind == "measure":
        return {f"W{p}": evaluate(predictions, held_out, p=p)["wasserstein"] for p in (1, 2)}
    report = evaluate(predictions, held_out)
    if question.classes is not None:
        return {"accuracy": report["accuracy"]}
    figures = {}
    for name, metrics in zip(question.targets, report.by_column, strict=True):
        of = f" of {name}" if len(question.targets) > 1 else ""
        figures["RMSE" + of] = metrics["rms_error"]
        figures["MAE" + of] = metrics["mean_error"]
    return figures


def _is_subsampled(y: Targets) -> bool:
    return isinstance(y, Groups) and y.dim > 1 and y.live_sizes.max() > _MOST_FOR_EXACT


def _noise_floor(data: Data) -> str:
    some = data.take(np.arange(min(len(data.inputs), 8)))
    floor = evaluate(some.y, for_scoring(some, _MOST_FOR_EXACT))["wasserstein"]
    return (
        f"Distances are between subsamples of {_MOST_FOR_EXACT} atoms. That alone puts a "
        f"target at a W2 of about {floor:.3g} from itself."
    )
