"""The training loop."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, final

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray
from tqdm import tqdm

from mtt._checks import check_counts, check_positive, describe
from mtt.tasks import Dataset, Task
from mtt.tasks._example import Example
from mtt.training._outcome import BAD_EXAMPLE, Loss, check_call, is_valid, mean_loss, refusal, run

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
    update = optax.with_extra_args_support(_optimizer(optimizer, learning_rate, steps))
    graph, parameters, constants = nnx.split(model, nnx.Param, ...)
    data = task._take(task.train) if isinstance(task, Dataset) else None

    # The state crosses `jit` as a flat list: walking a module takes longer than a small step.
    start, structure = jax.tree.flatten((parameters, update.init(parameters)))
    start = [jnp.array(leaf, jnp.result_type(leaf)) for leaf in start]  # weak types would recompile

    def draw(data: Example | None, key: PRNGKeyArray, index: int) -> tuple[Example, PRNGKeyArray]:
        keys = jax.random.split(jax.random.fold_in(key, index), (2, batch_size))
        return jax.vmap(lambda key: _draw(task, data, key))(keys[0]), keys[1]

    @jax.jit
    def step(state: list[Array], data: Example | None, key: PRNGKeyArray, index: int) -> Any:
        parameters, moments = jax.tree.unflatten(structure, state)
        batch, keys = draw(data, key, index)

        def objective(parameters: Any) -> tuple[Array, Any]:
            def one(example: Example, key: PRNGKeyArray) -> tuple[Array, Array]:
                outcome = run(nnx.merge(graph, parameters, constants), example, key)
                return mean_loss(outcome, loss), is_valid(example, outcome)

            losses, valid = jax.vmap(one)(batch, keys)
            return losses.mean(), (valid.all(), jnp.isfinite(losses).argmin())

        (value, (valid, suspect)), grad = jax.value_and_grad(objective, has_aux=True)(parameters)
        changes, moments = update.update(
            grad, moments, parameters, value=value, grad=grad, value_fn=lambda p: objective(p)[0]
        )
        state = jax.tree.leaves((optax.apply_updates(parameters, changes), moments))
        return state, jnp.stack([value, optax.tree.norm(grad), valid, suspect])

    def refused(index: int, row: int) -> str | None:
        return refusal(model, jax.tree.map(lambda x: x[row], draw(data, key, index)[0]))

    end, records, stopped = _loop(
        lambda state, i: step(state, data, key, i), refused, start, steps, progress
    )
    losses, norms = np.reshape(records, (-1, 2)).T
    if stopped:
        stopped = f"Training stopped early: {stopped} The model after {len(losses)} steps is kept."
        warnings.warn(stopped, RuntimeWarning, stacklevel=2)
    trained = nnx.merge(graph, jax.tree.unflatten(structure, end)[0], constants, copy=True)
    return FitResult(trained, {"loss": losses, "gradient_norm": norms}, stopped)


def _optimizer(given: Any, learning_rate: Any, steps: int) -> optax.GradientTransformation:
    if given is None:
        schedule: Any = 3e-3 if learning_rate is None else learning_rate
        if not callable(learning_rate):
            check_positive(learning_rate=schedule)
            peak, warmup = schedule, steps // 10
            schedule = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    if isinstance(given, optax.MultiSteps):
        given = given.gradient_transformation()
    if not isinstance(given, optax.GradientTransformation):
        raise ValueError(f"optimizer must be one such as optax.adam(1e-3), got {describe(given)}.")
    if learning_rate is not None:
        raise ValueError("learning_rate is for the default optimiser. Set the rate in your own.")
    return given


def _draw(task: Task | Dataset, data: Example | None, key: PRNGKeyArray) -> Example:
    if isinstance(task, Task):
        return task._draw(key)
    index = jax.random.randint(key, (), 0, len(task.train))
    return jax.tree.map(lambda array: array[index], data)


def _loop(
    step: Callable[[list[Array], int], Any],
    refused: Callable[[int, int], str | None],
    state: list[Array],
    steps: int,
    progress: bool,
) -> tuple[list[Array], list[tuple[float, float]], str | None]:
    """The last good state, the (loss, gradient norm) of its steps, and any reason to stop."""
    records: list[tuple[float, float]] = []
    good, stopped = (state, 0), None  # one name, so that Ctrl-C cannot part a state from its count
    with tqdm(total=steps, unit="step", disable=not progress) as bar:
        try:
            # A state is good once its own loss is known to be finite. Hence the extra round.
            for index in range(steps + 1):
                following, figures = step(state, index)
                loss, norm, valid, suspect = np.asarray(figures, float)
                if math.isfinite(loss):
                    good = state, index
                elif valid and (cause := refused(index, int(suspect))):
                    if index == 0:  # no training is lost
                        raise ValueError(f"The model refuses an example. {cause}")
                    stopped = f"the model refuses an example at step {index}. {cause}"
                    break
                if stopped := _fault(index, loss, norm if index < steps else 0, bool(valid)):
                    break
                records.append((loss, norm))
                state = following
                if index < steps:
                    recent = [record[0] for record in records[-20:]]
                    bar.set_postfix_str(f"loss {sum(recent) / len(recent):.3g}", refresh=False)
                    bar.update()
        except KeyboardInterrupt:
            stopped = "it was interrupted."
    return good[0], records[: good[1]], stopped


def _fault(index: int, loss: float, norm: float, valid: bool) -> str | None:
    if not valid:
        return f"an example at step {index} {BAD_EXAMPLE}."
    if not math.isfinite(loss):
        return f"the loss is {loss} at step {index}. Lower the learning rate, or scale the data."
    if not math.isfinite(norm):
        return (
            f"the gradient's norm is {norm} at step {index}. Check the loss for roots or logs of 0."
        )
    return None
