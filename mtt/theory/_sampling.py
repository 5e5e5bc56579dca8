"""A user's kernel on pairs of points, and the search for where an approximation of it is worst.

All of it is in float64, and in the coordinates of the cube [−1, 1]ᵈ.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mtt._util import describe, first, float_array, written_in_jax
from mtt.search import Box

IntegralKernel = Callable[[Array, Array], ArrayLike | Sequence[ArrayLike]]
Points = Float[np.ndarray, "_ d"]
Table = Float[np.ndarray, "d_out xs ys"]

_BLOCK = 128  # points on each side of one compiled call
_PEAKS = 8  # the worst pairs, around which the search closes in


class Sampled:
    """κ, as a function from two lists of points to the table of its values."""

    def __init__(self, kernel: IntegralKernel, box: Box) -> None:
        if not callable(kernel):
            raise ValueError(f"kernel must be a function of (x, y), got {describe(kernel)}.")

        def value(x: Float[Array, " d"], y: Float[Array, " d"]) -> Float[Array, " d_out"]:
            k = float_array(kernel(x, y), "kernel(x, y)")
            if k.ndim > 1 or not k.size:
                raise ValueError(f"kernel must return a number or a vector, got shape {k.shape}.")
            return jnp.ravel(k)

        self.box = box
        self.dim = len(box.low)
        block = np.zeros((_BLOCK, self.dim))
        with jax.enable_x64(), written_in_jax("kernel runs", "Branch with jnp.where."):
            on_row = jax.vmap(value, in_axes=(None, 0), out_axes=1)
            on_pairs = jax.jit(jax.vmap(on_row, in_axes=(0, None), out_axes=1))
            program, shape = jax.make_jaxpr(on_pairs, return_shape=True)(block, block)
        if jnp.result_type(float) != jnp.float64 and "bit_width=64" in str(program):
            raise ValueError(
                "kernel draws random numbers, which come out differently in float64, where it is "
                "sampled. Draw them outside the kernel."
            )
        self.out_dim = shape.shape[0]
        self._on_pairs = on_pairs

    def __call__(self, xs: Points, ys: Points) -> Table:
        xs = self.box.from_cube(xs)
        ys = self.box.from_cube(ys)
        table = np.empty((self.out_dim, len(xs), len(ys)))
        with jax.enable_x64():
            for rows, columns in itertools.product(_blocks(len(xs)), _blocks(len(ys))):
                table[:, rows, columns] = self._on_block(xs[rows], ys[columns])
        if not np.isfinite(table).all():
            h, i, j = first(~np.isfinite(table))
            raise ValueError(
                f"kernel returns the non-finite value {table[h, i, j]} at x = {xs[i].tolist()} "
                f"and y = {ys[j].tolist()}. It must be finite on all of the box."
            )
        return table

    def _on_block(self, xs: Points, ys: Points) -> Table:
        """Fill up a short block, so that one compiled program serves all."""
        shape = (_BLOCK, self.dim)
        values = self._on_pairs(np.resize(xs, shape), np.resize(ys, shape))
        return np.asarray(values)[:, : len(xs), : len(ys)]


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]


def lengths(vectors: Float[np.ndarray, "d_out *shape"]) -> Float[np.ndarray, "*shape"]:
    """The Euclidean norms along the first axis, even where the squares leave the float range."""
    squares = np.einsum("h...,h...->...", vectors, vectors)
    if 1e-200 < squares.max() < 1e200:
        return np.sqrt(squares)
    return np.hypot.reduce(abs(vectors))


def grid(axes: list[Float[np.ndarray, " _"]]) -> Points:
    """All combinations of the coordinates, with the last one changing fastest."""
    return np.array(list(itertools.product(*axes)))


def scattered(rng: np.random.Generator, count: int, dim: int) -> Points:
    """Random points, many of them on the faces and corners, where polynomials err the most."""
    angles = rng.uniform(0, np.pi, (count, dim))
    return (1.1 * np.cos(angles)).clip(-1, 1)


def covering(rng: np.random.Generator, count: int, dim: int) -> Points:
    """At most `count` points: the finest grid that three quarters allow, and scattered ones."""
    side = int((0.75 * count) ** (1 / dim))
    if side % 2 == 0:
        side -= 1  # so that the grid holds the centre
    line = np.sin(np.linspace(-np.pi / 2, np.pi / 2, side)) if side > 1 else np.zeros(1)
    points = grid([line] * dim)
    return np.concatenate([points, scattered(rng, count - len(points), dim)])


class Peaks(NamedTuple):
    """The pairs with the largest errors, worst first."""

    errors: Float[np.ndarray, " peaks"]
    xs: Points
    ys: Points


class LowRank(Protocol):
    """An approximation κ(x, y) ≈ Σᵣ aᵣ(x) bᵣ(y)."""

    def left(self, xs: Points) -> Float[np.ndarray, "d_out xs terms"]:
        """aᵣ(x)."""
        ...

    def right(self, ys: Points) -> Float[np.ndarray, "d_out terms ys"]:
        """bᵣ(y)."""
        ...


def peaks(
    kernel: Sampled, approximation: LowRank, points: Points, rng: np.random.Generator
) -> Peaks:
    """The largest errors over all pairs of the points, and then between the points near those."""

    def worst_pairs(xs: Points, ys: Points) -> Peaks:
        """The worst of the xs, each with its worst partner."""
        right = approximation.right(ys)
        errors = []
        partners = []
        for rows in _blocks(len(xs)):
            misses = lengths(kernel(xs[rows], ys) - approximation.left(xs[rows]) @ right)
            errors.append(misses.max(1))
            partners.append(misses.argmax(1))
        errors = np.concatenate(errors)
        partners = np.concatenate(partners)
        worst = np.argsort(-errors)[:_PEAKS]
        return Peaks(errors[worst], xs[worst], ys[partners[worst]])

    def around(centres: Points, radius: float) -> Points:
        moves = radius * rng.uniform(-1, 1, (_BLOCK // _PEAKS, *centres.shape))
        moves[0] = 0
        return (centres + moves).clip(-1, 1).reshape(-1, kernel.dim)

    found = worst_pairs(points, points)
    for radius in np.geomspace(0.5, 1e-4, 24):
        found = worst_pairs(around(found.xs, radius), around(found.ys, radius))
    return found
