"""The classical estimators that `density.py` and `known_laws.py` set beside `mtt.density`."""

import functools
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float
from scipy import optimize, special, stats
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors

Rows = Float[np.ndarray, "n d"]
Column = Float[np.ndarray, " n"]
# For Gaussians at the atoms: the squared Mahalanobis distance of each query to each of them, and
# their log-determinants.
Forms = tuple[Float[np.ndarray, "m n"], Column]

SCALES = (2.0 ** np.arange(-20, 5, 0.5)).tolist()  # of a variance
NEIGHBOURS = [2, 3, 5, 8, 12, 20, 32, 50, 80, 128, 200, 320]
SCORED = 1000  # cross-validation stops after the fold in which it has scored this many atoms


def effective_count(weights: Column) -> float:
    """Return Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights @ weights))


def guarded(log_density: Column, z: Rows, draws: float) -> Column:
    """Give half a draw's mass to Student's law with three degrees of freedom, as mtt does."""
    d = z.shape[1]
    tail = stats.multivariate_t(np.zeros(d), df=3).logpdf(z)  # pyright: ignore[reportArgumentType]
    return np.logaddexp(np.log1p(-0.5 / draws) + log_density, np.log(0.5 / draws) + tail)


def balls(z: Rows, w: Column, queries: Rows) -> Forms:
    """The same round kernel at every atom."""
    return cdist(queries, z, "sqeuclidean"), np.zeros(len(z))


def adaptive_balls(z: Rows, w: Column, queries: Rows, k: int, power: float) -> Forms:
    """Round kernels whose width is a power of the distance to the k-th neighbour."""
    distances, _ = NearestNeighbors(n_neighbors=min(k, len(z) - 1)).fit(z).kneighbors()
    variances = (distances[:, -1] ** 2 + 1e-12) ** power
    return cdist(queries, z, "sqeuclidean") / variances, z.shape[1] * np.log(variances)


def ellipsoids(z: Rows, w: Column, queries: Rows, k: int, ridge: float) -> Forms:
    """Kernels with the covariance of the k nearest atoms, halfway from the atom to their mean."""
    n, d = z.shape
    near = NearestNeighbors(n_neighbors=min(k + 1, n)).fit(z).kneighbors(z, return_distance=False)
    shares = w[near] / w[near].sum(1, keepdims=True)
    local_means = np.einsum("nk,nkd->nd", shares, z[near])
    offsets = np.sqrt(shares)[..., None] * (z[near] - local_means[:, None])
    covariances = offsets.mT @ offsets
    sizes = np.trace(covariances, axis1=1, axis2=2) / d
    covariances += (ridge * sizes + 1e-9)[:, None, None] * np.eye(d)
    precisions = np.linalg.inv(covariances)
    means = (z + local_means) / 2
    linear = np.einsum("nij,nj->ni", precisions, means)
    squares = (queries[:, :, None] * queries[:, None]).reshape(len(queries), -1)
    distances = squares @ precisions.reshape(n, -1).T - 2 * queries @ linear.T
    return distances + (linear * means).sum(1), np.linalg.slogdet(covariances).logabsdet


def kernel_log_density(forms: Forms, w: Column, queries: Rows, scale: float) -> Column:
    """Return the guarded log-density of the kernels, with their covariances times `scale`."""
    distances, log_determinants = forms
    levels = (
        np.log(w / w.sum()) - (log_determinants + queries.shape[1] * np.log(2 * np.pi * scale)) / 2
    )
    terms = np.multiply(distances, -0.5 / scale, dtype=np.float32) + levels.astype(np.float32)
    top = terms.max(1, keepdims=True)
    sums = np.exp(np.maximum(terms - top, -80)).sum(1)  # subnormal numbers would be slow
    return guarded(top[:, 0] + np.log(sums), queries, effective_count(w))


def climb(score: Callable[..., float], grids: Sequence[Sequence], start: Sequence) -> tuple:
    """Walk to a best point of a grid, by one or two steps along one axis at a time."""
    score = functools.cache(score)
    here = tuple(start)
    while True:
        near = [here]
        for axis, grid in enumerate(grids):
            at = grid.index(here[axis])
            near += [(*here[:axis], x, *here[axis + 1 :]) for x in grid[max(at - 2, 0) : at + 3]]
        best = max(near, key=lambda point: score(*point))
        if best == here:
            return here
        here = best


def cross_validated(
    kernels: Callable[..., Forms], grids: list[list], start: list, z: Rows, w: Column, queries: Rows
) -> Column:
    """Choose the kernels' settings and scale by tenfold likelihood, and answer the queries."""
    fold_of = np.arange(len(z)) % 10
    folds = [fold_of == fold for fold in range(min(10, -(-10 * SCORED // len(z))))]
    scales = {}

    def score(*settings: float) -> float:
        forms = [kernels(z[~out], w[~out], z[out], *settings) for out in folds]

        @functools.cache
        def at_scale(scale: float) -> float:
            pairs = zip(forms, folds, strict=True)
            return sum(w[o] @ kernel_log_density(f, w[~o], z[o], scale) for f, o in pairs)

        (scales[settings],) = climb(at_scale, [SCALES], [[0.25, *scales.values()][-1]])
        return at_scale(scales[settings])

    best = climb(score, grids, start)
    return kernel_log_density(kernels(z, w, queries, *best), w, queries, scales[best])


def mixture_by_bic(z: Rows, w: Column) -> GaussianMixture:
    """Fit scikit-learn's mixtures with more and more parts, until three in a row do no better."""
    (n, d), draws = z.shape, effective_count(w)
    rows = z
    if np.ptp(w):  # scikit-learn takes no weights, so rows are repeated in proportion to them
        rows = z[np.searchsorted(w.cumsum() / w.sum(), (np.arange(5 * n) + 0.5) / (5 * n))]
    fits = []
    for parts in [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 26, 32, 48, 64]:
        if parts * (d + 1) > n or len(fits) - np.argmin([bic for bic, _ in fits] or [0]) > 3:
            break
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            mixture = GaussianMixture(parts, reg_covar=1e-4, random_state=0).fit(rows)
        parameters = parts * (d + 1) * (d + 2) / 2 - 1
        fits.append(
            (
                parameters * np.log(draws) - 2 * draws * (w / w.sum()) @ mixture.score_samples(z),
                mixture,
            )
        )
    return min(fits, key=lambda fit: fit[0])[1]


def _mixture(z: Rows, w: Column, queries: Rows) -> Column:
    return guarded(
        np.asarray(mixture_by_bic(z, w).score_samples(queries)), queries, effective_count(w)
    )


RIVALS: dict[str, Callable[[Rows, Column, Rows], Column]] = {
    "Kernel": functools.partial(cross_validated, balls, [], []),
    "Adaptive": functools.partial(
        cross_validated, adaptive_balls, [NEIGHBOURS, [0.5, 0.75, 1.0]], [12, 1.0]
    ),
    "Mixture": _mixture,
    "Local covariances": functools.partial(
        cross_validated, ellipsoids, [NEIGHBOURS, [0.003, 0.02, 0.1, 0.3, 1.0]], [20, 0.1]
    ),
}


def rival_log_density(name: str, x: Rows, w: Column, queries: Rows) -> Column:
    """Whiten the sample, and answer the queries by one of the `RIVALS`."""
    mean = np.average(x, 0, w)
    W = np.linalg.inv(np.linalg.cholesky(np.atleast_2d(np.cov(x.T, aweights=w))))
    log_density = RIVALS[name]((x - mean) @ W.T, w, (queries - mean) @ W.T)
    return log_density + np.log(np.diag(W)).sum()


def sheather_jones(x: Column) -> float:
    """Return the bandwidth of Sheather and Jones (1991), in its form that solves the equation."""
    n = len(x)
    spread = min(x.std(ddof=1), float(stats.iqr(x)) / 1.349)
    counts, edges = np.histogram(x, 4096)
    pairs = np.correlate(counts.astype(float), counts.astype(float), "full")
    differences = (edges[1] - edges[0]) * np.arange(-4095, 4096)

    def functional(order: int, width: float) -> float:
        """Estimate the mean of the density's derivative of this order."""
        u = differences / width
        derivative = special.eval_hermitenorm(order, u) * stats.norm.pdf(u)
        return pairs @ derivative / (n * (n - 1) * width ** (order + 1))

    fourth = functional(4, 1.24 * spread * n ** (-1 / 7))
    sixth = functional(6, 1.23 * spread * n ** (-1 / 9))

    def excess(h: float) -> float:
        pilot = 1.357 * (-fourth / sixth) ** (1 / 7) * h ** (5 / 7)
        return (2 * np.sqrt(np.pi) * n * functional(4, pilot)) ** -0.2 - h

    return float(optimize.brentq(excess, 1e-3 * spread, 5 * spread))  # pyright: ignore[reportArgumentType]


def kraskov(x: Rows, y: Rows, k: int = 3) -> float:
    """Return the first estimator of mutual information of Kraskov, Stögbauer and Grassberger."""
    x, y = x / x.std(0), y / y.std(0)
    joint = np.hstack([x, y])
    distances, _ = KDTree(joint).query(joint, [k + 1], p=np.inf)
    radii = np.nextafter(np.ravel(distances), 0)
    counts = [KDTree(z).query_ball_point(z, radii, p=np.inf, return_length=True) for z in (x, y)]
    return float(special.digamma([k, len(x)]).sum() - special.digamma(counts).sum(0).mean())
