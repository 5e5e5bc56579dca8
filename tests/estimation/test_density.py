"""What `mtt.density` promises whatever its weights are. Few shapes are used, as each compiles."""

import base64
import pathlib
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import integrate, stats

import mtt

N = 250


def banana(seed, n=N):
    a, b = np.random.default_rng(seed).normal(size=(2, n))
    return np.c_[a, a**2 / 2 + b / 2]


def shares(seed, n=N):
    """Two dependent columns, in [0, 1] and in [0, ∞), with much mass at the bounds."""
    rng = np.random.default_rng(seed)
    a = rng.random(n)
    return np.c_[a, (0.5 + a) * rng.exponential(size=n)]


BOX = [(0, 1), (0, None)]


def on_grid(p, *axes):
    return np.exp(np.float64(p.log_prob(np.stack(np.meshgrid(*axes, indexing="ij"), -1))))


def stretched(count, reach):
    return np.sinh(np.linspace(-reach, reach, count))


@pytest.mark.parametrize("bounds", [None, (0, None), (None, 9), (0, 9)])
def test_on_a_line_it_integrates_to_one_and_samples_follow_it(bounds):
    p = mtt.density(np.random.default_rng(0).exponential(size=N), bounds=bounds)
    low, high = bounds or (None, np.inf)
    x = stretched(8192, 6).clip(low, high)
    cdf = integrate.cumulative_trapezoid(on_grid(p, x), x, initial=0)
    assert cdf[-1] == pytest.approx(1, abs=1e-4)
    draws = p.sample(jax.random.key(0), 20_000)
    assert draws.shape == (20_000,)
    assert stats.kstest(draws, lambda t: np.interp(t, x, cdf)).pvalue > 1e-3


@pytest.mark.parametrize("bounds", [None, BOX])
def test_in_the_plane_it_integrates_to_one_and_samples_follow_it(bounds):
    p = mtt.density(shares(0) if bounds else banana(0), bounds=bounds)
    a = b = stretched(181, 4)
    if bounds:
        a, b = np.linspace(0, 1, 121), np.sinh(np.linspace(0, 6, 271)) / 5
    heights = on_grid(p, a, b)

    def integral(values):
        return integrate.simpson(integrate.simpson(values * heights, x=b), x=a)

    assert integral(1) == pytest.approx(1, abs=1e-3)
    draws = np.asarray(p.sample(0, 20_000))
    for f in (lambda a, b: np.cos(2 * a), lambda a, b: np.exp(-(b**2)), lambda a, b: np.sin(a * b)):
        values = f(*draws.T)
        assert abs(values.mean() - integral(f(a[:, None], b))) < 4 * stats.sem(values)


def test_nothing_lies_outside_the_bounds():
    p = mtt.density(shares(0), bounds=BOX)
    outside = [[-0.01, 1], [1.01, 1], [0.5, -0.01]]
    assert (p.log_prob(outside) == -np.inf).all()
    assert (p.score(outside) == 0).all()
    assert np.isfinite(p.log_prob([[0, 0], [1, 0], [1, 1e30]])).all()
    assert np.isfinite(p.log_prob(p.sample(1, 20_000))).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_points_on_a_bound_are_inside_however_they_are_rounded(dtype):
    x = np.random.default_rng(0).normal(100.4, 0.2, N).clip(100.1, 100.7).astype(dtype)
    p = mtt.density(x, bounds=(100.1, 100.7))
    assert np.isfinite(p.log_prob(x)).all()
    assert np.isfinite(jax.jit(p.log_prob)(x)).all()
    assert p.log_prob(100.1 - 1e-9) == -np.inf
    # Folding makes the density level at a bound.
    assert abs(mtt.density(np.exp(banana(0)[:, 0]), bounds=(0, None)).score(0)) < 0.01


@pytest.mark.parametrize("bounds", [None, BOX])
@jax.enable_x64(True)  # in float32, the differences would be mostly rounding
def test_the_score_is_the_gradient_of_the_log_density(bounds):
    p = mtt.density(shares(0), bounds=bounds)
    x, h = shares(1, 20), 1e-6
    differences = [p.log_prob(x + step) - p.log_prob(x - step) for step in h * np.eye(2)]
    np.testing.assert_allclose(p.score(x), np.transpose(differences) / (2 * h), atol=1e-5)


@pytest.mark.parametrize("anchors", [1024, 64])
@pytest.mark.parametrize(
    ("matrix", "shift"),
    [
        ([[0, 1], [1, 0]], 0),
        ([[2, -1], [3, 0.5]], [5, -7]),
        ([[1e-12, 0], [0, -1e15]], 0),
        ([[1, 0], [1, 0.01]], 0),
        ([[60, 0], [0, 1]], [1.7e9, -1e6]),
    ],
)
def test_it_follows_affine_maps(matrix, shift, anchors):
    x, queries, A = banana(0), banana(1, 64), np.array(matrix, float)
    p, q = (mtt.density(sample, anchors=anchors) for sample in (x, x @ A.T + shift))
    moved = q.log_prob(queries @ A.T + shift) + np.linalg.slogdet(A).logabsdet
    np.testing.assert_allclose(moved, p.log_prob(queries), atol=2e-3)


@pytest.mark.parametrize("anchors", [1024, 64])
def test_it_depends_on_the_measure_and_the_draws_alone(anchors):
    rng = np.random.default_rng(0)
    x, w, queries = banana(0, 200), rng.uniform(0.5, 2, 200), banana(1, 64)

    def log_prob(x, w):
        return mtt.density(x, weights=w, draws=150, anchors=anchors).log_prob(queries)

    order = rng.permutation(200)
    for changed in [
        (x[order], 1e50 * w[order]),
        (np.r_[x, x[:30]], np.r_[w[:30] / 4, w[30:], 3 * w[:30] / 4]),
        (np.r_[np.full((9, 2), np.nan), x], np.r_[np.zeros(9), w]),
    ]:
        np.testing.assert_allclose(log_prob(*changed), log_prob(x, w), atol=1e-3)


def test_the_draws_come_from_the_weights_unless_they_are_stated():
    w = np.r_[np.ones(100), np.full(100, 3)]
    x = banana(0, 200)
    assert mtt.density(x).draws == pytest.approx(200)
    assert mtt.density(mtt.Measure(x, w)).draws == pytest.approx(400**2 / 1000)
    assert mtt.density(x, weights=w, draws=400).draws == 400


def test_a_far_query_gets_a_finite_density_that_falls_like_a_power():
    p = mtt.density(banana(0))
    far = [[1e4, 0], [1e6, 0], [-1e30, 1e30], [1e300, -1e300], [np.inf, 0]]
    log_density = p.log_prob(far)
    assert np.isfinite(log_density).all()
    assert np.isfinite(p.score(far)).all()
    assert log_density[0] - log_density[1] == pytest.approx(5 * np.log(100), abs=0.5)


def test_a_sample_of_a_new_size_compiles_nothing(caplog):
    mtt.density(banana(0, 250))
    with jax.log_compiles(), caplog.at_level("WARNING"):
        mtt.density(banana(0, 243))
    assert "Compiling" not in caplog.text


def test_it_runs_under_jit_and_is_a_pytree():
    x, queries = np.float32(banana(0, 256)), np.float32(banana(1, 64))
    p = jax.jit(mtt.density)(x)
    traced = jax.jit(mtt.Density.log_prob)(p, queries)
    np.testing.assert_allclose(traced, mtt.density(x).log_prob(queries), atol=1e-3)
    np.testing.assert_allclose(jax.vmap(jax.grad(p.log_prob))(queries), p.score(queries), atol=1e-4)
    np.testing.assert_allclose(jax.jit(lambda p: p.sample(0, 5))(p), p.sample(0, 5), atol=1e-5)


@pytest.mark.slow
@jax.enable_x64(True)
def test_gradients_in_the_points_and_weights_match_differences():
    rng = np.random.default_rng(0)
    queries = banana(1, 64)
    start = jnp.c_[banana(0, 40), rng.uniform(0.5, 2, 40)]

    @jax.jit
    @jax.value_and_grad
    def likelihood(rows):
        return mtt.density(rows[:, :2], weights=rows[:, 2]).log_prob(queries).mean()

    _, gradient = likelihood(start)
    for columns in ([1, 1, 0], [0, 0, 1]):
        step = 1e-7 * np.sign(gradient) * columns
        difference = (likelihood(start + step)[0] - likelihood(start - step)[0]) / 2
        assert difference == pytest.approx(float((gradient * step).sum()), rel=1e-4)
    assert np.isfinite(likelihood(start.at[:5, 2].set(0).at[5].set(start[6]))[1]).all()


def test_answers_have_the_shape_of_the_queries():
    x = banana(0)
    line, plane = mtt.density(x[:, 0]), mtt.density(x)
    for shape, answer in [((), ()), ((3,), (3,)), ((3, 1), (3,)), ((2, 3), (2, 3)), ((0,), (0,))]:
        assert line.log_prob(np.zeros(shape)).shape == answer
        assert line.score(np.zeros(shape)).shape == shape
    for shape in [(2,), (3, 2), (4, 3, 2), (0, 2)]:
        assert plane.log_prob(np.zeros(shape)).shape == shape[:-1]
        assert plane.score(np.zeros(shape)).shape == shape
    assert mtt.density(x[:, :1]).sample(0, 4).shape == (4, 1)
    assert plane.sample(0, 0).shape == (0, 2)


def test_samples_of_timestamps_keep_their_precision():
    seconds = 1.7e9 + np.random.default_rng(0).normal(0, 5, N)
    draws = mtt.density(seconds).sample(0, 20_000)
    assert np.median(draws) == pytest.approx(1.7e9, abs=1)
    assert stats.iqr(draws) == pytest.approx(1.349 * 5, rel=0.2)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_the_columns_of_frames_are_matched_by_name(frame):
    (a, b), (c, d) = shares(0).T, shares(1, 9).T
    p = mtt.density(frame({"share": a, "wait": b}), bounds={"wait": (0, None), "share": (0, 1)})
    expected = mtt.density(shares(0), bounds=BOX).log_prob(np.c_[c, d])
    queries = frame({"id": list("abcdefghi"), "wait": d, "share": c})
    np.testing.assert_array_equal(p.log_prob(queries), expected)


def test_a_row_of_pandas_is_matched_by_name_and_objects_are_numbers():
    frame = pd.DataFrame(banana(0), columns=["a", "b"])
    p = mtt.density(frame.astype(object))
    assert p.log_prob(frame[["b", "a"]].iloc[0]) == mtt.density(frame).log_prob(frame)[0]


def test_a_pickle_gives_the_same_answers():
    p = mtt.density(shares(0), bounds=BOX)
    data = pickle.dumps(p)
    assert b"mtt.estimation" not in data  # so the classes are free to move
    np.testing.assert_array_equal(pickle.loads(data).log_prob(shares(1)), p.log_prob(shares(1)))


def test_a_stored_pickle_of_version_1_still_gives_its_answers():
    stored = pickle.loads((pathlib.Path(__file__).parent / "saved" / "version-1.pkl").read_bytes())
    answers = stored["estimator"].score_samples(stored["queries"])
    np.testing.assert_allclose(answers, stored["answers"], atol=1e-5)


def test_the_curve_is_the_density_and_far_outliers_do_not_squash_it():
    p = mtt.density(np.r_[100 + banana(0)[:-1, 0], 1e7])
    x, heights = p.plot(Figure().subplots()).lines[0].get_data()
    assert 85 < x.min() < 98 < 102 < x.max() < 115
    np.testing.assert_allclose(heights, on_grid(p, x), rtol=1e-3)


def test_a_notebook_shows_contours_with_the_names_as_text():
    name = "<b>$\\nonsense$"
    page = mtt.density(pd.DataFrame(banana(0), columns=[name, "y"]))._repr_html_()
    assert "Density(dimension 2, from 250 draws)" in page
    assert "<b>" not in page
    assert b"QuadContourSet" in base64.b64decode(re.search('base64,(.*?)"', page)[1])
