"""A checkpoint of training: a saved model, with all that it takes to go on."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._util import Json, is_key, processes
from mtt.saving import (
    MODEL,
    REVISION,
    TRAINING,
    Manifest,
    arrays_in,
    bare,
    check_destination,
    check_sharable,
    current_arrays,
    current_paths,
    current_training,
    describe_model,
    first_revision,
    held,
    mismatch,
    named_arrays,
    read_manifest,
    write_model,
)
from mtt.training._history import RECORDED, SCORED, Best, Position, Row, columns_of, record_of
from mtt.training._old_states import migrated_optimizer, old_numbers
from mtt.training._sketch import are_close, sketch_of
from mtt.training._step import State
from mtt.training._trainer import Trainer
from mtt.training._validation import Validator

Settings = dict[str, Json]
Parts = dict[str, np.ndarray]

_REPLAYED = 3  # steps; the first update is zero if the rate warms up from there
_CLOSE = 1e-3  # other machines and meshes round differently
_FIRST_IN_TODAYS_ORDER = 4  # the revision


class ForeignCheckpoint(ValueError):
    """The folder holds a whole checkpoint, but another call of `fit` wrote it."""

    folder: Path


def checkpoint_in(folder: Path) -> Manifest | None:
    """Return the manifest of the folder's checkpoint, or `None` if the folder is free for one."""
    check_sharable(folder)

    def read() -> Manifest | None:
        check_destination(folder)
        if not MODEL.is_in(folder):
            return None
        manifest = read_manifest(folder)
        if "training" not in manifest:
            raise ValueError(
                f"{folder} holds a saved model, and no checkpoint of training. "
                "Nothing changed. Choose another folder."
            )
        return manifest

    return processes.on_each(read)


class Checkpoints:
    """A folder that holds the latest checkpoint of one call of `fit`.

    Args:
        folder: Where the checkpoint is, or will be.
        settings: What identifies the call.
        model: The model as the call received it.
    """

    def __init__(self, folder: Path, settings: Settings, model: nnx.Module) -> None:
        self._folder = folder
        self._settings = settings
        self._model = model
        self._sketch = sketch_of(nnx.state(model))
        self._first_revision = REVISION
        self._architecture: Json = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other processes out of the folder."""
        with held(self._folder):
            yield

    def save(self, trainer: Trainer, position: Position) -> None:
        """Replace the checkpoint atomically."""
        model = trainer.model(position.state)
        if self._architecture is None:
            self._architecture = describe_model(model)
        records = columns_of(position.records[: position.step], RECORDED)
        scores = columns_of(position.scores, SCORED)
        parts = {"records": _table(records), "scores": _table(scores)}
        parts |= {f"state/{i}": bare(leaf) for i, leaf in enumerate(position.state)}
        settings = dict(self._settings)
        if settings["fingerprint"] is None:
            del settings["fingerprint"]
        else:
            del settings["data set"]  # the fingerprint stands for its bits
        training = {
            "revision": REVISION,
            "first_revision": self._first_revision,
            "step": position.step,
            "settings": settings,
            "initial_model": self._sketch,
            "recorded": list(records)[len(RECORDED) :],
            "scored": list(scores)[len(SCORED) :],
        }
        if position.best is not None:
            parts |= {f"best/{i}": bare(leaf) for i, leaf in enumerate(position.best.parameters)}
            training["best_loss"] = position.best.loss
        own = {TRAINING + name: array for name, array in parts.items() if array.size}
        write_model(self._folder, self._architecture, named_arrays(model) | own, training=training)

    def restore(self, trainer: Trainer, start: Position, validate: Validator | None) -> Position:
        """Return the checkpoint's position, or `start` if there is none.

        The trainer takes the checkpoint's units. A checkpoint of another call is refused.
        """
        manifest = checkpoint_in(self._folder)
        if manifest is None:
            return start
        model = trainer.model(trainer.start)
        arrays = arrays_in(self._folder, manifest)
        parts = {k.removeprefix(TRAINING): x for k, x in arrays.items() if k.startswith(TRAINING)}
        training = current_training(manifest["training"], parts, self._folder)
        self._first_revision = first_revision(training)
        for name, value in training["settings"].items():
            if self._settings.get(name) != value:
                raise self._foreign(name)
        if mismatch(manifest, model) and mismatch(manifest, self._model):
            raise self._foreign("model")
        if "initial_model" in training and not are_close(training["initial_model"], self._sketch):
            raise self._foreign("model")
        trainer.use_constants_of(_holding(model, current_arrays(arrays, manifest, model)))

        old_paths = None
        if training.get("revision", 1) < _FIRST_IN_TODAYS_ORDER:
            old_paths = list(current_paths(manifest, model).values())
        state = self._state(parts, trainer, old_paths)
        best = None
        if "best_loss" in training:
            parameters, *_ = trainer.as_trees(trainer.start)
            leaves = self._leaves(parts, "best", parameters, old_paths)
            best = Best(trainer.layout.place(leaves), training["best_loss"])
        records = _rows(parts.pop("records"), [*RECORDED, *training["recorded"]])
        scores = _rows(parts.pop("scores", []), [*SCORED, *training["scored"]])

        # An earlier release drew other initial parameters, so its steps cannot be repeated.
        can_replay = self._first_revision == REVISION
        if parts or (can_replay and not _replays(trainer, start.step, records)):
            raise self._foreign("task, loss or optimizer")
        if validate and best:
            again = validate(best.parameters)["loss"]
            if can_replay and not math.isclose(again, best.loss, rel_tol=_CLOSE, abs_tol=_CLOSE**2):
                raise self._foreign("validation")
            if not can_replay:
                best = best._replace(loss=again)
        return Position(training["step"], state, records, scores, best)

    def _state(self, parts: Parts, trainer: Trainer, old_paths: list[str] | None) -> State:
        """Take the parameters and the optimiser's state out of `parts`."""
        trees = trainer.as_trees(trainer.start)
        leaves = self._leaves(parts, "state", trees, old_paths)
        if old_paths is not None:
            parameters, optimizer_state, _ = jax.tree.unflatten(jax.tree.structure(trees), leaves)
            optimizer_state = migrated_optimizer(optimizer_state, parameters, old_paths)
            leaves = list(map(jnp.asarray, jax.tree.leaves((parameters, optimizer_state))))
        return trainer.layout.place(leaves)

    def _leaves(self, parts: Parts, name: str, like: object, old_paths: list[str] | None) -> State:
        """Take the leaves of a tree such as `like` out of `parts`."""
        leaves = jax.tree.leaves(like)
        numbers = range(len(leaves)) if old_paths is None else old_numbers(like, old_paths)
        for place, number in enumerate(numbers):
            if number is None:
                continue
            saved = parts.pop(f"{name}/{number}", np.empty(0))
            if saved.size != bare(leaves[place]).size:
                raise self._foreign("model or optimizer")
            leaves[place] = _like(saved, leaves[place])
        return leaves

    def _foreign(self, what: str) -> ForeignCheckpoint:
        error = ForeignCheckpoint(
            f"{self._folder} holds a checkpoint of another call, with a different {what}. Nothing "
            "changed. To resume, repeat that call. To start again, or to go on from that call's "
            "result, choose another folder."
        )
        error.folder = self._folder
        return error


def _holding(model: nnx.Module, arrays: Parts) -> nnx.Module:
    """Return a copy of the model that holds these arrays."""
    graph, state = nnx.split(model)
    leaves = [_like(arrays[name], leaf) for name, leaf in named_arrays(model).items()]
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), leaves))


def _table(columns: dict[str, np.ndarray]) -> np.ndarray:
    return np.stack(list(columns.values()), axis=1)


def _rows(table: np.ndarray | Sequence[np.ndarray], names: list[str]) -> list[Row]:
    return [dict(zip(names, row.tolist(), strict=True)) for row in table]


def _replays(trainer: Trainer, first: int, records: list[Row]) -> bool:
    """Repeat the first steps, and compare their metrics. Functions cannot be compared directly."""
    state = trainer.start
    for index, record in enumerate(records[first : first + _REPLAYED], first):
        state, metrics = trainer.step(state, index)
        again = record_of(metrics)
        if not all(math.isclose(again[name], record[name], rel_tol=_CLOSE) for name in RECORDED):
            return False
    return True


def _like(saved: np.ndarray, leaf: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """Give a saved array the shape and the type of a leaf."""
    if is_key(leaf):
        return jax.random.wrap_key_data(jnp.asarray(saved), impl=jax.random.key_impl(leaf))
    saved = saved.reshape(leaf.shape).astype(leaf.dtype)
    return saved if isinstance(leaf, np.ndarray) else jax.device_put(saved)
