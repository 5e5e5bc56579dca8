"""Stratified sampling: cuts a large measure into cells, and lets a few atoms stand for each."""

import heapq
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mtt.measure._measure import Measure, unchecked
from mtt.measure._ragged import Ragged

Points = Float[np.ndarray, "n d"]
Weights = Float[np.ndarray, " n"]


class _Cell(NamedTuple):
    """A cell that waits in a heap to be split, the most urgent first."""

    urgency: float  # less the variance that one draw from it would add to the mean
    number: int  # which breaks ties
    rows: Int[np.ndarray, " count"]
    below: Bool[np.ndarray, " count"]  # its mean, in the coordinate that varies most


class Cells(NamedTuple):
    """A partition of a measure: the mass of each cell, and the measure within it."""

    masses: Weights
    inside: Ragged

    def members(self, rng: np.random.Generator) -> Measure:
        """Draw one atom from each cell, with the cell's mass. Its integrals are unbiased."""
        return unchecked(self._drawn(rng), self.masses, None)

    def mirrored(self, rng: np.random.Generator) -> Measure:
        """Draw one atom from each cell, and add its mirror image in the cell's mean.

        Each pair has its cell's mean, and on average its covariance. That is far more accurate if
        the cells are small, but it hides any skew within them.
        """
        drawn = self._drawn(rng)
        images = 2 * self.inside.mean(self.inside.points) - drawn
        return unchecked(np.concatenate([drawn, images]), np.tile(self.masses / 2, 2), None)

    def _drawn(self, rng: np.random.Generator) -> Points:
        """Draw one point from each cell."""
        draw = self.inside.sample(np.arange(len(self.masses)), 1, rng)
        return self.inside.points[draw.rows[:, 0]]


class Strata:
    """A partition of the live atoms, which is refined where sampling has the most variance."""

    def __init__(self, points: Points, weights: Weights) -> None:
        self._points = points
        self._weights = np.asarray(weights, float) / weights.sum(dtype=float)
        self._numbers = itertools.count()
        self._heap = [self._cell(np.flatnonzero(self._weights))]

    def cells(self, count: int) -> Cells:
        """Refine the partition to `count` cells, or until each holds a single point."""
        while len(self._heap) < count and self._heap[0].urgency < 0:
            cell = heapq.heappop(self._heap)
            heapq.heappush(self._heap, self._cell(cell.rows[cell.below]))
            heapq.heappush(self._heap, self._cell(cell.rows[~cell.below]))
        rows = np.concatenate([cell.rows for cell in self._heap])
        sizes = [len(cell.rows) for cell in self._heap]
        starts = np.cumsum([0, *sizes])
        masses = np.add.reduceat(self._weights[rows], starts[:-1])
        shares = self._weights[rows] / np.repeat(masses, sizes)
        return Cells(masses, Ragged(starts, self._points.take(rows, axis=0), shares))

    def _cell(self, rows: Int[np.ndarray, " count"]) -> _Cell:
        """Make a cell of these rows, and plan its split across its widest coordinate."""
        weights = self._weights[rows]
        mass = weights.sum()
        offsets = self._points.take(rows, axis=0).astype(float)
        offsets -= np.einsum("n,nd->d", weights, offsets) / mass
        spreads = np.einsum("n,nd,nd->d", weights, offsets, offsets)
        below = offsets[:, spreads.argmax()] < 0
        can_split = 0 < np.count_nonzero(below) < len(rows)
        return _Cell(-mass * spreads.sum() if can_split else 0, next(self._numbers), rows, below)
