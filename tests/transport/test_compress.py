"""Compression, against POT and against what k-means must do."""

import jax
import numpy as np
import pytest
from oracles import assert_close, f64
from scipy.spatial.distance import cdist

import mtt
from mtt import Measure, compress

N, SIZE = 300, 12  # one shape, so that one program serves most tests
RNG = np.random.default_rng(0)
X, A = RNG.normal(size=(N, 2)), RNG.exponential(size=N)


def exact(mu, nu):
    return mtt.wasserstein(mu, nu, exact=True)


def mean(mu):
    points, weights = f64(mu.points, mu.weights)
    return np.average(points, 0, weights)


@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (1e-30, 0), (1e30, 0), (1, 1e5), (1e-3, -1e2)]
)
@pytest.mark.parametrize("unevenness", [0, 1, 8])
def test_the_cost_is_the_distance_and_the_mean_is_kept(scale, offset, unevenness):
    mu = Measure(X * scale + offset, A**unevenness)
    small, cost = compress(mu, SIZE)
    assert small.points.shape == (SIZE, 2)
    assert small.weights.sum() == pytest.approx(1)
    assert cost == pytest.approx(exact(mu, small), rel=1e-4, abs=0)
    assert cost < 0.6 * scale  # the best 12 points for a Gaussian cost 0.52
    rounding = np.spacing(np.float32(abs(offset))) / 2
    assert np.abs(mean(small) - mean(mu)).max() <= 1e-6 * scale + rounding


def test_stopping_early_spoils_neither():
    mu = Measure(np.random.default_rng(1).exponential(size=(3000, 2)))
    small, cost = compress(mu, SIZE)
    points, centres = f64(mu.points, small.points)
    cells = cdist(points, centres).argmin(1)
    means = np.array([points[cells == k].mean(0) for k in range(SIZE)])
    assert np.abs(means - centres).max() > 1e-3  # Lloyd had further to go
    assert cost == pytest.approx(exact(mu, small), rel=1e-5)
    assert_close(mean(small), mean(mu), 1e-6)


def test_the_start_respects_the_weights():
    heavy = np.arange(N) < SIZE
    mu = Measure(np.where(heavy[:, None], X, 10 * X), np.where(heavy, 1, 1e-12))
    small, cost = compress(mu, SIZE)
    assert_close(small.weights, np.full(SIZE, 1 / SIZE))
    assert cost < 1e-3


@pytest.mark.parametrize("junk", [0, 1e6, 1e30, np.inf, np.nan])
def test_dead_atoms_change_nothing(junk):
    dead = np.arange(N) % 3 == 0
    padded, plain = (Measure(np.where(dead[:, None], z, X), A * ~dead) for z in (junk, X))
    jax.tree.map(assert_close, compress(padded, SIZE), compress(plain, SIZE))


@pytest.mark.parametrize("distinct", [1, 5, SIZE])
def test_few_distinct_points_cost_nothing(distinct):
    which = np.arange(N) % distinct
    mu = Measure(np.r_[[[7, 7]], X[which][1:] * [1e-3, 1e3]], np.r_[0, A[1:]])
    small, cost = compress(mu, SIZE)
    assert cost == 0
    assert np.count_nonzero(small.weights) == distinct
    assert {*map(tuple, small.points.tolist())} == {*map(tuple, mu.points[1:].tolist())}


@pytest.mark.parametrize("dead", [0, 1, 1e5])
def test_one_live_point_among_dead_ones(dead):
    live = np.arange(N) == 7
    mu = Measure(np.where(live[:, None], X, dead * X), live * A)
    small, cost = compress(mu, SIZE)
    assert cost == 0
    assert_close(mean(small), X[7])


def test_more_atoms_than_there_were():
    small, cost = compress(Measure([[3], [5]], [1, 3]), 4)
    assert cost == 0
    assert sorted(small.weights.tolist()) == [0, 0, 0.25, 0.75]


def test_a_million_equal_weights_add_up():
    x = (np.arange(10**6) % 10 == 0)[:, None]
    assert_close(np.sort(compress(Measure(x), 2).measure.weights), [0.1, 0.9], 1e-6)


def test_keys_and_vmap():
    mu, keys = Measure(X, A), jax.random.split(jax.random.key(1))
    batch = jax.jit(jax.vmap(lambda mu, key: compress(mu, SIZE, key=key)))(
        mtt.stack([mu, mu]), keys
    )
    for i, key in enumerate(keys):
        assert_close(batch.measure.points[i], compress(mu, SIZE, key=key).measure.points)
    assert batch.cost[0] != batch.cost[1]
    assert compress(mu, SIZE).cost == compress(mu, SIZE).cost


def test_derivatives_hold_the_cells_fixed():
    def moments(x):
        small, cost = compress(Measure(x, [1, 3, 4, 0]), 2)
        return cost**2, small.mean()[0]

    of_cost, of_mean = jax.jit(jax.jacrev(moments))(np.array([[0], [4], [100], [np.nan]]))
    assert_close(of_cost.ravel(), [-0.75, 0.75, 0, 0])
    assert_close(of_mean.ravel(), [0.125, 0.375, 0.5, 0])


def test_a_live_nan_is_not_hidden():
    mu = Measure(X, A)
    assert np.isnan(compress(mu.with_points(mu.points.at[5].set(np.nan)), SIZE).cost)


@pytest.mark.parametrize(
    ("mu", "size", "message"),
    [
        (X, 2, "must be a Measure"),
        (Measure(X[None]), 2, "jax.vmap"),
        (Measure(X), 0, "size must be a whole number of at least 1, got 0"),
        (Measure(X), 2.5, "size must be a whole number"),
        (Measure(X, times=A), 2, "different times"),
    ],
)
def test_bad_input(mu, size, message):
    with pytest.raises(ValueError, match=message):
        compress(mu, size)
