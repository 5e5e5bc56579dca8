"""What `fit` shows while it runs, and what it returns."""

import functools
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, final

import optax
from flax import nnx

from mtt._util import markup
from mtt.maps import OptimizerName
from mtt.training._arguments import Arguments
from mtt.training._averaging import Averaged
from mtt.training._history import History, Position, Row
from mtt.training._trainer import Trainer

M = TypeVar("M", bound=nnx.Module)

INTERRUPTED = "it was interrupted."


@final
class Progress(Generic[M]):
    """The state of training so far, which `fit` passes to its `callback`.

    Use it to log, to save models along the way, or to stop early.

    Attributes:
        step: The number of updates so far.
        metrics: The latest entry of each curve in the history, as floats.

    >>> from flax import nnx
    >>> import mtt
    >>> task = mtt.Task(mtt.tasks.UniformBoxes(dim=1), lambda mu, x: 2 * x)
    >>> def callback(progress):
    ...     print(progress.step, sorted(progress.metrics))
    ...     return progress.step == 10
    >>> model = mtt.MLP(1, 1, (), rngs=nnx.Rngs(0))
    >>> mtt.fit(model, task, every=5, callback=callback, progress=False).stopped
    5 ['gradient_norm', 'loss']
    10 ['gradient_norm', 'loss']
    'The callback stopped training after 10 steps.'
    """

    def __init__(self, _trainer: Trainer[M], _position: Position, metrics: Row) -> None:
        self._trainer = _trainer
        self._position = _position
        self.step = _position.step
        self.metrics = metrics

    @functools.cached_property
    def model(self) -> M:
        """A copy of the model at this step."""
        return self._trainer.model(self._position.state)

    @functools.cached_property
    def history(self) -> History:
        """The curves so far, as in `FitResult`."""
        return self._position.history

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name} {value:.3g}" for name, value in self.metrics.items())
        return f"Progress(step {self.step}, {metrics})"


class ResumeState(NamedTuple):
    """What a later call of `fit` needs to go on from a result, besides the models."""

    arguments: Arguments
    default_optimizer: OptimizerName
    validates_on_task: bool  # so that validation follows the task, if that changes
    optimizer_state: optax.OptState
    averaged: Averaged | None
    records: list[Row]
    scores: list[Row]


@final
@dataclass(frozen=True, repr=False, init=False)
class FitResult(Generic[M]):
    """The trained model and its learning curves, as `fit` returns them.

    Pass it to `fit` in place of a model to go on training with the same optimiser's state.

    Attributes:
        model: The trained model. With `ema`, it holds the average of the parameters.
        history: The "loss", the "gradient_norm" and the objective's numbers, at each step that
            the model has taken. With validation, "validation_loss" and the like have an entry for
            each step in "validation_step".
        stopped: Why training ended early, or `None` if it did not.
        best: The model with the least validation loss. Without validation, it is `model`.

    >>> from flax import nnx
    >>> import mtt
    >>> task = mtt.Task(mtt.tasks.UniformBoxes(dim=1), lambda mu, x: 2 * x)
    >>> model = mtt.MLP(1, 1, (), rngs=nnx.Rngs(0))
    >>> result = mtt.fit(model, task, 10, validation=task, every=4, progress=False)
    >>> result.history["validation_step"].tolist()
    [4, 8, 10]
    """

    model: M
    history: History
    stopped: str | None
    best: M
    _resume_state: ResumeState | None = field(default=None, compare=False)

    def __init__(
        self,
        model: M,
        history: History,
        stopped: str | None,
        best: M | None = None,
        _resume_state: ResumeState | None = None,
    ) -> None:
        best = model if best is None else best
        vars(self).update(model=model, history=history, stopped=stopped, best=best)
        vars(self)["_resume_state"] = _resume_state

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C ended training."""
        return INTERRUPTED in (self.stopped or "")

    def __repr__(self) -> str:
        losses = self.history["loss"]
        parts = [f"{type(self.model).__name__} after {len(losses)} steps"]
        if len(losses):
            parts.append(f"last loss {losses[-1]:.3g}")
        if self.stopped:
            parts.append("stopped early")
        return f"FitResult({', '.join(parts)})"

    def _repr_html_(self) -> str:
        lines = [repr(self), self.stopped] if self.stopped else [repr(self)]
        return markup.elements("pre", lines) + markup.curve(self.history["loss"], "The loss")
