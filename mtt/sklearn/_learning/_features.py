"""Chooses the summaries of the simple methods from the inputs, without a look at any target."""

import numpy as np
from jaxtyping import Float
from scipy.linalg import lapack, solve_triangular
from sklearn.cluster import KMeans
from sklearn.metrics.pairwise import euclidean_distances
from threadpoolctl import threadpool_limits

from mtt.measure import Indices
from mtt.sklearn._data._samples import Samples
from mtt.sklearn._maps._summaries import Abundances, KernelMeans
from mtt.sklearn._maps._warp import Warp

_ROWS = 20_000
_CLUSTERS = 100
_MOST_CELLS = 512  # in a grid that the groups share
_LANDMARKS = 1024
_UNRESOLVED = 1e-4  # the share of a landmark's kernel that the others may leave unexplained
_WIDTHS = 0.3, 0.1, 0.03  # of a kernel between atoms, as shares of their mean squared distance


def shared_grid(samples: Samples) -> Float[np.ndarray, "cells d"] | None:
    """Return the points that all the measures lie on, if those are few and recur."""
    rows = samples.some_rows(_ROWS, np.random.default_rng(0))
    grid = np.unique(rows, axis=0)
    return grid if len(grid) <= min(_MOST_CELLS, len(rows) // 2) else None


def abundances(samples: Samples, warp: Warp) -> Abundances:
    """Return the histogram on a shared grid, or else the abundances of k-means clusters."""
    if (grid := shared_grid(samples)) is not None:
        return Abundances(warp(grid), warp)
    rows = np.unique(warp(samples.some_rows(_ROWS, np.random.default_rng(0))), axis=0)
    with threadpool_limits(1):  # threads would add in any order, and a resumed run would differ
        clusters = KMeans(min(_CLUSTERS, len(rows) // 4 + 1), max_iter=30, random_state=0).fit(rows)
    return Abundances(clusters.cluster_centers_.astype(np.float32), warp)


class Landmarks:
    """Some atoms of the groups, at which kernel mean embeddings of several widths are taken."""

    def __init__(self, samples: Samples, warp: Warp) -> None:
        rng = np.random.default_rng(0)
        drawn = samples.rows_by_group(_ROWS, rng)
        rows, places = np.unique(warp(np.vstack(list(drawn.values()))), axis=0, return_inverse=True)
        sizes = np.array([len(own) for own in drawn.values()])
        # Each group counts the same, so a small one has more of its atoms among the landmarks.
        chances = np.bincount(places, np.repeat(1 / sizes, sizes)) / len(sizes)
        kept = rng.choice(len(rows), min(len(rows), _LANDMARKS), replace=False, p=chances)
        self._owners = np.repeat(list(drawn), sizes)
        self._places, self._kept = places, kept
        self._distances = euclidean_distances(rows[kept], squared=True)
        widths = np.multiply(_WIDTHS, self._distances.mean() or 1, dtype="f")
        self.means = [KernelMeans(rows[kept].astype("f"), np.array(w), warp) for w in widths]

    def whitening(self, means: KernelMeans, groups: Indices) -> Float[np.ndarray, "m rank"]:
        """Return Nyström's matrix for the landmarks that occur in these groups.

        A group with landmarks among its own atoms looks unlike a new group. So a fold that used
        those of its held-out groups would misjudge the method.
        """
        seen = np.flatnonzero(np.isin(self._kept, self._places[np.isin(self._owners, groups)]))
        gram = np.exp(-self._distances[np.ix_(seen, seen)] / means.width)
        factor, pivots, rank, _ = lapack.dpstrf(gram, _UNRESOLVED)  # pyright: ignore[reportAttributeAccessIssue]
        whitening = np.zeros((len(self._kept), rank), "f")
        whitening[seen[pivots[:rank] - 1]] = solve_triangular(factor[:rank, :rank], np.eye(rank))
        return whitening
