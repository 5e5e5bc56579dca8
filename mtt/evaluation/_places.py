"""Compares a prediction with its target in the geometry of the model's outputs."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._util import AnyArray
from mtt.maps import Model
from mtt.measure import Geometry, Measure, frame, mixture, sanitised
from mtt.transport import flat_places_in


def geometry_of(model: object, dim: int, chosen: Geometry | None = None) -> Geometry:
    """Return the geometry of a model's predictions for inputs of this dimension, unless chosen.

    That of a plain function is flat. The result counts the place from the front, so that it also
    suits a target that has no features.
    """
    geometry = chosen or (model.output_geometry() if isinstance(model, Model) else Geometry())
    is_from_the_end = geometry.space is not None and geometry.space < 0
    return replace(geometry, space=geometry.place_dim(dim)) if is_from_the_end else geometry


def without_unscored(geometry: Geometry, points: AnyArray, target_dim: int) -> AnyArray:
    """Drop the features of predicted points, if their targets are places alone."""
    if geometry.space is None or target_dim != geometry.place_dim(points.shape[-1]):
        return points
    return points[..., :target_dim]


def nearest_copies(
    geometry: Geometry, target: Float[AnyArray, "m d"], estimate: Float[AnyArray, "m d"]
) -> Float[Array, "m d"]:
    """Move each target by whole periods, to the copy of it that is nearest to its estimate."""
    estimate = jnp.nan_to_num(jax.lax.stop_gradient(estimate))
    start, _ = geometry.split(estimate)
    end, features = geometry.split(jnp.asarray(target))
    return jnp.hstack([start + geometry.displacement(start, end), features])


def in_flat_space(
    geometry: Geometry, prediction: Measure, target: Measure, emphasis: float = 3
) -> tuple[Measure, Measure]:
    """Return both measures in a flat space, in which they are equal only if they were before.

    Any features stay with their places, or a model could send each species to another's target.
    Each is scaled to `emphasis` times the radius of the places, so that its own units do not
    matter, and so that even a long move costs less than a change of species.
    """
    if geometry == Geometry() or prediction.dim != target.dim:
        return prediction, target
    pair = sanitised(prediction), sanitised(target)
    places = flat_places_in(geometry, *pair)
    if geometry.place_dim(target.dim) == target.dim:
        return places
    features = [rho.with_points(geometry.split(rho.points)[1]) for rho in pair]
    pooled, all_places = jax.lax.stop_gradient((_pooled(features), _pooled(places)))
    reach = emphasis * frame(all_places).scale * all_places.dim**0.5
    spreads = jax.vmap(lambda column: frame(pooled.with_points(column[:, None])).scale, 1)
    scaled = [(rho.points - pooled.mean()) * reach / spreads(pooled.points) for rho in features]
    first, second = (
        rho.with_points(jnp.hstack([rho.points, columns]))
        for rho, columns in zip(places, scaled, strict=True)
    )
    return first, second


def _pooled(measures: Sequence[Measure]) -> Measure:
    """Mix measures equally, without their times."""
    return mixture([Measure(rho.points, rho.weights) for rho in measures])
