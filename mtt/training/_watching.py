"""Finds out what a network receives while the objective runs.

The inputs are watched and not read off the examples, since other layers or the objective may
change them on their way to the network.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import belongs_to, current_trace, reusing_jit, send_to_host
from mtt.maps import Units
from mtt.measure import Measure
from mtt.tasks import Example
from mtt.training._objectives import Objective, value_of
from mtt.training._samples import Sample
from mtt.transport import watched

Covariates = Float[Array, "*batch covariates"] | None


class Inputs(NamedTuple):
    """What a network received for a batch of examples. A user's `vmap` adds another axis."""

    mu: Measure
    covariates: Covariates


Seen = list[tuple[Inputs, Sample]]


def units_of(network: nnx.Module) -> Units:
    """Return the units that a network holds."""
    return vars(network)["units"]


def watch_first(
    networks: list[nnx.Module], model: nnx.Module, objective: Objective, samples: list[Sample]
) -> tuple[nnx.Module | None, Seen]:
    """Find which of the model's networks the objective calls first, and what that one receives."""
    first = None

    @reusing_jit
    def run(model: nnx.Module, examples: Example, keys: PRNGKeyArray) -> Inputs | None:
        program = current_trace()

        @watched
        def until_reached(example: Example, key: PRNGKeyArray) -> Inputs | None:
            nonlocal first
            try:
                value_of(objective, model, example, key)
            except _Reached as reached:
                first, inputs = reached.args
                return inputs if belongs_to(inputs, program, current_trace()) else None
            return None

        inputs, _ = jax.vmap(until_reached)(examples, keys)
        return inputs

    with contextlib.ExitStack() as stack:
        for network in networks:
            stack.enter_context(_watching(network, functools.partial(_stop, network)))
        seen = [(run(model, sample.examples, sample.keys), sample) for sample in samples]
    if first is not None and seen[0][0] is None:
        return first, _watch_by_callback(first, model, objective, samples)
    return first, [(inputs, sample) for inputs, sample in seen if inputs is not None]


def _watch_by_callback(
    network: nnx.Module, model: nnx.Module, objective: Objective, samples: list[Sample]
) -> Seen:
    """Watch a network inside a user's loop, `vmap`, `grad` or `checkpoint`.

    No value can be returned from there. A callback always works, but compiles in each `fit`.
    """
    places = itertools.count()
    received: dict[int, Inputs] = {}  # the first from each place where the network is called

    def receive(place: int, inputs: Inputs) -> None:
        received.setdefault(place, inputs)

    def report(inputs: Inputs) -> None:
        send_to_host(functools.partial(receive, next(places)), inputs)

    @jax.jit
    def run(model: nnx.Module, examples: Example, keys: PRNGKeyArray) -> None:
        jax.vmap(watched(functools.partial(value_of, objective, model)))(examples, keys)

    seen = []
    with _watching(network, report):
        for sample in samples:
            run(model, sample.examples, sample.keys)
            jax.effects_barrier()
            if received:  # a branch may skip the network
                seen.append((received[min(received)], sample))
            received.clear()
    return seen


class _Reached(Exception):
    """Ends the objective at a network. Its arguments are that network and its `Inputs`."""


def _stop(network: nnx.Module, inputs: Inputs) -> None:
    raise _Reached(network, inputs)


class _Watcher(Units):
    """Stands in for a network's units, and reports what the network receives."""

    condition = None  # a map is compiled as a whole only if every `condition` in it is compiled

    def __init__(self, units: Units, report: Callable[[Inputs], None]) -> None:
        for name, value in vars(units).items():
            if not name.startswith("_pytree"):
                setattr(self, name, value)
        self.report = report

    def context(self, mu: Measure, c: Covariates = None) -> tuple[Measure, Covariates]:
        self.report(Inputs(mu, c))
        return super().context(mu, c)


@contextlib.contextmanager
def _watching(network: nnx.Module, report: Callable[[Inputs], None]) -> Iterator[None]:
    """Have a network report its inputs, for the length of a `with` block."""
    units = units_of(network)
    vars(network)["units"] = _Watcher(units, report)
    try:
        yield
    finally:
        vars(network)["units"] = units
