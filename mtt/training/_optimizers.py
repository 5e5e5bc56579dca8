"""The optimisers that have names, and the checks on any other."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike

from mtt._util import check_positive, describe
from mtt.models import FitDefaults, OptimizerName
from mtt.training._soap import soap

Rate = float | optax.Schedule | None
Optimizer = optax.GradientTransformation


def _cosine(progress: Array) -> Array:
    return (1 + jnp.cos(jnp.pi * progress)) / 2


def _linear(progress: Array) -> Array:
    return 1 - progress


def _clipped_adamw(learning_rate: optax.Schedule) -> Optimizer:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate))


class _Named(NamedTuple):
    rule: Callable[[optax.Schedule], Optimizer]
    peak: float
    warmup: int  # it takes one in so many steps
    decay: Callable[[Array], Array]


_NAMED: dict[OptimizerName, _Named] = {
    "adamw": _Named(_clipped_adamw, 3e-3, 10, _cosine),
    "soap": _Named(soap, 1e-2, 20, _linear),
}


def optimizer_of(
    given: object,
    learning_rate: Rate,
    defaults: FitDefaults,
    first: int,
    steps: int,
    fine_tuning_rate: float | None = None,
) -> Optimizer:
    """The user's optimiser, or else a named one for `steps` steps after the `first`."""
    if isinstance(given, str) and given != defaults.optimizer:
        defaults = dataclasses.replace(defaults, optimizer=given, learning_rate=None)
    if given is None or isinstance(given, str):
        named = _NAMED[defaults.optimizer]
        if learning_rate is None:
            learning_rate = min(defaults.learning_rate or named.peak, fine_tuning_rate or math.inf)
        return _scheduled(named, learning_rate, first, steps)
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
    return given


def _scheduled(
    named: _Named, learning_rate: float | optax.Schedule, first: int, steps: int
) -> Optimizer:
    if not callable(learning_rate):
        check_positive(learning_rate=learning_rate)
        return _with_own_schedule(named, float(learning_rate), first, int(steps))
    return named.rule(learning_rate)


@functools.lru_cache(maxsize=32)  # the same object again, so that two fits can share a program
def _with_own_schedule(named: _Named, peak: float, first: int, steps: int) -> Optimizer:
    # Arrays, where numbers would be written into the program, and each rate would need its own.
    peaks = np.array([peak])
    counts = np.array([first, steps // named.warmup, steps])

    def schedule(count: ArrayLike) -> Array:
        start, warmup, length = jnp.asarray(counts)
        step = jnp.maximum(count - start, 0)
        progress = jnp.clip((step - warmup) / (length - warmup), 0, 1)
        share = jnp.where(step < warmup, (step + 1) / (warmup + 1), named.decay(progress))
        return (jnp.asarray(peaks)[0] * share).astype(jnp.float32)

    return named.rule(schedule)


def some_rates(learning_rate: Rate, steps: int) -> list[str]:
    """The rate at some steps, to fewer digits than machines differ in."""
    if callable(learning_rate):
        rates = [learning_rate(steps * i // 16) for i in range(16)]
    else:
        rates = [learning_rate or 0]
    return [f"{float(rate):.4g}" for rate in rates]  # pyright: ignore[reportArgumentType]
