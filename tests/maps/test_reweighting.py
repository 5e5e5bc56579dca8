"""`Reweighting` and `Split`: how they compose, their laws, and what only they can learn."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close

import mtt


def network(outputs, dim=2, **options):
    sizes = {"width": 8, "depth": 1, "heads": 2}
    return mtt.GeometricTransformer(dim, outputs, **sizes, **options, rngs=nnx.Rngs(outputs))


def test_they_compose_as_numpy_does():
    x, w = np.array([1.0, 2, 4, np.nan]), np.array([0.5, 0.2, 0.3, 0])
    zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
    centring = mtt.Attention.from_weights(zero, zero, one, -one)
    split = mtt.Split(mtt.Pointwise(lambda x: jnp.r_[x, -x / 2, jnp.log(3.0), 0]), 2)
    model = centring @ split @ mtt.Reweighting(mtt.Pointwise(jnp.log))

    weights = np.outer((w * x)[:3] / (w * x)[:3].sum(), [0.75, 0.25]).ravel()
    points = np.outer(x[:3], [2, 0.5]).ravel()
    mu = mtt.Measure(x[:, None], w)
    nu = model.push(mu)
    assert_close(nu.weights, np.r_[weights, 0, 0])
    assert_close(nu.points[:6, 0], points - weights @ points)
    assert_close(model(mu, [[8.0]]), [[0.75 * 16 + 0.25 * 4 - weights @ points]])


def test_they_keep_their_laws_and_are_saved(tmp_path):
    model = randomised(network(2) @ mtt.Split(network(6), 2) @ mtt.Reweighting(network(1)))
    assert not model.is_pushforward()
    mtt.testing.check_map(model, 2, trials=2)
    mtt.save(model, tmp_path / "model")
    mu = mtt.Measure(np.random.default_rng(0).normal(size=(5, 2)))
    jax.tree.map(assert_close, mtt.load(tmp_path / "model").push(mu), model.push(mu))


class ByPosition(mtt.InContextMap):
    """It weighs an atom by its place in the list, which a measure does not have."""

    def is_pushforward(self):
        return False

    def condition(self, mu, key=None):
        weights = mu.weights * (1 + jnp.arange(mu.size))
        return lambda x, times=None: x, mtt.Measure(mu.points, weights)


def test_a_change_of_weights_that_depends_on_the_order_breaks_a_law():
    with pytest.raises(mtt.testing.LawError):
        mtt.testing.check_map(ByPosition(), 2)


def test_a_body_of_the_wrong_width_is_named():
    mu = mtt.Measure([[0.0, 1]])
    with pytest.raises(ValueError, match="out_dim=6"):
        mtt.Split(mtt.Pointwise(jnp.sin), 2).push(mu)
    with pytest.raises(ValueError, match="out_dim=1"):
        mtt.Reweighting(mtt.Pointwise(jnp.sin)).push(mu)


def filtering_step(key):
    """Bayes's rule for an observation of three atoms, and then a step to the left or the right."""
    points_key, weights_key, observation_key = jax.random.split(key, 3)
    x = jnp.array([-2.0, 0, 2]) + 0.3 * jax.random.normal(points_key, (3,))
    prior = jax.random.dirichlet(weights_key, jnp.full(3, 20.0))
    y = jax.random.uniform(observation_key, (1,), minval=-2, maxval=2)
    posterior = prior * jnp.exp(-((y - x) ** 2) / 2)
    after = mtt.Measure(
        (x[:, None] + jnp.array([-0.5, 0.5])).reshape(6, 1),
        (posterior[:, None] * jnp.array([0.3, 0.7])).ravel(),
    )
    return mtt.Example(mtt.Measure(x[:, None], prior), y=after, given=y)


def test_they_learn_bayess_rule_where_no_pushforward_can(optimised):
    rule = mtt.Reweighting(network(1, dim=1, covariates=1))
    model = mtt.Split(network(4, dim=1), 2) @ rule

    def objective(model, example, key):
        return mtt.energy_distance(model.given(example.given).push(example.mu), example.y)

    model = mtt.fit(model, mtt.Task(filtering_step), 600, objective=objective, progress=False).model
    errors, bounds = [], []
    for key in jax.random.split(jax.random.key(1), 20):
        example = filtering_step(key)
        predicted = model.given(example.given).push(example.mu)
        errors.append(mtt.wasserstein(predicted, example.y, p=1))
        bounds.append(least_error_of_a_pushforward(example.mu, example.y))
    assert np.mean(errors) < 0.25 * np.mean(bounds)


def least_error_of_a_pushforward(mu, nu):
    """On a line, each atom covers a run of the target's quantiles, and is best at their median."""
    order = np.argsort(nu.points[:, 0])
    levels = np.searchsorted(np.cumsum(nu.weights[order]), (np.arange(3000) + 0.5) / 3000)
    quantiles = np.asarray(nu.points)[order][levels.clip(max=len(order) - 1), 0]

    def error(weights):
        runs = np.split(quantiles, (3000 * np.cumsum(weights)[:-1]).astype(int))
        return sum(np.abs(run - np.median(run)).sum() for run in runs) / 3000

    return min(map(error, itertools.permutations(np.asarray(mu.weights))))
