"""Cross-fitting: each part of a sample is scored by the density of the rest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._jax import highest_precision
from mtt.estimation._context import whitened
from mtt.estimation._copies import are_copies
from mtt.estimation._mixture import Box
from mtt.estimation._network import DensityNetwork
from mtt.measure import Measure, jit, unchecked

FOLDS = 5


@jit
@highest_precision
def cross_fitted(
    network: DensityNetwork, mu: Measure, draws: Float[Array, ""], box: Box | None, anchors: int
) -> Float[Array, ""]:
    """Return the mean log-density of the atoms, each under a fit that has not seen its fold."""
    mu, columns, _ = whitened(mu, draws)
    fewer_draws = draws * (1 - 1 / FOLDS)

    def score(held_out: Float[Array, " n"]) -> Float[Array, ""]:
        rest = mu.weights * (1 - held_out)
        # The rounding is that of the whole sample, as the rest may have a constant column.
        sample = whitened(unchecked(mu.points, rest / rest.sum(), None), fewer_draws, columns)
        mixture = network._mixture(sample, fewer_draws, anchors)
        return (mu.weights * held_out) @ mixture.log_prob(mu.points, box)

    return jax.lax.map(score, _shares_of_folds(*jax.lax.stop_gradient((mu, draws)))).sum()


def _shares_of_folds(mu: Measure, draws: Float[Array, ""]) -> Float[Array, "folds n"]:
    """Return the share of each distinct atom that each fold holds out.

    The draws are dealt out like cards. Each atom starts at a fold that is random, under a fixed
    key, and an atom of several draws goes on to the next folds in turn.
    """
    is_live = mu.weights > 0
    lots = jnp.where(is_live, jax.random.uniform(jax.random.key(0), is_live.shape), 2)
    first_fold = lots.argsort().argsort() % FOLDS

    has_no_ties = draws < is_live.sum() + 0.5
    is_one_draw = has_no_ties | are_copies(mu.points, mu.weights * draws)
    counts = jnp.where(is_one_draw, 1, jnp.round(mu.weights * draws).clip(min=1))
    full_rounds, left_over = jnp.divmod(counts, FOLDS)
    gets_one_more = (jnp.arange(FOLDS)[:, None] - first_fold) % FOLDS < left_over
    return (full_rounds + gets_one_more) / counts
