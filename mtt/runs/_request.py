"""The settings that a user gives a run."""

import math
import numbers
from typing import NamedTuple

from mtt._util import check_counts, describe
from mtt.runs._question import Question

HEADS = "reweighting", "pushforward", "flow"
MODELS = "geometric", "plain"
SCALES = "column", "common"

# What a run of format 1 recorded for a setting that was left out.
_FORMAT_1 = {"steps": 4000, "holdout": 0.1, "max_atoms": 256, "width": 64, "depth": 3}
_COUNTS = "steps", "max_atoms", "width", "depth", "heads"


class Request(NamedTuple):
    """The user's choices, where `None` leaves one to mtt."""

    head: str | None = None
    loss: str | None = None
    steps: int | None = None
    seed: int = 0
    holdout: float | None = None
    max_atoms: int | None = None
    width: int | None = None
    depth: int | None = None
    heads: int = 4
    folds: int | None = None
    model: str | None = None
    scale: str | None = None
    noise: float | None = None
    members: int | None = None

    def checked(self, question: Question) -> "Request":
        """In Python's own types, if the choices suit each other and the question."""
        _check_head_and_loss(question, self.head, self.loss)
        for name, value, options in [("model", self.model, MODELS), ("scale", self.scale, SCALES)]:
            if value is not None and value not in options:
                raise ValueError(f"{name} is {' or '.join(options)}, got {value!r}.")
        _check_split(self)
        if self.noise is not None and not (_is_real(self.noise) and 0 <= self.noise < math.inf):
            raise ValueError(f"noise must be a number from 0 up, got {describe(self.noise)}.")
        given = {name: value for name, value in self._asdict().items() if value is not None}
        counts = {name: given[name] for name in (*_COUNTS, "folds", "members") if name in given}
        check_counts(**counts | {"heads": self.heads})
        whole = {name: int(value) for name, value in counts.items()}
        real = {name: float(given[name]) for name in ("holdout", "noise") if name in given}
        return self._replace(seed=int(self.seed), **whole, **real)

    def in_format_1(self) -> "Request":
        """As that format would have recorded it."""
        left_out = {name: x for name, x in _FORMAT_1.items() if getattr(self, name) is None}
        return self._replace(**left_out)


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real)


def _check_split(request: Request) -> None:
    holdout, seed = request.holdout, request.seed
    check_counts(least=0, seed=seed)
    if seed >= 2**32 or not (holdout is None or (_is_real(holdout) and 0 <= holdout < 1)):
        raise ValueError(
            f"holdout must lie in [0, 1), and seed below 2³², got {describe(holdout)} and {seed}."
        )
    if request.folds is not None:
        check_counts(least=2, folds=request.folds)
        if holdout is not None:
            raise ValueError("Give folds or holdout, not both. With folds, each group is held out.")


def _check_head_and_loss(question: Question, head: str | None, loss: str | None) -> None:
    measure = question.kind == "measure"
    if head is not None and not (measure and head in HEADS):
        raise ValueError(
            f"A head is for a target table, and is {' or '.join(HEADS)}, got {head!r}."
        )
    if head == "flow" and loss is not None:
        raise ValueError(f"The head flow trains by flow matching, and takes no loss, got {loss!r}.")
    if measure:
        on_a_line = ["w1", "w2"] if len(question.columns.points) == 1 else []
        suitable = [*on_a_line, "sinkhorn", "energy"]
    elif len(question.targets) == 1:
        suitable = ["squared", "absolute", "cross-entropy"]
    else:
        suitable = ["squared", "absolute"]
    if loss is not None and loss not in suitable:
        raise ValueError(f"The loss for this target is {' or '.join(suitable)}, got {loss!r}.")
