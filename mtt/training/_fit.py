"""`fit`, and what it returns."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, final

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Float, PRNGKeyArray

from mtt._util import markup
from mtt._util.checks import check_counts, describe
from mtt._util.warn import warn
from mtt.distributed import _processes as processes
from mtt.distributed._layout import Layout, without_set_mesh
from mtt.evaluation._outcome import check_call
from mtt.saving._arrays import digest
from mtt.tasks import Dataset, Task
from mtt.training._loop import train
from mtt.training._loss import Loss
from mtt.training._resume import Checkpoints
from mtt.training._step import Trainer, optimizer_of, source_of

M = TypeVar("M", bound=nnx.Module)


@final
@dataclass(frozen=True, repr=False)
class FitResult(Generic[M]):
    """What `fit` returns.

    Attributes:
        model: The trained model.
        history: The "loss" and the "gradient_norm" at each step that the model has taken.
        stopped: Why training ended early, or `None` if it did not.
    """

    model: M
    history: dict[str, Float[np.ndarray, " steps"]]
    stopped: str | None

    def __repr__(self) -> str:
        losses = self.history["loss"]
        parts = [f"{type(self.model).__name__} after {len(losses)} steps"]
        parts += [f"last loss {losses[-1]:.3g}"] if len(losses) else []
        return f"FitResult({', '.join(parts + ['stopped early'] * bool(self.stopped))})"

    def _repr_html_(self) -> str:
        lines = [repr(self), *([self.stopped] if self.stopped else [])]
        return markup.elements("pre", lines) + markup.curve(self.history["loss"], "The loss")


@without_set_mesh
def fit(
    model: M,
    task: Task | Dataset,
    steps: int = 2000,
    *,
    batch_size: int = 16,
    learning_rate: float | optax.Schedule | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    seed: int | PRNGKeyArray = 0,
    progress: bool = True,
    checkpoints: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
) -> FitResult[M]:
    """Train a copy of a model's `nnx.Param`s. The same call gives the same model again.

    Ctrl-C, or a loss that is not finite, ends training with a warning. The result then holds the
    last model whose loss was finite.

    Args:
        model: An in-context map or a head. It is left as it is.
        task: The source of examples.
        steps: The number of updates.
        batch_size: The measures in each update.
        learning_rate: The peak rate of the default optimiser, by default 3e-3, or its schedule.
        optimizer: Any optax optimiser. The default is AdamW, with warm-up, cosine decay, and
            gradients clipped to norm 1.
        loss: `loss(prediction, target)`, on one example's two measures, or on its rows (m, d′).
            A result with a value for each row is averaged by the queries' weights, which a loss
            also gets if it has a parameter `weights`. The default is the squared error for
            numbers, the cross-entropy for classes, W₂² for measures on a line, and the Sinkhorn
            divergence for other measures.
        seed: An integer or a key, which decides the examples.
        progress: Whether to show a progress bar.
        checkpoints: A folder for the latest checkpoint, which `mtt.load` can open. After a crash
            or Ctrl-C, the same call goes on from there, and ends with the same model.
        mesh: The devices. An axis named "atoms" splits each measure, and any others split the
            batch. The default is the mesh of the model's `Ring`, or else one device.

    >>> task = mtt.Task(mtt.tasks.UniformBoxes(dim=1), lambda mu, x: x - mu.mean())
    >>> model = mtt.Transformer(1, 1, width=8, depth=1, rngs=nnx.Rngs(0))
    >>> mtt.fit(model, task, steps=20, progress=False)
    FitResult(Transformer after 20 steps, last loss ...)
    """
    key = check_call(model, task, seed)
    check_counts(steps=steps, batch_size=batch_size)
    if loss is not None and not callable(loss):
        raise ValueError(f"loss must be a function of (prediction, target), got {describe(loss)}.")
    if not isinstance(model, nnx.Module) or not jax.tree.leaves(nnx.state(model, nnx.Param)):
        raise ValueError(
            f"This {type(model).__name__} holds no nnx.Param, so nothing can be trained."
        )
    if jax.tree.leaves(nnx.state(model, nnx.RngState)):
        raise ValueError(
            "The model holds an nnx.Rngs, as nnx.Dropout does, and would repeat its random numbers "
            "under jit. Draw them from the key that condition(mu, key) receives."
        )
    layout, source = Layout.of(mesh, model), source_of(task, batch_size)
    layout.check_batch(batch_size)
    optimizer, store = optimizer_of(optimizer, learning_rate, steps), None
    if checkpoints is not None or layout.spans_hosts:
        settings = {
            "number of steps": int(steps),
            "batch_size": int(batch_size),
            "learning_rate": _rates(learning_rate, steps),
            "seed": digest(key),
            "model": digest(nnx.state(model)),
            "data set": digest(None if callable(source.data) else source.data),
        }
        processes.agree(settings | {"checkpoints argument": checkpoints is None})
        if checkpoints is not None:
            store = Checkpoints(Path(checkpoints).expanduser().absolute(), settings)

    trainer = Trainer(model, source, optimizer, loss, key, layout)
    end, stopped = train(trainer, steps, progress, store)
    if stopped:
        stopped = f"Training stopped early: {stopped} The model after {end.step} steps is kept."
        warn(stopped, RuntimeWarning)
    return FitResult(trainer.model(end.state), end.history, stopped)


def _rates(learning_rate: Any, steps: int) -> list[str]:
    """The rate at some steps, to fewer digits than machines differ in."""
    if not callable(learning_rate):
        return [f"{float(learning_rate or 0):.4g}"]
    rates = [float(learning_rate(steps * i // 16)) for i in range(16)]  # pyright: ignore[reportArgumentType]
    return [f"{rate:.4g}" for rate in rates]
