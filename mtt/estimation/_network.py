"""The network that pushes each anchor of a sample to a few Gaussians."""

import functools
from pathlib import Path
from typing import ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import Numbers, check_counts, check_rngs, float_array, initial
from mtt.estimation._block import DensityBlock, Tokens, least_variance, resolvable
from mtt.estimation._columns import effective_count
from mtt.estimation._context import Context, Whitened, context_of, whitened
from mtt.estimation._invariants import levelled
from mtt.estimation._matrices import inverse_root
from mtt.estimation._mixture import Mixture, log_prob
from mtt.estimation._tails import SCALES, guard_log_weights, guard_mass
from mtt.kernels import Kernel, check_kernel
from mtt.maps import Model, soft_norm
from mtt.measure import Measure, jit, padded
from mtt.saving import load
from mtt.tasks import Example

_NEIGHBOURS = np.array([1, 2, 4, 8, 16])  # the distances to these describe an anchor at first
_OTHER_FACTS = 8
# The sizes and the weights with which an anchor's three Gaussians start.
_LOG_SCALES = np.array([-0.7, 0, 0.9], np.float32)
_LOG_SHARES = np.array([-0.5, 0, -1.5], np.float32)


@final
class DensityNetwork(Model):
    """The transformer behind `mtt.density`, which you can fine-tune on laws of your own.

    Each anchor, which is a point of the whitened sample, carries a Gaussian and some scalars. In
    each block it attends to the sample and to the other anchors, and then moves, reshapes and
    reweighs its Gaussian. No parameter depends on the dimension or on the size of the sample.

    `DensityNetwork.pretrained()` returns the one that ships with mtt. Pass any other one to
    `mtt.density` as `network=`.

    Args:
        width: The number of scalars that each anchor carries.
        depth: The number of blocks.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    >>> import mtt
    >>> network = mtt.DensityNetwork.pretrained()
    >>> network.width, network.depth
    (64, 8)
    """

    fine_tuning_rate: ClassVar[float] = 3e-4

    def __init__(
        self, *, width: int = 64, depth: int = 8, kernel: Kernel | None = None, rngs: nnx.Rngs
    ) -> None:
        check_rngs(rngs)
        check_kernel(kernel)
        check_counts(width=width, depth=depth)
        self.width = width
        self.depth = depth
        self.kernel = kernel
        self.embedding = initial.linear(len(_NEIGHBOURS) + _OTHER_FACTS, width, rngs)
        self.blocks = nnx.List(DensityBlock(width, rngs) for _ in range(depth))
        self.output = initial.linear(width, 3 * len(_LOG_SCALES), rngs, gain=0.02)

    @staticmethod
    def pretrained() -> "DensityNetwork":
        """Return a copy of the network that ships with mtt. Nothing is downloaded."""
        return nnx.clone(shipped_network())

    def __call__(self, mu: Measure, x: Numbers) -> Float[Array, "m 1"]:
        """Return the estimated log-density of μ's law, with a row for each query."""
        draws = jnp.asarray(effective_count(mu.weights), mu.weights.dtype)
        mixture = estimate(self, mu, draws, default_anchors(mu.dim))
        return log_prob(mixture, float_array(x, "x"), None)[:, None]

    def loss(self, example: Example, key: PRNGKeyArray | None = None) -> Float[Array, ""]:
        """Return the negative log-likelihood of the queries, which are further draws of the law.

        Pass it to `mtt.fit` as `objective=mtt.DensityNetwork.loss`.
        """
        if example.queries_are_atoms:
            raise ValueError(
                "The queries are the sample's own points, on which spikes would score best. "
                "Let each example be a pair (mu, x), with further draws of the same law as x."
            )
        queries = example.queries
        return -queries.weights @ self(example.mu, queries.points)[:, 0]

    def _mixture(self, sample: Whitened, draws: Float[Array, ""], anchors: int) -> Mixture:
        """Return the mixture of Gaussians for a sample of this many draws."""
        context = context_of(sample, draws, anchors)

        def step(tokens: Tokens, block: DensityBlock) -> tuple[Tokens, None]:
            return block(tokens, context, self.kernel), None

        blocks = jax.tree.map(lambda *arrays: jnp.stack(arrays), *self.blocks)
        tokens, _ = jax.lax.scan(step, self._embed(context), blocks)
        log_weights, means, covariances = self._read(tokens, context)

        d = sample.mu.dim
        guard_roots = (np.eye(d) / SCALES[:, None, None]).astype(means.dtype)
        log_weights += jnp.log1p(-guard_mass(draws))
        log_weights = jnp.concatenate([log_weights, guard_log_weights(draws)])
        means = jnp.pad(means, [(0, len(SCALES)), (0, 0)])
        roots = jnp.concatenate([inverse_root(covariances), guard_roots])
        return Mixture(sample.frame, log_weights, means, roots)

    def _embed(self, context: Context) -> Tokens:
        """Start each Gaussian as a ball at its anchor, which reaches to the eighth neighbour."""
        y = context.points[context.anchors]
        k, d = y.shape
        radii = jnp.square(y).mean(-1)
        distances = jnp.square(y[:, None] - y).mean(-1)
        # Where there are too few neighbours, the whole sample stands in for them.
        whole = 4 + radii[:, None]
        is_other = (context.masses > 0) & ~jnp.eye(k, dtype=bool)
        distances = jnp.where(is_other, jnp.minimum(distances, whole), whole)
        negated, _ = jax.lax.top_k(-distances, min(k, _NEIGHBOURS[-1]))
        nearest = -negated[:, np.minimum(_NEIGHBOURS, k) - 1] + 10 * least_variance(0, y.dtype)
        variance = nearest[:, 3]

        def log_draws(mass: Array) -> Array:
            return jnp.log(jnp.where(mass > 0, mass * context.draws, 1))

        facts = [
            jnp.arcsinh(jnp.log(nearest / variance[:, None]) * np.sqrt(d).item() / 2),
            jnp.arcsinh(jnp.log(variance) / 2),
            jnp.arcsinh(jnp.log1p(radii)),
            jnp.arcsinh(log_draws(context.weights[context.anchors])),
            jnp.arcsinh(log_draws(context.masses)),
            jnp.arcsinh(log_draws(context.weights @ context.weights)).repeat(k),  # 0 without ties
            (levelled(jnp.log(context.draws)) / 2 - 2.5).repeat(k),
            jnp.full_like(radii, np.log(d / 4)),
            jnp.full_like(radii, 2 / d - 1),
        ]
        covariance = variance[:, None, None] * jnp.eye(d, dtype=y.dtype) / 2
        return Tokens(self.embedding(jnp.column_stack(facts)), y, covariance, jnp.zeros_like(radii))

    def _read(
        self, tokens: Tokens, context: Context
    ) -> tuple[Float[Array, " parts"], Float[Array, "parts d"], Float[Array, "parts d d"]]:
        """Split each Gaussian into three of one shape, to allow a sharp peak or long tails."""
        share, scale, to_anchor = jnp.split(self.output(soft_norm(tokens.scalars)) / 4, 3, axis=1)
        offset = context.points[context.anchors] - tokens.mean
        means = tokens.mean[:, None] + to_anchor[..., None] * offset[:, None]
        scales = jnp.exp(_LOG_SCALES + 5 * jnp.tanh(scale / 5))[..., None, None]
        covariances = scales * resolvable(tokens.mean, tokens.covariance)[:, None]
        covariances += context.blurs[:, None]
        covariances = resolvable(jnp.zeros_like(means), covariances)  # so that each can be inverted

        is_live = context.masses > 0
        log_masses = jnp.where(is_live, jnp.log(jnp.where(is_live, context.masses, 1)), -jnp.inf)
        log_weights = (log_masses + tokens.log_gain)[:, None] + _LOG_SHARES + share
        flat = jax.nn.log_softmax(log_weights.ravel())
        return flat, jax.lax.collapse(means, 0, 2), jax.lax.collapse(covariances, 0, 2)


def default_anchors(d: int) -> int:
    """Return about as many anchors as training used. On a line, more would start too narrow."""
    return min(160 * d, 1024)


def estimate(
    network: DensityNetwork, mu: Measure, draws: Float[Array, ""], anchors: int
) -> Mixture:
    """Run the network, on a sample that is padded to a few sizes so that it rarely compiles."""
    return _compiled(network, padded(mu), draws, anchors)


@jit
@highest_precision  # the logits are differences of large numbers
def _compiled(
    network: DensityNetwork, mu: Measure, draws: Float[Array, ""], anchors: int
) -> Mixture:
    return network._mixture(whitened(mu, draws), draws, anchors)


@functools.cache
def shipped_network() -> DensityNetwork:
    """Load the shipped weights once. They stay concrete, even if the first call is under `jit`."""
    with jax.ensure_compile_time_eval():
        return load(Path(__file__).parent / "weights")
