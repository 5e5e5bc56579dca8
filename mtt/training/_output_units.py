"""Sets the units of a network's outputs, from the targets, if the objective confirms them.

The output may stand for the target, for a displacement towards it, or for something else, such as
a logit or a log-rate. So each guess is tried on the objective, and kept only if the loss is least
near it.
"""

import itertools
from collections.abc import Callable, Iterator

import jax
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
_ALIKE = 0.05  # two rises of the loss count as alike down to this ratio
_ROUNDING = 1e-3  # a smaller relative rise may come from rounding alone


def set_output_units(
    networks: list[Units], examples: list[Example], loss: Callable[[], float]
) -> None:
    """Give the last network the first guess that the loss confirms, if there is one.

    Each guess is also tried on all the networks that are like it, as in an ensemble.

    Args:
        networks: The units of the model's new networks, in the order in which it calls them.
        examples: Some training examples.
        loss: Computes the model's mean loss on those examples, with the units as they then are.
    """
    last = networks[-1]
    alike = [x for x in networks if (x.out_dim, x.residual) == (last.out_dim, last.residual)]
    groups = [[last], alike] if len(alike) > 1 else [[last]]
    guesses = list(_guesses(last, examples))
    if not guesses:
        return
    old_loss = loss()
    for guess, group in itertools.product(guesses, groups):
        trial = _Trial(group, loss, old_loss)
        if trial.keeps_for_all_columns(guess) or trial.keeps(guess):
            return
        trial.undo()


class _Trial:
    """Tries a guess on the output units of some networks."""

    def __init__(self, group: list[Units], loss: Callable[[], float], old_loss: float) -> None:
        self._group = group
        self._loss = loss
        self._old = [jax.device_get((x.outputs.shift[...], x.outputs.scale[...])) for x in group]
        self._old_loss = old_loss

    def keeps(self, guess: Guess) -> bool:
        """Set the guess on the leading columns, and tell whether the loss confirms it."""
        rise = self._rise(guess)
        if not rise:
            return False
        worsening = self._loss_at(guess, 0) - self._old_loss
        return not worsening > min(rise, abs(self._old_loss))

    def keeps_for_all_columns(self, guess: Guess) -> bool:
        """Likewise, for several outputs for each column of the target, such as its quantiles.

        The further outputs must matter to the loss as the first do, which error bars do not.
        """
        shift, scale = guess
        copies, rest = divmod(self._group[0].out_dim, len(scale))
        if copies == 1 or rest:
            return False
        is_first = np.arange(copies * len(scale)) < len(scale)
        for spread_out in [np.tile] if len(scale) == 1 else [np.tile, np.repeat]:
            whole = spread_out(shift, copies), spread_out(scale, copies)
            rises = self._rise(whole, is_first), self._rise(whole, ~is_first) / (copies - 1)
            if min(rises) > _ALIKE * max(rises) and self.keeps(whole):
                return True
        return False

    def undo(self) -> None:
        """Restore the units from before the trial."""
        for units, old in zip(self._group, self._old, strict=True):
            units.outputs.set(*old)

    def _rise(self, guess: Guess, shifted: np.ndarray | bool = True) -> float:
        """Shift these columns away from the guess on both sides, and return the lesser rise.

        It is 0 unless the loss rises on both sides, so that its minimum lies between them.
        """
        near, far = (
            np.array([self._loss_at(guess, side * offset * shifted) for side in (-1, 1)])
            for offset in (_NEAR, _FAR)
        )
        with np.errstate(invalid="ignore"):  # a loss may be infinite, and NaN confirms nothing
            rises = far - near
        return rises.min() if (rises > _ROUNDING * np.abs(near)).all() else 0

    def _loss_at(self, guess: Guess, offset: np.ndarray | float) -> float:
        """Set the guess on the leading columns, shift it by so many scales, and return the loss."""
        shift, scale = guess
        shift = shift + offset * scale
        for units, (old_shift, old_scale) in zip(self._group, self._old, strict=True):
            # A displacement in standardised coordinates is scaled for each measure already.
            columns = slice(units.standardized if units.residual else 0, len(scale))
            new_shift, new_scale = old_shift.astype(float), old_scale.astype(float)
            new_shift[columns], new_scale[columns] = shift[columns], scale[columns]
            units.outputs.set(new_shift, new_scale)
        return self._loss()


def _guesses(units: Units, examples: list[Example]) -> Iterator[Guess]:
    """List what the output's units may be, with the likeliest first."""
    targets = [rows for rows in map(_target_of, examples) if rows is not None]
    if not targets:
        return
    dim = targets[0].values.shape[1]
    out_dim = units.out_dim
    y = examples[0].y
    is_whole = not isinstance(y, Measure) and not jnp.issubdtype(y.dtype, jnp.floating)
    if dim > out_dim or (is_whole and dim == 1 < out_dim and _are_labels(targets, out_dim)):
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


def _are_labels(targets: list[Rows], classes: int) -> bool:
    values = np.concatenate([rows.values[rows.weights > 0] for rows in targets])
    return bool(((values >= 0) & (values < classes)).all())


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
