"""Sets the units of a network's inputs, from what it receives while the objective runs.

The inputs are watched and not read off the examples, since other layers or the objective may
change them on their way to the network.
"""

from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._jax import current_trace, reusing_jit
from mtt._util import is_traced
from mtt.maps import Units
from mtt.measure import Measure
from mtt.tasks import Example
from mtt.training._moments import Rows, moments, usable
from mtt.training._objectives import Objective, value_of
from mtt.transport import watched

Calls = list[tuple[Example, PRNGKeyArray]]
Covariates = Float[Array, " covariates"] | None

_TAIL = 0.005  # the mass at each end that is clipped, so that a stray value decides no scale
_HALF_WIDTH = 3**0.5  # in standard deviations; a uniform column then spans [−1, 1]


class _Inputs(NamedTuple):
    """What a network received in one call."""

    network: ArrayLike  # its place among those that are watched
    mu: Measure
    covariates: Covariates


class _Reached(Exception):
    """Ends the objective at a network. Its arguments are the `_Inputs` and the current trace."""


class _Watcher(Units):
    """Stands in for a network's units, and reports what the network receives."""

    condition = None  # a map is compiled as a whole only if every `condition` in it is compiled

    def __init__(self, units: Units, network: int) -> None:
        for name, value in vars(units).items():
            if not name.startswith("_pytree"):
                setattr(self, name, value)
        self.network = network

    def context(self, mu: Measure, c: Covariates = None) -> tuple[Measure, Covariates]:
        raise _Reached(_Inputs(self.network, mu, c), current_trace())


def new_networks(model: nnx.Module) -> list[nnx.Module]:
    """List the parts of a model whose units have not been set."""
    parts = [part for _, part in nnx.iter_modules(model)]
    networks = [part for part in parts if isinstance(getattr(part, "units", None), Units)]
    return [network for network in networks if not np.asarray(_units_of(network).is_set[...])]


def set_input_units(model: nnx.Module, objective: Objective, calls: Calls) -> list[Units]:
    """Set and freeze the units of each new network, in the order in which they are called.

    Returns:
        The units of those that the objective reached, in that order.
    """
    reached = []
    while networks := new_networks(model):
        seen = _first_inputs(model, networks, objective, calls)
        if not seen:
            break
        first = int(np.asarray(seen[0].network))
        units = _units_of(networks[first])
        pairs = zip(seen, (example for example, _ in calls), strict=False)
        _adapt(units, [pair for pair in pairs if pair[0].network == first])
        units.freeze()
        reached.append(units)
    for network in networks:
        _units_of(network).freeze()
    return reached


def _units_of(network: nnx.Module) -> Units:
    return vars(network)["units"]


def _first_inputs(
    model: nnx.Module, networks: list[nnx.Module], objective: Objective, calls: Calls
) -> list[_Inputs]:
    """Run the objective on each example, as far as the first of these networks."""
    originals = list(map(_units_of, networks))
    for place, network in enumerate(networks):
        network.units = _Watcher(originals[place], place)  # pyright: ignore[reportAttributeAccessIssue]

    def until_reached(model: nnx.Module, example: Example, key: PRNGKeyArray) -> _Inputs | None:
        try:
            value_of(objective, model, example, key)
        except _Reached as reached:
            inputs, trace = reached.args
            return inputs if trace is current_trace() or not is_traced(inputs) else None
        return None

    # Inside a loop, such as a rollout, the inputs have values only if that loop runs in Python.
    run = reusing_jit(lambda model, *call: watched(until_reached)(model, *call)[0])
    if run(model, *calls[0]) is None:
        run = jax.disable_jit()(until_reached)
    seen = []
    for call in calls:
        inputs = run(model, *call)
        if inputs is None:
            break
        seen.append(inputs)

    for network, units in zip(networks, originals, strict=True):
        network.units = units  # pyright: ignore[reportAttributeAccessIssue]
    return seen


def _adapt(units: Units, seen: list[tuple[_Inputs, Example]]) -> None:
    """Centre each column of the points and the covariates, and scale it to about [−1, 1]."""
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

    covariates = [
        Rows.one(inputs.covariates) for inputs, _ in seen if inputs.covariates is not None
    ]
    if covariates and units.covariates is not None:
        mean, spread = moments(covariates, _TAIL)
        units.covariates.set(mean, usable(_HALF_WIDTH * spread, mean))


def _points(inputs: _Inputs, example: Example) -> list[Rows]:
    """List a network's atoms, and the example's queries if its atoms came through unchanged."""
    atoms, own_atoms = Rows.of(inputs.mu), Rows.of(example.mu)
    live = own_atoms.weights > 0
    same_shape = atoms.values.shape == own_atoms.values.shape
    if not (same_shape and np.array_equal(atoms.values[live], own_atoms.values[live])):
        return [atoms]
    queries = Rows.of(example.queries)
    return [atoms, queries] if queries.values.shape[1] == inputs.mu.dim else [atoms]
