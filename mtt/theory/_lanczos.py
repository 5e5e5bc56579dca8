"""Lanczos's method, for the top eigenvector of a positive semidefinite matrix A."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.measure import positive

Vector = Float[Array, " size"]

_FAILURE = 1e-3  # the chance of an unlucky start
_SQUARINGS = 16


def iterations_for(size: int, accuracy: float) -> int:
    """Return enough iterations for this relative error in the eigenvalue, whatever the spectrum.

    After k iterations from a random start, the chance of a larger error is at most
    1.648 √size exp(−√accuracy (2k − 1)) (Kuczyński and Woźniakowski, 1992).
    """
    degree = math.log(1.648 * math.sqrt(size) / _FAILURE) / math.sqrt(accuracy)
    return min(math.ceil((degree + 1) / 2), size)


class _Krylov(NamedTuple):
    basis: Float[Array, "iterations size"]  # orthonormal rows, and then zeros
    projection: Float[Array, "iterations iterations"]  # the lower triangle of A in that basis
    next_row: Vector


def top_eigenvector(matvec: Callable[[Vector], Vector], start: Vector, iterations: int) -> Vector:
    """Return the best unit vector in the Krylov space of `start`, where `matvec(v)` is Av."""

    def extend(i: int, space: _Krylov) -> _Krylov:
        basis = space.basis.at[i].set(space.next_row)
        image = matvec(space.next_row)
        projection = space.projection.at[i].set(_dot(basis, image))
        return _Krylov(basis, projection, _new_direction(basis, image))

    empty = _Krylov(
        basis=jnp.zeros((iterations, len(start)), start.dtype),
        projection=jnp.zeros((iterations, iterations), start.dtype),
        next_row=_unit(start),
    )
    basis, lower, _ = jax.lax.fori_loop(0, iterations, extend, empty)
    return _unit(_dot(_by_squaring(lower + jnp.tril(lower, -1).T), basis))


def _new_direction(basis: Float[Array, "iterations size"], vector: Vector) -> Vector:
    """Return the unit vector that `vector` adds to the basis, or 0 if it adds only rounding."""

    def outside(vector: Vector) -> Vector:
        return vector - _dot(_dot(basis, vector), basis)

    rest = outside(_unit(outside(vector)))
    return jnp.where(jnp.linalg.norm(rest) < 0.5, 0, _unit(rest))


def _by_squaring(matrix: Float[Array, "k k"]) -> Float[Array, " k"]:
    """Find the top eigenvector by squaring. `eigh` under `vmap` can deadlock jaxlib 0.10."""

    def square(_: int, power: Float[Array, "k k"]) -> Float[Array, "k k"]:
        power /= positive(jnp.abs(power).max())
        return _dot(power, power)

    power = jax.lax.fori_loop(0, _SQUARINGS, square, matrix)
    return power[jnp.argmax(jnp.diag(power))]


def _unit(vector: Vector) -> Vector:
    vector /= positive(jnp.abs(vector).max())
    return vector / positive(jnp.linalg.norm(vector))


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, precision="highest")
