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
        sizes = np.array([len(own) for own in drawn.values()])
        rows = warp(np.vstack(list(drawn.values())))
        distinct, places = np.unique(rows, axis=0, return_inverse=True)
        # Each group counts the same, so a small one has more of its atoms among the landmarks.
        chances = np.bincount(places, np.repeat(1 / sizes, sizes)) / len(sizes)
        kept = rng.choice(len(distinct), min(len(distinct), _LANDMARKS), replace=False, p=chances)
        own_places = np.split(places, sizes.cumsum()[:-1])
        self._occurs_in = np.zeros((len(samples), len(kept)), bool)
        self._occurs_in[list(drawn)] = [np.isin(kept, own) for own in own_places]

        points = distinct[kept].astype("f")
        self._distances = euclidean_distances(distinct[kept], squared=True)
        widths = np.multiply(_WIDTHS, self._distances.mean() or 1, dtype="f")
        self.embeddings = [KernelMeans(points, np.array(width), warp) for width in widths]

    def whitening(self, means: KernelMeans, groups: Indices) -> Float[np.ndarray, "m rank"]:
        """Return Nyström's matrix for the landmarks that occur in these groups.

        A group with landmarks among its own atoms looks unlike a new group. So a fold that used
        those of its held-out groups would misjudge the method.
        """
        seen = np.flatnonzero(self._occurs_in[groups].any(0))
        gram = np.exp(-self._distances[np.ix_(seen, seen)] / means.width)
        factor, pivots, rank, _ = lapack.dpstrf(gram, _UNRESOLVED)  # pyright: ignore[reportAttributeAccessIssue]
        whitening = np.zeros((len(self._distances), max(rank, 1)), "f")
        inverse = solve_triangular(factor[:rank, :rank], np.eye(rank))
        whitening[seen[pivots[:rank] - 1], :rank] = inverse  # LAPACK counts from 1
        return whitening
