"""`FlowMatching`: trains the field of a flow without solving its equation."""

from dataclasses import dataclass, replace
from typing import Protocol, final, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._util import describe
from mtt.evaluation import for_example, in_flat_space
from mtt.maps import Model
from mtt.measure import Geometry, Measure, sanitised
from mtt.tasks import Example
from mtt.training._measure_losses import Scalar
from mtt.transport import rough_plan

# Of features over places in the pairing. A wrong partner teaches a wrong flow, a far one does not.
_EMPHASIS = 8


@runtime_checkable
class Flowing(Protocol):
    """What training asks of a model that moves atoms along a field, as `mtt.Flow` does."""

    duration: float

    def velocity(
        self, mu: Measure, t: ArrayLike, *, key: PRNGKeyArray | None
    ) -> Float[Array, "n d"]: ...

    def input_geometry(self) -> Geometry: ...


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

    See Lipman et al., "Flow Matching for Generative Modeling" (2023), and for the coupling, Tong et
    al., "Improving and Generalizing Flow-Based Generative Models with Minibatch Optimal Transport".
    For curved spaces, see Chen and Lipman, "Flow Matching on General Geometries" (2024).

    >>> from flax import nnx
    >>> import mtt
    >>> field = mtt.Transformer(1, 1, width=8, depth=1, covariates=1, rngs=nnx.Rngs(0))
    >>> flow = mtt.Flow(field, time_dependent=True)
    >>> data = mtt.Dataset([mtt.Measure([[0], [1]])], [mtt.Measure([[2], [3]])], holdout=0)
    >>> flow = mtt.fit(flow, data, 200, objective=mtt.FlowMatching(), progress=False).model
    >>> print(f"{flow.push(mtt.Measure([[0], [1]])).mean().item():.1f}")
    2.5
    """

    def __call__(self, model: Model, example: Example, key: PRNGKeyArray) -> Scalar:
        """Return the loss of a `Flow`, or of a head on one such as `Pushforward`, on an example."""
        flow = _flow_of(model, example)
        geometry = flow.input_geometry()
        mu, nu = map(sanitised, _ends_of(example, geometry))
        partner_key, time_key, dropout_key = jax.random.split(key, 3)
        _, features = geometry.split(mu.points)
        x, y = _partners(geometry, mu, nu, partner_key)
        t = jax.random.uniform(time_key, dtype=y.dtype)
        z, wanted = geometry.geodesic(x, geometry.displacement(x, y), t)
        mu_t = mu.with_points(jnp.hstack([z, features]))
        velocity = flow.velocity(mu_t, t * flow.duration, key=dropout_key)
        errors = flow.duration * geometry.tangent(z, velocity) - wanted
        return mu.with_points(errors**2).mean().mean()


def _partners(
    geometry: Geometry, mu: Measure, nu: Measure, key: PRNGKeyArray
) -> tuple[Float[Array, "n space"], Float[Array, "n space"]]:
    """Return the places of μ, and for each a place of ν that is drawn from its row of the plan."""
    if nu.dim < mu.dim:  # ν has no features to pair by
        mu = geometry.places_of(mu)
        geometry = replace(geometry, space=None)
    plan = rough_plan(*in_flat_space(geometry, mu, nu, _EMPHASIS))
    x, y = geometry.places_of(mu).points, geometry.places_of(nu).points
    return x, y[jax.random.categorical(key, jnp.log(plan))]


def _flow_of(model: Model, example: Example) -> Flowing:
    """Find and check the flow to train, under the example's condition."""
    flow = model if isinstance(model, Flowing) else getattr(model, "body", model)
    if not isinstance(flow, Flowing):
        raise ValueError(
            f"FlowMatching trains an mtt.Flow, got a {type(flow).__name__}. Build the field with "
            "covariates=1, and pass mtt.Flow(field, time_dependent=True)."
        )
    if not flow.duration:
        raise ValueError("FlowMatching follows paths for some time, so the duration cannot be 0.")
    return for_example(flow, example)  # pyright: ignore[reportArgumentType, reportReturnType]


def _ends_of(example: Example, geometry: Geometry) -> tuple[Measure, Measure]:
    mu, nu = example.mu, example.y
    if not isinstance(nu, Measure) or nu.dim not in (mu.dim, geometry.place_dim(mu.dim)):
        raise ValueError(
            f"FlowMatching needs a target that is a measure of dimension {mu.dim}, as the input "
            f"is, or of its places alone, got {describe(nu)}."
        )
    return mu, nu
