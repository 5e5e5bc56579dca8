"""`Mixer`: a kind of attention, in two methods."""

import abc
import numbers

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from mtt._util import accepts, describe, float_array
from mtt.maps._base import Conditioned, InContextMap, as_context, check_dimension
from mtt.maps._function import Points, Times, query_function
from mtt.measure import Measure


class Mixer(InContextMap):
    """An in-context map Γ(μ, x) = answer(summarize(μ), x). A subclass writes these two methods.

    It then checks its measures and queries, never meets a dead atom that is NaN or huge, and has
    an f = Γ(μ, ·) that is a pytree. It can take the place of attention in `Transformer(mixer=)`.

    Attributes:
        token_dim: If a subclass sets it, points of any other dimension are refused.
        causal: If a subclass sets it, a measure or queries without times are refused.

    >>> import numpy as np
    >>> import mtt
    >>> class Centre(mtt.Mixer):
    ...     def summarize(self, mu):
    ...         return mu.mean()
    ...     def answer(self, mean, x, times=None):
    ...         return x - mean
    >>> Centre()(mtt.Measure([[1], [3], [np.nan]], [1, 1, 0]), [7]).tolist()
    [5.0]
    """

    token_dim: int | None = None
    causal: bool = False

    @abc.abstractmethod
    def summarize(self, mu: Measure) -> PyTree:
        """All that queries need of μ, as arrays. Let each atom count by its weight."""
        raise NotImplementedError(f"{type(self).__name__} must define summarize(mu).")

    @abc.abstractmethod
    def answer(self, summary: PyTree, x: Points, times: Times = None) -> Points:
        """Γ(μ, x) for the rows of x, (m, d), each on its own. Their times are (m,), or `None`."""
        raise NotImplementedError(f"{type(self).__name__} must define answer(summary, x, times).")

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Summarize μ once, and answer its atoms."""
        mu = as_context(mu)
        check_context(self, mu)
        summary = self.summarize(mu)
        _check_summary(self, summary)
        f = query_function(_checked_answer, mu.dim, self, summary)
        return f, mu.with_points(_checked_answer(self, summary, mu.points, mu.times))


def check_context(mixer: Mixer, mu: Measure) -> None:
    """Refuse a measure of the wrong dimension, or one without the times that the mixer needs."""
    check_dimension(mu, mixer, mixer.token_dim)
    if mixer.causal and mu.times is None:
        raise ValueError(
            "Causal attention needs times, and the measure has none. "
            "Pass mtt.Measure(..., times=...)."
        )


def check_query_times(mixer: Mixer, times: Times) -> None:
    """Refuse queries that a causal mixer could not place."""
    if mixer.causal and times is None:
        raise ValueError(
            "Causal attention needs the queries' times. Pass times= along with x. In a task "
            "or a data set, give the queries as mtt.Measure(x, times=...)."
        )


def _check_summary(mixer: Mixer, summary: PyTree) -> None:
    for leaf in jax.tree.leaves(summary):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | numbers.Number):
            raise ValueError(
                f"{type(mixer).__name__}.summarize must return arrays, alone or in tuples, dicts "
                f"and measures, but it returned {describe(leaf)}. Do the rest in answer."
            )


def _checked_answer(mixer: Mixer, summary: PyTree, x: Points, times: Times) -> Points:
    check_query_times(mixer, times)
    name = f"What {type(mixer).__name__}.answer returns"
    if accepts(mixer.answer, "times") or times is not None:
        y = float_array(mixer.answer(summary, x, times), name)
    else:
        y = float_array(mixer.answer(summary, x), name)
    if y.ndim != 2 or len(y) != len(x):
        raise ValueError(
            f"{name} must have a row for each query, so the shape ({len(x)}, d′), got {y.shape}. "
            "Return a scalar y as y[:, None], and repeat a constant with jnp.broadcast_to."
        )
    return y
