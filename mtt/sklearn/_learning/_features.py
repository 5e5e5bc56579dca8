"""Chooses the summaries of the simple methods from the inputs, without a look at any target."""

import numpy as np
from jaxtyping import Float
from sklearn.cluster import KMeans
from sklearn.metrics.pairwise import euclidean_distances
from threadpoolctl import threadpool_limits

from mtt.sklearn._data._samples import Samples
from mtt.sklearn._maps._summaries import Abundances, MeanEmbedding
from mtt.sklearn._maps._warp import Warp

_ROWS = 20_000
_CLUSTERS = 100
_MOST_CELLS = 512  # in a grid that the groups share
_LANDMARKS = 1024
_WIDTHS = 0.03, 0.1, 0.3  # of a kernel between atoms, as shares of their mean squared distance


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


def mean_embeddings(samples: Samples, warp: Warp) -> list[MeanEmbedding]:
    """Return embeddings by Gaussian kernels of several widths, on landmarks among the atoms."""
    rng = np.random.default_rng(0)
    rows = np.unique(warp(samples.some_rows(_ROWS, rng)), axis=0)
    landmarks = rng.permutation(rows)[:_LANDMARKS]
    distances = euclidean_distances(landmarks, squared=True)

    def embedding(width: float) -> MeanEmbedding:
        values, vectors = np.linalg.eigh(np.exp(-distances / width))
        kept = values > 1e-5 * values[-1]  # float32 could not resolve the others
        arrays = landmarks, np.array(width), vectors[:, kept] / np.sqrt(values[kept])
        return MeanEmbedding(*(array.astype(np.float32) for array in arrays), warp)  # pyright: ignore[reportCallIssue]

    return [embedding(share * (distances.mean() or 1)) for share in _WIDTHS]
