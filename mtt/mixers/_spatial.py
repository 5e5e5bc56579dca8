"""The base of `Geometric` and `Inducing`, whose heads attend from a place to atoms with places."""

import abc
import math
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._util import check_counts, check_rngs, initial
from mtt.kernels import Flash, Kernel, check_kernel, is_recording
from mtt.maps import (
    CompiledMixer,
    Conditioned,
    Points,
    RowFunction,
    Times,
    affine,
    affines,
    applied,
    check_context,
    check_query_times,
    deferred,
    query_function,
)
from mtt.measure import Measure, jit

Places = Float[Array, "m space"]
PerHead = Float[Array, "m H _"]
Context = TypeVar("Context")  # the atoms that queries attend to


class SpatialMixer(CompiledMixer, Generic[Context]):
    """Attention with the logits s = ⟨q, k⟩/√k − γ|x − y|², where x and y are places.

    A subclass sets `log_gamma`, says in `_context` which atoms the queries attend to, and attends
    to them in `_heads`. The arguments are those of `Geometric`.
    """

    log_gamma: nnx.Param[Array]

    def __init__(
        self,
        token_dim: int,
        heads: int,
        key_dim: int | None,
        value_dim: int | None,
        *,
        space: int | None,
        causal: bool,
        skip: bool,
        kernel: Kernel | None,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(rngs)
        check_counts(token_dim=token_dim, heads=heads)
        check_kernel(kernel)
        place_dim = width = token_dim
        if space is not None:
            check_counts(least=0, space=space)
            place_dim, width = space, token_dim - space
        if width < 1:
            raise ValueError(
                f"space={space} leaves none of the {token_dim} coordinates for q, k and the "
                "values. Lower it, or leave it out to use whole points."
            )
        size = math.ceil(width / heads)
        if key_dim is None:
            key_dim = math.ceil(size / 2)
        if value_dim is None:
            value_dim = size
        check_counts(key_dim=key_dim, value_dim=value_dim)
        self.token_dim = token_dim
        self.heads = heads
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.space = space
        self.causal = causal
        self.skip = skip
        self.kernel = kernel

        self.query = initial.linear(width, heads * key_dim, rngs)
        self.key = initial.linear(width, heads * key_dim, rngs)
        self.value = initial.linear(width, heads * value_dim, rngs)
        outputs = heads * (value_dim + place_dim + 1)
        self.output = initial.linear(outputs, width, rngs, gain=0.5, bias=None)

    @abc.abstractmethod
    def _context(self, mu: Measure, places: Places, k: PerHead, v: PerHead) -> Context:
        """Return the atoms that queries attend to, given the places, keys and values of μ."""

    @abc.abstractmethod
    def _heads(self, context: Context, q: PerHead, places: Places, times: Times) -> PerHead:
        """Return each head's output: share × (the average of v, the average of √γ (y − x), 1)."""

    def summarize(self, mu: Measure) -> Context:
        """Return the keys and the values of the atoms that queries attend to."""
        places, tokens = self._parts(mu.points)
        k, v = self._project([self.key, self.value], tokens)
        return self._context(mu, places, k, v)

    def answer(self, summary: Context, x: Points, times: Times = None) -> Points:
        """Return Γ(μ, x), given the summary of μ."""
        return self._answer_after(None, summary, x, times)

    @jit
    def condition_after(
        self, norm: RowFunction, mu: Measure, key: PRNGKeyArray | None = None
    ) -> Conditioned:
        """Condition Γ ⋄ norm, with one pass over the atoms for the norm, q, k and v."""
        if is_recording():  # which needs the plain way, through `summarize` and `answer`
            return super().condition_after(norm, mu, key)
        check_context(self, mu)
        points, before = deferred(norm, mu.points, self.space)
        places, tokens = self._parts(points)
        q, k, v = self._project([self.query, self.key, self.value], tokens, before)
        context = self._context(mu, places, k, v)
        moved = self._moved(places, tokens, before, self._heads(context, q, places, mu.times))
        f = query_function(SpatialMixer._answer_after, mu.dim, self, norm, context)
        return f, mu.with_points(moved)

    def _answer_after(self, norm: RowFunction, context: Context, x: Points, times: Times) -> Points:
        """Return Γ(μ, norm(x))."""
        check_query_times(self, times)
        x, before = deferred(norm, x, self.space)
        places, tokens = self._parts(x)
        (q,) = self._project([self.query], tokens, before)
        return self._moved(places, tokens, before, self._heads(context, q, places, times))

    def _moved(self, places: Places, tokens: Points, before: RowFunction, heads: PerHead) -> Points:
        """Join the heads by the output layer, and lay the result out as points again."""
        step = affine(self.output, jax.lax.collapse(heads, 1))
        if self.skip:
            step = applied(before, tokens) + step
        if self.space is None:
            return step
        return jnp.hstack([places if self.skip else jnp.zeros_like(places), step])

    def _parts(self, points: Points) -> tuple[Places, Points]:
        """Split points into their places and their tokens."""
        points = points.astype(jnp.result_type(points, self.log_gamma[...]))  # before squaring
        if self.space is None:
            return points, points
        places, tokens = jnp.split(points, [self.space], axis=-1)
        return places, tokens

    def _project(
        self, linears: list[nnx.Linear], tokens: Points, before: RowFunction = None
    ) -> list[PerHead]:
        return list(map(self._per_head, affines(linears, tokens, before)))

    def _per_head(self, z: Points) -> PerHead:
        return z.reshape(z.shape[0], self.heads, z.shape[1] // self.heads)

    @property
    def _precise_kernel(self) -> Kernel | None:
        # bfloat16 would blur the distances, and the log-mass takes a full pass anyway.
        return None if isinstance(self.kernel, Flash) else self.kernel
