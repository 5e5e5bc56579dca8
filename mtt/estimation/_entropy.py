"""Cross-fitting: each part of a sample is scored by the density of the rest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._jax import highest_precision
from mtt.estimation._context import Whitened, whitened
from mtt.estimation._mixture import Box
from mtt.estimation._network import DensityNetwork, estimate
from mtt.estimation._rounding import Column
from mtt.measure import Measure, jit, unchecked

FOLDS = 5
_FEWEST_ROWS = 50  # among fewer distinct rows, even a coarse column may have no ties


@jit
@highest_precision
def cross_fitted(
    network: DensityNetwork, mu: Measure, draws: Float[Array, ""], box: Box | None, anchors: int
) -> Float[Array, ""]:
    """Return the mean log-density of the atoms, each under a fit that has not seen its fold."""
    sample = whitened(mu, draws)
    points, weights = sample.mu.points, sample.mu.weights

    def score(shares: Float[Array, " n"]) -> Float[Array, ""]:
        rest = weights * (1 - shares)
        others = unchecked(points, rest / rest.sum(), None)
        log_density = estimate(network, others, draws * (1 - 1 / FOLDS), anchors).log_prob(
            points, box
        )
        return (weights * shares) @ log_density

    return jax.lax.map(score, _shares_of_folds(sample, draws)).sum()


def repeats_are_copies(distinct_rows: Array, distinct_values: Array) -> Array:
    """Tell copies of a row, as a Markov chain makes, from draws that were rounded to one point.

    They are copies if some column is continuous, so that different rows rarely tie in it.
    """
    return (distinct_rows > _FEWEST_ROWS) & (distinct_values.max() > 0.9 * distinct_rows)


def _shares_of_folds(sample: Whitened, draws: Float[Array, ""]) -> Float[Array, "folds n"]:
    """Deal the atoms out at random, but by a fixed key. One of many draws goes to several folds."""
    weights = jax.lax.stop_gradient(sample.mu.weights)
    is_live = weights > 0
    lots = jnp.where(is_live, jax.random.uniform(jax.random.key(0), weights.shape), 2)
    first_fold = lots.argsort().argsort() % FOLDS

    is_single = draws < is_live.sum() + 0.5
    if sample.mu.dim > 1:
        is_single |= repeats_are_copies(is_live.sum(), jax.vmap(Column.distinct)(sample.columns))
    counts = jnp.where(is_single, 1, jnp.round(weights * draws).clip(min=1))
    turn = (jnp.arange(FOLDS)[:, None] - first_fold) % FOLDS
    return jnp.ceil((counts - turn) / FOLDS).clip(min=0) / counts
