"""How far training has come, and all that it has recorded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtt.training._step import State, StepMetrics

Row = dict[str, float]
History = dict[str, np.ndarray]

UPDATE_NORM = "update_norm"  # it tells one optimiser from another, and stays out of the history
RECORDED = "loss", "gradient_norm", UPDATE_NORM  # in every step's row
SCORED = "step", "loss"  # in every row of validation


class Best(NamedTuple):
    """The parameters with the least validation loss so far."""

    parameters: State
    loss: float


class Position(NamedTuple):
    """Where training stands. It is a single value, so that Ctrl-C cannot leave it half updated."""

    step: int
    state: State
    records: list[Row]  # one for each step; it may run ahead of `step`
    scores: list[Row]  # one for each validation
    best: Best | None

    @property
    def history(self) -> History:
        """The curve of each metric, by its name."""
        history = columns_of(self.records[: self.step], RECORDED)
        del history[UPDATE_NORM]
        if self.scores:
            scores = columns_of(self.scores, SCORED)
            scores["step"] = scores["step"].astype(int)
            history |= {f"validation_{name}": column for name, column in scores.items()}
        return history


def record_of(metrics: StepMetrics) -> Row:
    """Convert a step's metrics to a row of the history."""
    values = metrics.loss, metrics.gradient_norm, metrics.update_norm
    named = dict(zip(RECORDED, values, strict=True)) | metrics.numbers
    return {name: float(value) for name, value in named.items()}


def columns_of(rows: list[Row], first: Sequence[str]) -> dict[str, Float[np.ndarray, " rows"]]:
    """Turn rows into a column for each name, with NaN where a row lacks that name."""
    names = dict.fromkeys([*first, *(name for row in rows for name in row)])
    return {name: np.array([row.get(name, np.nan) for row in rows], float) for name in names}


def validation_losses(history: History) -> dict[int, float]:
    """Map each step that has a finite validation loss to that loss."""
    pairs = zip(history.get("validation_step", ()), history.get("validation_loss", ()), strict=True)
    return {int(step): float(loss) for step, loss in pairs if np.isfinite(loss)}
