"""Distances and couplings on a torus, on the sphere, and between points with features."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from oracles import assert_close, derivative

import mtt

SPACES = {"torus": {"period": (2.0, None, 0.5)}, "sphere": {"sphere": True}}


def geodesics(space, x, y):
    if space == "sphere":
        x, y = (z / np.linalg.norm(z, axis=1, keepdims=True) for z in (x, y))
        return np.arccos((x @ y.T).clip(-1, 1))
    gaps = np.abs(x[:, None] - y)
    for axis, period in ((0, 2), (2, 0.5)):
        gaps[..., axis] = np.minimum(gaps[..., axis] % period, -gaps[..., axis] % period)
    return np.linalg.norm(gaps, axis=-1)


def chords(space, x, y):
    if space == "sphere":
        return 2 * np.sin(geodesics(space, x, y) / 2)
    gaps = x[:, None] - y
    for axis, period in ((0, 2), (2, 0.5)):
        gaps[..., axis] = period / np.pi * np.sin(np.pi * gaps[..., axis] / period)
    return np.linalg.norm(gaps, axis=-1)


def pair():
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(n, 3)).astype("f").astype(float) for n in (9, 7))
    a, b = rng.dirichlet(np.ones(9)), rng.dirichlet(np.ones(7))
    return x, a, y, b


def with_features_and_padding(x, a):
    return mtt.Measure(np.r_[np.c_[x, 1e3 * x[:, 0]], [[0, 0, 0, np.nan]]], np.r_[a, 0])


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("p", [1, 2])
def test_wasserstein_is_that_of_the_shortest_paths(space, p):
    x, a, y, b = pair()
    expected = ot.emd2(a, b, geodesics(space, x, y) ** p) ** (1 / p)
    distance = functools.partial(mtt.wasserstein, p=p, space=3, **SPACES[space])
    mu, nu = with_features_and_padding(x, a), mtt.Measure(y, b)
    assert distance(mu, nu) == pytest.approx(expected, rel=1e-5)
    assert jax.jit(distance)(mu, nu) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("space", SPACES)
def test_its_gradient_is_that_of_the_linear_program(space):
    x, a, y, b = pair()

    def exact(x, a):
        return ot.emd2(a / a.sum(), b, geodesics(space, x, y) ** 2) ** 0.5

    def distance(x, a):
        return mtt.wasserstein(mtt.Measure(x, a), mtt.Measure(y, b), **SPACES[space])

    dx, da = jax.jit(jax.grad(distance, (0, 1)))(x, a)
    steps = np.eye(x.size).reshape(-1, *x.shape)
    in_x = np.reshape([derivative(lambda x: exact(x, a), x, step) for step in steps], x.shape)
    in_a = np.array([derivative(lambda a: exact(x, a), a, step) for step in np.eye(len(a))])
    assert np.linalg.norm(dx - in_x) < 0.1 * np.linalg.norm(in_x)
    assert np.linalg.norm(da - in_a) < 0.1 * np.linalg.norm(in_a)


@pytest.mark.parametrize("space", SPACES)
def test_the_energy_distance_is_that_of_the_chords(space):
    x, a, y, b = pair()
    between = functools.partial(chords, space)
    expected = 2 * a @ between(x, y) @ b - a @ between(x, x) @ a - b @ between(y, y) @ b
    mu, nu = with_features_and_padding(x, a), mtt.Measure(y, b)
    assert_close(mtt.energy_distance(mu, nu, space=3, **SPACES[space]), expected)


@pytest.mark.parametrize("period", [1, 1e-9, 360])
def test_a_short_move_across_the_seam_is_short(period):
    mu, nu = mtt.Measure([[0.99 * period]]), mtt.Measure([[3.01 * period]])
    step = 0.02 * period
    chord = period / np.pi * np.sin(0.02 * np.pi)
    assert mtt.wasserstein(mu, nu, 6, period=period) / step == pytest.approx(1, rel=1e-4)
    assert mtt.sinkhorn_divergence(mu, nu, period=period) / chord**2 == pytest.approx(1, rel=1e-4)
    sliced = mtt.sliced_wasserstein(mu, nu, period=period, directions=4096)
    assert sliced / chord == pytest.approx(0.5**0.5, rel=0.03)


def test_measures_that_are_symmetric_about_the_centre_differ():
    """With the angle in place of the chord, their energy distance would be 0."""
    poles, equator = (mtt.Measure([v, -v]) for v in np.eye(3)[:2])
    assert_close(mtt.energy_distance(poles, equator, sphere=True), 2 * 2**0.5 - 2)


def test_features_cost_nothing_and_ride_along():
    mu, nu = mtt.Measure([[0, 7], [1, 8]]), mtt.Measure([[5, -100], [3, 100]])
    assert_close(mtt.wasserstein(mu, nu, 1, space=1), 3.5)
    assert_close(mtt.optimal_transport(mu, nu, space=1).map(mu.points), [[3, 7], [5, 8]])


@pytest.mark.parametrize("epsilon", [None, 1e-3])
def test_a_map_on_a_circle_averages_across_the_seam(epsilon):
    mu = mtt.Measure([[0.05, 7], [0.6, 8]])
    nu = mtt.Measure([[0.96], [0.08], [0.5]], [1, 1, 2])
    coupling = mtt.optimal_transport(mu, nu, space=1, period=1, epsilon=epsilon)
    coupling = pickle.loads(pickle.dumps(coupling))
    assert_close(coupling.plan, [[0.25, 0.25, 0], [0, 0, 0.5]], 1e-3)
    assert_close(coupling.cost, (0.09**2 + 0.03**2) / 4 + 0.1**2 / 2, 1e-4)
    assert_close(
        coupling.map([[0.05, 7], [1.05, 9], [0.6, 8]]), [[0.02, 7], [0.02, 9], [0.5, 8]], 1e-3
    )


def test_geodesics_on_the_sphere_reach_their_ends_even_if_opposite_or_equal():
    sphere = mtt.Geometry(sphere=True)
    x = np.random.default_rng(0).normal(size=(5, 3))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    y = np.stack([x[0], -x[1], -3 * x[2], x[3] + 1e-4, x[0]])
    v = sphere.displacement(jnp.asarray(x), jnp.asarray(y))
    assert_close((v * x).sum(1), np.zeros(5))
    assert_close(np.linalg.norm(v, axis=1), np.diag(geodesics("sphere", x, y)))
    end, arriving = sphere.geodesic(jnp.asarray(x), v)
    assert_close(end, y / np.linalg.norm(y, axis=1, keepdims=True))
    assert_close(arriving[4], -sphere.displacement(end[4], jnp.asarray(x[4])))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[
            ({"period": bad}, "positive, finite")
            for bad in (0, -1, np.nan, np.inf, "1", (1, 0), ())
        ],
        ({"period": (1, 1, 1)}, "period has 3 entries, and a place has 2"),
        ({"period": 1, "sphere": True}, "torus or on the sphere"),
        ({"sphere": True}, "lies at the origin"),
        ({"space": 3}, "too few"),
        ({"space": 1.5}, "space must be"),
    ],
)
def test_a_bad_geometry_is_named(options, message):
    mu = mtt.Measure([[0, 0], [1, 1]])
    for distance in (mtt.wasserstein, mtt.energy_distance, mtt.optimal_transport):
        with pytest.raises(ValueError, match=message):
            distance(mu, mu, **options)
