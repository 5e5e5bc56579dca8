"""The influence of each atom on the label of its group."""

import jax
import numpy as np
from jaxtyping import Array, Float

from mtt._jax import highest_precision
from mtt._util import next_power_of_two
from mtt.maps import InContextMap
from mtt.measure import Measure
from mtt.sklearn._data._examples import Given
from mtt.sklearn._data._samples import Atoms, Samples
from mtt.sklearn._learning._baselines import COMMONEST_CLASS, CONDITION_MEAN, FOREST, MEAN_TARGET
from mtt.sklearn._learning._methods import POOLING
from mtt.sklearn._maps._blend import Blend
from mtt.sklearn._predictor import Predictor

_LEAST_PADDED = 32  # atoms


def influences(
    predictor: Predictor, samples: Samples, given: Given
) -> list[Float[np.ndarray, "atoms k"]]:
    """Return d/dε F((1 − ε)μ + εδₓ) at ε = 0, for each atom x of each group μ."""
    _, _, x_scale, y_scale, _, _ = predictor.coding
    gamma = _with_a_slope(predictor)
    spread = 1 if y_scale is None else np.array(y_scale.spread)

    def of_group(atoms: Atoms, c: np.ndarray) -> np.ndarray:
        count = len(atoms.weights)
        missing = max(next_power_of_two(count), _LEAST_PADDED) - count
        points = np.pad(x_scale(atoms.points), [(0, missing), (0, 0)], "edge")
        slopes = _slopes(gamma, points, np.pad(atoms.weights, (0, missing)), c)
        return spread * np.asarray(slopes, float)[:count]

    return list(map(of_group, predictor.reduced(samples).groups, predictor.scaled_given(given)))


def decision(logits: Float[np.ndarray, "n classes"]) -> Float[np.ndarray, "n *classes"]:
    """Return the log-odds of the second of two classes. For more, return centred logits."""
    if logits.shape[1] == 2:
        return logits[:, 1] - logits[:, 0]
    return logits - logits.mean(1, keepdims=True)


def _with_a_slope(predictor: Predictor) -> InContextMap:
    """A forest moves in steps. Where it alone reads the atoms, the pooling network stands in."""
    names, weights = np.array(predictor.methods), np.array(predictor.blend.weights)
    has_slope = ~np.isin(names, [FOREST, CONDITION_MEAN, MEAN_TARGET, COMMONEST_CLASS])
    columns = weights[names == FOREST].any(0) & ~weights[has_slope].any(0)
    if not columns.any():
        return predictor.blend
    weights[:, columns] = (names == POOLING)[:, None]
    return Blend.of(list(predictor.blend.members), weights)


@jax.jit
@highest_precision
def _slopes(
    gamma: InContextMap, points: Float[Array, "n d"], weights: Float[Array, " n"], c: Array
) -> Float[Array, "n k"]:
    """Differentiate in the weights, which a measure normalises."""
    gamma = gamma.given(c) if c.size else gamma
    return jax.jacrev(lambda weights: gamma.push(Measure(points, weights)).mean())(weights).T
