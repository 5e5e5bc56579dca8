"""A run's loss, on examples that noise keeps it from learning by heart."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from mtt.maps import Model
from mtt.measure import Measure
from mtt.runs._plan import FLOW_MATCHING, SAMPLE_ENERGY
from mtt.tasks import Example
from mtt.training import FlowMatching, Scalar, Supervised, sample_loss, squared_wasserstein
from mtt.transport import energy_distance, sinkhorn_divergence, wasserstein

_OBJECTIVES = {
    "squared": Supervised(optax.squared_error),
    "absolute": Supervised(lambda prediction, target: jnp.abs(prediction - target)),
    "cross-entropy": Supervised(optax.softmax_cross_entropy_with_integer_labels),
    "w1": Supervised(functools.partial(wasserstein, p=1)),
    "w2": Supervised(squared_wasserstein),
    "sinkhorn": Supervised(sinkhorn_divergence),
    "energy": Supervised(functools.partial(energy_distance, unbiased=True)),
    SAMPLE_ENERGY: Supervised(sample_loss),
    FLOW_MATCHING: FlowMatching(),
}


@dataclass(frozen=True)
class RunObjective:
    """The named loss. Each example holds the size of its noise, so that one program serves all."""

    loss: str
    is_noisy: bool

    is_pure: ClassVar[bool] = True

    def __call__(self, model: Model, example: Example, key: PRNGKeyArray) -> Scalar:
        """On one example."""
        if self.is_noisy:
            key, noise_key = jax.random.split(key)
            example = _with_noise(example, noise_key)
        return _OBJECTIVES[self.loss](model, example, key)  # pyright: ignore[reportArgumentType]


def _with_noise(example: Example, key: PRNGKeyArray) -> Example:
    mu, y = example.mu, example.y
    size, given = example.given["noise"], example.given.get("covariates")
    if isinstance(y, Measure):
        # A group that lay elsewhere would probably respond in the same way.
        offset = size * jax.random.normal(key, (mu.dim,))
        mu = mu.with_points(mu.points + offset)
        y = y.with_points(y.points + offset)
    else:
        # Dropout, with the mean 1 and the deviation `size`. A dropped value is its column's mean.
        kept = 1 / (1 + size**2)
        mu = mu.with_points(mu.points * jax.random.bernoulli(key, kept, mu.points.shape) / kept)
    return replace(example, mu=mu, x=None, y=y, given=given)
