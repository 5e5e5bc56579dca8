"""`mtt.density`, with the interface of scikit-learn's `KernelDensity`."""

from typing import Any, Self

import numpy as np
from jaxtyping import Float
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from mtt._util import Numbers
from mtt.estimation import Bounds, DensityNetwork, density


class PretrainedDensity(DensityMixin, BaseEstimator):
    """A density estimator that takes the place of `sklearn.neighbors.KernelDensity`.

    It has no bandwidth, and needs neither a grid search nor scaled columns. See `mtt.density`.

    Args:
        bounds: Limits that no value can pass, as for `mtt.density`.
        network: A `DensityNetwork` of your own, in place of the one that ships with mtt.

    Attributes:
        density_: The fitted `mtt.Density`.

    >>> import numpy as np
    >>> import mtt
    >>> X = np.random.default_rng(0).normal(size=(60, 1))
    >>> estimator = mtt.sklearn.PretrainedDensity().fit(X)
    >>> estimator.score_samples(X).shape, estimator.sample(5, random_state=0).shape
    ((60,), (5, 1))
    """

    def __init__(
        self, *, bounds: Bounds | None = None, network: DensityNetwork | None = None
    ) -> None:
        self.bounds = bounds
        self.network = network

    def fit(self, X: Any, y: object = None, sample_weight: Numbers | None = None) -> Self:
        """Estimate the density of the rows of X, (n, d). y is ignored.

        Only the ratios of `sample_weight` matter. For counts, see `draws` in `mtt.density`.
        """
        rows = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        if sample_weight is not None and not np.asarray(sample_weight).any():
            raise ValueError("Every sample_weight is zero. Make some of them positive.")
        sample = X if hasattr(X, "columns") else rows
        self.density_ = density(
            sample, weights=sample_weight, bounds=self.bounds, network=self.network
        )
        return self

    def score_samples(self, X: Any) -> Float[np.ndarray, " m"]:
        """Return the log-density at each row of X."""
        check_is_fitted(self)
        rows: Any = validate_data(self, X, dtype=np.float64, reset=False)
        return np.asarray(self.density_.log_prob(rows), float)

    def score(self, X: Any, y: object = None) -> float:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Return the total log-likelihood of the rows of X, as `KernelDensity` does."""
        return float(self.score_samples(X).sum())

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Float[np.ndarray, "n d"]:
        """Draw rows from the density. `random_state` is a seed or a `RandomState`."""
        check_is_fitted(self)
        seed = int(check_random_state(random_state).randint(2**31 - 1))
        return np.asarray(self.density_.sample(seed, n_samples), float)
