"""Predictions with error bars: their likelihood, their coverage, and learning them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from flax import nnx
from oracles import assert_close

import mtt


def deviation_at(x):
    return 0.1 + 0.4 * x**2


def noisy(key):
    """y = x + noise, which is five times as large at the ends as in the middle."""
    x = jax.random.uniform(key, (64, 1), minval=-1)
    noise = jax.random.normal(jax.random.fold_in(key, 1), x.shape)
    return mtt.Example(mtt.Measure(x), y=x + deviation_at(x) * noise)


def test_the_loss_and_the_metrics_are_those_of_scipy():
    rng = np.random.default_rng(0)
    points, y = rng.normal(size=(2, 50, 2))
    w = rng.exponential(size=50) * (np.arange(50) > 0)
    w, points[0], y[0] = w / w.sum(), np.nan, np.nan
    mu = mtt.Measure(points, w)
    head = mtt.ErrorBars(mtt.Pointwise(lambda x: jnp.concatenate([x / 2, x])))
    laws = scipy.stats.norm(points[1:] / 2, np.logaddexp(0, points[1:]))
    likelihood = w[1:] @ laws.logpdf(y[1:]).sum(1)

    assert_close(jax.jit(mtt.Supervised(root=True))(head, mtt.Example(mu, y=y)), -likelihood)
    report = mtt.evaluate(head, mtt.Dataset([mu], [y], holdout="all"))
    assert_close(report["log_likelihood"], likelihood)
    assert_close(report["mean_deviation"], w[1:] @ laws.std().mean(1))
    assert_close(report["mean_error"], w[1:] @ np.linalg.norm(laws.mean() - y[1:], axis=1))
    by_hand = mtt.Normal(points / 2, np.logaddexp(0, np.nan_to_num(points)))
    by_hand = by_hand._replace(mean=np.nan_to_num(by_hand.mean))
    elsewhere = mtt.evaluate([by_hand], mtt.Dataset([mu], [y], holdout="all"))
    assert_close(elsewhere["log_likelihood"], likelihood)
    for percent in (68, 95):
        low, high = laws.interval(percent / 100)
        covered = (low <= y[1:]) & (y[1:] <= high)
        assert_close(report[f"coverage_{percent}"], w[1:] @ covered.mean(1))


def test_training_finds_the_noise_and_beats_any_constant_bar():
    task, body = mtt.Task(noisy), mtt.MLP(1, 2, 16, rngs=nnx.Rngs(0))
    head = mtt.fit(mtt.ErrorBars(body), task, 600, optimizer="soap", progress=False).model
    x = np.linspace(-0.9, 0.9, 7)[:, None]
    mean, deviation = head(mtt.Measure(x), x)
    assert_close(mean, x, 0.02)
    np.testing.assert_allclose(deviation, deviation_at(x), rtol=0.1)

    report = mtt.evaluate(head, task)
    assert report["coverage_68"] == pytest.approx(0.68, abs=0.025)
    assert report["coverage_95"] == pytest.approx(0.95, abs=0.012)
    best_constant = np.sqrt(np.mean(deviation_at(np.linspace(-1, 1, 999)) ** 2))
    constant = mtt.evaluate(lambda mu, x: mtt.Normal(x, best_constant), task)
    assert report["log_likelihood"] > constant["log_likelihood"] + 0.15


def test_a_loss_gets_the_normal_and_the_search_its_mean():
    head = mtt.ErrorBars(mtt.Pointwise(lambda x: jnp.concatenate([2 * x, 0 * x])))
    example = mtt.Example(mtt.Measure([[0]]), jnp.ones((2, 1)), jnp.zeros((2, 1)))
    loss = mtt.Supervised(lambda normal, y: (normal.mean - y) * normal.deviation)
    assert_close(jax.jit(loss)(head, example), 2 * np.log(2))
    assert_close(mtt.theory.worst_case(head, lambda mu, x: x, 0, 3, steps=0).error, 3)


def test_normals_made_by_hand():
    mu, surprise = mtt.Measure(np.zeros((4, 2))), np.log(2 * np.pi) / 2
    flat = mtt.Supervised()(
        lambda mu, x: mtt.Normal(x[:, 0], jnp.ones(4)), mtt.Example(mu, y=jnp.zeros(4))
    )
    whole = mtt.Supervised()(lambda mu: mtt.Normal(mu.mean(), 1), mtt.Example(mu, y=jnp.zeros(2)))
    assert_close([flat, whole], [surprise, 2 * surprise])
    with pytest.raises(ValueError, match="deviation is -1, and each must be positive"):
        mtt.evaluate([mtt.Normal(0.5, -1.0)], mtt.Dataset([mu], [0.5], holdout="all"))
    with pytest.raises(TypeError, match="loss gets a Normal, and no array"):
        mtt.Supervised(jnp.subtract)(
            lambda mu: mtt.Normal(mu.mean(), 1), mtt.Example(mu, y=mu.mean())
        )


@pytest.mark.parametrize(
    ("out_dim", "y", "message"),
    [
        (3, jnp.zeros((2, 3)), "has out_dim=3. Build the body with twice"),
        (2, jnp.zeros((2, 2)), "needs two outputs for each"),
        (4, jnp.zeros(2, int), "Error bars are for numbers"),
        (2, jnp.zeros(()), "whose call on mu returns an mtt.Normal"),
        (2, mtt.Measure([[0]]), "The target is a measure"),
    ],
)
def test_a_target_that_does_not_suit_is_named(out_dim, y, message):
    head = mtt.ErrorBars(mtt.Pointwise(lambda x: jnp.tile(x, out_dim)))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(mtt.Supervised(), head, mtt.Example(mtt.Measure([[0], [1]]), y=y))
