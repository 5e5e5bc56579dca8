"""Guesses the units of a network's outputs, from the targets or else from the points."""

from collections.abc import Iterator

import numpy as np

from mtt.maps import Units
from mtt.measure import Measure
from mtt.training._input_units import NewNetwork
from mtt.training._moments import Columns, Rows, moments, usable
from mtt.training._samples import Sample, targets_of

Guess = tuple[Columns, Columns]  # a shift and a scale

_BESIDE = 3  # a target so many times smaller than its distance from the query is not a moved query
_SMALL_MOVE = 30  # the last guess for a flow is that atoms move so much less than they spread


def guesses_for(network: NewNetwork, samples: list[Sample]) -> Iterator[Guess]:
    """List what the output's units may be, with the likeliest first."""
    units = network.units
    has_targets = samples[0].targets is not None
    if has_targets and not _may_be_targets(units, samples):
        return
    if network.duration is None and not units.residual:
        yield from _like_targets(samples) if has_targets else _like_points(units)

    time = network.duration or 1  # a velocity is a displacement over this time
    moves = _like_displacements(units, samples) if has_targets else _like_any_move(units)
    for shift, scale in moves:
        yield shift / time, scale / abs(time)


def _may_be_targets(units: Units, samples: list[Sample]) -> bool:
    """Tell whether the network has an output for each target, and the targets are no classes."""
    targets = targets_of(samples)
    dim = targets[0].values.shape[1]
    if not (samples[0].has_whole_targets and dim == 1 < units.out_dim):
        return dim <= units.out_dim
    values = np.concatenate([rows.live().values for rows in targets])
    are_classes = ((values >= 0) & (values < units.out_dim)).all()
    return not are_classes


def _like_targets(samples: list[Sample]) -> Iterator[Guess]:
    """Guess that the output is the target."""
    yield _guess(*moments(targets_of(samples)))


def _like_points(units: Units) -> Iterator[Guess]:
    """With no targets, guess that the output is a point, as that of a denoiser is."""
    if units.out_dim == units.in_dim:
        yield np.asarray(units.points.shift[...], float), np.asarray(units.points.scale[...], float)


def _like_any_move(units: Units) -> Iterator[Guess]:
    """With no targets, guess that the output moves a point about as far as the points spread."""
    for shift, scale in _like_points(units):
        yield 0 * shift, scale


def _like_displacements(units: Units, samples: list[Sample]) -> Iterator[Guess]:
    """Guess that the output is what moves a query to its target."""
    first = samples[0]
    mean, spread = moments(targets_of(samples))
    if not len(mean) == first.queries.values.shape[1] == units.out_dim:
        return
    if isinstance(first.examples.y, Measure):
        # No atom has a partner, so any may have to cross either measure.
        start, start_spread = moments([sample.atoms for sample in samples])
        yield from _with_and_without_shift(mean - start, np.maximum(spread, start_spread))
        yield 0 * mean, usable(start_spread, start) / _SMALL_MOVE
    elif first.examples.per_query:
        move, move_spread = moments(list(map(_displacements, samples, targets_of(samples))))
        distance = np.hypot.reduce([*move, *move_spread])
        if units.residual or distance < _BESIDE * np.hypot.reduce([*mean, *spread]):
            yield from _with_and_without_shift(move, move_spread)


def _with_and_without_shift(mean: Columns, spread: Columns) -> Iterator[Guess]:
    """Guess a displacement's own units, and then only its size, as for a step of unknown length."""
    yield _guess(mean, spread)
    yield _guess(0 * mean, np.hypot(mean, spread))


def _guess(mean: Columns, spread: Columns) -> Guess:
    """Give a constant column the least scale of the others, so that its errors drown none."""
    if not spread.any():
        return mean, usable(spread, mean)
    return mean, np.where(spread > 0, spread, spread[spread > 0].min())


def _displacements(sample: Sample, targets: Rows) -> Rows:
    with np.errstate(invalid="ignore"):  # padding may be infinite
        return targets._replace(values=targets.values - sample.queries.values)
