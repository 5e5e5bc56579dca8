import jax
import numpy as np
import ot
import pytest
from oracles import assert_close, derivative
from scipy.special import softmax

import mtt
from mtt import Measure
from mtt.theory import laplace, random_probes, recover, separate

RNG = np.random.default_rng(0)
POINTS, WEIGHTS = RNG.normal(size=(7, 2)).astype("f"), RNG.dirichlet(np.ones(7))
A = np.array([0.5, -1.25])


def exact(points, weights, a, c):
    z = np.asarray(points, float) @ a
    return softmax(c * z + np.log(weights)) @ z


@pytest.mark.parametrize("offset", [0, 1000])
def test_it_is_stable_at_any_sharpness_and_ignores_dead_atoms(offset):
    points = np.r_[POINTS[:6], POINTS[[np.argmax(POINTS[:6] @ A)]] + 1e-4].astype("f") + offset
    padded = Measure(np.r_[points, [[np.nan, 0], [50, -50]]], np.r_[WEIGHTS, 0, 0])
    c = np.array([-1e4, -30, -1, 0, 1e-3, 2, 500, 1e4])
    assert_close(laplace(padded, A, c), [exact(points, WEIGHTS, A, c) for c in c], 1e-6)


def test_the_mean_the_variance_and_the_extremes():
    mu, z = Measure(POINTS, WEIGHTS), POINTS @ A
    value, slope = jax.jit(jax.value_and_grad(laplace, 2))(mu, A, 0.0)
    assert_close([value, slope], [WEIGHTS @ z, np.cov(z, aweights=WEIGHTS, ddof=0)])
    assert_close(laplace(mu, A, [-1e4, 1e4]), [z.min(), z.max()])


def test_a_gaussian(float64):
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    mean, root = np.array([1, -2]), np.array([[1, 0.5], [0, 0.25]])
    points = mean + np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2) @ root.T
    mu = Measure(points, np.outer(weights, weights).ravel())
    assert_close(laplace(mu, A, -3), A @ mean - 3 * A @ root @ root.T @ A, 1e-12)


def test_it_is_one_scalar_head(kernel):
    mu, x = Measure(POINTS, WEIGHTS), np.array([[-40, 0], [0.0, 0], [1.5, 0]])
    head = mtt.Attention.from_weights([[[1, 0]]], [[A]], [[A]], [[[0], [1]]], kernel=kernel)
    assert_close(head(mu, x)[:, 1], laplace(mu, A, x[:, 0]))


gradients_of = jax.jit(jax.grad(lambda y, w, a, c: laplace(Measure(y, w), a, c), range(4)))


@pytest.mark.parametrize("c", [0.0, -2.5, 1e4])
def test_gradients(c, float64):
    inputs = [POINTS.astype(float), WEIGHTS, A, np.array(c)]
    gradients = gradients_of(*inputs)
    for i, (value, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        direction = np.random.default_rng(i).normal(size=value.shape)
        slope = derivative(lambda z, i=i: exact(*inputs[:i], z, *inputs[i + 1 :]), value, direction)
        assert_close(np.vdot(gradient, direction), slope, 1e-7)


GAUSS = [np.polynomial.legendre.leggauss(n) for n in (4, 5)]  # they share seven moments


@pytest.mark.parametrize(
    ("first", "second", "least"),
    [
        (*[(y[:, None], w) for y, w in GAUSS], 0.04),
        (*[(1e-6 * y[:, None], w) for y, w in GAUSS], 4e-8),
        (([[0, 0], [1, 1]], [1, 1]), ([[0, 1], [1, 0]], [1, 1]), 0.7),  # the same marginals
        (([[0], [1], [2]], [1, 1, 1]), ([[0], [1], [2]], [1, 1.01, 1]), 1e-3),
    ],
)
def test_a_probe_separates_measures_that_are_much_alike(first, second, least):
    a, c, gap = separate(Measure(*first), Measure(*second))
    assert np.linalg.norm(a) == pytest.approx(1)
    assert gap > least
    assert abs(exact(*first, a, c) - exact(*second, a, c)) == pytest.approx(gap, rel=1e-3)


def test_no_probe_separates_a_measure_from_itself():
    halves = Measure(np.r_[POINTS, POINTS][::-1], np.r_[WEIGHTS, 2 * WEIGHTS][::-1])
    with pytest.raises(ValueError, match="No probe separates"):
        separate(Measure(POINTS, WEIGHTS), halves)


@pytest.mark.parametrize(("seed", "scale"), [(0, 1), (1, 1), (2, 1), (3, 1e-3), (4, 50)])
def test_five_atoms_come_back_from_their_transform(seed, scale, float64):
    rng = np.random.default_rng(seed)
    points, weights = scale * rng.uniform(2, 4, (5, 2)), rng.dirichlet(np.ones(5))
    a, c = map(np.asarray, random_probes(jax.random.key(seed), 2, sharpness=8 / scale))
    values = [exact(points, weights, *probe) for probe in zip(a, c, strict=True)]
    nu, residual = recover(a, c, values, atoms=5)
    costs = ((points[:, None] - np.asarray(nu.points)) ** 2).sum(-1)
    assert ot.emd2(weights, np.asarray(nu.weights), costs) ** 0.5 < 1e-6 * scale
    assert residual < 1e-13 * scale
    assert recover(a, c, values, atoms=2, tries=2, tolerance=np.inf).residual > 1e-3 * scale
    with pytest.raises(ValueError, match="With atoms=2, the best fit misses the values"):
        recover(a, c, values, atoms=2, tries=2)


def test_noisy_values_need_their_tolerance():
    a, c = map(np.asarray, random_probes(0, 2))
    values = a @ [3, -1] + 1e-3 * np.random.default_rng(0).normal(size=len(c))
    with pytest.raises(ValueError, match="pass their error as tolerance="):
        recover(a, c, values, 1, tries=1)
    assert_close(recover(a, c, values, 1, tries=1, tolerance=2e-3).measure.mean(), [3, -1], 1e-4)


def test_a_dirac_mass_comes_back():
    a, c = map(np.asarray, random_probes(0, 2))
    assert_close(recover(a, c, a @ [3, -1], 2, seed=jax.random.key(1)).measure.mean(), [3, -1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: laplace(POINTS, A, 1), "must be a Measure"),
        (lambda: laplace(Measure(POINTS), [1], 1), r"\(\*probes, 2\), got \(1,\)"),
        (lambda: laplace(Measure(POINTS), POINTS, [1, 2]), "one for each row of a"),
        (lambda: laplace(Measure(POINTS), A, np.inf), "c must be finite, but c is inf"),
        (lambda: separate(Measure(POINTS), Measure([[1]])), "share a dimension"),
        (lambda: jax.jit(separate)(Measure(POINTS), Measure(POINTS)), "outside jit"),
        (lambda: recover(POINTS, WEIGHTS, WEIGHTS, 5), "at least 14 probes, got 7"),
        (lambda: recover(POINTS, WEIGHTS, WEIGHTS, 1, tolerance=-1), "tolerance must be"),
        (lambda: recover(POINTS, WEIGHTS, [1], 1), r"got \(7, 2\), \(7,\) and \(1,\)"),
        (lambda: recover(POINTS, WEIGHTS, WEIGHTS * np.nan, 1), r"values\[0\] is nan"),
        (lambda: recover(POINTS * [1, 0], WEIGHTS, WEIGHTS, 1), "span all 2 dimensions"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
