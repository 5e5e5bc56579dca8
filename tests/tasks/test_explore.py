"""`Task(explore=)`: what it draws, what it leaves alone, and what it refuses."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracles import assert_close

import mtt

LOW, HIGH = np.array([0, -3]), np.array([1, 5])
MU = mtt.Measure(np.full((16, 2), 0.5))


def draws(task, count=2000):
    keys = jax.random.split(jax.random.key(0), count)
    return jax.jit(jax.vmap(lambda key: task.draw(key, training=True)))(keys)


def centred(mu, x):
    return x - mu.mean()


def test_its_share_reaches_all_over_the_domain_and_is_labelled():
    task = mtt.Task(lambda key: (MU, jnp.full((6, 2), 0.5)), centred, (LOW, HIGH), explore=0.3)
    batch = draws(task)
    y, w, x = (np.asarray(array) for array in (batch.mu.points, batch.mu.weights, batch.x))
    assert_close(batch.y, x - np.einsum("bn,bnd->bd", w, y)[:, None])
    assert_close(w.sum(1), np.ones(2000))
    explored = (y != 0.5).any((1, 2))
    assert explored.mean() == pytest.approx(0.3, abs=0.03)
    assert (x[~explored] == 0.5).all()
    assert (w[~explored] == 1 / 16).all()

    y, w, x = y[explored], w[explored], x[explored]
    for points in (y[w > 0], x.reshape(-1, 2)):
        np.testing.assert_array_equal([points.min(0), points.max(0)], [LOW, HIGH])
        assert 0.1 < ((points == LOW) | (points == HIGH)).any(1).mean() < 0.8
    counts = (w > 0).sum(1)
    assert set(counts) == set(range(1, 17))
    assert (counts == 1).mean() > 0.15
    assert (w[counts > 1].max(1) > 0.95).mean() > 0.03
    gaps = np.linalg.norm((x - y[:, :1]) / (HIGH - LOW), axis=-1)[counts == 1]
    assert (gaps < 0.05).mean() > 0.1


def test_the_other_examples_and_evaluation_stay_as_they_were():
    sampler = mtt.tasks.UniformBoxes(dim=1, atoms=4, queries=2)
    plain, exploring = (mtt.Task(sampler, centred, explore=share) for share in (0, 0.5))
    same = (draws(plain).mu.points == draws(exploring).mu.points).all((1, 2))
    assert same.mean() == pytest.approx(0.5, abs=0.04)
    reports = [mtt.evaluate(mtt.Chain(), task, count=8, sizes=[]) for task in (plain, exploring)]
    assert reports[0].metrics == reports[1].metrics


def test_atoms_as_queries_times_and_conditions_carry_over():
    mu = mtt.Measure([[0], [0], [np.nan]], [1, 1, 0], times=[3, 4, np.nan])

    def sample(key):
        return mtt.Example(mu, mu.points, given=jnp.array([2.0]))

    batch = draws(mtt.Task(sample, lambda mu, x, given: given * x, (1, 2), explore=1), 50)
    assert (batch.mu.weights[:, 2] > 0).any()
    assert (batch.mu.points >= 1).all()
    chex.assert_trees_all_equal(batch.x, batch.mu.points, batch.y / 2)
    assert (batch.mu.times == np.array([3, 4, 3])).all()


def test_a_target_that_is_not_finite_on_a_dirac_mass_is_blamed():
    def standardised(mu, x):
        return centred(mu, x) / jnp.sqrt(mu.covariance()[0])

    task = mtt.Task(lambda key: mtt.Measure([[0], [1]]), standardised, (0, 1), explore=0.9)
    model = mtt.MLP(1, 1, (), rngs=nnx.Rngs(0))
    cause = "non-finite point or target. It is a .* that explore=0.9 drew. Make the target finite"
    with pytest.warns(RuntimeWarning, match=cause):
        assert "explore=0.9" in mtt.fit(model, task, 5, progress=False).stopped
    with pytest.raises(ValueError, match=cause):
        mtt.fit(model, task, 5, validation=task, progress=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"explore": bad}, "explore must be a share") for bad in (-0.1, 1.5, np.nan, "half")),
        ({"domain": None}, "the task has no domain"),
        ({"target": None}, "the task has no target"),
        ({"domain": (np.zeros(3), 1)}, "does not have the dimension"),
        ({"sample": lambda key: (MU, mtt.Measure([[0]]))}, "dimension 2 and the queries 1"),
    ],
)
def test_bad_arguments_are_named(options, message):
    usual = {"sample": lambda key: MU, "target": centred, "domain": (0, 1), "explore": 0.5}
    with pytest.raises(ValueError, match=message):
        draws(mtt.Task(**usual | options))
