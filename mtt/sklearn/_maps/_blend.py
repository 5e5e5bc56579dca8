"""Maps that are made of other maps."""

import functools
from collections.abc import Sequence
from typing import final

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mtt._jax import highest_precision
from mtt._util import numpy_for
from mtt.maps import (
    Chain,
    Conditioned,
    Function,
    InContextMap,
    Times,
    as_context,
    condition,
    fold,
    given_if_taken,
    query_function,
)
from mtt.measure import Measure
from mtt.sklearn._maps._regression import LEAST_DEVIATION
from mtt.sklearn._maps._summaries import Weights
from mtt.sklearn._maps._warp import Numbers, Points


@final
class Blend(InContextMap):
    """The map Γ(μ, x) = bias + Σⱼ weightsⱼ Γⱼ(μ, x), with a weight for each column of the output.

    Args:
        members: The maps Γⱼ.
        weights: A row for each member.
        bias: The constant.
        used: The indices of the members whose weights are not all zero. No other one is computed.
        keeps_spread: Whether the outputs are new places of the atoms, to be `spread_out`.
    """

    def __init__(
        self,
        members: Sequence[InContextMap],
        weights: Float[Numbers, "members #k"],
        bias: Float[Numbers, " #k"],
        used: Sequence[int],
        keeps_spread: bool = False,
    ) -> None:
        self.members = nnx.List(members)
        # These are marked, as under `jit` flax would take the tracers of `given` for settings.
        self.weights = nnx.data(weights)
        self.bias = nnx.data(bias)
        self.used = tuple(used)
        self.keeps_spread = keeps_spread and len(used) > 1

    @classmethod
    def of(
        cls,
        members: Sequence[InContextMap],
        weights: Float[np.ndarray, "members #k"] | None = None,
        bias: Float[np.ndarray, " #k"] | None = None,
        keeps_spread: bool = False,
    ) -> "Blend":
        """Blend the members. By default, take their mean."""
        weights = np.full((len(members), 1), 1 / len(members)) if weights is None else weights
        used = np.flatnonzero(weights.any(1)).tolist() or [0]
        return cls(members, weights, np.zeros(1) if bias is None else bias, used, keeps_spread)

    @property
    def shares(self) -> Float[Numbers, " used"]:
        """The weights of the members that are used, if all columns have the same."""
        return self.weights[np.array(self.used), 0]

    def combine(self, outputs: Sequence[Points]) -> Points:
        """Combine the outputs of the members that are used."""
        xp = numpy_for(outputs, self.weights)
        weights = xp.asarray(self.weights)
        terms = (weights[j] * output for j, output in zip(self.used, outputs, strict=True))
        return functools.reduce(xp.add, terms, xp.asarray(self.bias))

    def given(self, c: PyTree) -> "Blend":
        members = [given_if_taken(gamma, c) for gamma in self.members]
        return Blend(members, self.weights, self.bias, self.used, self.keeps_spread)

    def takes_condition(self) -> bool:
        return all(gamma.takes_condition() for gamma in self.members)

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        mu = as_context(mu)
        pairs = [condition(self.members[j], mu, fold(key, j)) for j in self.used]
        functions, images = [f for f, _ in pairs], [as_context(nu) for _, nu in pairs]
        f = query_function(Blend._answer, mu.dim, self, functions, images)
        return f, mu.with_points(self._among([nu.points for nu in images], images))

    def _answer(
        self, functions: list[Function], images: list[Measure], x: Array, times: Times
    ) -> Array:
        return self._among([f(x, times) for f in functions], images)

    @highest_precision
    def _among(self, outputs: list[Array], images: list[Measure]) -> Array:
        if not self.keeps_spread:
            return jnp.asarray(self.combine(outputs))
        atoms = jnp.stack([nu.points for nu in images])
        return jnp.asarray(spread_out(self.shares, jnp.stack(outputs), atoms, images[0].weights))


def spread_out(
    shares: Float[Numbers, " maps"],
    outputs: Float[Numbers, "maps queries d"],
    atoms: Float[Numbers, "maps n d"],
    weights: Weights,
) -> Float[Numbers, "queries d"]:
    """Average the outputs of several maps, and give each column the mean of their deviations.

    Maps that agree on a population may disagree on which atom goes where, and then their plain mean
    is too narrow. No point is moved beyond all that the maps reach.

    Args:
        shares: How much each map counts.
        outputs: Where each map sends the queries.
        atoms: Where each sends the atoms of the context.
        weights: Those of the atoms.
    """
    xp = numpy_for(shares, outputs, atoms, weights)

    def mean(values: Numbers) -> Numbers:
        return (shares[:, None, None] * values).sum(0)

    def deviation(points: Numbers) -> Numbers:
        """The mean absolute one, which a few far atoms do not rule."""
        centred = points - (weights @ points)[..., None, :]
        return (weights @ xp.abs(centred))[..., None, :] + LEAST_DEVIATION

    centre = weights @ mean(atoms)
    factor = mean(deviation(atoms)) / deviation(mean(atoms))
    low = xp.minimum(outputs.min(0), atoms.min((0, 1)))
    high = xp.maximum(outputs.max(0), atoms.max((0, 1)))
    return xp.clip(centre + factor * (mean(outputs) - centre), low, high)


def tempered(scores: Points, unit: Numbers | float) -> Points:
    """Centre the scores of the classes, and make them grow like a logarithm beyond the unit."""
    xp = numpy_for(scores, unit)
    return xp.arcsinh((scores - scores.mean(-1, keepdims=True)) / xp.asarray(unit))


@final
class Tempered(InContextMap):
    """The `tempered` scores of a map, so that one wild score cannot make a blend certain."""

    def __init__(self, body: InContextMap, unit: Float[Numbers, ""]) -> None:
        self.body = body
        self.unit = nnx.data(unit)

    def given(self, c: PyTree) -> "Tempered":
        return Tempered(self.body.given(c), self.unit)

    def takes_condition(self) -> bool:
        return self.body.takes_condition()

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        scores, nu = condition(self.body, mu, key)
        f = query_function(Tempered._answer, mu.dim, self, scores)
        return f, nu.with_points(tempered(nu.points, self.unit))

    def _answer(self, scores: Function, x: Array, times: Times) -> Array:
        return jnp.asarray(tempered(scores(x, times), self.unit))


@final
class WithinRange(InContextMap):
    """Moves the atoms by each step in turn, and keeps them where real atoms were seen.

    A point that starts outside the range of the inputs may end as far outside.

    Args:
        steps: The maps, in the order in which they act.
        ranges: The least and the largest value of each column among the inputs of training, and
            then the same among its inputs and targets together.
        space: If given, only so many leading columns move, and the others are features.
    """

    def __init__(
        self, steps: Sequence[InContextMap], ranges: Float[Numbers, "4 d"], space: int | None = None
    ) -> None:
        self.steps = nnx.List(steps)
        self.ranges = nnx.data(ranges)
        self.space = space

    def clip(self, x: Points, image: Points) -> Points:
        """Bound the images of the points x."""
        xp = numpy_for(x, image, self.ranges)
        least_input, largest_input, least, largest = xp.asarray(self.ranges)
        low = least + xp.minimum(x - least_input, 0)
        high = largest + xp.maximum(x - largest_input, 0)
        image = xp.clip(image, low, high)
        return (
            image if self.space is None else xp.hstack([image[:, : self.space], x[:, self.space :]])
        )

    def given(self, c: PyTree) -> "WithinRange":
        return WithinRange(
            [given_if_taken(step, c) for step in self.steps], self.ranges, self.space
        )

    def takes_condition(self) -> bool:
        return self.steps[-1].takes_condition()

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        mu = as_context(mu)
        moved, nu = condition(Chain(*self.steps), mu, key)
        f = query_function(WithinRange._answer, mu.dim, self, moved)
        return f, mu.with_points(self.clip(mu.points, nu.points))

    def _answer(self, moved: Function, x: Array, times: Times) -> Array:
        return jnp.asarray(self.clip(x, moved(x, times)))
