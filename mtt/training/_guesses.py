"""Guesses the units of a network's outputs, from the targets or else from the points."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from mtt.measure import Geometry, Measure
from mtt.training._input_units import NewNetwork
from mtt.training._moments import Columns, Rows, moments, usable
from mtt.training._samples import Sample, targets_of

Guess = tuple[Columns, Columns]  # a shift and a scale

_BESIDE = 3  # a target so many times smaller than its distance from the query is not a moved query
_SMALL_MOVE = 30  # the last guess for a flow is that atoms move so much less than they spread


def guesses_for(network: NewNetwork, samples: list[Sample]) -> Iterator[Guess]:
    """List what the output's units may be, with the likeliest first."""
    has_targets = samples[0].targets is not None
    if has_targets and not _may_be_targets(network, samples):
        return
    if network.duration is None and not network.units.residual:
        yield from _like_targets(samples) if has_targets else _like_points(network)

    time = network.duration or 1  # a velocity is a displacement over this time
    moves = _like_displacements(network, samples) if has_targets else _like_any_move(network)
    for shift, scale in moves:
        yield shift / time, scale / abs(time)


def _may_be_targets(network: NewNetwork, samples: list[Sample]) -> bool:
    """Tell whether the network has an output for each target, and the targets are no classes."""
    targets = targets_of(samples)
    dim = _moved(network, targets[0].values.shape[1])
    if not (samples[0].has_whole_targets and dim == 1 < network.out_dim):
        return dim <= network.out_dim
    values = np.concatenate([rows.live().values for rows in targets])
    are_classes = ((values >= 0) & (values < network.out_dim)).all()
    return not are_classes


def _moved(network: NewNetwork, dim: int) -> int:
    """Count those of a target's columns that the network can change, which are all but features."""
    space = network.geometry.place_dim(network.in_dim)
    return space if dim == network.in_dim else dim


def _like_targets(samples: list[Sample]) -> Iterator[Guess]:
    """Guess that the output is the target."""
    yield _guess(*moments(targets_of(samples)))


def _like_points(network: NewNetwork) -> Iterator[Guess]:
    """With no targets, guess that the output is a point, as that of a denoiser is."""
    count = _moved(network, network.in_dim)
    if network.out_dim in (count, network.in_dim):
        shift, scale = network.units.points.of_columns(network.in_dim)
        yield np.asarray(shift, float)[:count], np.asarray(scale, float)[:count]


def _like_any_move(network: NewNetwork) -> Iterator[Guess]:
    """With no targets, guess that the output moves a point about as far as the points spread."""
    for shift, scale in _like_points(network):
        yield 0 * shift, scale


def _like_displacements(network: NewNetwork, samples: list[Sample]) -> Iterator[Guess]:
    """Guess that the output is what moves a query to its target."""
    first = samples[0]
    mean, spread = moments(targets_of(samples))
    count = _moved(network, len(mean))
    widths = first.queries.values.shape[1], network.out_dim
    if any(_moved(network, width) != count for width in widths):
        return
    mean, spread = mean[:count], spread[:count]
    if isinstance(first.target, Measure):
        # No atom has a partner, so any may have to cross either measure.
        start, start_spread = (x[:count] for x in moments([sample.atoms for sample in samples]))
        if network.geometry.is_curved:  # where a difference of means is no displacement
            mean = start
        yield from _with_and_without_shift(mean - start, np.maximum(spread, start_spread))
        yield 0 * mean, usable(start_spread, start) / _SMALL_MOVE
    elif first.examples.per_query:
        move, move_spread = moments(
            [_displacements(network.geometry, count, sample) for sample in samples]
        )
        distance = np.hypot.reduce([*move, *move_spread])
        if network.units.residual or distance < _BESIDE * np.hypot.reduce([*mean, *spread]):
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


def _displacements(geometry: Geometry, count: int, sample: Sample) -> Rows:
    """Return what takes the first `count` columns of each query to those of its target."""
    assert sample.targets is not None
    values, weights = sample.targets
    with np.errstate(invalid="ignore"):  # padding may be infinite
        steps = values[:, :count] - sample.queries.values[:, :count]
    if geometry.period is not None:
        steps = np.asarray(geometry.displacement(jnp.zeros(count), jnp.asarray(steps)), float)
    return Rows(steps, weights)
