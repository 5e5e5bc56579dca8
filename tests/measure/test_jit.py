"""`mtt.jit` gives what the plain call gives, and compiles once for many sizes."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import compilations
from meshes import mesh_of
from oracles import assert_close

import mtt
from mtt import jit


def cloud(size, dim=2):
    rng = np.random.default_rng(size)
    return mtt.Measure(rng.normal(size=(size, dim)), rng.exponential(size=size))


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        assert_close(a, b)


def everything(mu, others, *, power):
    nu = others["nu"]
    return {
        "number": mu.integrate(lambda y: y[0] ** power),
        "pushed": nu.push(jnp.sin),
        "reweighted": mtt.Measure(mu.points, mu.weights * jnp.exp(mu.points[:, 0])),
        "pairs": mu.points @ nu.points.T,
        "as long as a padded measure": jnp.arange(64.0) * mu.mean()[0],
    }


def test_results_have_the_callers_sizes_and_new_sizes_compile_nothing():
    compiled = jit(everything)
    for n, m in [(5, 5), (5, 9), (64, 3)]:
        arguments = cloud(n), {"nu": cloud(m)}
        assert_same(compiled(*arguments, power=2), jax.jit(everything)(*arguments, power=2))
    with compilations() as names:
        for n, m in [(30, 7), (64, 64), (1, 64)]:
            result = jit(everything)(cloud(n), {"nu": cloud(m)}, power=2)
            assert result["pairs"].shape == (n, m)
            assert result["as long as a padded measure"].shape == (64,)
    assert names == []


def test_a_result_that_no_cut_restores_is_computed_without_padding():
    twice = jit(lambda mu: jnp.concatenate([mu.points, mu.points]))
    assert_same(twice(cloud(3)), np.tile(cloud(3).points, (2, 1)))
    assert jit(lambda mu: mu.size)(cloud(3)) == 3


def test_other_arguments_and_results_are_static():
    f = jit(lambda mu, how, scale: (how, getattr(mu, how)() * scale, type(scale).__name__))
    for scale in (1, 1.0, True):
        how, mean, kind = f(cloud(3), "mean", scale)
        assert (how, kind) == ("mean", type(scale).__name__)
        assert_close(mean, cloud(3).mean())


class Centre(mtt.InContextMap):
    def __init__(self):
        self.gain = nnx.Param(jnp.ones(()))

    def condition(self, mu, key=None):
        shift = self.gain[...] * mu.mean()

        def f(x, times=None):
            return x - shift

        return f, mu.with_points(f(mu.points))


class CompiledCentre(Centre):
    condition = jit(Centre.condition)


def centred(mu, x, gain=1):
    return np.asarray(x) - gain * np.asarray(mu.weights) @ np.asarray(mu.points)


def test_a_model_and_its_methods_follow_its_parameters():
    model, mu, x = Centre(), cloud(5), np.ones((3, 2))
    push, call = jit(model.push), jit(model)
    for gain in (1.0, 3.0):
        model.gain[...] = jnp.float32(gain)
        assert_close(push(mu).points, centred(mu, mu.points, gain))
        assert_close(call(mu, x), centred(mu, x, gain))


@pytest.mark.parametrize("model", [CompiledCentre(), CompiledCentre() @ CompiledCentre()])
def test_a_decorated_condition_pads_its_queries_too(model):
    def check(n, m):
        mu, x = cloud(n), np.asarray(cloud(m).points)
        f, nu = model.condition(mu)
        assert_same(f(x), centred(mu, x))
        assert_same(nu.points, centred(mu, mu.points))

    check(5, 3)
    with compilations() as names:
        check(20, 41)
    assert names == []


def test_it_works_under_transformations_on_batches_and_on_meshes():
    f = jit(lambda mu: mu.points - mu.mean()[..., None, :])
    mu = cloud(8)
    expected = centred(mu, mu.points)
    batch = mtt.stack([mu, mu])
    mesh = mesh_of(atoms=4)
    split = jax.device_put(mu, jax.NamedSharding(mesh, jax.P("atoms")))
    for result in (jax.jit(f)(mu), jax.vmap(f)(batch)[1], f(batch)[1], f(split)):
        assert_same(result, expected)
    gradient = jax.grad(lambda points: f(mu.with_points(points)).sum())(mu.points)
    assert_close(gradient, np.tile(1 - 8 * np.asarray(mu.weights)[:, None], 2))


@jit
def decorated(mu):
    return mu.mean()


def test_it_can_be_pickled():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert_close(pickle.loads(pickle.dumps(jit(mtt.Measure.mean)))(cloud(3)), cloud(3).mean())


def test_an_error_is_raised_once_and_names_the_callers_measure():
    calls = []

    def refuse(mu):
        calls.append(mu.size)
        raise ValueError(f"got {mu}")

    with pytest.raises(ValueError, match="3 atoms"):
        jit(refuse)(cloud(3))
    assert calls == [3]
    with pytest.raises(jax.errors.TracerArrayConversionError):
        jit(lambda mu: np.asarray(mu.points))(cloud(3))
    with pytest.raises(TypeError, match="with_points"):
        jit(lambda mu, values: mu.weights @ values)(cloud(3), np.ones(3))
    with pytest.raises(ValueError, match="takes a function or a model, got 3"):
        jit(3)


def test_a_measure_whose_atoms_are_sorted_loses_none():
    def in_order(mu):
        order = jnp.argsort(mu.points[:, 0])
        return mtt.Measure(mu.points[order], mu.weights[order])

    nu = mtt.jit(in_order)(mtt.Measure([[1], [3], [2]], [1, 1, 2]))
    np.testing.assert_array_equal(nu.points[:, 0], [1, 2, 3])
    np.testing.assert_allclose(nu.weights, [0.25, 0.5, 0.25])
