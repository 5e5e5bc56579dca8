"""`SnapshotMatching`: learns a population's law of motion from unpaired samples."""

from dataclasses import dataclass
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from mtt._util import check_positive
from mtt.evaluation import geometry_of, in_flat_space
from mtt.maps import Model, query_width
from mtt.measure import Measure, frame, positive, sanitised, unchecked
from mtt.tasks import Example
from mtt.training._flows import flow_and_target
from mtt.training._measure_losses import Scalar
from mtt.transport import energy_of_weighted_sample


@final
@dataclass(frozen=True)
class SnapshotMatching:
    """An objective that teaches an `mtt.Flow` to carry each sample of a population to the next.

    It splits the earlier sample into two random halves. One is the context, and the other rides
    along as queries. With ν the later sample, r its radius, and M the factor by which the mass
    grew, the loss is

        energy(riders, ν) + mass_weight · r · (log M of the riders − log M)²

    Both terms are in their unbiased forms, which assume independent atoms. Atoms that
    interact are not independent, and a model could lower the loss by spacing them evenly, with
    repulsion in place of noise. Riders do not see each other, so they leave no such way.

    It is `fit`'s default for the data sets of `mtt.snapshots`, and for a flow with noise whose
    targets are measures. Give the flow a few `steps`, which it then takes from each sample to the
    next. The history has the `energy`, and the `mass_error` if the masses are known.

    Args:
        mass_weight: How much the mass counts. That term is left out if the masses are unknown, or
            if the flow has no growth.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> rng = np.random.default_rng(0)
    >>> series = [rng.normal(0, 0.5 * t**0.5, (500, 1)) for t in (1, 2, 4)]
    >>> flow = mtt.Flow(mtt.Pointwise(lambda x: 0 * x), steps=1, noise="learn")
    >>> flow = mtt.fit(flow, mtt.snapshots(series, [1, 2, 4]), 200, progress=False).model
    >>> print(f"{flow.noise_level():.1f}")
    0.5
    """

    mass_weight: float = 0.3

    def __post_init__(self) -> None:
        check_positive(mass_weight=self.mass_weight)

    def __call__(
        self, model: Model, example: Example, key: PRNGKeyArray
    ) -> tuple[Scalar, dict[str, Scalar]]:
        """Return the loss of a `Flow`, or of a head on one, and its parts by name."""
        flow, (nu, start, duration, log_mass) = flow_and_target(model, example, self)
        halves_key, flow_key = jax.random.split(key)
        context, riders = _halves(sanitised(example.mu), halves_key)
        riders = riders.with_points(riders.points[:, : query_width(flow, riders.dim)])
        _, of_riders = flow.carry(context, riders, start, duration, key=flow_key)

        dim = min(riders.dim, nu.dim)  # either may lack the features
        prediction, target = (
            rho.with_points(rho.points[:, :dim]) for rho in (of_riders.measure, nu)
        )
        prediction, target = in_flat_space(geometry_of(flow, context.dim), prediction, target)
        energy = energy_of_weighted_sample(prediction, target)
        if log_mass is None or flow.growth is None:
            return energy, {"energy": energy}
        mass_error = of_riders.log_mass - log_mass
        squared_bias = mass_error**2 - _variance_of_log_mass(riders, of_riders.measure)
        radius = jax.lax.stop_gradient(frame(target).scale) * target.dim**0.5
        loss = energy + self.mass_weight * radius * squared_bias
        return loss, {"energy": energy, "mass_error": jnp.abs(mass_error)}


def _variance_of_log_mass(before: Measure, after: Measure) -> Scalar:
    """Estimate how the log-mass of independent atoms varies between samples, by the delta method.

    Left in the loss, that variance would reward a growth rate that is too even.
    """
    pairs = positive(1 - jnp.square(before.weights).sum())
    return jnp.square(after.weights - before.weights).sum() / pairs


def _halves(mu: Measure, key: PRNGKeyArray) -> tuple[Measure, Measure]:
    """Deal the live atoms out to two measures. If there is only one, both get it."""
    order = jnp.argsort(jax.random.uniform(key, (mu.size,)) + (mu.weights == 0))
    first, second = order[::2], order[min(1, mu.size - 1) :: 2]
    second = second.at[0].set(jnp.where(mu.weights[second[0]] > 0, second[0], first[0]))

    def half(rows: jax.Array) -> Measure:
        weights = mu.weights[rows] / positive(mu.weights[rows].sum())
        return unchecked(mu.points[rows], weights, None if mu.times is None else mu.times[rows])

    return half(first), half(second)
