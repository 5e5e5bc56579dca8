"""The squared distances between the places of all queries and all keys, in plain JAX.

They come from the differences, because |x|² − 2⟨x, y⟩ + |y|² cancels badly on a wide measure.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._jax import Arrays, highest_precision

QueryPlaces = Float[Array, "*batch m H space"]
KeyPlaces = Float[Array, "*batch n H space"]
Pairs = Float[Array, "*batch H m n"]

_FEW = 3  # coordinates; JAX's own gradient stores all m × n differences for each one


def squared_distances(x: QueryPlaces, y: KeyPlaces) -> Pairs:
    """Compute |x − y|² for each query, key and head."""
    space = x.shape[-1]
    if space > _FEW:
        return _in_many_coordinates(x, y)
    differences = [_of_queries(x[..., c]) - _of_keys(y[..., c]) for c in range(space)]
    return sum(map(jnp.square, differences), start=jnp.zeros((), x.dtype))


@jax.custom_jvp
def _in_many_coordinates(x: QueryPlaces, y: KeyPlaces) -> Pairs:
    differences = x.swapaxes(-3, -2)[..., None, :] - y.swapaxes(-3, -2)[..., None, :, :]
    return jnp.square(differences).sum(-1)


@_in_many_coordinates.defjvp
@highest_precision
def _by_products(primals: Arrays, tangents: Arrays) -> tuple[Pairs, Pairs]:
    """Expand 2⟨x − y, dx − dy⟩ into products. It is linear in the places, so little cancels."""
    x, y = primals
    dx, dy = tangents
    own = _of_queries((x * dx).sum(-1)) + _of_keys((y * dy).sum(-1))
    crossed = _inner_products(dx, y) + _inner_products(x, dy)
    return _in_many_coordinates(x, y), 2 * (own - crossed)


def _inner_products(x: QueryPlaces, y: KeyPlaces) -> Pairs:
    return jnp.einsum("...mhc,...nhc->...hmn", x, y)


def _of_queries(numbers: Float[Array, "*batch m H"]) -> Float[Array, "*batch H m 1"]:
    return numbers.swapaxes(-2, -1)[..., None]


def _of_keys(numbers: Float[Array, "*batch n H"]) -> Float[Array, "*batch H 1 n"]:
    return numbers.swapaxes(-2, -1)[..., None, :]
