"""The loss of each scored example, by which methods are chosen and blended."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.special import log_softmax, softmax

from mtt.measure import Draw, Measure, Ragged
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._learning._plan import Plan
from mtt.sklearn._maps._outputs import Outputs
from mtt.sklearn._maps._summaries import squared_distances
from mtt.sklearn._scores._verdict import distance_for
from mtt.transport import energy_distance, wasserstein

Losses = Float[np.ndarray, "examples k"]  # numbers have a loss for each column, and all else one
Loss = Callable[[Outputs], Losses]

_PAIRS = 2**22  # of atoms, in all the energy distances of one evaluation
_MOST_ATOMS = 512


class Batch(NamedTuple):
    """A measure for each example, all with as many atoms."""

    points: Float[np.ndarray, "examples n d"]
    weights: Float[np.ndarray, "examples n"]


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
    affordable = _MOST_ATOMS if inputs.dim == 1 else int(np.sqrt(_PAIRS / len(inputs)))
    own, true = (_draw(side, min(affordable, _MOST_ATOMS)) for side in (inputs, targets))
    truth = Batch(targets.points[true.rows], true.weights)
    name = distance_for(inputs.dim, plan.loss)
    if inputs.dim == 1:
        distances = [functools.partial(_on_a_line, name, truth)]
    else:
        # In the user's units, a small column would not count. With a unit for each column, columns
        # of noise would count as much as any. So the loss is the sum of both.
        assert examples.inputs.scale is not None
        spreads = np.array(examples.inputs.scale.spread)
        units = np.ones_like(spreads), spreads / np.sqrt(np.mean(spreads**2))
        distances = [_energy_to(truth, unit) for unit in units]

    def loss(outputs: Outputs) -> Losses:
        points, weights = outputs[own.rows], own.weights
        if plan.head == "reweighting":
            scores = np.where(weights > 0, points[..., 0], -np.inf)
            points, weights = inputs.points[own.rows], weights * softmax(scores, 1)
        predicted = Batch(points, weights / weights.sum(1, keepdims=True))
        total = np.sum([distance(predicted) for distance in distances], axis=0, dtype=float)
        return np.nan_to_num(total[:, None], nan=1e30)

    return loss


def _draw(measures: Ragged, most: int) -> Draw:
    size = min(int(measures.sizes.max()), most)
    return measures.sample(np.arange(len(measures)), size, np.random.default_rng(0))


@functools.partial(jax.jit, static_argnums=0)
def _on_a_line(name: str, truth: Batch, predicted: Batch) -> Float[Array, " examples"]:
    def one(nu: Batch, mu: Batch) -> Array:
        if name == "energy":
            return energy_distance(Measure(*mu), Measure(*nu))
        return wasserstein(Measure(*mu), Measure(*nu), p=1 if name == "W1" else 2, exact=False)

    return jax.vmap(one)(truth, predicted)


def _energy_to(truth: Batch, unit: Float[np.ndarray, " d"]) -> Callable[[Batch], np.ndarray]:
    """Return the energy distance to the truth, by matrix products.

    Those lose the digits of tiny distances that `energy_distance` keeps, but are many times as
    fast, and a blend takes hundreds of evaluations.
    """
    centres = truth.weights[:, None] @ truth.points

    def in_units(batch: Batch) -> Batch:
        points = np.where(batch.weights[..., None] > 0, (batch.points - centres) * unit, 0)
        return Batch(points.astype("f"), batch.weights.astype("f"))

    nu = in_units(truth)
    within_truth = _mean_distances(nu, nu)

    def energy(predicted: Batch) -> np.ndarray:
        mu = in_units(predicted)
        return 2 * _mean_distances(mu, nu) - _mean_distances(mu, mu) - within_truth

    return energy


def _mean_distances(mu: Batch, nu: Batch) -> Float[np.ndarray, " examples"]:
    """Return E|x − y| for each pair of measures."""
    pairs = zip(*mu, *nu, strict=True)
    return np.array([a @ np.sqrt(np.abs(squared_distances(x, y))) @ b for x, a, y, b in pairs])
