"""`Mixer`, the base class for any kind of attention."""

import abc
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mtt._util import describe, float_array
from mtt.kernels import is_recording, record, recording
from mtt.maps._base import Conditioned, InContextMap, as_context, check_dimension
from mtt.maps._function import Points, Times, query_function
from mtt.maps._norms import RowFunction, applied
from mtt.measure import Measure, jit


class Mixer(InContextMap):
    """The base class for a kind of attention, which summarises μ once and then answers queries.

        Γ(μ, x) = answer(summarize(μ), x)

    Subclass it and write those two methods. In return, the map checks its measures and queries,
    never meets a dead atom that is NaN or huge, and returns an f = Γ(μ, ·) that is a pytree. It can
    take the place of attention in a `Block`, or in `Transformer(mixer=)`.

    Outside `jax.jit` your methods run as plain Python, so they may print or read values. To have
    them padded and compiled instead, write `condition = mtt.jit(mtt.Mixer.condition)` in the class.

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
        """Return all that queries need to know of μ, as an array or a pytree of arrays.

        Each atom must count by its weight, so that an atom of weight zero changes nothing.
        """
        raise NotImplementedError(f"{type(self).__name__} must define summarize(mu).")

    @abc.abstractmethod
    def answer(self, summary: PyTree, x: Points, times: Times = None) -> Points:
        """Return Γ(μ, x) for each row of x, independently of the other rows.

        Args:
            summary: What `summarize` returned.
            x: The queries, of shape (m, d).
            times: Their times, of shape (m,), or `None` if they have none.

        Returns:
            An array of shape (m, d′).
        """
        raise NotImplementedError(f"{type(self).__name__} must define answer(summary, x, times).")

    def attention_weights(
        self, mu: Measure, x: Points, times: Times = None
    ) -> Float[Array, "m H n"]:
        """Return the weight of each atom in each head's output, for `mtt.attention_weights`.

        The default finds them if `answer` calls `mtt.attend` on the atoms. Override it otherwise.
        """
        matrices = []
        with recording(None):
            summary = self.summarize(mu)
        with recording(matrices):
            self.answer(summary, x, times)
        shapes = {(*matrix.shape[:-2], matrix.shape[-1]) for matrix in matrices}
        if shapes != {(x.shape[0], mu.size)}:
            raise ValueError(
                f"{type(self).__name__}.answer does not call mtt.attend from its queries to the "
                "atoms, so its weights are unknown. Give the class a method "
                "attention_weights(mu, x, times), which returns the shape (m, H, n)."
            )
        return jnp.concatenate(matrices, axis=1)

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Summarise μ once, and return f = Γ(μ, ·) and ν = f♯μ."""
        return _summarize_and_answer(self, None, as_context(mu))


class CompiledMixer(Mixer):
    """The base class of mtt's own mixers, which `mtt.jit` pads and compiles.

    None of them turns an ordinary dead atom into NaN, so `condition_after` cleans nothing.
    """

    @jit
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Summarise μ once, and return f = Γ(μ, ·) and ν = f♯μ."""
        return self.condition_after(None, as_context(mu))

    @jit
    def condition_after(
        self, norm: RowFunction, mu: Measure, key: PRNGKeyArray | None = None
    ) -> Conditioned:
        """Condition Γ ⋄ norm. See `InContextMap.condition_after`."""
        return _summarize_and_answer(self, norm, mu)


def check_context(mixer: Mixer, mu: Measure) -> None:
    """Refuse a measure of the wrong dimension, or one without the times that the mixer needs."""
    check_dimension(mu, mixer, mixer.token_dim)
    if mixer.causal and mu.times is None:
        raise ValueError(
            "Causal attention needs times, and the measure has none. "
            "Pass mtt.Measure(..., times=...)."
        )


def check_query_times(mixer: Mixer, times: Times) -> None:
    """Refuse queries without times, if the mixer is causal."""
    if mixer.causal and times is None:
        raise ValueError(
            "Causal attention needs the queries' times. Pass times= along with x. In a task "
            "or a data set, give the queries as mtt.Measure(x, times=...)."
        )


def checked_answer(
    mixer: Mixer, norm: RowFunction, summary: PyTree, x: Points, times: Times
) -> Points:
    """Return the mixer's answer to norm(x), and refuse one that lacks a row for each query."""
    check_query_times(mixer, times)
    name = f"What {type(mixer).__name__}.answer returns"
    y = float_array(mixer.answer(summary, applied(norm, x), times), name)
    if y.ndim != 2 or y.shape[0] != x.shape[0]:
        raise ValueError(
            f"{name} must have a row for each query, so the shape ({len(x)}, d′), got {y.shape}. "
            "Return a scalar y as y[:, None], and repeat a constant with jnp.broadcast_to."
        )
    return y


def _summarize_and_answer(mixer: Mixer, norm: RowFunction, mu: Measure) -> Conditioned:
    """Condition mixer ⋄ norm through the mixer's two methods."""
    check_context(mixer, mu)
    normed = mu.with_points(applied(norm, mu.points))
    with recording(None):
        summary = mixer.summarize(normed)
    _check_summary(mixer, summary)
    if is_recording():
        f = query_function(_recorded_answer, mu.dim, normed, mixer, norm, summary)
        return f, mu.with_points(f(mu.points, mu.times))
    f = query_function(checked_answer, mu.dim, mixer, norm, summary)
    return f, mu.with_points(checked_answer(mixer, norm, summary, mu.points, mu.times))


def _recorded_answer(
    mu: Measure, mixer: Mixer, norm: RowFunction, summary: PyTree, x: Points, times: Times
) -> Points:
    """Answer, and record the mixer's own account of its weights, in place of its inner calls."""
    with recording(None):
        y = checked_answer(mixer, norm, summary, x, times)
        matrix = mixer.attention_weights(mu, applied(norm, x), times)
    record(matrix)
    return y


def _check_summary(mixer: Mixer, summary: PyTree) -> None:
    """Refuse a summary that holds anything but arrays and numbers."""
    for leaf in jax.tree.leaves(summary):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | numbers.Number):
            raise ValueError(
                f"{type(mixer).__name__}.summarize must return arrays, alone or in tuples, dicts "
                f"and measures, but it returned {describe(leaf)}. Do the rest in answer."
            )
