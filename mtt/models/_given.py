"""How a network takes a condition c, and `Given`, which is the network under that condition."""

import abc
from collections.abc import Mapping
from typing import final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from mtt._util import check_finite, describe, float_array
from mtt.maps import Conditioned, InContextMap, Points, Units, jit_with_parts, unwanted
from mtt.measure import Geometry, Measure

Covariates = Float[Array, " covariates"] | None


class Conditional(InContextMap):
    """The base class of networks, each of which is a map Λ(μ, x; c) whose c may be `None`."""

    covariates: int
    units: Units

    @jit_with_parts
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return f = Λ(μ, ·) and ν = f♯μ."""
        return self._condition(None, mu, key)

    def trajectory(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> list[Measure]:
        """Return the measure of the tokens after each block."""
        return self._trajectory(None, mu, key)

    def given(self, c: PyTree) -> InContextMap:
        """Return the in-context map Λ(μ, x; c). With covariates, c has shape (covariates,).

        Each mixer that defines `given` receives c too. Without covariates, c may be any pytree.
        """
        return Given(self, c)

    def takes_condition(self) -> bool:
        """Return whether the network has covariates."""
        return self.covariates > 0

    @abc.abstractmethod
    def _condition(self, c: PyTree, mu: Measure, key: PRNGKeyArray | None) -> Conditioned: ...

    @abc.abstractmethod
    def _trajectory(self, c: PyTree, mu: Measure, key: PRNGKeyArray | None) -> list[Measure]: ...


def with_covariates(network: Conditional, inputs: Points, c: Covariates) -> Points:
    """Append the covariates, which are in the network's units, to each row of its inputs."""
    if c is not None:
        c = network.units.tempered(c)
        return jnp.hstack([inputs, jnp.broadcast_to(c, (inputs.shape[0], len(c)))])
    if network.covariates:
        raise ValueError(
            f"This {type(network).__name__} has covariates={network.covariates}, and got no "
            f"condition. Call model.given(c) with c of shape ({network.covariates},). In a task "
            "or a data set, give each example its c as given=."
        )
    return inputs


@final
class Given(InContextMap):
    """What `network.given(c)` returns: the map Λ(μ, x; c). Training leaves c as it is."""

    def __init__(self, network: Conditional, c: PyTree) -> None:
        if not network.takes_condition():
            raise unwanted(network, c)
        if network.covariates:
            c = _checked_covariates(c, network.covariates)
        else:  # Python's own numbers would be saved in 64 bits, which JAX cannot load
            c = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, int | float) else x, c)
        self.network = network
        self.c = nnx.data(c)  # marked, as flax would take a tracer for a setting

    @jit_with_parts
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        return self.network._condition(self.c, mu, key)

    def trajectory(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> list[Measure]:
        return self.network._trajectory(self.c, mu, key)

    def given(self, c: PyTree) -> InContextMap:
        raise ValueError(
            f"This {type(self.network).__name__} has its condition already, and was given "
            f"{describe(c)} too. Use the model from before its given(c)."
        )

    def takes_condition(self) -> bool:
        return False

    def takes_query_features(self) -> bool:
        return self.network.takes_query_features()

    def input_geometry(self) -> Geometry:
        return self.network.input_geometry()

    def output_geometry(self) -> Geometry:
        return self.network.output_geometry()


def _checked_covariates(c: ArrayLike, count: int) -> Float[Array, " count"]:
    """Return the condition as a finite vector of this length, or refuse it."""
    needs = f"With covariates={count}, the condition must have shape ({count},)"
    if isinstance(c, Measure | Mapping) or c is None:
        raise ValueError(
            f"{needs}, got {describe(c)}. Make a vector of it, or write a model with its own "
            "given(c), which may take any pytree."
        )
    vector = jnp.atleast_1d(float_array(c, "The condition"))
    if vector.shape != (count,):
        raise ValueError(
            f"{needs}, got {jnp.shape(float_array(c, 'c'))}. Pass a class as "
            f"jax.nn.one_hot(label, {count}), and map over several conditions with jax.vmap."
        )
    check_finite(**{"The condition": vector})
    return vector
