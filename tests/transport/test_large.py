"""Streamed costs, against POT and against stored ones, on clouds small enough for both."""

import functools
import math
import re

import jax
import numpy as np
import ot
import pytest
from oracles import assert_close
from scipy.spatial.distance import cdist
from scipy.special import softmax

import mtt
from mtt import Measure
from mtt.transport import _divergence
from mtt.transport._sinkhorn import _cost_matrix
from mtt.transport._sinkhorn._distance import sinkhorn_distance

pytestmark = pytest.mark.slow

N, M, DEAD = 150, 131, 5
ENOUGH = 30_000  # iterations
BLOCK = 1000  # entries, so that there are many blocks and the last is not full


def clouds(kind, junk=0.0):
    rng = np.random.default_rng(3)
    (x, y), (a, b) = rng.normal(size=(2, N, 2)), rng.exponential(size=(2, N))
    centres = 30 * rng.normal(size=(4, 2))[np.arange(N) % 4]
    a[M:] = 0  # so that the first M atoms of μ are all of it
    x, a, y, b = {
        "one law": (x, a, y, b),
        "two laws": (x, a, y * [0.5, 2] + 0.3, b),
        "heavy tails": (x / rng.normal(size=x.shape), a, y / rng.normal(size=y.shape), b),
        "clusters": (x + centres, a, y + centres, b),
        "nearly equal": (x, a, x + 0.02 * y, a),
        "reweighted": (x, a, x, a * np.exp(0.2 * y[:, 0])),
        "very uneven": (x, a**8, y, b**8),
        "tiny": (1e-30 * x, a, 1e-30 * y, b),
        "far away": (x + 1e5, a, y + 1e5, b),
    }[kind]
    mu, nu = (Measure(z, w * (np.arange(len(w)) >= DEAD)) for z, w in [(x, a), (y[:M], b[:M])])
    return [rho.with_points(rho.points.at[:DEAD].set(junk)) for rho in (mu, nu)]


@pytest.fixture
def streamed(monkeypatch):
    """Stream the costs of these clouds. No other test has their sizes, so none shares a program."""
    monkeypatch.setattr(_cost_matrix, "_MOST_STORED", M * M)  # ν against itself is stored
    monkeypatch.setattr(_cost_matrix, "BLOCK", BLOCK)


@jax.jit
def distance(mu, nu, max_iterations):
    """W₂ by Sinkhorn, as one program that all the tests share."""
    return sinkhorn_distance(mu, nu, 2.0, max_iterations)


KINDS = "one law,two laws,heavy tails,clusters,nearly equal,reweighted,very uneven,tiny,far away"


@pytest.mark.parametrize("kind", KINDS.split(","))
def test_wasserstein_is_within_two_percent(kind, streamed):
    mu, nu = clouds(kind, junk=np.nan)
    value, converged = distance(mu, nu, ENOUGH)
    assert converged
    assert value == pytest.approx(mtt.wasserstein(mu, nu, exact=True), rel=0.02, abs=0)


def test_a_couplings_cost_is_within_two_percent(streamed):
    for kind in ("one law", "two laws", "clusters", "far away"):
        mu, nu = clouds(kind, junk=np.nan)
        found = mtt.optimal_transport(mu, nu, exact=False).cost
        assert found == pytest.approx(float(mtt.wasserstein(mu, nu)) ** 2, rel=0.02), kind


def test_equal_measures_give_nothing(streamed):
    mu, nu = clouds("nearly equal")
    value, converged = distance(mu, nu.with_points(mu.points[:M]), ENOUGH)
    assert converged
    assert 0 <= value < 1e-4


def test_a_live_nan_is_not_hidden(streamed):
    mu, nu = clouds("one law")
    assert np.isnan(distance(mu.with_points(mu.points.at[9].set(np.nan)), nu, ENOUGH)[0])


def test_a_solve_that_stops_early_says_so(streamed):
    assert not distance(*clouds("reweighted"), 1)[1]


def test_the_divergence_and_its_gradients_are_those_of_stored_costs(monkeypatch, request):
    monkeypatch.setattr(_divergence, "_MASS_TOLERANCE", 1e-5)  # so that no stop comes early

    divergence = functools.partial(
        mtt.sinkhorn_divergence, relative_epsilon=0.05, return_converged=True
    )
    solve = jax.jit(jax.value_and_grad(divergence, (0, 1), has_aux=True))
    mu, nu = clouds("two laws")
    (expected, _), stored = solve(mu, mtt.stack([nu], size=M + 1)[0])  # a program of its own
    request.getfixturevalue("streamed")
    (value, converged), gradients = solve(mu, nu)
    assert converged
    assert value == pytest.approx(float(expected), rel=1e-5)
    for ours, theirs in zip(*map(jax.tree.leaves, (gradients, stored)), strict=True):
        theirs = theirs[: len(ours)]
        assert_close(ours / abs(theirs).max(), theirs / abs(theirs).max(), 5e-4)


def test_the_entropic_map_is_pots(streamed):
    mu, nu = clouds("two laws", junk=np.nan)
    (x, a), (y, b) = (
        (np.float64(rho.points[DEAD:M]), np.float64(rho.weights[DEAD:M])) for rho in (mu, nu)
    )
    _, log = ot.sinkhorn(a / a.sum(), b / b.sum(), cdist(x, y, "sqeuclidean"), 0.5, log=True)
    queries = np.random.default_rng(0).normal(size=(40, 2))
    expected = softmax(np.log(log["v"]) - cdist(queries, y, "sqeuclidean") / 0.5, axis=1) @ y
    assert_close(mtt.optimal_transport(mu, nu, epsilon=0.5).map(queries), expected, 1e-4)


@pytest.mark.parametrize(("dim", "exponent"), [(2, 0.5), (20, 1.5)])
def test_five_points_in_chunks_of_two(dim, exponent, monkeypatch):
    for name, value in {"_MOST_STORED": 0, "_NARROW": 0, "BLOCK": 6}.items():
        monkeypatch.setattr(_cost_matrix, name, value)
    rng = np.random.default_rng(0)
    x, y, f, g = (rng.normal(size=shape).astype("f") for shape in [(5, dim), (3, dim), 5, 3])

    @jax.jit
    def read(x, y):
        costs = _cost_matrix.cost_matrix(x, y, 50.0, exponent).absorb(f, g)
        return costs.rows(lambda *row: row), costs.T.rows(lambda *column: column)

    cost = (cdist(x, y, "sqeuclidean") / 50) ** exponent
    expected = np.array([cost, cost - f[:, None] - g])
    rows, columns = read(x, y)
    assert_close(rows, expected)
    assert_close(columns, expected.swapaxes(1, 2))


def test_no_array_of_the_gradient_under_vmap_is_quadratic():
    def loss(mu, nu):
        return mtt.wasserstein(*jax.lax.stop_gradient((mu, nu))) + mtt.sinkhorn_divergence(mu, nu)

    n, pairs = 20_000, 2
    batch = jax.eval_shape(lambda: Measure(jax.numpy.zeros((pairs, n, 2))))
    program = jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1)))).lower(batch, batch).as_text()
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", program))
    assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) < pairs * 64 * n
