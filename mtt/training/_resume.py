"""A checkpoint of training: a saved model, with all that it takes to go on."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._util import Json, is_key, processes
from mtt.saving import (
    MODEL,
    TRAINING,
    Manifest,
    arrays_in,
    bare,
    check_destination,
    check_sharable,
    describe_model,
    held,
    named_arrays,
    read_manifest,
    write_model,
)
from mtt.saving import migrated as migrated_model
from mtt.training._history import RECORDED, SCORED, Best, Position, Row, columns_of, record_of
from mtt.training._migration import REVISION, Call, migrated
from mtt.training._program import State
from mtt.training._step import Trainer
from mtt.training._validation import Validator

M = TypeVar("M", bound=nnx.Module)
Settings = dict[str, Json]
Parts = dict[str, np.ndarray]

_REPLAYED = 3  # steps; the first update is zero if the rate warms up from there
_CLOSE = 1e-3  # other machines and meshes round otherwise


class ForeignCheckpoint(ValueError):
    """A whole checkpoint, which another call wrote."""

    folder: Path


def as_checkpointed(model: M, folder: Path) -> M:
    """The model, with the settings that a checkpoint of an older format was trained under."""
    try:
        manifest = read_manifest(folder)
    except (ValueError, OSError):  # the folder is new, or `Checkpoints` will say what is wrong
        return model
    return migrated_model(model, manifest)


class Checkpoints:
    """A folder that holds the latest checkpoint of one call, which `settings` identify."""

    def __init__(self, folder: Path, settings: Settings, call: Call) -> None:
        self._folder = folder
        self._settings = settings
        self._call = call
        self._replayable = True
        self._architecture: Json = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Refuse a folder that is another's, and keep other processes out."""
        check_sharable(self._folder)
        processes.on_each(self._manifest)
        with held(self._folder):
            yield

    def _manifest(self) -> Manifest | None:
        check_destination(self._folder)
        if not MODEL.is_in(self._folder):
            return None
        manifest = read_manifest(self._folder)
        if "training" not in manifest:
            raise ValueError(
                f"{self._folder} holds a saved model, and no checkpoint of training. "
                "Nothing changed. Choose another folder."
            )
        return manifest

    def save(self, trainer: Trainer, position: Position) -> None:
        """Replace the checkpoint, in one step."""
        model = trainer.model(position.state)
        if self._architecture is None:
            self._architecture = describe_model(model)
        records = columns_of(position.records[: position.step], RECORDED)
        scores = columns_of(position.scores, SCORED)
        parts = {"records": _table(records), "scores": _table(scores)}
        parts |= {f"state/{i}": bare(leaf) for i, leaf in enumerate(position.state)}
        training = {
            "revision": REVISION,
            "step": position.step,
            "settings": self._settings,
            "replayable": self._replayable,
            "recorded": list(records)[len(RECORDED) :],
            "scored": list(scores)[len(SCORED) :],
        }
        if position.best is not None:
            parts |= {f"best/{i}": bare(leaf) for i, leaf in enumerate(position.best.parameters)}
            training["best_loss"] = position.best.loss
        own = {TRAINING + name: array for name, array in parts.items() if array.size}
        write_model(self._folder, self._architecture, named_arrays(model) | own, training=training)

    def restore(self, trainer: Trainer, start: Position, validate: Validator | None) -> Position:
        """The checkpoint, which must come from the same call, or else the start."""
        manifest = processes.on_each(self._manifest)
        if manifest is None:
            return start
        arrays = arrays_in(self._folder, manifest)
        parts = {k.removeprefix(TRAINING): x for k, x in arrays.items() if k.startswith(TRAINING)}
        training = migrated(manifest["training"], parts, self._settings, self._call, self._folder)
        for name, value in self._settings.items():
            if training["settings"].get(name) != value:
                raise self._foreign(name)

        state = self._state(parts, "state", trainer, trainer.start)
        best = None
        if "best_loss" in training:
            parameters = self._state(parts, "best", trainer, trainer.parameters(trainer.start))
            best = Best(parameters, training["best_loss"])
        records = _rows(parts.pop("records"), [*RECORDED, *training["recorded"]])
        scores = _rows(parts.pop("scores", []), [*SCORED, *training["scored"]])

        self._replayable = training["replayable"]
        if parts or (self._replayable and not _replays(trainer, start.step, records)):
            raise self._foreign("task, loss or optimizer")
        if validate and best:
            again = validate(best.parameters)["loss"]
            if not self._replayable:  # its score may come from another loss
                best = best._replace(loss=again)
            elif not math.isclose(again, best.loss, rel_tol=_CLOSE, abs_tol=_CLOSE**2):
                raise self._foreign("validation")
        return Position(training["step"], state, records, scores, best)

    def _state(self, parts: Parts, name: str, trainer: Trainer, like: State) -> State:
        leaves = [parts.pop(f"{name}/{i}", np.empty(0)) for i in range(len(like))]
        pairs = list(zip(leaves, like, strict=True))
        if any(saved.size != bare(leaf).size for saved, leaf in pairs):
            raise self._foreign("model or optimizer")
        return trainer.layout.place([_like(saved, leaf) for saved, leaf in pairs])

    def _foreign(self, what: str) -> ForeignCheckpoint:
        error = ForeignCheckpoint(
            f"{self._folder} holds a checkpoint of another call, with a different {what}. Nothing "
            "changed. To resume, repeat that call. To start again, or to go on from that call's "
            "result, choose another folder."
        )
        error.folder = self._folder
        return error


def _table(columns: dict[str, np.ndarray]) -> np.ndarray:
    return np.stack(list(columns.values()), axis=1)


def _rows(table: np.ndarray | Sequence[np.ndarray], names: list[str]) -> list[Row]:
    return [dict(zip(names, row.tolist(), strict=True)) for row in table]


def _replays(trainer: Trainer, first: int, records: list[Row]) -> bool:
    """Functions cannot be compared, but the first steps that they take can."""
    state = trainer.start
    for index, record in enumerate(records[first : first + _REPLAYED], first):
        state, reading = trainer.step(state, index)
        again = record_of(reading)
        if not all(math.isclose(again[name], record[name], rel_tol=_CLOSE) for name in RECORDED):
            return False
    return True


def _like(saved: np.ndarray, leaf: jax.Array) -> jax.Array:
    if is_key(leaf):
        return jax.random.wrap_key_data(jnp.asarray(saved), impl=jax.random.key_impl(leaf))
    return jnp.asarray(saved.reshape(leaf.shape), leaf.dtype)
