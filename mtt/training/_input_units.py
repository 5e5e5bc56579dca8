"""Sets the units of a network's inputs, from what it receives while the objective runs."""

import numpy as np
from flax import nnx

from mtt.maps import Units
from mtt.tasks import Example
from mtt.training._moments import Rows, moments, usable
from mtt.training._objectives import Objective
from mtt.training._watching import Call, Inputs, Seen, units_of, watch_first

_TAIL = 0.005  # the mass at each end that is clipped, so that a stray value decides no scale
_HALF_WIDTH = 3**0.5  # in standard deviations; a uniform column then spans [−1, 1]


def new_networks(model: nnx.Module) -> list[nnx.Module]:
    """List the parts of a model whose units have not been set."""
    parts = [part for _, part in nnx.iter_modules(model)]
    networks = [part for part in parts if isinstance(getattr(part, "units", None), Units)]
    return [network for network in networks if not np.asarray(units_of(network).is_set[...])]


def set_input_units(model: nnx.Module, objective: Objective, calls: list[Call]) -> list[Units]:
    """Set and freeze the units of each new network, in the order in which they are called.

    Returns:
        The units of those that the objective reached, in that order.
    """
    reached = []
    while networks := new_networks(model):
        first, seen = watch_first(networks, model, objective, calls)
        if first is None:
            break
        units = units_of(first)
        if seen:
            _adapt_to_points(units, seen)
            _adapt_to_covariates(units, seen)
            reached.append(units)
        units.freeze()
    for network in networks:
        units_of(network).freeze()
    return reached


def _adapt_to_points(units: Units, seen: Seen) -> None:
    """Centre each column of the points, and scale it to about [−1, 1]."""
    mean, spread = moments([rows for pair in seen for rows in _points(*pair)], _TAIL)
    if units.space:
        shared = np.hypot.reduce(spread[: units.space]) / units.space**0.5
        spread[: units.space] = shared or np.abs(mean[: units.space]).max()
    scale = usable(_HALF_WIDTH * spread, mean)
    mean[: units.standardized] = 0
    scale[: units.standardized] = 1
    units.points.set(mean, scale)
    if units.residual:  # until the targets say better, a point moves about as far as they spread
        units.outputs.set(np.zeros_like(scale), scale)


def _adapt_to_covariates(units: Units, seen: Seen) -> None:
    """Do the same for each covariate."""
    vectors = [Rows.each(inputs.covariates) for inputs, _ in seen if inputs.covariates is not None]
    if not vectors or units.covariates is None:
        return
    mean, spread = moments(vectors, _TAIL)
    # One that seems constant may be the first of a series, such as a loop's times: magnify none.
    units.covariates.set(mean, usable(_HALF_WIDTH * spread, np.maximum(np.abs(mean), 1)))


def _points(inputs: Inputs, example: Example) -> list[Rows]:
    """List a network's atoms, and the example's queries if its atoms came through unchanged."""
    atoms, own_atoms = Rows.of(inputs.mu), Rows.of(example.mu)
    live = own_atoms.weights > 0
    same_shape = atoms.values.shape == own_atoms.values.shape
    if not (same_shape and np.array_equal(atoms.values[live], own_atoms.values[live])):
        return [atoms]
    queries = Rows.of(example.queries)
    return [atoms, queries] if queries.values.shape[1] == inputs.mu.dim else [atoms]
