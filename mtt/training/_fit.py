"""`fit` checks its arguments, puts the parts of training together, and runs the loop."""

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
from mtt.maps import OptimizerName
from mtt.saving import REVISION, digest, first_revision, migrated
from mtt.tasks import Dataset, Task
from mtt.training._arguments import Arguments, Defaults
from mtt.training._averaging import Averaged, averaging, fingerprint
from mtt.training._batches import Batches
from mtt.training._checkpoints import Checkpoints, checkpoint_in
from mtt.training._history import UPDATE_NORM, Best, Position, Row
from mtt.training._loop import BY_CALLBACK, Callback, Ending, Loop
from mtt.training._objectives import Objective, objective_of
from mtt.training._optimizers import optimizer_of, some_rates
from mtt.training._result import FitResult, ResumeState
from mtt.training._row_losses import Loss
from mtt.training._trainer import Trainer
from mtt.training._units import set_units
from mtt.training._validation import Validator, check_validation

M = TypeVar("M", bound=nnx.Module)

_BATCH_SIZE = 16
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
    ema: float | None = None,
    loss: Loss | None = None,
    objective: Objective | None = None,
    validation: Task | Dataset | None = None,
    every: int | None = None,
    callback: Callback | None = None,
    seed: int | PRNGKeyArray | None = None,
    progress: bool = True,
    checkpoints: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
) -> FitResult[M]:
    """Train a model on a task or a data set, by minibatch gradient descent.

    Each step takes a batch of examples, averages the objective over them, and updates the model's
    `nnx.Param`s. `fit` trains a copy, and the same call gives the same model again.

    The data may be in any units. Before its first step, a new network takes its `Units` from the
    examples. The loss, the objective, the callback and the trained model all work in yours.

    Ctrl-C, or a loss that is not finite, ends training with a warning. The result then holds the
    last model whose loss was finite. With `checkpoints`, SIGTERM saves one before it takes effect.

    Args:
        model: An in-context map or a head. It is left as it is. Or the result of an earlier call,
            to go on from its step and its optimiser's state. That call's optimiser or rate, loss
            or objective, `batch_size`, `ema`, `seed`, `mesh`, `validation` and `every` then hold,
            unless this one gives its own.
        task: The source of examples.
        steps: The number of updates in this call.
        batch_size: The measures in each update. The default is 16.
        learning_rate: The peak rate of a named optimiser, or its schedule. The default is 1e-2
            for SOAP and 3e-3 for AdamW, or the lower `fine_tuning_rate` of a pretrained or a
            compiled part of the model.
        optimizer: "soap", "adamw", or any optax optimiser. The two named ones clip gradients,
            warm up and decay to zero. The default is SOAP, or AdamW for a pretrained or a compiled
            model, unless the model has `FitDefaults`.
        ema: A decay such as 0.99, to return an exponential moving average of the parameters over
            about the last 1 / (1 − ema) steps. Validation, the callback and checkpoints see that
            average too. It helps most under a learning rate that does not decay. 0 turns it off.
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

    Returns:
        A `FitResult`, with the trained model and the history of the loss.

    >>> from flax import nnx
    >>> import mtt
    >>> task = mtt.Task(mtt.tasks.UniformBoxes(dim=1), lambda mu, x: x - mu.mean())
    >>> model = mtt.Transformer(1, 1, width=8, depth=1, rngs=nnx.Rngs(0))
    >>> mtt.fit(model, task, steps=20, progress=False)
    FitResult(Transformer after 20 steps, last loss ...)
    """
    objective = objective_of(objective, loss)
    arguments = Arguments(
        objective, optimizer, learning_rate, validation, every, batch_size, seed, mesh, ema
    )
    earlier = None
    earlier_best = None
    if isinstance(model, FitResult):
        earlier = _resume_state_of(model)
        model, earlier_best = model.model, model.best
        if validation is None and earlier.validates_on_task:
            arguments = arguments._replace(validation=task)
        arguments = arguments.after(earlier.arguments, earlier.default_optimizer)
    first = 0 if earlier is None else len(earlier.records)

    key = as_key(0 if arguments.seed is None else arguments.seed)
    batch_size = _BATCH_SIZE if arguments.batch_size is None else arguments.batch_size
    check_counts(steps=steps, batch_size=batch_size)
    every = math.ceil(steps / 20) if arguments.every is None else arguments.every
    check_counts(every=every)
    _check_model(model)
    averaged = None if earlier is None else earlier.averaged
    average, latest = averaging(arguments.ema, model, averaged, first)
    check_task(task)
    if arguments.validation is not None:
        check_validation(arguments.validation, task)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of the progress, got {describe(callback)}.")
    layout = Layout.of(arguments.mesh, model)

    # A checkpoint of an earlier release trains on with the settings and defaults that it had.
    folder = None if checkpoints is None else Path(checkpoints).expanduser().absolute()
    if layout.spans_hosts or folder is not None:
        processes.agree({"checkpoints argument": folder is None})
    revision = REVISION
    if folder is not None and (manifest := checkpoint_in(folder)):
        model = migrated(model, manifest)
        revision = first_revision(manifest["training"])
    defaults = Defaults.of(model, task, revision)

    trainer = Trainer(
        _copy_to_train(model),
        Batches(task, batch_size, key, layout),
        defaults.objective if arguments.objective is None else arguments.objective,
        optimizer_of(
            arguments.optimizer, arguments.learning_rate, defaults.optimizer, first, steps
        ),
        key,
        layout,
        None if earlier is None else earlier.optimizer_state,
        average,
        latest,
    )

    # These settings identify the call, to other processes and to a checkpoint.
    store = None
    if layout.spans_hosts or folder is not None:
        settings = {
            "result to go on from": None if earlier is None else digest(earlier.optimizer_state),
            "number of steps": int(steps),
            "batch_size": int(batch_size),
            "learning_rate": some_rates(arguments.learning_rate, steps),
            "ema": None if average is None else average.decay,
            "seed": digest(key),
            "data set": _digest_of(task),
            "fingerprint": task.fingerprint if isinstance(task, Dataset) else None,
            "validation or every": None if arguments.validation is None else int(every),
        }
        callback_period = None if callback is None else int(every)
        processes.agree(
            settings | {"model": digest(nnx.state(model)), "callback or every": callback_period}
        )
        store = None if folder is None else Checkpoints(folder, settings, model)

    set_units(trainer)
    validate = None
    if arguments.validation is not None:
        validate = Validator(trainer, arguments.validation, key)
    start = _start(trainer, earlier, earlier_best, validate)
    ending = Loop(trainer, start, steps, every, validate, callback, store).run(progress)
    _warn_if_idle(ending.position, first)
    return _result(trainer, arguments, defaults, task, ending)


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


def _copy_to_train(model: M) -> M:
    """Copy the model, and call `before_training` on each of its parts that has that method."""
    copy = nnx.clone(model)
    for _, part in nnx.iter_modules(copy):
        if callable(hook := getattr(part, "before_training", None)):
            hook()
    return copy


def _resume_state_of(result: FitResult) -> ResumeState:
    if result._resume_state is None:
        raise ValueError(
            "This result has no optimiser's state, as it was copied, pickled or made by hand. "
            "Pass result.model to start afresh, or use checkpoints= to keep that state on disk."
        )
    return result._resume_state


def _digest_of(task: Task | Dataset) -> str:
    if isinstance(task, Task):
        return digest(None)
    examples = task.examples
    sizes = np.array([examples.size_of(measures) for measures in examples.measures])
    return digest([examples.arrays(), np.asarray(task.train), sizes])


def _start(
    trainer: Trainer[M],
    earlier: ResumeState | None,
    earlier_best: M | None,
    validate: Validator | None,
) -> Position:
    """Return the first position. An earlier best model is scored on this call's validation."""
    best = None
    if validate is not None:
        parameters = trainer.parameters(trainer.start)
        if earlier_best is not None:
            parameters = trainer.layout.place(jax.tree.leaves(nnx.state(earlier_best, nnx.Param)))
        loss = validate(parameters)["loss"]  # a fault in its examples so shows before any training
        if earlier_best is not None and math.isfinite(loss):
            best = Best(parameters, loss)
    if earlier is None:
        return Position(0, trainer.start, [], [], best)
    return Position(
        len(earlier.records), trainer.start, list(earlier.records), earlier.scores, best
    )


def _warn_if_idle(end: Position, first: int) -> None:
    """Warn of steps that changed nothing, and of a validation that scored nothing."""
    earlier, own = end.records[:first], end.records[first : end.step]
    if _effective_rate(own) <= _ROUNDING * _effective_rate(earlier):
        warn(
            f"Every update after step {first} was zero, up to rounding. If the earlier call's "
            "schedule has run out, pass a new learning_rate or optimizer."
        )
    if end.scores and end.best is None:
        warn("No validation loss was finite, so result.best is the last model.", RuntimeWarning)


def _effective_rate(records: list[Row]) -> float:
    """Divide the size of the updates by that of the gradients. Without any, it is NaN."""
    gradients = sum(record["gradient_norm"] for record in records)
    updates = sum(record[UPDATE_NORM] for record in records)
    return updates / gradients if gradients else math.nan


def _result(
    trainer: Trainer[M],
    arguments: Arguments,
    defaults: Defaults,
    task: Task | Dataset,
    ending: Ending,
) -> FitResult[M]:
    end, stopped = ending
    if stopped == BY_CALLBACK:
        stopped = f"The callback stopped training after {end.step} steps."
    elif stopped:
        stopped = f"Training stopped early: {stopped} The model after {end.step} steps is kept."
        warn(stopped, RuntimeWarning)
    best = None if end.best is None else trainer.model(end.best.parameters)
    model = trainer.model(end.state)
    latest, optimizer_state, _ = trainer.as_trees(end.state)
    average = trainer.definition.averaging
    resume_state = ResumeState(
        arguments=arguments,
        default_optimizer=defaults.optimizer.name,
        validates_on_task=arguments.validation is task,
        optimizer_state=optimizer_state,
        averaged=None if average is None else Averaged(latest, average.since, fingerprint(model)),
        records=end.records[: end.step],
        scores=end.scores,
    )
    return FitResult(model, end.history, stopped, best, resume_state)
