"""Seeded draws of awkward measures, against POT and SciPy in float64.

The references never see a far atom. Far atoms of equal mass stay among themselves, so W_p^p is a
sum over the clusters, each solved near the origin.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
import ot
import pytest
from oracles import assert_close, f64
from scipy.spatial.distance import cdist
from scipy.stats import energy_distance as scipy_energy
from scipy.stats import wasserstein_distance

import mtt
from mtt import Measure, compress, sinkhorn_divergence, sliced_wasserstein, wasserstein

in_jax = functools.partial(wasserstein, exact=False)  # by Sinkhorn, or by sorting on a line

N, M = 24, 40  # one shape, filled up with dead atoms, so that each program compiles once
CODES = [999999, -999999, -9999, 1e7, 1e8, -1e8, 1e12, 1e20, -3e38]


class Case(NamedTuple):
    mu: Measure
    nu: Measure
    clusters: list  # (mass, x, a, y, b), without the codes


def draw(seed, dim):
    """Clusters whose first coordinate is a shared code, beside one with an offset and a scale."""
    rng = np.random.default_rng(seed)
    scale = 2.0 ** rng.integers(-8, 5)
    offset = scale * rng.choice([0, 0, 1024])
    codes = [None, *rng.choice(CODES, rng.integers(4), replace=False)]
    has_ties, is_even = rng.random(2) < 0.4
    clusters, placed = [], ([], [])
    for code, mass in zip(codes, rng.dirichlet(np.full(len(codes), 2)), strict=True):
        cluster = [mass]
        for atoms, size in zip(placed, (N, M), strict=True):
            count = rng.integers(1, size // len(codes) + 1)
            x = scale * np.round(rng.normal(size=(count, dim)) * (2 if has_ties else 256))
            x /= 2 if has_ties else 256
            a = np.full(count, 1 / count) if is_even else rng.dirichlet(np.ones(count))
            place = x + offset
            if code is not None:
                x[:, 0], place[:, 0] = 0, code
            cluster += [x, a]
            atoms.append(np.c_[place, mass * a])
        clusters.append(cluster)

    def measure(atoms, size):
        rows = np.concatenate(atoms)
        dead = np.zeros((size - len(rows), dim + 1))
        dead[:, :dim] = rng.choice([0, 1e9, np.nan], (len(dead), 1))
        rows = rng.permutation(np.r_[rows, dead])
        return Measure(rows[:, :dim].astype("f"), rows[:, dim])

    return Case(measure(placed[0], N), measure(placed[1], M), clusters)


def truth(case, p, line=None):
    def cost(x, a, y, b):
        if line is not None:
            x, y = x @ line[:, None], y @ line[:, None]
        costs = cdist(x, y) ** p
        return costs.max() * ot.emd2(a, b, costs / (costs.max() or 1))

    return sum(mass * cost(*cluster) for mass, *cluster in case.clusters) ** (1 / p)


def shuffled(mu, seed):
    order = np.random.default_rng(seed).permutation(mu.size)
    return jax.tree.map(lambda array: np.asarray(array)[order], mu)


@pytest.mark.parametrize("p", [1, 2, 3])
def test_on_a_line(p):
    for seed in range(150):
        mu, nu, _ = case = draw(seed, 1)
        expected = pytest.approx(truth(case, p), rel=2e-5, abs=0)
        assert in_jax(mu, nu, p) == expected, seed
        assert wasserstein(mu, nu, p, exact=True) == expected, seed


@pytest.mark.cpu
@pytest.mark.parametrize("p", [1, 2])
def test_in_the_plane(p):
    traced = jax.jit(functools.partial(wasserstein, p=p))
    certified = 0
    for seed in range(100):
        mu, nu, _ = case = draw(seed, 2)
        expected = truth(case, p)
        assert wasserstein(mu, nu, p, exact=True) == pytest.approx(expected, rel=1e-5, abs=0), seed
        assert traced(mu, nu) == pytest.approx(expected, rel=1e-5, abs=0), seed
        value, converged = in_jax(mu, nu, p, return_converged=True)
        assert not converged or value == pytest.approx(expected, rel=0.02, abs=0), seed
        certified += bool(converged)
    assert certified >= 95


def test_sliced():
    lines = np.asarray(jax.random.normal(jax.random.key(0), (4, 3)), float)
    lines /= np.linalg.norm(lines, axis=1, keepdims=True)
    assert np.abs(lines[:, 0]).min() > 0.05  # so that no code comes near the other atoms
    for seed in range(60):
        mu, nu, _ = case = draw(seed, 3)
        expected = np.sqrt(np.mean([truth(case, 2, line) ** 2 for line in lines]))
        assert sliced_wasserstein(mu, nu, directions=4) == pytest.approx(expected, rel=2e-4), seed


def test_the_energy_distance_on_a_line():
    for seed in range(100):
        mu, nu, clusters = draw(seed, 1)
        parts = [(m * scipy_energy(x[:, 0], y[:, 0], a, b)) ** 2 for m, x, a, y, b in clusters]
        assert mtt.energy_distance(mu, nu) == pytest.approx(sum(parts), rel=1e-5), seed


def test_the_energy_distance():
    """Clusters of equal mass hardly feel each other from afar. So for float64, they come nearer."""

    def nearer(mu):
        x, a = f64(mu.points, mu.weights)
        x, a = x[a > 0], a[a > 0]
        rank = np.searchsorted(np.sort(np.float32(CODES)), x[:, 0])
        x[:, 0] = np.where(np.abs(x[:, 0]) > 1e6, 2e6 * (1 + rank), x[:, 0])
        return x, a / a.sum()

    for seed in range(100):
        mu, nu, _ = draw(seed, 3)
        (x, a), (y, b) = nearer(mu), nearer(nu)
        expected = 2 * a @ cdist(x, y) @ b - a @ cdist(x, x) @ a - b @ cdist(y, y) @ b
        assert mtt.energy_distance(mu, nu) == pytest.approx(expected, rel=1e-4), seed


def test_a_traced_coupling_has_the_least_cost_or_is_nan():
    cost = jax.jit(lambda mu, nu: mtt.optimal_transport(mu, nu).cost)
    certified = 0
    for seed in range(60):
        mu, nu, _ = case = draw(seed, 2)
        expected = truth(case, 2) ** 2
        assert mtt.optimal_transport(mu, nu).cost == pytest.approx(expected, rel=1e-5), seed
        found = cost(mu, nu)
        assert np.isnan(found) or found == pytest.approx(expected, rel=0.02, abs=0), seed
        certified += bool(np.isfinite(found))
    assert certified >= 40


def test_the_order_of_the_atoms_changes_nothing():
    solvers = wasserstein, in_jax, sinkhorn_divergence
    calls = [functools.partial(solve, return_converged=True) for solve in solvers]
    calls += [lambda mu, _: compress(mu, 5), lambda mu, _: mu.mean()]
    for seed in range(15):
        mu, nu, _ = draw(seed, 2)
        for call in calls:
            first, second = call(mu, nu), call(shuffled(mu, 0), shuffled(nu, 1))
            jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), first, second)


def test_compression_reports_its_true_cost():
    for seed in range(40):
        mu = draw(seed, 2).mu
        small, cost = compress(mu, 5)
        live = np.asarray(mu.weights) > 0
        x, a, centres = f64(mu.points[live], mu.weights[live], small.points[small.weights > 0])
        expected = np.sqrt(a @ cdist(x, centres).min(1) ** 2)
        assert cost == pytest.approx(expected, rel=1e-4, abs=0), seed
        assert cost < 100 or np.abs(x).max() > 1e28  # beyond which small distances underflow


@pytest.mark.parametrize("dim", [1, 2])
def test_far_atoms_of_unequal_mass_do_move(dim):
    x = np.random.default_rng(0).normal(size=(M, dim))
    x[0] = 999999
    for extra in (1e-1, 1e-2, 1e-3):
        a, b = np.ones(N), np.r_[1 + extra, np.ones(N - 1), np.zeros(M - N)]
        mu, nu = Measure(x[:N], a), Measure(x, b)
        expected = 999999 * np.sqrt(dim * (b[0] / b.sum() - 1 / N))
        assert wasserstein(mu, nu, exact=True) == pytest.approx(expected, rel=1e-3)
        for distance, power in [(in_jax, 1), (sinkhorn_divergence, 2)]:
            value, converged = distance(mu, nu, return_converged=True)
            assert converged or extra < 0.1
            assert not converged or value == pytest.approx(expected**power, rel=0.05 * power)


def test_many_atoms_of_which_some_are_codes():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=7000), rng.normal(size=11_200)
    coded = (np.r_[z, np.tile([1e8, -1e8, -1e8], len(z) // 7)] for z in (x, y))
    mu, nu = (Measure(rng.permutation(z)[:, None]) for z in coded)
    expected = pytest.approx(0.7 * wasserstein_distance(x, y), rel=1e-4)
    assert in_jax(mu, nu, 1) == expected
    assert wasserstein(mu, nu, 1, exact=True) == expected


def test_a_far_atom_comes_first():
    mu, nu = Measure([[1e8], [0], [1], [2]]), Measure([[1e8], [0.5], [1.5], [2.5]])
    assert in_jax(mu, nu) == pytest.approx(0.4330127)
    mu = Measure([[0, 0], [1, 0], [2, 0], [1e7, 0]])
    nu = Measure([[2.5, 1], [1.5, 1], [0.5, 1], [1e7, 0]])
    value, gradient = jax.value_and_grad(in_jax)(mu, nu)
    assert value == pytest.approx(0.9682, rel=0.02)
    assert_close(gradient.points * 4 * 0.96825, [[-0.5, -1]] * 3 + [[0, 0]], 0.01)


def test_the_divergence_is_right_or_says_that_it_may_not_be():
    """With ε set by a far atom, the others blur into one, and only their means differ."""
    x, y = np.random.default_rng(0).normal(size=(2, N, 2)) + np.array([0, 0.5])[:, None, None]
    expected = (N - 1) / N * ((x[1:].mean(0) - y[1:].mean(0)) ** 2).sum()
    trusted = []
    for code in (999, 9999, 999999, 1e8, 1e20):
        x[0] = y[0] = code
        mu, nu = Measure(x), Measure(np.r_[y, np.zeros((M - N, 2))], np.arange(M) < N)
        value, converged = sinkhorn_divergence(mu, nu, return_converged=True)
        assert not converged or value == pytest.approx(expected, rel=0.02)
        trusted.append(bool(converged))
    assert trusted[0]
    assert sinkhorn_divergence(mu.with_points(y), nu) == 0


@pytest.mark.parametrize("p", [2, 4])
def test_equal_measures_are_no_distance_apart(p):
    for seed in range(10):
        mu = draw(seed, 2).mu
        padded = mtt.stack([shuffled(mu, 0)], size=M)[0]
        assert wasserstein(mu, padded, p) == in_jax(mu, padded, p) == 0


def test_the_entropic_map_says_when_a_far_atom_spoils_it():
    x, y = np.random.default_rng(0).normal(size=(2, 8, 2))
    x[:2], y[:1] = 999999, 999999
    with pytest.warns(mtt.ConvergenceWarning, match="far atoms"):
        mtt.tasks.EntropicMap(Measure(y))(Measure(x), x)


def test_the_moments_and_the_transform_beside_far_atoms():
    x = np.random.default_rng(0).normal(size=(N, 2)).astype("f")
    x[:4, 0] = [1e8, -1e8, 1e8, -1e8]
    (exact,) = f64(x)
    deviations = np.outer(exact.std(0), exact.std(0))
    for seed in range(5):
        mu = Measure(np.random.default_rng(seed).permutation(x))
        assert_close(mu.mean(), exact.mean(0), 1e-6)
        assert_close(mu.covariance() / deviations, np.cov(exact.T, ddof=0) / deviations, 1e-6)
    transform = mtt.theory.laplace(Measure([[1e8], [0], [1]]), [1.0], -2.0)
    assert transform == pytest.approx(1 / (1 + np.exp(2)))


def test_any_number_of_atoms_may_hold_the_code():
    x, y = np.random.default_rng(0).normal(size=(2, 64, 2))
    for k in range(1, 64):
        far = ot.emd2([], [], cdist(x[:k, 1:], y[:k, 1:]) ** 2)
        near = ot.emd2([], [], cdist(x[k:], y[k:]) ** 2)
        x[:k, 0] = y[:k, 0] = 999999
        expected = np.sqrt((k * far + (64 - k) * near) / 64)
        assert in_jax(Measure(x), Measure(y)) == pytest.approx(expected, rel=0.02), k


def test_a_close_fit_is_not_taken_for_far_atoms():
    x, y = np.random.default_rng(0).normal(size=(2, 64, 2))
    for noise in (1e-2, 1e-3, 1e-5):
        assert sinkhorn_divergence(Measure(x), Measure(x + noise * y)) < 3 * noise**2 + 1e-7
    mu, nu = Measure([[0], [1e7]]), Measure([[1], [1e7]])
    assert sinkhorn_divergence(mu, nu) == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize("distance", [wasserstein, sliced_wasserstein])
def test_gradients_on_a_line_hold_at_any_scale(distance):
    for scale in (1e-30, 1, 1e30):
        gradient = jax.grad(distance)(Measure([[0], [2 * scale]]), Measure([[scale]]))
        assert_close(gradient.points, [[-0.5], [0.5]])


def test_the_exact_distance_beside_a_code_that_only_float64_holds(float64):
    mu, nu = Measure([[1e200, 0], [0, 0]]), Measure([[1e200, 0], [3, 4]])
    assert wasserstein(mu, nu, 1, exact=True) == pytest.approx(2.5)
