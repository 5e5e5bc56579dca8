"""`FlowMatching`: trains the field of a flow without solving its equation."""

import math
from dataclasses import dataclass, replace
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._util import check_positive
from mtt.evaluation import in_flat_space
from mtt.kernels import softmax
from mtt.maps import Flow, Model
from mtt.measure import Geometry, Measure, positive, sanitised, unchecked
from mtt.tasks import Example
from mtt.training._flows import flow_and_target
from mtt.training._measure_losses import Scalar
from mtt.transport import rough_plan, rough_unbalanced_plan

# Of features over places in the pairing. A wrong partner teaches a wrong flow, a far one does not.
_EMPHASIS = 8

_LEAST_GAIN = 1e-4  # an atom with no partner still keeps this share of its weight


@final
@dataclass(frozen=True)
class FlowMatching:
    """Flow matching: an objective that teaches an `mtt.Flow` to carry μ to the target measure ν.

    It trains the flow's field without solving the flow's equation, so a step is cheap. It couples
    μ and ν by entropic optimal transport, and draws a partner y for each atom x, and one time t.
    With z = (1 − t)x + ty, and μₜ the measure of all the z, the loss is

        Σᵢ wᵢ |field(μₜ, zᵢ) − (yᵢ − xᵢ)|² / d

    for a flow of duration 1. It is least for a field whose flow ends at ν, with all of its spread,
    and it does not fall to zero. The measures may have any weights and sizes. Each step holds their
    n × m plan, so give a `Dataset` a `max_atoms` of about 100.

    On a torus or on the sphere, z follows the shortest path from x to y, and the field learns its
    velocity there. Features are carried along. If ν has them too, like is paired with like.

    With `unbalanced`, the plan may give an atom more or less than its weight, so that a cluster
    that has grown is not taken for one that others have moved to. A flow with growth learns that
    gain as its rate, together with any known change of the total mass, and still ends at ν. For a
    flow without growth, both marginals are free, and an atom counts by the mass that it sends.

    The targets may also be those of `mtt.snapshots`. For noise, use `SnapshotMatching`.

    See Lipman et al., "Flow Matching for Generative Modeling" (2023), and for the coupling, Tong et
    al., "Improving and Generalizing Flow-Based Generative Models with Minibatch Optimal Transport".
    For curved spaces, see Chen and Lipman, "Flow Matching on General Geometries" (2024).

    Args:
        unbalanced: The penalty ρ of `mtt.optimal_transport`, as a multiple of the measures' total
            variance. With 1, mass moves up to about their radius, and grows or shrinks beyond that.

    >>> from flax import nnx
    >>> import mtt
    >>> field = mtt.Transformer(1, 1, width=8, depth=1, covariates=1, rngs=nnx.Rngs(0))
    >>> flow = mtt.Flow(field, time_dependent=True)
    >>> data = mtt.Dataset([mtt.Measure([[0], [1]])], [mtt.Measure([[2], [3]])], holdout=0)
    >>> flow = mtt.fit(flow, data, 200, objective=mtt.FlowMatching(), progress=False).model
    >>> print(f"{flow.push(mtt.Measure([[0], [1]])).mean().item():.1f}")
    2.5
    """

    unbalanced: float | None = None

    def __post_init__(self) -> None:
        if self.unbalanced is not None:
            check_positive(unbalanced=self.unbalanced)

    def __call__(self, model: Model, example: Example, key: PRNGKeyArray) -> Scalar:
        """Return the loss of a `Flow`, or of a head on one such as `Pushforward`, on an example."""
        flow, (nu, start, duration, log_mass) = flow_and_target(model, example, self)
        if flow.noise is not None:
            raise ValueError(
                "FlowMatching learns a field that reaches the target without noise, and this flow "
                "has noise. Train it with mtt.SnapshotMatching(), or leave the noise out."
            )
        geometry = flow.input_geometry()
        mu, nu = sanitised(example.mu), sanitised(nu)
        partner_key, time_key, dropout_key = jax.random.split(key, 3)
        plan = self._plan(flow, mu, nu)
        x, features = geometry.split(mu.points)
        y = _places(geometry, mu, nu)[jax.random.categorical(partner_key, jnp.log(plan))]
        t = jax.random.uniform(time_key, dtype=y.dtype)
        z, wanted = geometry.geodesic(x, geometry.displacement(x, y), t)
        mu_t = mu.with_points(jnp.hstack([z, features]))

        gains = jnp.log(jnp.maximum(plan.sum(1) / positive(mu.weights), _LEAST_GAIN))
        if flow.growth is not None:
            mu_t = unchecked(mu_t.points, softmax(t * gains, mu.weights), mu.times)
        velocity = flow.velocity(mu_t, start + t * duration, key=dropout_key)
        errors = jnp.square(duration * geometry.tangent(z, velocity) - wanted).mean(1)
        if flow.growth is None:
            weights = mu.weights if self.unbalanced is None else plan.sum(1)
            return unchecked(errors[:, None], weights, None).mean()[0]

        rates = flow.growth_rate(mu_t, start + t * duration, key=dropout_key)
        misses = duration * rates - gains - (0 if log_mass is None else log_mass)
        variance = jnp.diag(geometry.places_of(mu_t).covariance()).mean()  # gives them one unit
        return mu_t.with_points((errors + positive(variance) * misses**2)[:, None]).mean()[0]

    def _plan(self, flow: Flow, mu: Measure, nu: Measure) -> Float[Array, "n m"]:
        geometry = flow.input_geometry()
        if nu.dim < mu.dim:  # ν has no features to pair by
            mu = geometry.places_of(mu)
            geometry = replace(geometry, space=None)
        mu, nu = in_flat_space(geometry, mu, nu, _EMPHASIS)
        if self.unbalanced is None:
            return rough_plan(mu, nu)
        rho = float(self.unbalanced)
        return rough_unbalanced_plan(mu, nu, (rho, rho if flow.growth is None else math.inf))


def _places(geometry: Geometry, mu: Measure, nu: Measure) -> Float[Array, "m space"]:
    """Return the places of ν, which may lack the features of μ."""
    return nu.points[:, : geometry.place_dim(mu.dim)]
