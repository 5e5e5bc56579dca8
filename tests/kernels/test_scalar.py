"""The linear-time kernel, in C++ (float32 on a CPU) and in JAX (float64)."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from kernel_checks import check, draw, forward_and_backward
from oracles import assert_close, attention, attention_gradients

import mtt
from mtt.kernels import Dense, Scalar, _series
from mtt.kernels._types import Attended, Inputs

KERNEL = Scalar(panels=256)


@pytest.fixture(params=["f", "d"])
def dtype(request):
    with jax.enable_x64(request.param == "d"):
        yield request.param


def tolerance(dtype):
    return {"f": 2e-5, "d": 1e-12}[dtype]


def inputs(dtype="f", seed=0):
    """More keys than one chunk or tile holds, a third of them dead."""
    return [x.astype(dtype) for x in draw(150, 1100, key_dim=1, value_dim=2, seed=seed)]


CASES = {
    "unit scale": lambda q, k, w: (q, k, w),
    "sharp": lambda q, k, w: (30 * q, k, w + 1e-3),
    "no query": lambda q, k, w: (0 * q, k, w),
    "equal keys": lambda q, k, w: (q, 0 * k + 3, w),
    "weights of all sizes": lambda q, k, w: (4 * q, k, 1e-30 ** (np.arange(len(w)) / len(w))),
    "one far query": lambda q, k, w: (np.where(q == q.max(), 100, q), k, w + 1e-3),
    "one head beyond the range": lambda q, k, w: (q * [[1], [1e4]], k * [[1], [1e-4]], w),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(dtype, case):
    g, q, k, v, w = inputs(dtype)
    q, k, w = (x.astype(dtype) for x in CASES[case](q, k, w))
    check(KERNEL, g, q, k, v, w, tolerance=tolerance(dtype))


def test_an_offset_in_the_keys_costs_no_accuracy():
    g, q, k, v, w = inputs()
    check(KERNEL, g, q, k + 4096, v, w)


def test_heads_beyond_the_range_get_the_exact_answer(dtype):
    g, q, k, v, w = inputs(dtype)
    q[:, 0] *= 0.1
    for scale in (1, 5):  # too many panels, and then too far out as well
        check(Scalar(panels=3), g, scale * q, k, v, w, tolerance=tolerance(dtype))


@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e20, 1e10])
def test_a_dead_key_changes_nothing_whatever_it_holds(dtype, junk):
    g, q, k, v, w = inputs(dtype)
    expected = attention(q, k, v, w), *attention_gradients(g, q, k, v, w)
    k[1], v[4], k[7], v[7] = junk, junk, junk, junk
    *results, dw = forward_and_backward(KERNEL, g, q, k, v, w)
    for actual, right in zip(results, expected, strict=False):
        assert_close(actual, right, tolerance(dtype))
    assert_close(dw[w > 0], expected[-1][w > 0], tolerance(dtype))
    chex.assert_tree_all_finite(dw)


def test_the_derivative_in_a_zero_weight_outside_the_live_keys(dtype):
    g, q, k, v, w = inputs(dtype)
    k[w > 0] *= 0.01
    check(KERNEL, g, q, k, v, w, tolerance=tolerance(dtype))


def test_no_mass_gives_zero(dtype):
    g, q, k, v, w = inputs(dtype)
    for result in forward_and_backward(KERNEL, g, q, k, v, 0 * w):
        assert not result.any()


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_bad_numbers_spoil_what_they_touch_and_no_more(dtype, junk):
    g, q, k, v, w = inputs(dtype)
    expected = attention(q, k, v, w)
    q[0, 0], k[0, 1] = junk, junk
    out = forward_and_backward(KERNEL, g, q, k, v, w)[0]
    assert np.isnan(out[0, 0]).all()
    assert np.isnan(out[:, 1]).all()
    assert_close(out[1:, 0], expected[1:, 0], tolerance(dtype))


def test_times_go_to_an_exact_kernel():
    check(KERNEL, *draw(9, 17, key_dim=1), np.arange(9), np.arange(17))


def test_the_series_in_jax_in_float32():
    _, q, k, v, w = inputs()
    series = jax.jit(lambda *qkvw: _series.series(Inputs(*qkvw, None), 256, False).out)
    for sharpness in (1, 30):
        assert_close(series(sharpness * q, k, v, w), attention(sharpness * q, k, v, w))


@pytest.mark.parametrize("sharpness", [1, 30])
def test_a_million_atoms_by_default(fused, sharpness):
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(3, 10**6, 1, 1)).astype("f")
    q, w = sharpness * q, rng.exponential(size=10**6).astype("f")
    some = [q.argmin(), q.argmax(), *range(6)]
    assert_close(np.asarray(mtt.attend(q, k, v, w))[some], attention(q[some], k, v, w), 2e-6)


def test_one_head_on_several_threads(fused):
    g, q, k, v, w = draw(100, 9000, 1, 1, 3)
    check(KERNEL, g, q, k, v, w)
    pull = jax.vjp(lambda *qkv: mtt.attend(*qkv, w, kernel=KERNEL), q, k, v)[1]
    for actual, right in zip(pull(g), attention_gradients(g, q, k, v, w), strict=False):
        assert_close(actual, right)


@pytest.mark.slow
def test_second_derivatives_and_nested_vmap():
    x = np.random.default_rng(0).normal(size=(2, 2, 5, 1, 1))

    def curvature(kernel):
        def loss(x):
            return (mtt.attend(3 * x, x, x**2, jnp.exp(x[:, 0, 0]), kernel=kernel) ** 2).sum()

        return jax.jit(jax.vmap(jax.vmap(lambda x: jax.jvp(jax.grad(loss), (x,), (x,)))))(x)

    with jax.enable_x64():
        expected = curvature(Dense())
    jax.tree.map(assert_close, curvature(Scalar(panels=8)), expected)


def test_a_batch_in_range_never_runs_the_quadratic_kernel(monkeypatch):
    def poisoned(inputs, wants_log):
        return Attended(jnp.full_like(inputs.v, jnp.nan), None)

    monkeypatch.setattr(_series, "portable", poisoned)
    x = np.random.default_rng(0).normal(size=(3, 20, 1, 1)).astype("f")
    w = jnp.ones(20)
    batched = jax.jit(jax.vmap(lambda x: _series.series(Inputs(x, x, x, w, None), 8, False).out))
    assert np.isfinite(batched(x)).all()
    x[0] *= 100
    assert np.isnan(batched(x)).all()  # one choice for the batch, so the branch is a real one


def test_a_transformer_with_scalar_heads():
    model = mtt.Transformer(2, 1, width=3, heads=3, depth=2, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)
    mu = mtt.Measure(rng.normal(size=(600, 2)), rng.random(600))
    push = jax.jit(lambda model: model.push(mu).points)
    assert_close(push(model), push(model.with_kernel(Dense())))


def test_bad_settings():
    with pytest.raises(ValueError, match="panels must be a whole number of at least 1, got 0"):
        Scalar(0)
    with pytest.raises(ValueError, match="panels must be at most 65536"):
        Scalar(10**6)
    with pytest.raises(ValueError, match="needs keys of size k = 1, got k = 3"):
        mtt.attend(*draw(2, 2)[1:], kernel=Scalar())
