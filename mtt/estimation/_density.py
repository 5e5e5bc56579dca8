"""`density`, and the estimate that it returns."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._util import (
    AnyArray,
    Numbers,
    as_key,
    check_counts,
    check_positive,
    describe,
    first_rows,
    is_eager,
    is_traced,
    padded_rows,
    to_jax,
)
from mtt.estimation import _checks as checks
from mtt.estimation import _display as display
from mtt.estimation import _mixture as mixtures
from mtt.estimation._columns import Bounds, Columns, effective_count, read_sample, read_weights
from mtt.estimation._entropy import cross_fitted
from mtt.estimation._float64 import in_float64, needs_float64
from mtt.estimation._mixture import Box, Mixture
from mtt.estimation._network import DensityNetwork, default_anchors, estimate, shipped_network
from mtt.estimation._origin import Precise, is_outside, offsets
from mtt.measure import Measure, check_measure

if TYPE_CHECKING:  # matplotlib is slow to import
    from matplotlib.axes import Axes


@final
@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_mixture", "_bounds", "_origin", "_mu", "draws", "_network"],
    meta_fields=["_columns", "_anchors"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Density:
    """An estimated probability density, as `mtt.density` returns it.

    It is a mixture of Gaussians, so it integrates to 1, and its score and samples are exact. It is
    also a pytree, which can be an argument or a result of a function under `jax.jit`. It keeps a
    copy of the sample, for `entropy`. In a notebook it draws itself.

    Attributes:
        draws: The number of independent draws that the sample was taken to hold.

    >>> import mtt
    >>> p = mtt.density([1.2, 1.9, 2.1, 2.4, 3.3])
    >>> p
    Density(dimension 1, from 5 draws)
    """

    _mixture: Mixture  # this and the measure are relative to the origin
    _bounds: Precise | None
    _origin: Precise
    _mu: Measure
    draws: Float[Array, ""]
    _network: DensityNetwork | None
    _columns: Columns
    _anchors: int

    @property
    def dim(self) -> int:
        """The number of columns."""
        return self._columns.dim

    def log_prob(self, x: Numbers) -> Float[Array, "*m"]:
        """Return log p(x). It is finite however far x lies, and −∞ only outside the bounds.

        Args:
            x: Points, (*m, d). On a line, any array of numbers. If the sample was a frame, the
                columns of a frame are matched by name.

        >>> import mtt
        >>> near, far = mtt.density([1.2, 1.9, 2.1, 2.4, 3.3]).log_prob([2, 50])
        >>> bool(near > far > -100)
        True
        """
        rows, shape = self._columns.queries(x)
        return self._answer(mixtures.log_prob, rows, outside=-np.inf).reshape(shape)

    def score(self, x: Numbers) -> Float[Array, "*m d"]:
        """Return the gradient of log p at each point, in the shape of x.

        Args:
            x: Points, as for `log_prob`. Outside the bounds, the score is 0.

        >>> import mtt
        >>> bool(mtt.density([1.2, 1.9, 2.1, 2.4, 3.3]).score(5) < 0)
        True
        """
        rows, shape = self._columns.queries(x)
        is_flat = self.dim == 1 and np.shape(x) == shape
        scores = self._answer(mixtures.score, rows, outside=0)
        return scores.reshape(shape if is_flat else (*shape, self.dim))

    def sample(self, key: PRNGKeyArray | int, n: int) -> Float[AnyArray, "n d"]:
        """Draw n points from the density.

        Args:
            key: A random key, or an integer seed.
            n: The number of points.

        Returns:
            An array (n, d), or (n,) if the sample had that shape. If float32 would blur the points,
            as it does timestamps, it is a NumPy array of float64.

        >>> import jax
        >>> import mtt
        >>> mtt.density([1.2, 1.9, 2.1, 2.4, 3.3]).sample(jax.random.key(0), 3).shape
        (3,)
        """
        check_counts(least=0, n=n)
        x = mixtures.sample(self._mixture, as_key(key, "key"), n, self._box)
        if is_traced(x, self._origin):
            points = x + self._origin.fine + self._origin.coarse
        else:
            origin = self._origin.whole()
            points = np.asarray(x, float) + origin
            spacing = np.finfo(x.dtype).eps * np.abs(origin)
            if (spacing * np.diag(self._mixture.frame.matrix) < 1e-4).all():
                points = to_jax(points)
        return points[:, 0] if self._columns.is_flat else points

    def entropy(self) -> Float[Array, ""]:
        """Estimate the differential entropy −∫ p log p of the sample's law, in nats.

        It is cross-fitted: each fifth of the sample is scored by the density of the other four. So
        it errs upwards on average, by the Kullback–Leibler divergence of the estimate.

        >>> import numpy as np
        >>> import mtt
        >>> sample = np.random.default_rng(0).normal(size=60)  # whose law has 1.42
        >>> round(float(mtt.density(sample).entropy()))
        1
        """
        network = self._network or shipped_network()
        likelihood = in_float64(cross_fitted) if needs_float64(self._mixture) else cross_fitted
        return -likelihood(network, self._mu, self.draws, self._box, self._anchors)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the density as a curve, or by contours. Past two columns, it draws the first two.

        Args:
            ax: The axes of matplotlib to draw on. The default is pyplot's current ones.

        >>> from matplotlib.figure import Figure
        >>> import mtt
        >>> mtt.density([1.2, 1.9, 2.1, 2.4, 3.3]).plot(Figure().subplots()).get_ylabel()
        'density'
        """
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.gca()
        origin = np.asarray(self._origin.whole())
        display.draw(ax, self._mixture, self._box, self._mu, origin, self._columns)
        return ax

    @property
    def _box(self) -> Box | None:
        """The bounds, relative to the origin."""
        return None if self._bounds is None else offsets(self._bounds.whole(), self._origin)

    def _answer(
        self, f: Callable[..., Array], rows: Float[AnyArray, "m d"], outside: float
    ) -> Array:
        """Call f on the rows, which are padded to a few sizes so that it rarely compiles."""
        if np.ndim(self.draws):
            raise ValueError("This is a batch of densities, so call its methods under jax.vmap.")
        x = offsets(rows, self._origin)
        if is_traced(x, self._mixture) or not is_eager(self._mixture):
            answers = f(self._mixture, x, self._box)
        else:
            answers = first_rows(f(self._mixture, padded_rows(x), self._box), len(rows))
        if self._bounds is None:
            return answers
        return jnp.where(is_outside(rows, self._bounds).any(1), outside, answers.T).T

    def __repr__(self) -> str:
        if is_traced(self.draws) or np.ndim(self.draws):
            return f"Density(dimension {self.dim})"
        return f"Density(dimension {self.dim}, from {float(self.draws):,.0f} draws)"

    def _repr_html_(self) -> str | None:
        if is_traced(self) or np.ndim(self.draws):
            return None  # Jupyter then shows the text
        return display.html(repr(self), self.plot)


def density(
    sample: Numbers | Measure,
    *,
    weights: Numbers | None = None,
    draws: float | Array | None = None,
    bounds: Bounds | None = None,
    network: DensityNetwork | None = None,
    anchors: int | None = None,
) -> Density:
    """Estimate the probability density of a sample, with no training and no bandwidth to choose.

    A transformer that ships with mtt pushes each point to a few Gaussians, whose means, covariances
    and weights it reads from the whole sample. It was trained on made-up laws to predict further
    points. The estimate follows any affine map of the data, and values that were rounded do not
    become spikes. It works under `jax.jit`, `jax.grad` and `jax.vmap`, which cannot check values.

    Args:
        sample: The points, in 1 to 16 dimensions: an array (n, d) or (n,), a frame of pandas or
            polars, or a `Measure`. There must be at least d + 2.
        weights: A weight for each point, unless the sample is a `Measure`.
        draws: The number of independent draws behind the sample. The default is (Σ w)² / Σ w²,
            which is n for equal weights, and suits importance weights. If the weights are counts,
            as in a histogram, pass their sum.
        bounds: Limits that no value can pass, as a pair (low, high) with `None` for no limit. Give
            one pair for all columns, a list with one for each, or a dict by the columns' names.
        network: A `DensityNetwork` of your own, such as a fine-tuned one.
        anchors: The most points that carry Gaussians. In a larger sample, the others still shape
            them. The default is 160 d, and at most 1,024. The time is proportional to it.

    Returns:
        A `Density`, with `log_prob`, `score`, `sample` and `entropy`.

    Raises:
        ValueError: If a value is not finite or is outside the bounds, if there are too few points
            or too many columns, or if a column is constant or a linear function of others.

    >>> import numpy as np
    >>> import mtt
    >>> waits = np.random.default_rng(0).exponential(size=60)
    >>> p = mtt.density(waits, bounds=(0, None))
    >>> p.log_prob(-1).item()
    -inf
    """
    if network is not None and not isinstance(network, DensityNetwork):
        raise ValueError(f"network must be an mtt.DensityNetwork, got {describe(network)}.")
    if isinstance(sample, Measure):
        check_measure(sample, "sample")
        if weights is not None:
            raise ValueError(
                "The sample is a Measure, which has its own weights. Leave weights= out."
            )
        sample, weights = sample.points, sample.weights
    x, columns = read_sample(sample)
    checks.check_shape(*x.shape)
    anchors = default_anchors(columns.dim) if anchors is None else anchors
    check_counts(least=16, anchors=anchors)
    limits = None if bounds is None else Precise.of(columns.box(bounds))

    weights = read_weights(weights, len(x))
    draws = _checked_draws(draws, weights, columns.dim)
    origin = _checked_origin(x, weights, limits, columns)
    mu = Measure(offsets(x, origin), weights)
    arguments = network or shipped_network(), mu, draws, anchors
    mixture = estimate(*arguments)
    if needs_float64(mixture):
        mixture = in_float64(estimate)(*arguments)
    return Density(mixture, limits, origin, mu, draws, network, columns, anchors)


def _checked_draws(stated: Any, weights: Float[Array, " n"], d: int) -> Float[Array, ""]:
    """Return the stated number of draws, or else Kish's effective sample size."""
    if stated is not None:
        check_positive(draws=stated)
    draws = effective_count(weights) if stated is None else stated
    if is_traced(draws):
        return jnp.asarray(draws, weights.dtype)
    checks.check_draws(float(draws), d, is_stated=stated is not None)
    return to_jax(np.asarray(draws), weights.dtype)


def _checked_origin(
    x: Float[AnyArray, "n d"], weights: Float[Array, " n"], bounds: Precise | None, columns: Columns
) -> Precise:
    """Check the values, and return an origin near them. Traced values are used as they are."""
    if is_traced(x, weights):
        return Precise.of(np.zeros(columns.dim))
    x, is_live = np.asarray(x), np.asarray(weights) > 0
    checks.check_finite_rows(x, is_live, columns)
    if bounds is not None and not is_traced(bounds):
        checks.check_inside(x, is_live, bounds, columns)
    median = np.median(x[is_live], axis=0)
    checks.check_spread(x[is_live] - median, columns)
    return Precise.of(median)
