"""The loss of each scored example, by which methods are chosen and blended."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import log_softmax

from mtt._jax import highest_precision
from mtt._util import next_power_of_two
from mtt.measure import Draw, Measure, Ragged
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._learning._plan import Plan
from mtt.sklearn._maps._outputs import Outputs
from mtt.sklearn._scores._verdict import distance_for
from mtt.transport import energy_distance, wasserstein

Losses = Float[np.ndarray, "examples k"]  # numbers have a loss for each column, and all else one
Loss = Callable[[Outputs], Losses]

_PAIRS = 2**23  # of atoms, in all the energy distances of one evaluation
_MOST_ATOMS = 512


def loss_on(examples: Examples, plan: Plan) -> Loss:
    """Return the function from a method's outputs on these examples to their losses."""
    if examples.schema.kind == "measure":
        return _between_measures(examples, plan)
    y = examples.flat_y
    if examples.schema.classes is not None:
        return lambda logits: examples.by_example(cross_entropy(logits, y)[:, None])
    power = 1 if plan.loss == "absolute" else 2
    return lambda outputs: examples.by_example(np.abs(outputs - y) ** power)


def cross_entropy(logits: Outputs, classes: np.ndarray) -> Float[np.ndarray, " rows"]:
    """Return minus the log of the probability of each row's class."""
    return -log_softmax(logits, 1)[np.arange(len(classes)), classes]


def _between_measures(examples: Examples, plan: Plan) -> Loss:
    """Every method is scored on the same atoms of each input and each target."""
    inputs, targets = examples.inputs.ragged(), examples.y.ragged()
    count, largest = len(inputs), max(inputs.sizes.max(), targets.sizes.max())
    affordable = _MOST_ATOMS if inputs.dim == 1 else min(_MOST_ATOMS, np.sqrt(_PAIRS / count))
    size = next_power_of_two(int(min(largest, affordable)))
    own, true = (_draw(side, size) for side in (inputs, targets))
    true_points = targets.points[true.rows]

    # In the user's units, a small column would not count. With a unit for each column, columns of
    # noise would count as much as any. So the loss is the sum of both.
    assert examples.inputs.scale is not None
    spreads = np.array(examples.inputs.scale.spread)
    units = np.unique([np.ones_like(spreads), spreads / np.sqrt(np.mean(spreads**2))], axis=0)
    name = distance_for(inputs.dim, plan.loss)

    def loss(outputs: Outputs) -> Losses:
        points, weights = outputs[own.rows], own.weights
        if plan.head == "reweighting":
            scores = np.where(weights > 0, points[..., 0], -np.inf)
            points = inputs.points[own.rows]
            weights = weights * np.exp(scores - scores.max(1, keepdims=True))
        arrays = points, weights, true_points, true.weights
        # Repeating examples up to a power of two lets other folds share the program.
        rows = np.arange(next_power_of_two(count)) % count
        found = _distances(name, units.astype("f"), *(x[rows].astype("f") for x in arrays))
        return np.nan_to_num(np.asarray(found, float)[:count, None], nan=1e30)

    return loss


def _draw(measures: Ragged, size: int) -> Draw:
    return measures.sample(np.arange(len(measures)), size, np.random.default_rng(0))


@functools.partial(jax.jit, static_argnums=0)
@highest_precision
def _distances(name: str, units: Float[Array, "units d"], *arrays: Array) -> Float[Array, " n"]:
    def one(example: tuple[Array, ...]) -> Array:
        x, a, y, b = example

        def in_units(unit: Array) -> Array:
            mu, nu = Measure(x * unit, a), Measure(y * unit, b)
            if name == "energy":
                return energy_distance(mu, nu)
            return wasserstein(mu, nu, p=1 if name == "W1" else 2, exact=False)

        return jnp.sum(jax.vmap(in_units)(units))

    return jax.lax.map(one, arrays)
