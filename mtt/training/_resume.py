"""A checkpoint of training: a saved model, with all that it takes to go on."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mtt._util.checks import is_key
from mtt.distributed import _processes as processes
from mtt.saving._architecture import describe_model, named_arrays
from mtt.saving._arrays import bare, check_sharable
from mtt.saving._model import TRAINING, check_destination, commit, read_training, sweep
from mtt.training._step import State, Trainer

_REPLAYED = 3  # steps; the first update is zero if the rate warms up from there

Record = tuple[float, float, float]  # a step's loss, and the norms of its gradient and its update


class Progress(NamedTuple):
    """How far training has come. It is one value, so that Ctrl-C cannot leave it half updated."""

    step: int
    state: State
    records: list[Record]  # it may run ahead of the step
    scores: list[tuple[int, float]]  # each checkpoint's step, and its validation loss or NaN
    best: State  # the parameters of the lowest score, if there is one

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The records of the steps taken."""
        losses, norms, _ = np.reshape(self.records[: self.step], (-1, 3)).T
        return {"loss": losses, "gradient_norm": norms}


class Checkpoints(NamedTuple):
    """A folder that holds the latest checkpoint of one call, which `settings` identify."""

    folder: Path
    settings: dict[str, Any]

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Refuse a folder that is another's, and keep other processes out."""
        check_sharable(self.folder)
        processes.on_each(self._check)
        with processes.locked(self.folder):
            processes.on_leader(lambda: sweep(self.folder))
            yield

    def _check(self) -> None:
        if check_destination(self.folder) is not None:
            read_training(self.folder, arrays=False)

    def save(self, trainer: Trainer, progress: Progress) -> None:
        """Replace the checkpoint, in one step."""
        model = trainer.model(progress.state)
        parts = {"records": np.array(progress.records[: progress.step])}
        parts |= {"scores": np.array(progress.scores)}
        for name, state in (("state", progress.state), ("best", progress.best)):
            parts |= {f"{name}/{i}": bare(leaf) for i, leaf in enumerate(state)}
        arrays = named_arrays(model) | {TRAINING + k: x for k, x in parts.items() if x.size}
        training = {"step": progress.step, "settings": self.settings}
        commit(self.folder, describe_model(model), arrays, training=training)

    def restore(self, trainer: Trainer) -> Progress | None:
        """The checkpoint, if there is one. It must come from the same call."""
        if processes.on_leader(lambda: check_destination(self.folder)) is None:
            return None
        training, parts = read_training(self.folder)
        for name, value in self.settings.items():
            if training["settings"].get(name) != value:
                raise self._foreign(name)

        def restored(name: str, like: State) -> State:
            leaves = [parts.pop(f"{name}/{i}", np.empty(0)) for i in range(len(like))]
            if any(x.size != bare(y).size for x, y in zip(leaves, like, strict=True)):
                raise self._foreign("model or optimizer")
            return trainer.layout.place([_like(*pair) for pair in zip(leaves, like, strict=True)])

        state = restored("state", trainer.start)
        best = restored("best", trainer.parameters(trainer.start)) if "best/0" in parts else []
        records = list(map(tuple, parts.pop("records")))
        scores = [(int(step), score) for step, score in parts.pop("scores", [])]
        if parts or not _replays(trainer, records):
            raise self._foreign("task, loss or optimizer")
        return Progress(training["step"], state, records, scores, best)

    def _foreign(self, what: str) -> ValueError:
        return ValueError(
            f"{self.folder} holds a checkpoint of another call, with a different {what}. Nothing "
            "changed. To resume, repeat that call. To start again, choose another folder."
        )


def _replays(trainer: Trainer, records: list[Record]) -> bool:
    """Functions cannot be compared, but the first steps that they take can."""
    state = trainer.start
    for index, record in enumerate(records[:_REPLAYED]):
        state, figures = trainer.step(state, index)
        if not np.allclose(np.asarray(figures, float)[:3], record, rtol=1e-3, atol=0):
            return False
    return True


def _like(saved: np.ndarray, leaf: jax.Array) -> jax.Array:
    if is_key(leaf):
        return jax.random.wrap_key_data(jnp.asarray(saved), impl=jax.random.key_impl(leaf))
    return jnp.asarray(saved.reshape(leaf.shape), leaf.dtype)
