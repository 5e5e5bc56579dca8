"""Attention through a few learned atoms, in linear time."""

import math
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import check_counts, initial
from mtt.kernels import Kernel, attend, head_outputs, recording, squared_norm
from mtt.maps import Points, Times, soft_norm
from mtt.measure import Measure
from mtt.mixers._spatial import PerHead, Places, SpatialMixer

Gamma = Float[Array, "H 1"]

_PLACE_RATE = 0.3  # how fast the places train, relative to other parameters; at 1 they scatter
_REACH = 1.85  # γ times the squared diagonal of an inducing atom's cell, for the sharpest head
_LARGEST_LOG_GAMMA = 4.2
_HIDDEN = 32  # features in the inducing atoms' MLP


class InducingAtoms(NamedTuple):
    """The keys of the inducing atoms, and their values followed by their mean places."""

    keys: Float[Array, "inducing H _"]
    values: Float[Array, "inducing H _"]


class Averages(NamedTuple):
    """What a head finds: the averages of the values and places under exp(s) dμ, and log Z."""

    values: PerHead
    places: PerHead
    log_mass: Float[Array, "m H"]


@final
class Inducing(SpatialMixer[InducingAtoms]):
    """Attention through a few learned atoms, which takes time linear in the number of atoms.

    The learned atoms attend to μ, and the queries then attend to them. Use it for measures of more
    than some thousands of atoms, most easily through `mtt.GeometricTransformer(inducing=32)`.

    In each head, inducing atom j has a place zⱼ and a query qⱼ. It attends as `Geometric` does,
    with s = ⟨qⱼ, k⟩/√k − γ′|zⱼ − y|², and finds the mass ∫ exp(s) dμ and averages of the values
    and the places. A small MLP corrects all that. A query then attends to the inducing atoms, each
    by its mass. So its kernel starts near Σⱼ exp(−γ|x − zⱼ|² − γ′|zⱼ − y|²), a rough Gaussian.

    It is a function of the measure: weights count, and repeating every atom changes nothing.

    Args:
        token_dim: The dimension of the points.
        heads: The number of heads.
        key_dim: The size k of a head's queries and keys. The default is half that of the values.
        value_dim: The size of a head's values. The default is the token's width divided by heads.
        inducing: The number of inducing atoms.
        space: How many leading coordinates are set apart as a point's place, as for `Geometric`.
            The inducing atoms start spread over [−1, 1] in these. With none, there is no distance.
        causal: Must be false, because each inducing atom reads the whole measure.
        skip: Whether to add the point itself.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    References:
        Lee et al., Set Transformer, 2019.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> model = mtt.Transformer(2, 2, width=16, mixer=mtt.mixers.Inducing, rngs=nnx.Rngs(0))
    >>> model.push(mtt.Measure(np.ones((50_000, 2)))).points.shape
    (50000, 2)
    """

    def __init__(
        self,
        token_dim: int,
        heads: int = 1,
        key_dim: int | None = None,
        value_dim: int | None = None,
        *,
        inducing: int = 32,
        space: int = 0,
        causal: bool = False,
        skip: bool = True,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(inducing=inducing)
        check_counts(least=0, space=space)
        if causal:
            raise ValueError(
                "Attention with inducing atoms cannot be causal: each of them sums up the whole "
                "measure for all the queries, so the future would reach the past. Leave out "
                "causal=True, or use full attention."
            )
        sizes = token_dim, heads, key_dim, value_dim
        super().__init__(*sizes, space=space, causal=False, skip=skip, kernel=kernel, rngs=rngs)
        self.inducing = inducing

        log_gammas = jnp.linspace(*_log_gammas(inducing, space), heads, dtype=jnp.float32)
        self.log_gamma = nnx.Param(log_gammas)
        self.own_log_gamma = nnx.Param(log_gammas.copy())
        self.places = nnx.data(None)
        if space:
            places = _spread(rngs.params(), heads * inducing, space)
            # They are stored as a vector, which SOAP does not rotate.
            self.places = nnx.Param(places.ravel() / _PLACE_RATE)
        draw = initial.normal(0.1 if space else 1.0)  # without places, only these tell them apart
        self.own_queries = nnx.Param(draw(rngs.params(), (inducing, heads * self.key_dim)))
        self.own_keys = nnx.Param(draw(rngs.params(), (inducing, heads * self.key_dim)))

        seen = self.value_dim + 2 * space + 1
        corrected = self.value_dim + self.key_dim + 2 * space + 2
        self.up = initial.linear(seen, _HIDDEN, rngs)
        self.gate = initial.linear(seen, _HIDDEN, rngs)
        gain = 0.02 * math.sqrt(seen + _HIDDEN)  # the corrections start small
        self.down = initial.linear(seen + _HIDDEN, corrected, rngs, gain=gain)

    def attention_weights(
        self, mu: Measure, x: Points, times: Times = None
    ) -> Float[Array, "m H n"]:
        """Return the attention to the inducing atoms, times theirs to the atoms of μ."""
        stages = []
        with recording(stages):
            self.answer(self.summarize(mu), x, times)
        of_inducing_atoms, of_queries = stages
        return jnp.einsum("mhi,ihn->mhn", of_queries, of_inducing_atoms)

    def _context(self, mu: Measure, places: Places, k: PerHead, v: PerHead) -> InducingAtoms:
        """Let the inducing atoms attend to μ, and return them as the context for queries."""
        own_gamma = _sharpness(self.own_log_gamma)
        y = jnp.repeat(places[:, None], self.heads, axis=1)
        z = self._places()
        queries = _joined(jnp.sqrt(own_gamma) * z, self._per_head(self.own_queries[...]))
        keys = _joined(jnp.sqrt(own_gamma) * y, k)
        found = self._attend(queries, keys, _joined(v, y), mu.weights, space=z.shape[-1])
        dv, dk, dy, dz, gain, tightness = self._corrections(found, z, own_gamma)

        gamma = _sharpness(self.log_gamma)
        volume = jnp.log1p(gamma + own_gamma) * z.shape[-1] / 2  # so that the kernel is near 1
        log_weight = found.log_mass[..., None] + volume + gain
        z = z + dz / jnp.sqrt(own_gamma)
        r = jax.nn.softplus(tightness) / math.log(2)
        # These give the logit ⟨q, k⟩/√k − γ r |x − z|² + the log-weight.
        own_keys = self._per_head(self.own_keys[...]) + dk
        keys = _joined(own_keys, r * z, r * squared_norm(z) - log_weight / gamma, r)
        values = _joined(found.values + dv, found.places + dy / jnp.sqrt(own_gamma))
        return InducingAtoms(keys, values)

    def _heads(self, context: InducingAtoms, q: PerHead, places: Places, times: Times) -> PerHead:
        """Attend to the inducing atoms. Each has its own reach r, so the square is expanded."""
        x = places[:, None]
        gamma = _sharpness(self.log_gamma)
        # The product of this with r (z, |z|², 1) is −r |x − z|².
        nearness = _joined(2 * x, -jnp.ones((x.shape[0], 1, 1), x.dtype), -squared_norm(x))
        queries = _joined(q / math.sqrt(self.key_dim), gamma * nearness)
        queries *= math.sqrt(queries.shape[-1])  # which `attend` divides by
        weights = jnp.ones(self.inducing, context.keys.dtype)
        found = self._attend(queries, context.keys, context.values, weights)
        return head_outputs(found.values, jnp.sqrt(gamma) * (found.places - x), found.log_mass)

    @highest_precision
    def _attend(
        self, q: PerHead, k: PerHead, v: PerHead, weights: Float[Array, " n"], space: int = 0
    ) -> Averages:
        """Call `attend`, and split what it finds."""
        averages, log_mass = attend(
            q, k, v, weights, kernel=self._precise_kernel, space=space, return_log_mass=True
        )
        values, places = jnp.split(averages, [self.value_dim], axis=-1)
        return Averages(values, places, log_mass)

    def _corrections(self, found: Averages, z: PerHead, own_gamma: Gamma) -> list[Array]:
        """Return the MLP's changes to value, key, mean place, own place, log-weight and reach."""
        offset = jnp.sqrt(own_gamma) * (found.places - z)
        share = jax.nn.sigmoid(found.log_mass)[..., None]
        h = soft_norm(_joined(found.values, offset, share, z))
        changes = self.down(_joined(h, self.up(h) * jax.nn.silu(self.gate(h))))
        space = z.shape[-1]
        cuts = np.cumsum([self.value_dim, self.key_dim, space, space, 1])
        return jnp.split(changes, cuts, axis=-1)

    def _places(self) -> PerHead:
        """Return the place of each inducing atom in each head."""
        if self.places is None:
            return jnp.zeros((self.inducing, self.heads, 0), self.log_gamma[...].dtype)
        return _PLACE_RATE * self.places[...].reshape(self.heads, self.inducing, -1).swapaxes(0, 1)


def _sharpness(log_gamma: nnx.Param[Array]) -> Gamma:
    """Return each head's γ, as a column."""
    return jnp.exp(log_gamma[...])[:, None]


def _joined(*parts: Array) -> Array:
    """Concatenate arrays along the last axis."""
    return jnp.concatenate(parts, axis=-1)


def _log_gammas(count: int, space: int) -> tuple[float, float]:
    """Return log γ for the first and the last head, which just reaches the neighbouring atoms."""
    dim = max(space, 1)
    squared_diagonal = dim * (2 / count ** (1 / dim)) ** 2
    last = min(math.log(_REACH / squared_diagonal), _LARGEST_LOG_GAMMA)
    return min(last - 1, 1), last


def _spread(key: PRNGKeyArray, count: int, space: int) -> Float[Array, "count space"]:
    """Return a low-discrepancy sequence in [−1, 1], so that each head's share is evenly spread."""
    ratio = 2.0
    for _ in range(50):  # to the root of x^(space + 1) = x + 1
        ratio = (1 + ratio) ** (1 / (space + 1))
    multiples = np.outer(np.arange(count), ratio ** -np.arange(1.0, space + 1)) % 1
    shift = jax.random.uniform(key, (space,), jnp.float32)
    return 2 * ((shift + multiples.astype(np.float32)) % 1) - 1
