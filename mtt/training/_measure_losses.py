"""The default losses between a predicted measure and its target."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.measure import Measure
from mtt.transport import energy_distance, self_pairing_bias, sinkhorn_divergence, wasserstein

Scalar = Float[Array, ""]


def squared_wasserstein(prediction: Measure, target: Measure) -> Scalar:
    """Compute W₂²: exactly on a line, and otherwise by Sinkhorn."""
    return wasserstein(prediction, target, exact=False) ** 2


def transport_loss(prediction: Measure, target: Measure) -> Scalar:
    """Compute the loss for an exact target: W₂² on a line, and else the Sinkhorn divergence."""
    if target.dim == 1:
        return squared_wasserstein(prediction, target)
    return sinkhorn_divergence(prediction, target)


def sample_loss(prediction: Measure, target: Measure) -> Scalar:
    """Compute the loss for a random sample as the target: 2 E|x − y| − E|x − x′| − E|y − y′|.

    A transport loss would shrink the prediction towards the middle of the samples. The energy
    distance does not, since its gradient is linear in the target, and so is the law's on average.

    A prediction of n equal weights is a sample too. If its atoms are independent, the pairs of an
    atom with itself make it too narrow by about 2/n. The unbiased form leaves those pairs out, but
    atoms that attend to each other then space themselves evenly, and end too wide by about as
    much. Half of that correction keeps the error near 1/n for both.
    """
    weights = prediction.weights
    is_sample = ((weights == weights.max()) | (weights == 0)).all()
    correction = jnp.where(is_sample, self_pairing_bias(prediction), 0)
    return energy_distance(prediction, target) - correction / 2
