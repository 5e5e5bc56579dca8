"""Combines several measures, into a batch or into a mixture."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mtt._util import Numbers, check_counts, is_traced, numpy_for, to_jax
from mtt.measure import _validation
from mtt.measure._measure import Measure, check_measure, unchecked, with_size
from mtt.measure._times import check_rounding


def alike(measures: Iterable[Measure]) -> list[Measure]:
    """List the measures, and check that they lie in one space and that all or none have times."""
    if isinstance(measures, Measure) and not measures.batch_shape:
        raise ValueError(f"Expected several measures, got {measures}. Pass a list, as in [mu, nu].")
    if isinstance(measures, Mapping) and not all(isinstance(key, Measure) for key in measures):
        raise ValueError("Expected several measures, got a mapping. Pass its .values().")
    if isinstance(measures, Measure) and not is_traced(measures):
        measures = jax.tree.map(np.asarray, measures)  # which is much quicker to slice
    measures = list(measures)
    if not measures:
        raise ValueError("Got no measures. Pass at least one.")
    first = measures[0]
    for i, mu in enumerate(measures):
        check_measure(mu, f"measures[{i}]")
        if mu.dim != first.dim or (mu.times is None) != (first.times is None):
            raise ValueError(
                "The measures must share a dimension, and have times all or none, but "
                f"measures[0] is {first} and measures[{i}] is {mu}."
            )
    _check_mixed_times([mu.times for mu in measures if mu.times is not None])
    return measures


def _check_mixed_times(times: list[Array]) -> None:
    """Check that integer times survive becoming floats, as they do beside real times."""
    whole = [i for i, t in enumerate(times) if jnp.issubdtype(t.dtype, jnp.integer)]
    if len(whole) == len(times) or is_traced(times):
        return
    for i in whole:
        check_rounding(np.asarray(times[i], np.float64), f"the times of measures[{i}]")


def stack(measures: Iterable[Measure], *, size: int | None = None) -> Measure:
    """Combine measures of any sizes into one batch, for `jax.vmap`.

    Each measure is padded with atoms of weight zero, which repeat one of its real atoms.

    Args:
        measures: Measures of one dimension. All or none of them must have times.
        size: The number of atoms to pad to. The default is that of the largest measure. A fixed
            size lets one compiled function serve every batch.

    Returns:
        A `Measure` whose arrays have a leading axis, with an entry for each measure.

    >>> import mtt
    >>> mtt.stack([mtt.Measure([[1], [3]]), mtt.Measure([[5]])]).weights.tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """
    measures = alike(measures)
    largest = max(mu.size for mu in measures)
    if size is None:
        size = largest
    check_counts(least=largest, size=size)
    xp = numpy_for(measures)
    padded = [with_size(mu, size) for mu in measures]
    return jax.tree.map(lambda *arrays: to_jax(xp.stack(arrays)), *padded)


def mixture(measures: Iterable[Measure], weights: Numbers | None = None) -> Measure:
    """Form the mixture Σᵢ λᵢ μᵢ, which has the atoms of all the measures.

    Args:
        measures: The μᵢ, of one dimension. All or none of them must have times.
        weights: The proportions λᵢ, which are scaled to sum to 1. By default they are equal.

    >>> import mtt
    >>> mtt.mixture([mtt.Measure([[0], [2]]), mtt.Measure([[5]])], [1, 3]).weights.tolist()
    [0.125, 0.125, 0.75]
    """
    measures = alike(measures)
    shares = _validation.normalised(weights, (len(measures),), f"{len(measures)} measures")
    parts = [
        unchecked(mu.points, share * mu.weights / mu.weights.sum(), mu.times)
        for mu, share in zip(measures, shares, strict=True)
    ]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
