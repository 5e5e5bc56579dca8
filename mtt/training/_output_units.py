"""Sets the units of a network's outputs, from the targets, if the objective confirms them.

The output may stand for the target, for a displacement towards it, or for something else, such as
a logit or a log-rate. So each guess is tried on the objective, and kept only if the loss is least
near it.
"""

from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

from mtt.maps import Units
from mtt.measure import Measure
from mtt.tasks import Example
from mtt.training._moments import Columns, Rows, moments, usable

Guess = tuple[Columns, Columns]  # a shift and a scale

_NEAR, _FAR = 4, 8  # in scales; between these two shifts of the output, the loss must rise
_BESIDE = 3  # targets that are this much smaller than their displacements are no moved queries
_SMALL_MOVE = 30  # the last guess for a flow is that atoms move so much less than they spread
_ROUNDING = 1e-3  # a smaller relative rise may come from rounding alone


def set_output_units(units: Units, examples: list[Example], loss: Callable[[], float]) -> None:
    """Keep the first guess that the loss confirms, or else the units as they are.

    Args:
        units: Those of the model's last network.
        examples: Some training examples.
        loss: Computes the model's mean loss on those examples, with the units as they then are.
    """
    old_shift = np.asarray(units.outputs.shift[...], float)
    old_scale = np.asarray(units.outputs.scale[...], float)
    columns = np.arange(len(old_shift))
    # A displacement in standardised coordinates is scaled for each measure already.
    first = units.standardized if units.residual else 0

    def loss_at(guess: Guess, offset: float) -> float:
        shift, scale = (np.pad(part, (0, len(columns) - len(part))) for part in guess)
        is_guessed = (first <= columns) & (scale > 0)
        units.outputs.set(
            np.where(is_guessed, shift + offset * scale, old_shift),
            np.where(is_guessed, scale, old_scale),
        )
        return loss()

    old = old_shift, old_scale
    for guess in _guesses(units, examples):
        near = np.array([loss_at(guess, -_NEAR), loss_at(guess, _NEAR)])
        far = np.array([loss_at(guess, -_FAR), loss_at(guess, _FAR)])
        with np.errstate(invalid="ignore"):  # a loss may be infinite, and NaN confirms nothing
            rises = far - near
            before = loss_at(old, 0)
            is_worse = loss_at(guess, 0) - before > min(rises.min(), abs(before))
        if (rises > _ROUNDING * np.abs(near)).all() and not is_worse:
            return
    units.outputs.set(*old)


def _guesses(units: Units, examples: list[Example]) -> Iterator[Guess]:
    """List what the output's units may be, with the likeliest first."""
    targets = [rows for rows in map(_target_of, examples) if rows is not None]
    if not targets:
        return
    dim = targets[0].values.shape[1]
    out_dim = units.out_dim
    y = examples[0].y
    may_be_classes = not isinstance(y, Measure) and not jnp.issubdtype(y.dtype, jnp.floating)
    # Further outputs, such as those for error bars, keep their units.
    if dim > out_dim or (dim < out_dim and may_be_classes):
        return

    mean, spread = moments(targets)
    if not units.residual:
        yield mean, usable(spread, mean)

    target_size = np.hypot.reduce([*mean, *spread])
    if dim != examples[0].queries.dim or dim != out_dim:
        return
    if isinstance(y, Measure):  # no atom has a partner, so any may have to cross either measure
        start, start_spread = moments([Rows.of(example.mu) for example in examples])
        yield from _velocities(mean - start, np.maximum(spread, start_spread))
        yield 0 * mean, usable(start_spread, start) / _SMALL_MOVE
    elif examples[0].per_query:
        mean, spread = moments(list(map(_displacement, examples, targets)))
        is_beside_queries = np.hypot.reduce([*mean, *spread]) < _BESIDE * target_size
        if units.residual or is_beside_queries:
            yield from _velocities(mean, spread)


def _velocities(mean: Columns, spread: Columns) -> Iterator[Guess]:
    """Guess the units of a displacement, and then those of a velocity over an unknown time."""
    yield mean, usable(spread, mean)
    yield 0 * mean, usable(np.hypot(mean, spread), mean)


def _target_of(example: Example) -> Rows | None:
    """Return the target as rows of numbers, if it is a measure or an array of them."""
    y = example.y
    if isinstance(y, Measure):
        return None if y.batch_shape else Rows.of(y)
    kinds = jnp.floating, jnp.integer, jnp.bool_
    if not hasattr(y, "dtype") or not any(jnp.issubdtype(y.dtype, kind) for kind in kinds):
        return None
    if not example.per_query:
        return Rows.one(y) if y.size else None
    weights = Rows.of(example.queries).weights
    if y.shape[:1] != weights.shape or not y.size:
        return None
    return Rows(np.asarray(y, float).reshape(len(weights), -1), weights)


def _displacement(example: Example, target: Rows) -> Rows:
    with np.errstate(invalid="ignore"):  # padding may be infinite
        return target._replace(values=target.values - Rows.of(example.queries).values)
