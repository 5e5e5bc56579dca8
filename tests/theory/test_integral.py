import functools
import itertools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close

import mtt
from mtt.theory import _expansion, check_bounds, compile_integral


def gaussian(x, y, xp=jnp):
    return xp.exp(-((x - y) ** 2).sum(-1, keepdims=True))


def lopsided(x, y, xp=jnp):
    """Two outputs of unlike sizes, neither symmetric in the points or in their coordinates."""
    z = (x - np.array([1000, 0])) * y[..., ::-1]
    return xp.stack([20 * xp.sin(z[..., 0]), xp.exp(z[..., 1] / 4000) / 7], -1)


def narrow(x, y, xp=jnp):
    """The coarse grids miss the bump."""
    return x * y + 0.01 * xp.exp(-((x - 0.3) ** 2 + (y + 0.6) ** 2) / 0.07**2)


CASES = {
    "interval": (gaussian, [-1], [1], 1e-4),
    "far box": (lopsided, [1000, -3], [1001, -1], 1e-3),
    "narrow": (narrow, [-1], [1], 2e-3),
    "kinked": (lambda x, y, xp=jnp: xp.abs(x - y), [0], [1], 0.05),
}


@pytest.fixture(autouse=True)
def _quicker_checks(monkeypatch):
    monkeypatch.setattr(_expansion, "_CHECKED_VALUES", 2**21)


@functools.cache
def compiled(name):
    return compile_integral(*CASES[name])


def errors_at_diracs(model, kernel, low, high, side):
    points = np.array([*itertools.product(*np.linspace(low, high, side).T)], jnp.result_type(float))
    values = jax.jit(jax.vmap(lambda m, y: m(mtt.Measure(y[None]), points), (None, 0)))(
        model, points
    )
    points = points.astype(float)
    return np.linalg.norm(values - kernel(points, points[:, None], np), axis=-1)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_tolerance_holds_on_another_grid_and_grid_error_is_about_the_worst(name):
    kernel, low, high, tolerance = CASES[name]
    model = compiled(name)
    worst = errors_at_diracs(model, kernel, low, high, 121 if len(low) == 1 else 11).max()
    assert 0.7 * model.grid_error < worst < 1.05 * model.grid_error
    assert max(worst, model.grid_error) < tolerance
    assert check_bounds(model)
    assert {type(layer) for layer in model.layers} == {mtt.Attention, mtt.MLP}


@pytest.mark.slow
def test_float64_reaches_ten_digits(float64):
    model = compile_integral(gaussian, 0, 1, 1e-10)
    assert errors_at_diracs(model, gaussian, [0], [1], 30).max() < 1e-10


@pytest.mark.parametrize(("size", "tolerance"), [(1e-25, 1e-34), (1e-200, 1e-203), (1e40, 1e37)])
@pytest.mark.filterwarnings("ignore:overflow")
def test_rounding_is_seen_at_any_size(size, tolerance):
    with pytest.raises(ValueError, match="rounding in float32"):
        compile_integral(lambda x, y: size * x * y, -1, 1, tolerance)


def test_a_smooth_kernel_is_not_called_rough_at_the_limit_of_float64(float64):
    with pytest.raises(ValueError, match="rounding in float64"):
        compile_integral(lambda x, y: 1 + 5e-14 * x * y, -1, 1, 1e-14)


def test_huge_values_compile():
    model = compile_integral(lambda x, y: 1e30 * x * y, -1, 1, 1e26)
    assert_close(model(mtt.Measure([[0.5]]), [0.5]) / 1e30, [0.25], 1e-4)


def measure_and_truth(n):
    rng = np.random.default_rng(n)
    points, x = rng.uniform(-1, 1, (n, 1)), rng.uniform(-1, 1, (9, 1))
    weights = rng.dirichlet(np.full(n, 0.3))
    mu = mtt.Measure(np.r_[points, [[1e4], [np.nan]]], np.r_[weights, 0, 0])
    return mu, x, gaussian(x[:, None], points, np)[..., 0] @ weights[:, None]


def test_it_holds_for_a_large_measure():
    mu, x, truth = measure_and_truth(20_000)
    assert_close(compiled("interval")(mu, x), truth, 1e-4)


def test_it_runs_on_every_kernel(kernel):
    mu, x, truth = measure_and_truth(9)
    assert_close(compiled("interval").with_kernel(kernel)(mu, x), truth, 1e-4)


def test_it_is_the_plain_chain_of_its_layers_and_clips_points_to_the_box():
    model, (mu, x, _) = compiled("interval"), measure_and_truth(9)
    assert_close(model(mu, x), mtt.Chain(*model.layers)(mu, x), 2e-6)
    assert_close(model(mtt.Measure([[1e9]]), [-7]), [np.exp(-4)], 1e-4)


@pytest.mark.slow
def test_it_saves_and_trains_further(tmp_path):
    mtt.save(compiled("interval"), tmp_path)
    model = mtt.load(tmp_path)
    chex.assert_trees_all_equal(model, compiled("interval"))
    assert model.grid_error == compiled("interval").grid_error

    def sample(key):  # with a dead atom far outside the box
        return mtt.Measure([[0.2], [-1], [300]], [2, 1, 0]), jnp.array([[0.5], [1]])

    task = mtt.Task(sample, mtt.tasks.KernelIntegral(lambda x, y: 1.2 * gaussian(x, y)))
    result = mtt.fit(model, task, 40, batch_size=1, learning_rate=1e-5, progress=False)
    assert result.history["loss"][-1] < result.history["loss"][0] / 10


@pytest.mark.parametrize(
    ("arguments", "cause", "least", "most"),
    [
        ((gaussian, -1, 1, 1e-9), "rounding in float32.*jax_enable_x64", 1e-7, 1e-5),
        ((lambda x, y: jnp.abs(x - y), -1, 1, 1e-4), "too rough", 1e-3, 1e-2),
        ((lambda x, y: x < y, -1, 1, 0.01), "too rough", 0.5, 2),
        ((lambda x, y: gaussian(x - 0.31, 0) ** 1e7 * y, -1, 1, 0.01), "too rough", 0.1, 1.01),
        ((lambda x, y: gaussian(x, y) ** 0.1, np.zeros(70), 1, 1e-3), "70 too high", 0.1, 1),
    ],
)
def test_a_tolerance_out_of_reach_names_the_cause_and_the_best_error(arguments, cause, least, most):
    with pytest.raises(ValueError, match=cause) as error:
        compile_integral(*arguments)
    assert least <= float(re.search(r"best error was (\S+),", str(error.value))[1]) <= most


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((gaussian, [0, 1], [1, 1]), "The box is empty: in coordinate 1, low is 1 and high is 1"),
        ((gaussian, 1, -1), "The box is empty"),
        ((gaussian, [], []), "points of one dimension"),
        ((gaussian, [0, 0], [1, 1, 1]), r"got shapes \(2,\) and \(3,\)"),
        ((gaussian, 0, np.inf), "high must be finite"),
        ((gaussian, 0, 1, 0), "tolerance must be a positive number"),
        ((lambda x, y: 1 / (x - y), 0, 1), r"non-finite value inf at x = \[0.5\]"),
        ((lambda x, y: jnp.log(x * y), 0, 1), r"non-finite value -inf at x = \[0.0\]"),
        ((lambda x, y: np.exp(x - y), 0, 1), "must use jax.numpy"),
        ((lambda x, y: jnp.outer(x, y), 0, 1), r"a number or a vector, got shape \(1, 1\)"),
        ((lambda x, y: x * jax.random.normal(jax.random.key(0)), 0, 1), "draws random numbers"),
        ((lambda x, y: jnp.tile(x, 10_000), 0, 1), "10000 outputs"),
        ((3, 0, 1), "kernel must be a function"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        compile_integral(*arguments)
