"""The block of `EquivariantTransformer`, whose points carry scalars and vectors.

Three rules keep the symmetry. A linear layer mixes whole vectors, and never their coordinates. A
vector becomes a scalar only through an inner product. A scalar reaches a vector only as a factor.
"""

import math
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mtt._util import initial
from mtt.kernels import Flash, Kernel, geometric_heads
from mtt.maps import Model, SoftNorm, affine, affines, gated, soft_norm
from mtt.models import _gaussians as gaussians

Scalars = Float[Array, "m width"]
Vectors = Float[Array, "m channels d"]
PerHead = Float[Array, "m H _"]

_LOG_GAMMAS = -2.0, 4.5  # of the first and the last head
# A head's share is c Z / (Z + c), with this c. A radial kernel has Z ≤ 1, so the head is then
# nearly linear in the measure, as a force between pairs is.
_SATURATION = 16


class Tokens(NamedTuple):
    """What each point carries from block to block. Its place never changes."""

    places: Float[Array, "m d"]
    scalars: Scalars
    vectors: Vectors
    covariance: Float[Array, "m d d"] | None  # for anisotropic heads


class Atoms(NamedTuple):
    """A measure as the heads of one block see it."""

    places: Float[Array, "n d"]
    keys: PerHead
    values: PerHead
    weights: Float[Array, " n"]


class _Found(NamedTuple):
    """What the heads find. Each part but the last is an average times the head's scaled share."""

    scalars: PerHead
    vectors: PerHead
    squares: PerHead  # of y yᵀ, for anisotropic heads, and otherwise empty
    offsets: PerHead  # of √γ (y − x)
    share: Float[Array, "m H 1"]


def mixed(linear: nnx.Linear, vectors: Vectors) -> Vectors:
    """Return linear combinations of each point's vectors."""
    return jnp.einsum("mcd,ce->med", vectors, linear.kernel[...])


@final
class EquivariantBlock(Model):
    """Geometric attention, and then an MLP on the scalars, which also gates the new vectors."""

    def __init__(
        self,
        width: int,
        channels: int,
        heads: int,
        anisotropic: bool,
        kernel: Kernel | None,
        rngs: nnx.Rngs,
    ) -> None:
        def mixing(before: int, after: int, gain: float = 1) -> nnx.Linear:
            return initial.linear(before, after, rngs, gain=gain, bias=None)

        value_dim = math.ceil(width / heads)
        key_dim = math.ceil(value_dim / 2)
        hidden = max(4 * width // 3, 1)
        known = channels + (3 if anisotropic else 2) * heads  # vectors, once the heads have run
        self.heads = heads
        self.value_dim = value_dim
        self.kernel = kernel
        self.norm = SoftNorm()

        self.log_gamma = nnx.Param(jnp.linspace(*_LOG_GAMMAS, heads, dtype=jnp.float32))
        # Small queries start each head as a radial kernel, and little data then overfits less.
        self.query = initial.linear(width, heads * key_dim, rngs, gain=0.1)
        self.key = initial.linear(width, heads * key_dim, rngs)
        self.value = initial.linear(width, heads * value_dim, rngs)
        self.vector_query = mixing(channels, heads, gain=0.05)
        self.vector_key = mixing(channels, heads, gain=0.5)
        self.vector_value = mixing(channels, heads)
        self.ellipsoids = nnx.data(
            gaussians.Ellipsoids(width, channels, heads, rngs) if anisotropic else None
        )

        self.left = mixing(known, known)
        self.right = mixing(known, known)
        invariants = heads * (value_dim + 1) + known + anisotropic * (2 * heads + 1)
        self.output = initial.linear(invariants, width, rngs, gain=0.5, bias=None)
        self.up = initial.linear(width, hidden, rngs)
        self.gate = initial.linear(width, hidden, rngs)
        self.down = initial.linear(hidden, width, rngs, gain=0.5)
        self.vector_gate = initial.linear(width, known, rngs, gain=0.5)
        self.vector_output = mixing(known, channels)

    def summarize(self, tokens: Tokens, weights: Float[Array, " n"]) -> Atoms:
        """Return the keys and the values of the atoms. Each holds scalars and then a vector."""
        k, v = map(self._per_head, affines([self.key, self.value], tokens.scalars, self.norm))
        vectors = _bounded(tokens.vectors)
        keys = [k, mixed(self.vector_key, vectors), jnp.ones_like(k[..., :1])]
        values = [v, mixed(self.vector_value, vectors)]
        if self.ellipsoids is not None:
            keys.append(gaussians.monomials(tokens.places, self.heads))
            values.append(gaussians.squares(tokens.places, self.heads))
        return Atoms(tokens.places, _joined(keys), _joined(values), weights)

    def answer(self, atoms: Atoms, tokens: Tokens) -> Tokens:
        """Return the tokens after this block."""
        x, h, vectors, covariance = tokens
        own = _bounded(vectors)
        gaussian = None
        if self.ellipsoids is not None and covariance is not None:
            gaussian = self.ellipsoids.gaussian(x, own, covariance)
        found = self._attend(atoms, tokens, own, gaussian)

        known = [own, found.vectors, found.offsets]
        invariants = [jax.lax.collapse(found.scalars, 1), found.share[..., 0]]
        if self.ellipsoids is not None and gaussian is not None:
            root_gamma = jnp.exp(self.log_gamma[...] / 2)[:, None]
            places = found.offsets / root_gamma + found.share * x[:, None]
            spreads = gaussians.about_the_mean(gaussian, found.share, places, found.squares)
            known.append(gaussians.whitened(gaussian, found.offsets))
            invariants.append(gaussians.invariants(gaussian, spreads))
            covariance = self.ellipsoids.updated(gaussian, soft_norm(h), found.share, spreads)
        known = jnp.concatenate(known, axis=1)
        inner_products = (mixed(self.left, known) * mixed(self.right, known)).sum(-1)

        h += affine(self.output, _joined([*invariants, inner_products]))
        h += gated(self.up, self.gate, self.down, h, self.norm)
        factors = 1 + affine(self.vector_gate, h, self.norm)
        vectors += mixed(self.vector_output, factors[..., None] * known)
        return Tokens(x, h, vectors, covariance)

    def _attend(
        self, atoms: Atoms, tokens: Tokens, vectors: Vectors, gaussian: gaussians.Gaussian | None
    ) -> _Found:
        """Attend with the logits ⟨q, k⟩/√k + ⟨q′, k′⟩ − γ|x − y|², where q′ and k′ are vectors."""
        q = self._per_head(affine(self.query, tokens.scalars, self.norm))
        offset = jnp.full_like(q[..., :1], -math.log(_SATURATION))
        parts = [q / math.sqrt(q.shape[-1]), mixed(self.vector_query, vectors), offset]
        if self.ellipsoids is not None and gaussian is not None:
            parts.append(self.ellipsoids.queries(gaussian))
        queries = _joined(parts)
        queries *= math.sqrt(queries.shape[-1])  # which the kernel divides by

        y, keys, values, weights = atoms
        kernel = None if isinstance(self.kernel, Flash) else self.kernel  # bfloat16 blurs distances
        x, log_gamma = tokens.places, self.log_gamma[...]
        heads = geometric_heads(
            queries, keys, values, weights, None, kernel, x=x, y=y, log_gamma=log_gamma
        )
        # A narrow head finds a mass of about 1 / γ in the plane. This makes all heads as loud.
        heads *= _SATURATION * (1 + jnp.exp(log_gamma)[:, None] / 4)
        d = x.shape[1]
        cuts = [self.value_dim, self.value_dim + d, values.shape[-1], values.shape[-1] + d]
        return _Found(*jnp.split(heads, cuts, axis=-1))

    def _per_head(self, z: Scalars) -> PerHead:
        return z.reshape(z.shape[0], self.heads, z.shape[1] // self.heads)


def _bounded(vectors: Vectors) -> Vectors:
    """Shrink all of a point's vectors by one factor, as `soft_norm` does its scalars."""
    mean_square = jnp.square(vectors).sum(-1, keepdims=True).mean(-2, keepdims=True)
    return vectors * jax.lax.rsqrt(1 + mean_square / 4)


def _joined(parts: list[Array]) -> Array:
    return jnp.concatenate(parts, axis=-1)
