"""A network's loss, on examples that noise keeps it from learning by heart."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from mtt.maps import Model
from mtt.measure import Measure
from mtt.tasks import Example
from mtt.training import FlowMatching, Scalar, Supervised, sample_loss, squared_wasserstein
from mtt.transport import energy_distance, sinkhorn_divergence, wasserstein

FLOW_MATCHING = "flow matching"
SAMPLE_ENERGY = "energy between samples"  # the default of `fit` for such targets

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
class NamedLoss:
    """The loss of this name, as an objective for `fit`.

    An example's `given` is its covariates, or a dict with any of "covariates", "weight" and
    "noise". As the size of the noise is data, one compiled program serves all folds.

    Attributes:
        loss: The name.
        is_drawn: Whether the atoms were drawn from a proposal. The last column of each atom is then
            its true weight over its chance.
        space: The number of columns before any features, which a shift leaves as they are.
    """

    loss: str
    is_drawn: bool = False
    space: int | None = None

    is_pure: ClassVar[bool] = True

    def __call__(self, model: Model, example: Example, key: PRNGKeyArray) -> Scalar:
        """Return the loss on one example."""
        extras = example.given if isinstance(example.given, dict) else {"covariates": example.given}
        mu, y = example.mu, example.y
        if self.is_drawn:
            mu = Measure(mu.points[:, :-1], mu.weights * mu.points[:, -1])
        if "noise" in extras:
            key, noise_key = jax.random.split(key)
            mu, y = _with_noise(mu, y, extras["noise"], self.space, noise_key)
        example = replace(example, mu=mu, x=None, y=y, given=extras.get("covariates"))
        return extras.get("weight", 1) * _OBJECTIVES[self.loss](model, example, key)  # pyright: ignore


def _with_noise(
    mu: Measure, y: Measure | Array, size: Scalar, space: int | None, key: PRNGKeyArray
) -> tuple[Measure, Measure | Array]:
    if isinstance(y, Measure):
        # A group that lay elsewhere would probably respond in the same way.
        offset = size * jax.random.normal(key, (mu.dim,))
        offset = offset.at[space or mu.dim :].set(0)
        return mu.with_points(mu.points + offset), y.with_points(y.points + offset)
    # Dropout, with the mean 1 and the deviation `size`. A dropped value is its column's mean.
    kept = 1 / (1 + size**2)
    return mu.with_points(mu.points * jax.random.bernoulli(key, kept, mu.points.shape) / kept), y
