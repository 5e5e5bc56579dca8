"""`fit`."""

import math
import os
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from mtt._util import as_key, check_counts, describe, processes, warn
from mtt.distributed import Layout, without_set_mesh
from mtt.evaluation import check_model, check_task
from mtt.models import OptimizerName, defaults_of, fine_tuning_rate_of
from mtt.saving import digest
from mtt.tasks import Dataset, Task
from mtt.training._batches import Batches
from mtt.training._history import UPDATE_NORM, Best, Position, Row
from mtt.training._loop import BY_CALLBACK, Callback, Ending, Loop
from mtt.training._migration import Call
from mtt.training._objectives import Objective, Supervised, objective_of
from mtt.training._optimizers import optimizer_of, some_rates
from mtt.training._result import FitResult, Recipe, Sequel
from mtt.training._resume import Checkpoints, as_checkpointed
from mtt.training._row_losses import Loss
from mtt.training._step import Trainer
from mtt.training._validation import Validator, check_validation

M = TypeVar("M", bound=nnx.Module)

_BATCH_SIZE = 16
_KEPT = "objective", "validation", "every", "batch_size", "seed", "mesh"  # from a call to the next
_ROUNDING = 1e-6  # in float32, a schedule that decays to zero can end at 1e-7 of its peak


@without_set_mesh
def fit(
    model: M | FitResult[M],
    task: Task | Dataset,
    steps: int = 2000,
    *,
    batch_size: int | None = None,
    learning_rate: float | optax.Schedule | None = None,
    optimizer: optax.GradientTransformation | OptimizerName | None = None,
    loss: Loss | None = None,
    objective: Objective | None = None,
    validation: Task | Dataset | None = None,
    every: int | None = None,
    callback: Callback | None = None,
    seed: int | PRNGKeyArray | None = None,
    progress: bool = True,
    checkpoints: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    pad_batch: bool = True,
) -> FitResult[M]:
    """Train a copy of a model's `nnx.Param`s. The same call gives the same model again.

    Ctrl-C, or a loss that is not finite, ends training with a warning. The result then holds the
    last model whose loss was finite. With `checkpoints`, SIGTERM saves one before it takes effect.

    Args:
        model: An in-context map or a head. It is left as it is. Or the result of an earlier call,
            to go on from its step and its optimiser's state. That call's optimiser or rate, loss
            or objective, `batch_size`, `seed`, `mesh`, `validation` and `every` then hold, unless
            this one gives its own.
        task: The source of examples.
        steps: The number of updates in this call.
        batch_size: The measures in each update. The default is 16.
        learning_rate: The peak rate of a named optimiser, or its schedule. The default is 3e-3
            for AdamW and 1e-2 for SOAP, or the lower `fine_tuning_rate` of a pretrained or a
            compiled part of the model.
        optimizer: Any optax optimiser, or "adamw" or "soap". These two warm up and decay to zero.
            The default is AdamW, unless the model has `FitDefaults`.
        loss: `loss(prediction, target)`. It is short for `objective=mtt.Supervised(loss)`.
        objective: `objective(model, example, key)`, on one `Example`. It returns the loss, or
            `(loss, {name: number})`, and the history gets each number's mean over the batch.
        validation: Where to score the objective: 64 fixed examples of a `Task`, or the held-out
            examples of a `Dataset`, or all of one that holds none out.
        every: The steps between two validations, and between two calls of `callback`. The default
            is a twentieth of `steps`. Both also come after the last step.
        callback: `callback(progress)` gets a `Progress`. If it returns `True`, training stops.
        seed: An integer or a key, which decides the examples. The default is 0.
        progress: Whether to show a progress bar.
        checkpoints: A folder for the latest checkpoint, which `mtt.load` can open. After a crash
            or Ctrl-C, the same call goes on from there, and ends with the same model.
        mesh: The devices. An axis named "atoms" splits each measure, and any others split the
            batch. The default is the mesh of the model's `Ring`, or else one device.
        pad_batch: Whether to accept a batch that the mesh does not divide. Some devices then do
            work that is thrown away, and the result is the same.

    >>> from flax import nnx
    >>> import mtt
    >>> task = mtt.Task(mtt.tasks.UniformBoxes(dim=1), lambda mu, x: x - mu.mean())
    >>> model = mtt.Transformer(1, 1, width=8, depth=1, rngs=nnx.Rngs(0))
    >>> mtt.fit(model, task, steps=20, progress=False)
    FitResult(Transformer after 20 steps, last loss ...)
    """
    objective = objective_of(objective, loss)
    recipe = Recipe(objective, optimizer, learning_rate, validation, every, batch_size, seed, mesh)
    sequel = None
    earlier_best = None
    if isinstance(model, FitResult):
        sequel = _sequel_of(model)
        model, earlier_best = model.model, model.best
    _check_model(model)
    if checkpoints is not None:
        model = as_checkpointed(model, Path(checkpoints).expanduser())
    defaults = defaults_of(model)
    first = 0
    if sequel is not None:
        first = len(sequel.records)
        if validation is None and sequel.validates_on_task:
            recipe = recipe._replace(validation=task)
        recipe = _taken_over(sequel.recipe, recipe, defaults.optimizer)

    check_task(task)
    key = as_key(0 if recipe.seed is None else recipe.seed)
    batch_size = _BATCH_SIZE if recipe.batch_size is None else recipe.batch_size
    check_counts(steps=steps, batch_size=batch_size)
    every = math.ceil(steps / 20) if recipe.every is None else recipe.every
    check_counts(every=every)
    if recipe.validation is not None:
        check_validation(recipe.validation, task)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of the progress, got {describe(callback)}.")
    layout = Layout.of(recipe.mesh, model)
    if not pad_batch:
        layout.check_batch(batch_size)

    if recipe.objective is None:
        objective = Supervised(root=defaults.root_loss and task._is_exact)
    else:
        objective = recipe.objective
    fine_tuning_rate = fine_tuning_rate_of(model)
    trainer = Trainer(
        _to_train(model),
        Batches(task, batch_size, key, layout),
        objective,
        optimizer_of(
            recipe.optimizer, recipe.learning_rate, defaults, first, steps, fine_tuning_rate
        ),
        key,
        layout,
        None if sequel is None else sequel.moments,
    )
    store = None
    if checkpoints is not None or layout.spans_hosts:
        settings = {
            "result to go on from": None if sequel is None else digest(sequel.moments),
            "number of steps": int(steps),
            "batch_size": int(batch_size),
            "learning_rate": some_rates(recipe.learning_rate, steps),
            "seed": digest(key),
            "model": digest(nnx.state(model)),
            "data set": _digest_of(task),
            "validation or every": None if recipe.validation is None else int(every),
        }
        hooks = {"callback or every": None if callback is None else int(every)}
        processes.agree(settings | hooks | {"checkpoints argument": checkpoints is None})
        if checkpoints is not None:
            folder = Path(checkpoints).expanduser().absolute()
            is_fine_tuned = fine_tuning_rate is not None and recipe.learning_rate is None
            store = Checkpoints(folder, settings, Call(task, objective, is_fine_tuned))

    validate = None
    if recipe.validation is not None:
        validate = Validator(trainer, recipe.validation, key)
    start = _start(trainer, sequel, earlier_best, validate)
    ending = Loop(trainer, start, steps, every, validate, callback, store).run(progress)
    _warn_if_idle(ending.position, first)
    return _result(trainer, recipe, task, ending)


def _check_model(model: object) -> None:
    if not isinstance(model, nnx.Module):  # an objective may use a module that cannot be called
        check_model(model)
    if not isinstance(model, nnx.Module) or not jax.tree.leaves(nnx.state(model, nnx.Param)):
        raise ValueError(
            f"This {type(model).__name__} holds no nnx.Param, so nothing can be trained."
        )
    if jax.tree.leaves(nnx.state(model, nnx.RngState)):
        raise ValueError(
            "The model holds an nnx.Rngs, as nnx.Dropout does, and would repeat its random numbers "
            "under jit. Draw them from the key that condition(mu, key) receives."
        )


def _to_train(model: M) -> M:
    """A copy, whose parts have dropped what they knew of their present parameters."""
    copy = nnx.clone(model)
    for _, part in nnx.iter_modules(copy):
        if callable(hook := getattr(part, "before_training", None)):
            hook()
    return copy


def _sequel_of(result: FitResult) -> Sequel:
    if result._sequel is None:
        raise ValueError(
            "This result has no optimiser's state, as it was copied, pickled or made by hand. "
            "Pass result.model to start afresh, or use checkpoints= to keep that state on disk."
        )
    return result._sequel


def _taken_over(earlier: Recipe, own: Recipe, default: OptimizerName) -> Recipe:
    """A call's own arguments, and for those that it leaves out, the earlier call's."""
    name = default if earlier.optimizer is None else earlier.optimizer
    names_it_again = isinstance(own.optimizer, str) and own.optimizer == name
    if (own.optimizer is None or names_it_again) and own.learning_rate is None:
        own = own._replace(optimizer=earlier.optimizer, learning_rate=earlier.learning_rate)
    if own.optimizer is None and isinstance(earlier.optimizer, str):
        own = own._replace(optimizer=earlier.optimizer)
    left_out = [field for field in _KEPT if getattr(own, field) is None]
    return own._replace(**{field: getattr(earlier, field) for field in left_out})


def _digest_of(task: Task | Dataset) -> str:
    if isinstance(task, Task):
        return digest(None)
    examples = task._examples
    sizes = np.array([examples.size_of(measures) for measures in examples.measures])
    return digest([examples.arrays(), np.asarray(task.train), sizes])


def _start(
    trainer: Trainer[M], sequel: Sequel | None, earlier_best: M | None, validate: Validator | None
) -> Position:
    """An earlier best model is scored again, as the validation may be another."""
    best = None
    if validate is not None:
        parameters = trainer.parameters(trainer.start)
        if earlier_best is not None:
            parameters = trainer.layout.place(jax.tree.leaves(nnx.state(earlier_best, nnx.Param)))
        loss = validate(parameters)["loss"]  # a fault in its examples so shows before any training
        if earlier_best is not None and math.isfinite(loss):
            best = Best(parameters, loss)
    if sequel is None:
        return Position(0, trainer.start, [], [], best)
    return Position(len(sequel.records), trainer.start, list(sequel.records), sequel.scores, best)


def _warn_if_idle(end: Position, first: int) -> None:
    """Of steps and scores that did nothing, which a result would not show."""
    earlier, own = end.records[:first], end.records[first : end.step]
    if _effective_rate(own) <= _ROUNDING * _effective_rate(earlier):
        warn(
            f"Every update after step {first} was zero, up to rounding. If the earlier call's "
            "schedule has run out, pass a new learning_rate or optimizer."
        )
    if end.scores and end.best is None:
        warn("No validation loss was finite, so result.best is the last model.", RuntimeWarning)


def _effective_rate(records: list[Row]) -> float:
    """The updates' size for each unit of gradient, or NaN if there was no gradient."""
    gradients = sum(record["gradient_norm"] for record in records)
    updates = sum(record[UPDATE_NORM] for record in records)
    return updates / gradients if gradients else math.nan


def _result(
    trainer: Trainer[M], recipe: Recipe, task: Task | Dataset, ending: Ending
) -> FitResult[M]:
    end, stopped = ending
    if stopped == BY_CALLBACK:
        stopped = f"The callback stopped training after {end.step} steps."
    elif stopped:
        stopped = f"Training stopped early: {stopped} The model after {end.step} steps is kept."
        warn(stopped, RuntimeWarning)
    best = None if end.best is None else trainer.model(end.best.parameters)
    records = end.records[: end.step]
    sequel = Sequel(
        recipe, recipe.validation is task, trainer.moments(end.state), records, end.scores
    )
    return FitResult(trainer.model(end.state), end.history, stopped, best, sequel)
