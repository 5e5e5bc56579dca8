"""What `OnComponents` computes, on the host and in blocks, so that sparse groups stay sparse."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from mtt._util import dense, is_sparse
from mtt.measure import Indices, Ragged
from mtt.sklearn._data._examples import Given
from mtt.sklearn._data._samples import Atoms, Samples
from mtt.sklearn._maps._outputs import on_host
from mtt.sklearn._maps._reduction import Reduction, bounded, cuts

_CACHED = 2**17  # entries that are passed over many times
_BLOCK = 2**23  # entries that are dense at once


def components_of(reduction: Reduction, samples: Samples) -> Samples:
    """Return the components of each group. A group that recurs is computed once."""
    # One product in float64, since centring would fill a sparse matrix.
    matrix = np.asarray(reduction.axes, float) / np.asarray(reduction.units, float)[:, None]
    origin = np.asarray(reduction.centre, float) @ matrix

    def reduced(atoms: Atoms) -> Atoms:
        x = atoms.points
        blocks = [x] if is_sparse(x) else [x[rows] for rows in row_blocks(*x.shape)]
        return Atoms(np.concatenate([block @ matrix for block in blocks]) - origin, atoms.weights)

    names = tuple(f"component {j + 1}" for j in range(matrix.shape[1]))
    return Samples(samples.of_each(reduced), samples.keys, names)


def row_blocks(rows: int, columns: int) -> Iterator[slice]:
    """Cut a matrix into runs of rows that fit in memory when they are dense."""
    size = max(_BLOCK // columns, 1)
    return (slice(start, start + size) for start in range(0, rows, size))


@dataclass(frozen=True, eq=False)
class Moved:
    """A predicted population in all its columns, which are computed only when they are asked for.

    Attributes:
        atoms: The input.
        moves: The change in each atom's components.
        reduction: The components, on the host.
        c: The condition.
    """

    atoms: Atoms
    moves: Float[np.ndarray, "n k"]
    reduction: Reduction
    c: Float[np.ndarray, " covariates"]

    @property
    def effect(self) -> Float[np.ndarray, " d"]:
        """The change in each column's mean."""
        mean, mean_move = self.atoms.mean(), self.atoms.weights @ self.moves
        effect = self.reduction.in_columns(mean_move)
        effect += self.reduction.correction(mean, mean_move, self.c)
        return np.where(self._has_floor, np.maximum(effect, -mean), effect)

    def points(self, rows: Indices | slice = slice(None)) -> Float[np.ndarray, "rows d"]:
        """Return where these atoms go."""
        images = self._images(dense(self.atoms.points[rows]), self.moves[rows], slice(None))
        return bounded(images, self._cuts, self._has_floor)  # pyright: ignore[reportReturnType]

    def columns(self, columns: Indices) -> Float[np.ndarray, "n columns"]:
        """Return some columns of all the atoms."""
        images = self._images(dense(self.atoms.points[:, columns]), self.moves, columns)
        return bounded(images, self._cuts_of(images), self._has_floor[columns])  # pyright: ignore[reportReturnType]

    def thinned(self, size: int) -> "Moved":
        """Return the prediction for at most so many of the atoms."""
        rows, weights = self.atoms.some(size, np.random.default_rng(0))
        return replace(self, atoms=Atoms(self.atoms.points[rows], weights), moves=self.moves[rows])

    def _images(self, x: np.ndarray, moves: np.ndarray, columns: Indices | slice) -> np.ndarray:
        """Move atoms, without bounding them. Single precision stays single."""
        dtype = np.promote_types(x.dtype, np.float32)
        change = moves.astype(dtype) @ self.reduction.axes[columns].T
        change *= self.reduction.units[columns]
        change += self._shift[columns].astype(dtype)
        return x + change

    def _cuts_of(self, images: np.ndarray) -> Float[np.ndarray, " columns"]:
        weights = self.atoms.weights.astype(images.dtype)
        return np.asarray(
            cuts(images if weights.all() else images * (weights > 0)[:, None], weights)
        )

    @functools.cached_property
    def _shift(self) -> Float[np.ndarray, " d"]:
        mean_move = self.atoms.weights @ self.moves
        return np.asarray(self.reduction.correction(self.atoms.mean(), mean_move, self.c))

    @functools.cached_property
    def _has_floor(self) -> Bool[np.ndarray, " d"]:
        negatives = (self.atoms.live().points < 0).sum(0)
        return np.asarray(self.reduction.ranges[0] >= 0) & (negatives == 0)

    @functools.cached_property
    def _cuts(self) -> Float[np.ndarray, " d"]:
        x = self.atoms.points
        x = sparse.csc_array(x) if is_sparse(x) else x
        width = max(_CACHED // len(self.moves), 1)
        blocks = (slice(start, start + width) for start in range(0, self.atoms.dim, width))
        return np.concatenate(
            [self._cuts_of(self._images(dense(x[:, some]), self.moves, some)) for some in blocks]
        )


def moved(
    reduction: Reduction, inputs: Samples, components: Samples, images: Ragged, given: Given
) -> list[Moved]:
    """Return each group's prediction in the columns, from the images of its components."""
    reduction = on_host(reduction)
    parts = zip(inputs.groups, components.groups, images.split(images.points), given, strict=True)
    return [Moved(atoms, y - z.points, reduction, c) for atoms, z, y, c in parts]
