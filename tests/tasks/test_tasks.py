import chex
import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from oracles import assert_close, derivative
from scipy import linalg, special, stats
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

import mtt
from mtt import Measure, tasks

rng = np.random.default_rng(0)
POINTS, X, GRID = rng.uniform(-1, 1, (3, 9, 2))
WEIGHTS, GRID_WEIGHTS = rng.random((2, 9))
WEIGHTS[0] = GRID_WEIGHTS[0] = 0


def mean_shift(y, w, x):
    window = w * np.exp(-cdist(x, y, "sqeuclidean") / (2 * 0.4**2))
    return window @ y / window.sum(1, keepdims=True)


def quantile(y, w, x):
    columns = [
        np.quantile(y[:, c], (x[:, c] + 1) / 2, weights=w, method="inverted_cdf") for c in (0, 1)
    ]
    return np.stack(columns, 1)


def entropic_map(y, w, x):
    kernel = np.exp(-cdist(y, GRID, "sqeuclidean") / 0.3)
    b, v = GRID_WEIGHTS / GRID_WEIGHTS.sum(), np.ones(9)
    for _ in range(500):
        v = b / (kernel.T @ (w / (kernel @ v)))
    scores = v * np.exp(-cdist(x, GRID, "sqeuclidean") / 0.3)
    return scores @ GRID / scores.sum(1, keepdims=True)


def covariance(y, w):
    return (y - w @ y).T * w @ (y - w @ y)


TARGETS = {
    "integral": (
        tasks.KernelIntegral(lambda x, y: jnp.sin(x * y)),
        lambda y, w, x: np.einsum("n,mnd->md", w, np.sin(x[:, None] * y)),
    ),
    "density": (
        tasks.Density(0.4),
        lambda y, w, x: stats.norm.pdf(x[:, None], y, 0.4).prod(-1) @ w[:, None],
    ),
    "mean shift": (tasks.MeanShift(0.4), mean_shift),
    "cdf": (tasks.CDF(), lambda y, w, x: (y <= x[:, None]).all(-1) @ w[:, None]),
    "smooth cdf": (
        tasks.CDF(0.4),
        lambda y, w, x: stats.norm.cdf(x[:, None], y, 0.4).prod(-1) @ w[:, None],
    ),
    "quantile": (tasks.Quantile(), quantile),
    "standardize": (
        tasks.Standardize(),
        lambda y, w, x: (x - w @ y) / np.sqrt(np.diag(covariance(y, w))),
    ),
    "whiten": (
        tasks.Whiten(),
        lambda y, w, x: (x - w @ y) @ np.linalg.inv(linalg.sqrtm(covariance(y, w))),
    ),
    "entropic map": (tasks.EntropicMap(Measure(GRID, GRID_WEIGHTS), 0.3), entropic_map),
}


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_is_its_formula_with_its_gradient_and_ignores_dead_atoms(name):
    target, formula = TARGETS[name]

    def oracle(y, w):
        return formula(y, w / w.sum(), X)

    @jax.jit
    def both(y, w):
        out, pull = jax.vjp(lambda y, w: target(Measure(y, w), X), y, w)
        return out, *pull(jnp.ones_like(out))

    out, in_points, in_weights = both(POINTS, WEIGHTS)
    assert_close(out, oracle(POINTS, WEIGHTS))
    move, tilt = np.cos(7 * POINTS), np.cos(7 * WEIGHTS) + 1
    expected = derivative(lambda y: oracle(y, WEIGHTS).sum(), POINTS, move)
    assert_close(np.vdot(in_points, move), expected, 1e-4)
    expected = derivative(lambda w: oracle(POINTS, w).sum(), WEIGHTS + 2e-6 * tilt, tilt)
    assert_close(in_weights @ tilt, expected, 1e-4)

    for junk in (np.nan, 1e20, -1e5):
        spoilt, *gradients = both(np.vstack([[junk, junk], POINTS[1:]]), WEIGHTS)
        assert_close(spoilt, out)
        chex.assert_tree_all_finite(gradients)


def test_mean_shift_far_from_every_atom():
    assert_close(tasks.MeanShift(0.01)(Measure([[0], [1], [9]], [1, 1, 0]), [50]), [1])


def test_the_extreme_quantiles_are_live_atoms():
    mu = Measure([[-9], [1], [2], [9]], [0, 1, 1, 0])
    assert tasks.Quantile()(mu, [[-1], [1], [3]]).tolist() == [[1], [2], [2]]
    assert tasks.Quantile()(Measure([[0], [5]], [1, 1e-12]), [1]).tolist() == [5]


@pytest.mark.parametrize("target", [tasks.Standardize(), tasks.Whiten()])
def test_a_dirac_mass_is_only_centred(target):
    assert_close(target(Measure([[0.1, 2]] * 3), [1.1, 5]), [1, 3])


def test_whitening_a_round_measure_has_a_gradient():
    square = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    gradient = jax.grad(lambda t: tasks.Whiten()(Measure(square * jnp.array([t, 1])), [3, 0])[0])
    assert_close(gradient(1.0), -3)


def test_the_demos_target_is_pots():
    measures, labels = tasks.digits()
    raw = load_digits()
    np.testing.assert_array_equal(labels, raw.target)
    axis = np.linspace(-1, 1, 8)
    grid = np.array([(axis[column], axis[::-1][row]) for row in range(8) for column in range(8)])
    target = tasks.EntropicMap(Measure.from_image(np.ones((8, 8))))
    for i in (0, 700, 1796):
        a, costs = raw.data[i] / raw.data[i].sum(), cdist(grid, grid, "sqeuclidean")
        _, log = ot.sinkhorn(
            a[a > 0], np.full(64, 1 / 64), costs[a > 0], 0.05, numItermax=10**5, log=True
        )
        expected = special.softmax(np.log(log["v"]) - costs / 0.05, axis=1) @ grid
        assert_close(measures[i].weights, a, 1e-7)
        assert_close(target(measures[i], grid), expected, 1e-4)


@pytest.mark.parametrize("sampler", [tasks.GaussianMixtures, tasks.UniformBoxes])
def test_a_sampler_varies_sizes_and_weights_within_its_domain(sampler):
    sample = sampler(3, atoms=(2, 6), queries=5)
    batch, x = jax.jit(jax.vmap(sample))(jax.random.split(jax.random.key(0), 300))
    chex.assert_shape([batch.points, x], [(300, 6, 3), (300, 5, 3)])
    assert set(np.count_nonzero(batch.weights, axis=1).tolist()) == {2, 3, 4, 5, 6}
    assert np.std(np.log(batch.weights[:, 0] / batch.weights[:, 1])) > 0.5
    assert batch.mean().std() > 0.15
    assert max(np.abs(batch.points).max(), np.abs(x).max()) <= 1
    mu, _ = jax.jit(sampler(unevenness=0), static_argnames="n")(jax.random.key(0), n=128)
    assert mu.weights.tolist() == [1 / 128] * 128


MEASURES = [Measure(np.arange(n)[:, None]) for n in range(1, 11)]


def test_a_split_is_disjoint_complete_and_seeded():
    splits = [mtt.Dataset(MEASURES, range(10), holdout=0.3, seed=seed) for seed in (0, 0, 1)]
    assert sorted([*splits[0].train, *splits[0].test]) == list(range(10))
    assert len(splits[0].test) == 3
    assert splits[0].test.tolist() == splits[1].test.tolist() != splits[2].test.tolist()
    assert mtt.Dataset(MEASURES, range(10), holdout=[9, 0]).train.tolist() == list(range(1, 9))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mtt.Dataset(MEASURES, range(9)), "10 measures need 10 targets, got 9"),
        (lambda: mtt.Dataset(MEASURES, 3), "one entry for each measure, got 3"),
        (lambda: mtt.Dataset(MEASURES, ["cat"] * 10), r"targets\[0\] must be real numbers"),
        (lambda: mtt.Dataset(MEASURES, [0] * 7 + [np.nan] * 3), "Example 7 has the target nan"),
        (lambda: mtt.Dataset(MEASURES, lambda mu: 1 / mu.mean()), "Example 0 has the target inf"),
        (lambda: mtt.Dataset(MEASURES, [mu.weights for mu in MEASURES]), r"y\[:, None\]"),
        (
            lambda: mtt.Dataset(MEASURES, np.ones((10, 1, 1))),
            r"targets\[1\] needs .* its 2 queries",
        ),
        (lambda: mtt.Dataset(MEASURES, range(10), queries=np.ones((10, 3, 2))), r"shape \(m, 1\)"),
        (lambda: mtt.Dataset(MEASURES, [0] * 9 + [2**32]), r"targets\[9\] holds 4294967296"),
        (
            lambda: mtt.Dataset(MEASURES, [np.full((mu.size, 1), 2**31) for mu in MEASURES]),
            r"targets\[0\] holds 2147483648, which does not fit int32",
        ),
        (lambda: mtt.Dataset(MEASURES, range(10), holdout=1), "share in"),
        (lambda: mtt.Dataset(MEASURES, range(10), holdout=[10]), "indices from 0 to 9"),
        (lambda: mtt.Dataset(MEASURES, range(10), holdout=range(10)), "at least one"),
        (lambda: mtt.Dataset(MEASURES[0], [1]), "Pass a list"),
        (lambda: mtt.Task(MEASURES, tasks.CDF()), "use mtt.Dataset"),
        (lambda: mtt.Task(tasks.UniformBoxes(), tasks.Whiten), "an instance such as"),
        (lambda: mtt.Task(tasks.UniformBoxes(), tasks.CDF(), (1, 0)), r"low ≤ high, got \(1, 0\)"),
        (lambda: tasks.UniformBoxes(atoms=(5, 3)), r"atoms\[1\] must be .* at least 5, got 3"),
        (lambda: tasks.Density(bandwidth=0), "bandwidth must be a positive number"),
        (lambda: tasks.EntropicMap(Measure(GRID))(MEASURES[0], [0]), "dimension 2"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
