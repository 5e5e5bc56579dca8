"""`Reweighting` and `Split`: the maps that do what a pushforward cannot."""

from typing import Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from mtt._util import check_counts
from mtt.kernels import softmax
from mtt.maps._base import (
    Conditioned,
    InContextMap,
    as_context,
    condition,
    given_if_taken,
    require_map,
)
from mtt.maps._containers import jit_with_parts
from mtt.maps._function import Function, Points, Times, query_function
from mtt.maps._model import unwanted
from mtt.measure import Geometry, Measure, columns_of, sanitised, unchecked


class ChangingWeights(InContextMap):
    """The base of the maps whose body decides, at each atom, what becomes of its weight."""

    def __init__(self, body: InContextMap) -> None:
        require_map(body, "body")
        self.body = body

    def is_pushforward(self) -> bool:
        return False

    def given(self, c: PyTree) -> Self:
        """Return the same map, with the condition c given to its body."""
        if not self.takes_condition():
            raise unwanted(self.body, c)
        return jax.tree.map(
            lambda body: given_if_taken(body, c), self, is_leaf=lambda part: part is self.body
        )

    def takes_condition(self) -> bool:
        return self.body.takes_condition()

    def takes_query_features(self) -> bool:
        return self.body.takes_query_features()

    def input_geometry(self) -> Geometry:
        return self.body.input_geometry()

    def output_geometry(self) -> Geometry:
        """Return the torus on which the body takes its points, if there is one. They stay there."""
        geometry = self.body.input_geometry()
        return geometry if geometry.is_curved else Geometry()

    def _read(self, mu: Measure, key: PRNGKeyArray | None) -> tuple[Function, Points]:
        """Return the body's function, and its values at the atoms."""
        f, values = condition(self.body, mu, key)
        if values.size != mu.size:
            raise ValueError(
                f"{type(self).__name__} needs one answer for each atom, so its body cannot split "
                f"them. Compose the two instead, as in {type(self).__name__}(body) @ Split(...)."
            )
        return f, sanitised(mu.with_points(values.points)).points


@final
class Reweighting(ChangingWeights):
    """A map that changes the weights of the atoms and moves none: μ ↦ ν ∝ exp(Λ(μ, ·)) μ.

    Use it for a histogram on fixed bins, for a Bayesian update, or for selection in a population.
    It composes like any other map: those after it see ν, and queries pass through unchanged. A dead
    atom stays dead.

    Args:
        body: The in-context map Λ, with `out_dim=1`.

    References:
        Furuya, Nelsen and Cole, arXiv 2609.35483.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> by_size = mtt.Reweighting(mtt.Pointwise(jnp.log))
    >>> nu = (by_size @ by_size).push(mtt.Measure([[1], [3]]))
    >>> [round(weight, 4) for weight in nu.weights.tolist()]
    [0.1, 0.9]
    """

    @jit_with_parts
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return the identity, and the measure with its new weights."""
        mu = as_context(mu)
        f, scores = self._read(mu, key)
        if scores.shape[1] != 1:
            raise ValueError(
                f"Reweighting needs one number for each atom, but its body returns "
                f"{scores.shape[1]}. Build the body with out_dim=1."
            )
        nu = unchecked(mu.points, softmax(scores[:, 0], mu.weights), mu.times)
        return query_function(_unchanged, columns_of(f)), nu

    # A parameter named x would tell `fit` that the prediction is a row for each query.
    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        mu: Measure,
        queries: ArrayLike | None = None,
        *,
        times: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Measure | Array:
        """Return ν, as `push` does. With queries, return those, since no point moves."""
        if queries is None:
            return self.push(mu, key=key)
        return super().__call__(mu, queries, times=times, key=key)


def _unchanged(x: Points, times: Times) -> Points:
    return x


@final
class Split(ChangingWeights):
    """A map that divides each atom into several, which share its weight.

    From each output of its body it reads k offsets δᵢ, and then k logits. An atom y of weight w
    becomes the k atoms y + δᵢ, with the weights w softmaxᵢ. Use it where the result has more atoms
    than the input, as when a cell divides, or a prediction has several modes.

    The parts of an atom follow each other in the result, and keep its time and its features. A
    query is not split: it moves by the weighted mean of its offsets.

    Args:
        body: An in-context map with `out_dim = parts * (d + 1)`, for places of dimension d. An
            `EquivariantTransformer` with `vectors=parts` and `scalars=parts` has that form.
        parts: The number k of atoms that each one becomes.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> to_both_sides = mtt.Split(mtt.Pointwise(lambda x: jnp.array([-1.0, 1, 0, 0])), parts=2)
    >>> nu = to_both_sides.push(mtt.Measure([[5]]))
    >>> nu.points.tolist(), nu.weights.tolist()
    ([[4.0], [6.0]], [0.5, 0.5])
    """

    def __init__(self, body: InContextMap, parts: int) -> None:
        super().__init__(body)
        check_counts(parts=parts)
        self.parts = int(parts)

    @jit_with_parts
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return the mean move of each query, and the measure of all the parts."""
        mu = as_context(mu)
        f, outputs = self._read(mu, key)
        space = self.input_geometry().place_dim(mu.dim)
        if outputs.shape[1] != self.parts * (space + 1):
            raise ValueError(
                f"Split needs {self.parts} offsets of dimension {space} and {self.parts} logits "
                f"for each atom, but its body returns {outputs.shape[1]} numbers. Build the body "
                f"with out_dim={self.parts * (space + 1)}."
            )
        offsets, shares = self._offsets_and_shares(outputs)
        points = self._moved(mu.points.repeat(self.parts, axis=0), offsets.reshape(-1, space))
        weights = (mu.weights[:, None] * shares).reshape(-1)
        times = None if mu.times is None else mu.times.repeat(self.parts)
        answer = query_function(Split._answer, columns_of(f), self, f)
        return answer, unchecked(points, weights, times)

    def _answer(self, f: Function, x: Points, times: Times) -> Points:
        offsets, shares = self._offsets_and_shares(f(x, times))
        return self._moved(x, (shares[..., None] * offsets).sum(1))

    def _offsets_and_shares(
        self, outputs: Points
    ) -> tuple[Float[Array, "m parts space"], Float[Array, "m parts"]]:
        offsets, logits = jnp.split(outputs, [outputs.shape[1] - self.parts], axis=1)
        space = offsets.shape[1] // self.parts
        return offsets.reshape(len(outputs), self.parts, space), jax.nn.softmax(logits)

    def _moved(self, x: Points, offsets: Float[Array, "m space"]) -> Points:
        space = offsets.shape[1]
        places = self.input_geometry().projected(x[:, :space] + offsets)
        return jnp.hstack([places, x[:, space:]])
