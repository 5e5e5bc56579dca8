"""Evaluates a user's kernel κ(x, y) on many pairs of points, and chooses those points.

Everything here is in float64, and in the coordinates of the cube [−1, 1]ᵈ.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mtt._util import describe, first, float_array, written_in_jax
from mtt.search import Box

IntegralKernel = Callable[[Array, Array], ArrayLike | Sequence[ArrayLike]]
Points = Float[np.ndarray, "_ d"]
Table = Float[np.ndarray, "d_out xs ys"]

BLOCK = 128  # points on each side of one compiled call


class SampledKernel:
    """A kernel κ, as a function from two lists of points to the table of its values."""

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
        block = np.zeros((BLOCK, self.dim))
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
            for rows, columns in itertools.product(blocks_of(len(xs)), blocks_of(len(ys))):
                table[:, rows, columns] = self._on_block(xs[rows], ys[columns])
        if not np.isfinite(table).all():
            h, i, j = first(~np.isfinite(table))
            raise ValueError(
                f"kernel returns the non-finite value {table[h, i, j]} at x = {xs[i].tolist()} "
                f"and y = {ys[j].tolist()}. It must be finite on all of the box."
            )
        return table

    def _on_block(self, xs: Points, ys: Points) -> Table:
        """Evaluate one block. A short one is padded, so that one compiled program serves all."""
        shape = (BLOCK, self.dim)
        values = self._on_pairs(np.resize(xs, shape), np.resize(ys, shape))
        return np.asarray(values)[:, : len(xs), : len(ys)]


def blocks_of(count: int) -> list[slice]:
    """Split so many points into blocks of `BLOCK`."""
    return [slice(start, start + BLOCK) for start in range(0, count, BLOCK)]


def norms(vectors: Float[np.ndarray, "d_out *shape"]) -> Float[np.ndarray, "*shape"]:
    """Return the Euclidean norms along the first axis, even where squares would overflow."""
    squares = np.einsum("h...,h...->...", vectors, vectors)
    if 1e-200 < squares.max() < 1e200:
        return np.sqrt(squares)
    return np.hypot.reduce(abs(vectors))


def grid(axes: list[Float[np.ndarray, " _"]]) -> Points:
    """Return all combinations of the coordinates, with the last one changing fastest."""
    return np.array(list(itertools.product(*axes)))


def scattered(rng: np.random.Generator, count: int, dim: int) -> Points:
    """Draw points, many of them on the faces and corners, where polynomials err the most."""
    angles = rng.uniform(0, np.pi, (count, dim))
    return (1.1 * np.cos(angles)).clip(-1, 1)


def covering(rng: np.random.Generator, count: int, dim: int) -> Points:
    """Return `count` points: a grid with at most three quarters of them, and scattered ones."""
    side = int((0.75 * count) ** (1 / dim))
    if side % 2 == 0:
        side -= 1  # so that the grid holds the centre
    line = np.sin(np.linspace(-np.pi / 2, np.pi / 2, side)) if side > 1 else np.zeros(1)
    points = grid([line] * dim)
    return np.concatenate([points, scattered(rng, count - len(points), dim)])
