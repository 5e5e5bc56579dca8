"""Sets the units of a network's inputs, from what it receives while the objective runs."""

from typing import NamedTuple

import numpy as np
from flax import nnx

from mtt.evaluation import geometry_of
from mtt.maps import Flow, Reweighting, Split, Units, parts_of
from mtt.measure import Geometry
from mtt.training._moments import Columns, Rows, moments, usable
from mtt.training._objectives import Objective
from mtt.training._samples import Sample, duration_of, targets_of
from mtt.training._watching import Inputs, Seen, units_of, watch_first

_HALF_WIDTH = 3**0.5  # in standard deviations; a uniform column then spans [−1, 1]


class NewNetwork(NamedTuple):
    """A network whose units `fit` has set."""

    units: Units
    duration: float | None  # of the flow whose field it is in, if there is one
    geometry: Geometry  # of the points that it moves, as a field or by a residual
    in_dim: int

    @property
    def out_dim(self) -> int:
        """The number of columns in its output."""
        return self.units.output_columns(self.in_dim)


def new_networks(model: nnx.Module) -> list[nnx.Module]:
    """List the parts of a model whose units have not been set."""
    parts = [part for _, part in nnx.iter_modules(model)]
    networks = [part for part in parts if isinstance(getattr(part, "units", None), Units)]
    return [network for network in networks if not np.asarray(units_of(network).is_set[...])]


def set_input_units(
    model: nnx.Module, objective: Objective, samples: list[Sample]
) -> list[NewNetwork]:
    """Set and freeze the units of each new network, in the order in which they are called.

    Returns:
        Those that the objective reached, in that order, and whose outputs still need units.
    """
    reached = []
    while networks := new_networks(model):
        first, seen = watch_first(networks, model, objective, samples)
        if first is None:
            break
        if seen:
            flow = _flow_around(first, model)
            duration = None if flow is None else duration_of(flow, samples)
            dim = seen[0][0].mu.dim
            network = NewNetwork(units_of(first), duration, geometry_of(flow or first, dim), dim)
            _adapt_to_points(network, seen)
            _adapt_to_covariates(network.units, seen)
            if not _set_for_weights(network, first, model):
                reached.append(network)
        units_of(first).freeze()
    for unreached in networks:
        units_of(unreached).freeze()
    return reached


def _flow_around(network: nnx.Module, model: nnx.Module) -> Flow | None:
    """Return the flow that holds this network, if one does."""
    for flow in parts_of(model):
        if isinstance(flow, Flow) and _holds(flow, network):
            return flow
    return None


def _holds(model: object, network: nnx.Module) -> bool:
    return any(part is network for part in parts_of(model))


def _set_for_weights(network: NewNetwork, module: nnx.Module, model: nnx.Module) -> bool:
    """Set the output units of a network that decides weights, and tell whether it is one.

    No target tells those. A logit has no unit, a rate is per time, and an offset is like a point.
    """
    count = network.out_dim
    for part in parts_of(model):
        if isinstance(part, Reweighting) and _holds(part, module):
            scale = np.ones(count)
        elif isinstance(part, Flow) and _holds(part.growth, module):
            scale = np.full(count, 1 / abs(network.duration or 1) if count == 1 else 1.0)
        elif isinstance(part, Split) and _holds(part, module):
            space = part.input_geometry().place_dim(network.in_dim)
            lengths = np.asarray(network.units.points.of_columns(network.in_dim)[1])[:space]
            scale = np.r_[np.tile(lengths, part.parts), np.ones(part.parts)]
        else:
            continue
        if len(scale) == count:
            network.units.outputs.set(np.zeros(count), scale)
        return True
    return False


def _adapt_to_points(network: NewNetwork, seen: Seen) -> None:
    """Centre each column of the points, and scale its bulk to about [−1, 1]."""
    units = network.units
    points = [rows for inputs, sample in seen for rows in _points(inputs, sample)]
    mean, spread = moments(points, robust=True)
    if network.duration is not None:
        spread = np.where(spread > 0, spread, _travel(mean, seen))
    mean, spread = units.points.allowed(mean, spread)
    if units.space:
        shared = np.hypot.reduce(spread[: units.space]) / units.space**0.5
        spread[: units.space] = shared or np.abs(mean[: units.space]).max()
    scale = usable(_HALF_WIDTH * spread, mean)
    _expect(units, points, mean, scale, skipped=units.standardized)
    mean[: units.standardized] = 0
    scale[: units.standardized] = 1
    units.points.set(mean, scale)
    # Until the targets say better, a point moves about as far as the points spread. They may never
    # say so in a curved space, where no loss keeps rising with the length of a move.
    if units.residual or (network.geometry.is_curved and network.out_dim <= len(scale)):
        move = scale[: network.out_dim] / abs(network.duration or 1)
        units.outputs.set(np.zeros_like(move), move)


def _adapt_to_covariates(units: Units, seen: Seen) -> None:
    """Do the same for each covariate."""
    vectors = [Rows.each(inputs.covariates) for inputs, _ in seen if inputs.covariates is not None]
    if not vectors or units.covariates is None:
        return
    mean, spread = moments(vectors, robust=True)
    # One that seems constant may be the first of a series, such as a loop's times: magnify none.
    scale = usable(_HALF_WIDTH * spread, np.maximum(np.abs(mean), 1))
    _expect(units, vectors, mean, scale)
    units.covariates.set(mean, scale)


def _expect(
    units: Units, batches: list[Rows], shift: Columns, scale: Columns, skipped: int = 0
) -> None:
    """Show the units each input as the network will see it, without the first `skipped` columns."""
    for rows in batches:
        z = (rows.live().values - shift) / scale
        units.expect(z[:, skipped:])


def _points(inputs: Inputs, sample: Sample) -> list[Rows]:
    """List a network's atoms, and the examples' queries if their atoms came through unchanged."""
    atoms = Rows.of(inputs.mu)
    is_unchanged = np.array_equal(atoms.live().values, sample.atoms.live().values)
    if is_unchanged and sample.queries.values.shape[1] == inputs.mu.dim:
        return [atoms, sample.queries]
    return [atoms]


def _travel(start: Columns, seen: Seen) -> Columns:
    """Estimate how far a flow takes each column from a constant start, as of particles at rest."""
    targets = targets_of([sample for _, sample in seen])
    if not targets or targets[0].values.shape[1] != len(start):
        return np.zeros_like(start)
    mean, spread = moments(targets, robust=True)
    return np.where(spread > 0, np.hypot(mean - start, spread), 0)
