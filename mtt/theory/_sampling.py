"""A user's kernel on pairs of points, and the search for where an approximation of it is worst.

All of it is in float64, and in the coordinates of the cube [−1, 1]ᵈ.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mtt._util.checks import describe, first, float_array, written_in_jax
from mtt.theory._box import Box

Points = Float[np.ndarray, "_ d"]
Table = Float[np.ndarray, "d_out xs ys"]

_BLOCK = 128  # points on each side of one compiled call
_SUSPECTS = 8  # the worst pairs, around which the search closes in


class Sampled:
    """κ, as a function from two lists of points to the table of its values."""

    def __init__(self, kernel: Callable[[Array, Array], Any], box: Box) -> None:
        if not callable(kernel):
            raise ValueError(f"kernel must be a function of (x, y), got {describe(kernel)}.")

        def value(x: Array, y: Array) -> Array:
            k = float_array(kernel(x, y), "kernel(x, y)")
            if k.ndim > 1 or not k.size:
                raise ValueError(f"kernel must return a number or a vector, got shape {k.shape}.")
            return jnp.ravel(k)

        self.box, self.dim = box, len(box.low)
        block = np.zeros((_BLOCK, self.dim))
        with jax.enable_x64(), written_in_jax("kernel runs", "Branch with jnp.where."):
            on_pairs = jax.jit(jax.vmap(jax.vmap(value, (None, 0), 1), (0, None), 1))
            program, shape = jax.make_jaxpr(on_pairs, return_shape=True)(block, block)
        if jnp.result_type(float) != jnp.float64 and "bit_width=64" in str(program):
            raise ValueError(
                "kernel draws random numbers, which come out differently in float64, where it is "
                "sampled. Draw them outside the kernel."
            )
        self.out_dim = shape.shape[0]
        self._on_pairs = on_pairs

    def __call__(self, xs: Points, ys: Points) -> Table:
        xs, ys = self.box.from_cube(xs), self.box.from_cube(ys)
        table = np.empty((self.out_dim, len(xs), len(ys)))
        with jax.enable_x64():
            for i, j in itertools.product(range(0, len(xs), _BLOCK), range(0, len(ys), _BLOCK)):
                x, y = xs[i : i + _BLOCK], ys[j : j + _BLOCK]
                block = self._on_pairs(*(np.resize(z, (_BLOCK, self.dim)) for z in (x, y)))
                table[:, i : i + _BLOCK, j : j + _BLOCK] = np.asarray(block)[:, : len(x), : len(y)]
        if not np.isfinite(table).all():
            h, i, j = first(~np.isfinite(table))
            raise ValueError(
                f"kernel returns the non-finite value {table[h, i, j]} at x = {xs[i].tolist()} "
                f"and y = {ys[j].tolist()}. It must be finite on all of the box."
            )
        return table


def lengths(vectors: np.ndarray) -> np.ndarray:
    """The Euclidean norms along the first axis, even where the squares leave the float range."""
    squares = np.einsum("h...,h...->...", vectors, vectors)
    return np.sqrt(squares) if 1e-200 < squares.max() < 1e200 else np.hypot.reduce(abs(vectors))


def grid(axes: list[np.ndarray]) -> Points:
    """All combinations of the coordinates, with the last one changing fastest."""
    return np.array(list(itertools.product(*axes)))


def scattered(rng: np.random.Generator, count: int, dim: int) -> Points:
    """Random points, many of them on the faces and corners, where polynomials err the most."""
    return (1.1 * np.cos(rng.uniform(0, np.pi, (count, dim)))).clip(-1, 1)


def covering(rng: np.random.Generator, count: int, dim: int) -> Points:
    """At most `count` points: the finest grid that three quarters allow, and scattered ones."""
    side = int((0.75 * count) ** (1 / dim))
    side -= 1 - side % 2  # odd, to hold the centre
    line = np.sin(np.linspace(-np.pi / 2, np.pi / 2, side)) if side > 1 else np.zeros(1)
    points = grid([line] * dim)
    return np.concatenate([points, scattered(rng, count - len(points), dim)])


class Peaks(NamedTuple):
    """The pairs with the largest errors, worst first."""

    errors: Float[np.ndarray, " suspects"]
    xs: Points
    ys: Points


def peaks(kernel: Sampled, approximation: Any, points: Points, rng: np.random.Generator) -> Peaks:
    """The largest errors over all pairs of the points, and then between the points near those."""

    def rows(xs: Points, ys: Points) -> Peaks:
        """The worst partner of each x."""
        errors, partners, right = [], [], approximation.right(ys)
        for start in range(0, len(xs), _BLOCK):
            block = xs[start : start + _BLOCK]
            misses = lengths(kernel(block, ys) - approximation.left(block) @ right)
            errors.append(misses.max(1))
            partners.append(misses.argmax(1))
        return Peaks(np.concatenate(errors), xs, ys[np.concatenate(partners)])

    def around(centres: Points, radius: float) -> Points:
        moves = radius * rng.uniform(-1, 1, (_BLOCK // _SUSPECTS, *centres.shape))
        moves[0] = 0
        return (centres + moves).clip(-1, 1).reshape(-1, kernel.dim)

    def worst(found: Peaks) -> Peaks:
        order = np.argsort(-found.errors)[:_SUSPECTS]
        return Peaks(*(array[order] for array in found))

    found = worst(rows(points, points))
    for radius in np.geomspace(0.5, 1e-4, 24):
        found = worst(rows(around(found.xs, radius), around(found.ys, radius)))
    return found
