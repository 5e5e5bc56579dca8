"""The optimisers that `fit` knows by name, and how it chooses one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from mtt._util import check_positive, describe, warn
from mtt.maps import FitDefaults, OptimizerName
from mtt.training._soap import soap

Rate = float | optax.Schedule | None
Optimizer = optax.GradientTransformation
# It is a pytree too. The numbers of a default schedule are its leaves, so that a compiled step
# takes them as arguments, and serves any rate and any number of steps.
OptimizerBuilder = Callable[[], Optimizer]


def norm(tree: PyTree) -> Float[Array, ""]:
    """Return the Euclidean norm of all the leaves, even if their squares would overflow."""
    entries, _ = ravel_pytree(tree)
    entries = jnp.abs(entries).astype(jnp.result_type(entries.real, jnp.float32))
    largest = entries.max()
    unit = jnp.where((largest > 0) & (largest < jnp.inf), largest, 1)
    return unit * jnp.linalg.norm(entries / unit)


class GradientUnit(NamedTuple):
    """The norm of the first gradient that was not zero, or 0 until there has been one."""

    norm: Float[Array, ""]


def _in_units_of_first_gradient() -> Optimizer:
    """Divide every gradient by the norm of the first.

    Adam's ε and a threshold for clipping are absolute numbers. After this step, they mean the same
    in whatever unit the loss has.
    """

    def init(params: optax.Params) -> GradientUnit:
        return GradientUnit(jax.device_put(np.float32(0)))

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, GradientUnit]:
        assert isinstance(state, GradientUnit)
        first = jnp.where(state.norm > 0, state.norm, norm(updates)).astype(jnp.float32)
        unit = jnp.where(first > 0, first, 1)
        return jax.tree.map(lambda g: (g / unit).astype(g.dtype), updates), GradientUnit(first)

    return Optimizer(init, update)


def _clipped_adamw(learning_rate: optax.Schedule) -> Optimizer:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate))


class _Named(NamedTuple):
    """An optimiser with its default schedule."""

    rule: Callable[[optax.Schedule], Optimizer]
    peak: float
    warmup: int  # one step in so many belongs to the warm-up
    decay: optax.Schedule  # from 1 to 0, as its argument goes from 0 to 1

    def with_schedule(self, schedule: optax.Schedule) -> Optimizer:
        """Build the optimiser."""
        return optax.chain(_in_units_of_first_gradient(), self.rule(schedule))

    def with_default_schedule(
        self, peak: Float[Array, ""], first: Int[Array, ""], steps: Int[Array, ""]
    ) -> Optimizer:
        """Build it for `steps` steps after the `first`, with a warm-up to `peak` and a decay."""

        def schedule(count: ArrayLike) -> Array:
            warmup = steps // self.warmup
            step = jnp.maximum(count - first, 0)
            warming = (step + 1) / (warmup + 1)
            decaying = jnp.asarray(self.decay((step - warmup) / (steps - warmup)))
            return (peak * jnp.where(step < warmup, warming, decaying)).astype(jnp.float32)

        return self.with_schedule(schedule)


_NAMED: dict[OptimizerName, _Named] = {
    "adamw": _Named(_clipped_adamw, 3e-3, 10, optax.cosine_decay_schedule(1.0, 1)),
    "soap": _Named(soap, 1e-2, 20, optax.linear_schedule(1.0, 0.0, 1)),
}


def stated_defaults(model: nnx.Module) -> FitDefaults:
    """Return the `fit_defaults` of the model, or else of its outermost part that has any."""
    for _, part in sorted(nnx.iter_modules(model), key=lambda entry: len(entry[0])):
        stated = getattr(part, "fit_defaults", None)
        if isinstance(stated, FitDefaults):
            return stated
        if stated is not None:
            warn(
                f"{type(part).__name__}.fit_defaults is {describe(stated)}, which fit ignores. "
                'Write it as in mtt.FitDefaults("soap").'
            )
    return FitDefaults()


def fine_tuning_rate_of(model: nnx.Module) -> float | None:
    """Return the least `fine_tuning_rate` of the model's parts. A pretrained part states one."""
    stated = (getattr(part, "fine_tuning_rate", None) for _, part in nnx.iter_modules(model))
    rates = [rate for rate in stated if rate is not None]
    for rate in rates:
        check_positive(fine_tuning_rate=rate)
    return min(rates, default=None)


class DefaultOptimizer(NamedTuple):
    """What `fit` takes for a model when its arguments leave the optimiser or the rate open."""

    name: OptimizerName
    rate: float | None  # the model's own choice for that optimiser
    highest_rate: float | None  # that any named optimiser may take by default

    @classmethod
    def of(cls, stated: FitDefaults, fine_tuning_rate: float | None) -> "DefaultOptimizer":
        """SOAP learns best from scratch. The rates for fine-tuning were chosen for AdamW."""
        usual = "soap" if fine_tuning_rate is None else "adamw"
        return cls(stated.optimizer or usual, stated.learning_rate, fine_tuning_rate)

    def peak_rate(self, name: OptimizerName) -> float:
        """Return the default peak learning rate of the optimiser with this name."""
        own = self.rate if name == self.name else None
        return min(own or _NAMED[name].peak, self.highest_rate or math.inf)


def optimizer_of(
    given: object, learning_rate: Rate, default: DefaultOptimizer, first: int, steps: int
) -> OptimizerBuilder:
    """Choose the user's optimiser, or a named one for `steps` steps after the `first`."""
    if given is None or isinstance(given, str):
        name = FitDefaults(given).optimizer or default.name  # pyright: ignore[reportArgumentType]
        if callable(learning_rate):
            return Partial(lambda: _NAMED[name].with_schedule(learning_rate))
        peak = default.peak_rate(name) if learning_rate is None else learning_rate
        check_positive(learning_rate=peak)
        numbers = jax.device_put((np.float32(peak), np.int32(first), np.int32(steps)))
        return Partial(_NAMED[name].with_default_schedule, *numbers)
    if isinstance(given, optax.MultiSteps):
        given = given.gradient_transformation()
    if not isinstance(given, Optimizer):
        raise ValueError(
            f'optimizer must be one such as optax.adam(1e-3), or "adamw" or "soap", '
            f"got {describe(given)}."
        )
    if learning_rate is not None:
        raise ValueError(
            "learning_rate is for the default optimiser, or a named one. Set the rate in your own."
        )
    return Partial(lambda: given)


def some_rates(learning_rate: Rate, steps: int) -> list[str]:
    """List the rate at some steps, rounded so that all machines agree on it."""
    if callable(learning_rate):
        rates = [learning_rate(steps * i // 16) for i in range(16)]
    else:
        rates = [learning_rate or 0]
    return [f"{float(rate):.4g}" for rate in rates]  # pyright: ignore[reportArgumentType]
