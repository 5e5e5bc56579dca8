"""The log-mass of each head, from every kernel, against NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_checks import draw
from meshes import mesh_of
from oracles import (
    assert_close,
    attention,
    attention_gradients,
    derivative,
    log_mass,
    log_mass_gradients,
)

import mtt
from mtt.kernels import Dense, Flash, Kernel, Ring, Scalar, Tiled

QUERY_TIMES = np.array([-1, 0, 2, 2, 9, 4, 1, 3, 3, 0.5])  # the first query sees nothing
KEY_TIMES = np.array([3, 0, 2, 2, 8, 1, 0, 5, 6, 2, 4, 7, 1.5])


@dataclasses.dataclass(frozen=True)
class AverageOnly(Kernel):
    def average(self, q, k, v, w, times):
        return Dense().average(q, k, v, w, times)


def both(kernel, *inputs):
    return mtt.attend(*inputs, kernel=kernel, return_log_mass=True)


@functools.partial(jax.jit, static_argnums=0)
def forward_and_backward(kernel, g, g_log, q, k, v, w, *times):
    results, pull = jax.vjp(lambda *qkvw: both(kernel, *qkvw, *times), q, k, v, w)
    return results, pull((g, g_log))


def check(kernel, g, q, k, v, w, *times, tolerance=2e-5):
    g_log = np.random.default_rng(1).normal(size=q.shape[:-1]).astype(g.dtype)
    (out, found), gradients = forward_and_backward(kernel, g, g_log, q, k, v, w, *times)
    expected = log_mass(q, k, w, *times)
    sees_mass = expected > -np.inf
    assert (np.asarray(found)[~sees_mass] == -np.inf).all()
    assert_close(np.asarray(found)[sees_mass], expected[sees_mass], tolerance)
    assert_close(out, attention(q, k, v, w, *times), tolerance)
    dq, dk, dv, dw = attention_gradients(g, q, k, v, w, *times)
    more_dq, more_dk, more_dw = log_mass_gradients(g_log, q, k, w, *times)
    sums = dq + more_dq, dk + more_dk, dv, dw + more_dw
    for gradient, right in zip(gradients, sums, strict=True):
        assert_close(gradient, right, tolerance)


def test_the_gradients_by_hand_are_those_of_the_formula():
    g, q, k, _, w = draw(10, 13)
    inputs, g, times = [q, k, w + 0.1], g[..., 0], (QUERY_TIMES + 1, KEY_TIMES)
    for i, gradient in enumerate(log_mass_gradients(g, *inputs, *times)):
        direction = np.random.default_rng(i).normal(size=gradient.shape)

        def total(x, i=i):
            return (g * log_mass(*inputs[:i], x, *inputs[i + 1 :], *times)).sum()

        assert_close(np.vdot(gradient, direction), derivative(total, inputs[i], direction), 1e-7)


@pytest.mark.parametrize("times", [(), (QUERY_TIMES, KEY_TIMES)], ids=["all", "causal"])
def test_values_and_gradients(kernel_or_default, times):
    check(kernel_or_default, *draw(10, 13), *times)


@pytest.mark.parametrize("times", [(), (QUERY_TIMES, KEY_TIMES)], ids=["all", "causal"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_on_a_ring(times, dtype):
    with jax.enable_x64(dtype == "float64"):
        g, q, k, v, w = (array.astype(dtype) for array in draw(10, 13))
        w[4:8] = 0  # one device holds no mass
        check(Ring(mesh_of(atoms=4)), g, q, k, v, w, *times)


def test_a_ring_in_a_users_shard_map_normalises_by_the_whole_measure():
    _, q, k, v, w = draw(8, 12)
    mesh = mesh_of(atoms=4)
    spec = jax.P("atoms")
    each = functools.partial(both, Ring(mesh))
    _, found = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=spec, out_specs=spec))(q, k, v, w)
    assert_close(found, log_mass(q, k, w))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_series_for_keys_that_are_not_centred(dtype):
    with jax.enable_x64(dtype == "float64"):
        g, q, k, v, w = (array.astype(dtype) for array in draw(40, 50, key_dim=1))
        check(Scalar(32), g, 3 * q, k + 5, v, w)


def test_a_kernel_that_only_averages_has_a_log_mass_too():
    check(AverageOnly(), *draw(10, 13), QUERY_TIMES, KEY_TIMES)


def test_the_flash_kernel_gives_it_in_float32():
    _, q, k, v, w = draw(10, 13)
    assert_close(both(Flash(), q, k, v, w)[1], log_mass(q, k, w))


def test_it_depends_on_the_visible_measure_alone(kernel_or_default):
    g, q, k, v, w = draw(10, 13)
    run = functools.partial(forward_and_backward, kernel_or_default, g, g[..., 0], q)
    expected = log_mass(q, k, w, QUERY_TIMES, KEY_TIMES)
    past = (QUERY_TIMES >= 0) & (QUERY_TIMES <= 3)
    hidden = (w == 0) | (KEY_TIMES > 3)
    junk = np.where(hidden[:, None, None], np.nan, k)
    for weights in (w * 1e-25, w / w.max() * 3e38, np.where(hidden, 1e6 * w, w)):
        (_, found), _ = run(junk, v, weights, QUERY_TIMES, KEY_TIMES)
        assert_close(found[past], expected[past])


def test_large_logits_and_no_mass(kernel_or_default):
    g, q, k, v, w = draw(10, 13)
    run = functools.partial(forward_and_backward, kernel_or_default, g, g[..., 0])
    (_, found), _ = run(1e4 * q, k, v, w)
    assert_close(found, log_mass(1e4 * q, k, w))
    (_, found), gradients = run(q, k, v, 0 * w)
    assert (found == -np.inf).all()
    assert not any(np.any(gradient) for gradient in gradients)


def test_the_hessian_in_a_query_is_the_covariance_of_the_keys(kernel):
    _, q, k, v, w = draw(1, 9, heads=1)
    hessian = jax.jit(jax.hessian(lambda q: both(kernel, q, k, v, w)[1].sum()))(q)
    tilted = w * np.exp(k[:, 0] @ q[0, 0] / np.sqrt(3))
    assert_close(hessian.reshape(3, 3), np.cov(k[:, 0].T, aweights=tilted, bias=True) / 3)


def test_batches_half_precision_and_empty_axes():
    _, q, k, v, w = draw(10, 13)
    _, found = jax.vmap(lambda w: both(None, np.stack([q, -q]), k, v, w))(np.stack([w, w + 1]))
    assert_close(found[1, 1], log_mass(-q, k, w + 1))
    assert both(None, *(jnp.bfloat16(x) for x in (q, k, v)), w)[1].dtype == jnp.bfloat16
    assert both(None, q[:0], k, v, w)[1].shape == (0, 2)
    out, found = both(None, q, k, v[..., :0], w)
    assert out.shape == (10, 2, 0)
    assert_close(found, log_mass(q, k, w))


@pytest.mark.parametrize("kernel", [None, Tiled(5, 7)])
def test_it_costs_nothing_unless_asked_for(kernel):
    _, q, k, v, w = draw(10, 13)

    def sorts_and_logs(**option):
        def total(*qkvw):
            results = mtt.attend(*qkvw, np.arange(10), np.arange(13), kernel, **option)
            return sum(array.sum() for array in jax.tree.leaves(results))

        program = str(jax.make_jaxpr(jax.value_and_grad(total))(q, k, v, w))
        return program.count(" sort["), program.count(" log ")

    sorts, logs = sorts_and_logs()
    sorts_if_asked, logs_if_asked = sorts_and_logs(return_log_mass=True)
    assert sorts == 0 < sorts_if_asked
    assert logs < logs_if_asked
