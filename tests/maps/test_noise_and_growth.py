"""Flows that diffuse and grow, against closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close

import mtt

KEY = jax.random.key(0)
STILL = mtt.Pointwise(jnp.zeros_like)
N = 20_000  # so a variance has a relative standard error of 1%


def at(point):
    return mtt.Measure(np.tile(np.asarray(point, float), (N, 1)))


@pytest.mark.parametrize(("rate", "unit"), [(1, 1), (1, 1e-4), (60, 1e3)])
def test_ornstein_uhlenbeck_has_its_mean_and_variance(rate, unit):
    flow = mtt.Flow(mtt.Pointwise(lambda x: -rate * x), 1.5, noise=[0.5 * unit, 2 * unit])
    points = np.asarray(flow.push(at([3 * unit, 0]), key=KEY).points, float) / unit
    variances = np.array([0.25, 4]) * (1 - np.exp(-3 * rate)) / (2 * rate)
    np.testing.assert_allclose(points.var(0), variances, rtol=0.04)
    errors = points.mean(0) - [3 * np.exp(-1.5 * rate), 0]
    assert (np.abs(errors) < 4 * np.sqrt(variances / N)).all()
    assert abs(np.corrcoef(points.T)[0, 1]) < 0.03


@pytest.mark.parametrize("options", [{}, {"steps": 4}, {"steps": 4, "method": "euler"}])
def test_a_trajectory_is_a_brownian_path(options):
    path = mtt.Flow(STILL, 2.0, noise=3, **options).trajectory(at([0]), key=KEY)
    path = np.hstack([mu.points for mu in path[len(path) // 4 - 1 :: len(path) // 4]])
    times = np.array([0.5, 1, 1.5, 2])
    np.testing.assert_allclose(np.cov(path.T), 9 * np.minimum.outer(times, times), rtol=0.06)


def test_noise_keeps_to_a_sphere_and_to_a_torus():
    on_sphere = mtt.Flow(STILL, noise=0.8, sphere=True).push(at([0, 0, 1]), key=KEY).points
    assert_close(np.linalg.norm(on_sphere, axis=1), np.ones(N))
    assert float(on_sphere[:, 2].mean()) == pytest.approx(np.exp(-0.64), abs=0.015)
    angles = mtt.Flow(STILL, noise=1.0, period=2 * np.pi).push(at([0]), key=KEY).points
    assert 0 <= angles.min() <= angles.max() < 2 * np.pi + 1e-6
    assert float(np.cos(angles).mean()) == pytest.approx(np.exp(-0.5), abs=0.015)


def test_growth_along_a_path_has_its_weights_and_its_mass():
    x, w = np.array([[0.5], [-1], [2], [np.nan]]), np.array([0.2, 0.5, 0.3, 0])
    flow = mtt.Flow(mtt.Pointwise(jnp.negative), 2.0, growth=mtt.Pointwise(jnp.square))
    masses = w * np.exp(np.nan_to_num(x[:, 0]) ** 2 * (1 - np.exp(-4)) / 2)
    mu = mtt.Measure(x, w)
    assert_close(flow.push(mu).weights, masses / masses.sum(), 1e-4)
    assert_close(flow.trajectory(mu)[-1].weights, masses / masses.sum(), 1e-4)
    assert_close(flow.log_mass(mu), np.log(masses.sum()), 1e-4)
    assert_close(flow(mu, [[1.0]]), [[np.exp(-2)]], 1e-4)


def test_the_growth_sees_the_weights_as_they_change():
    """With the rate x − ∫ x dμ, the weights follow the logistic curve and the mass stays."""
    zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
    fitness = mtt.Attention.from_weights(zero, zero, one, -one)
    measure, log_mass = mtt.Flow(STILL, 3.0, growth=fitness).advance(
        mtt.Measure([[0], [1]], [9, 1])
    )
    assert float(measure.weights[1]) == pytest.approx(1 / (1 + 9 * np.exp(-3)), rel=1e-4)
    assert abs(log_mass) < 1e-4


def test_noise_and_growth_together_follow_feynman_and_kac():
    """∫ W dt has the variance T³/3, and the covariance T²/2 with W at the end."""
    flow = mtt.Flow(STILL, noise=1.0, growth=mtt.Pointwise(lambda x: x))
    measure, log_mass = flow.advance(at([0]), key=KEY)
    assert float(log_mass) == pytest.approx(1 / 6, abs=0.02)
    assert measure.mean().item() == pytest.approx(0.5, abs=0.04)
    assert flow.log_mass(at([0]), key=KEY) == log_mass


def test_riders_have_noise_of_their_own_and_do_not_act_on_the_context():
    zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
    flow = mtt.Flow(
        mtt.Attention.from_weights(zero, zero, one, one, skip=False), steps=8, noise=0.1
    )
    mu = mtt.Measure(np.ones((256, 1)))
    (context, _), (riders, _) = flow.carry(mu, mu, key=KEY)
    (same, _), _ = flow.carry(mu, mu.push(lambda x: 100 * x), key=KEY)
    assert_close(same.points, context.points)
    assert riders.mean().item() == pytest.approx(np.e, abs=0.05)
    assert abs(np.corrcoef(context.points[:, 0], riders.points[:, 0])[0, 1]) < 0.25


def test_the_derivative_in_the_noise_is_that_of_the_variance():
    flow = mtt.Flow(mtt.Pointwise(jnp.negative), noise="learn")

    def variance(flow):
        return flow.push(at([0]), key=KEY).points.var()

    value, gradient = nnx.value_and_grad(variance)(flow)
    (of_level,) = jax.tree.leaves(nnx.grad(lambda flow: flow.noise_level())(flow))
    assert_close(jax.tree.leaves(gradient)[0], 2 * value / flow.noise_level() * of_level, 1e-3)


def test_it_saves_and_keeps_its_laws(tmp_path):
    field, growth = (
        mtt.GeometricTransformer(2, n, width=4, depth=1, heads=1, rngs=nnx.Rngs(n)) for n in (2, 1)
    )
    flow = randomised(mtt.Flow(field, steps=2, noise=mtt.LearntNoise(2), growth=growth))
    mtt.testing.check_map(flow, 2, trials=2)
    mtt.save(flow, tmp_path / "flow")
    mu = mtt.Measure(np.random.default_rng(0).normal(size=(9, 2)))
    for loaded in (mtt.load(tmp_path / "flow"), pickle.loads(pickle.dumps(flow))):
        jax.tree.map(assert_close, loaded.advance(mu, key=KEY), flow.advance(mu, key=KEY))


MU = mtt.Measure([[0.0, 0], [1, 1], [2, 2]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mtt.Flow(STILL, noise=0.1).push(MU), "key"),
        (lambda: mtt.Flow(STILL, noise=0.1)(MU, MU.points), "key"),
        (lambda: mtt.Flow(STILL, noise=-1), "noise must be"),
        (lambda: mtt.Flow(STILL, noise="learnt"), "noise must be"),
        (lambda: mtt.Flow(STILL, noise=[1, 2, 3]).push(MU, key=KEY), "3"),
        (lambda: mtt.Flow(STILL, noise=1, method="rk4"), "rk4"),
        (lambda: mtt.Flow(STILL, growth=STILL).push(MU), "out_dim=1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_weights_that_collapse_are_reported_and_the_mass_does_not_overflow():
    flow = mtt.Flow(STILL, growth=mtt.Pointwise(lambda x: 100 * x[:1]))
    with pytest.warns(RuntimeWarning, match="collapsed onto one atom"):
        log_mass = flow.log_mass(MU)
    assert float(log_mass) == pytest.approx(200 - np.log(3), rel=1e-5)
