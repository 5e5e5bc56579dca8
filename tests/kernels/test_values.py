"""Every kernel against NumPy: values, and gradients in all four inputs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_checks import check, draw, forward_and_backward
from oracles import assert_close, attention, attention_gradients, derivative

import mtt


def test_the_oracle_agrees_with_finite_differences():
    g, *inputs = draw(4, 6)
    rng = np.random.default_rng(1)
    for i, gradient in enumerate(attention_gradients(g, *inputs)):
        direction = rng.normal(size=gradient.shape)

        def loss(x, i=i):
            return (g * attention(*inputs[:i], x, *inputs[i + 1 :])).sum()

        assert_close((gradient * direction).sum(), derivative(loss, inputs[i], direction), 1e-7)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1), (9, 17, 3, 2, 7), (101, 203, 2, 19, 4)])
def test_values_and_gradients(kernel_or_default, sizes):
    check(kernel_or_default, *draw(*sizes))


@pytest.mark.parametrize("kind", ["ordered", "tied", "real"])
def test_times(kernel, kind):
    rng = np.random.default_rng(2)
    times = {
        "ordered": (np.arange(110), np.arange(130)),
        "tied": (rng.integers(-3, 9, 110), rng.integers(0, 6, 130)),
        "real": (rng.normal(size=110).astype("f") * 3, rng.normal(size=130).astype("f")),
    }[kind]
    check(kernel, *draw(110, 130), *times)


@pytest.mark.parametrize("centre", [0, 2**24, 1_700_000_000, -1_700_000_000, 2**31 - 700])
@pytest.mark.parametrize("dtypes", ["if", "fi"])
def test_integer_and_real_times_compare_exactly(kernel, centre, dtypes):
    rng = np.random.default_rng(2)
    times = [centre + np.append(rng.integers(-700, 700, size - 1), 699) for size in (110, 130)]
    times = [array.astype(dtype) for array, dtype in zip(times, dtypes, strict=True)]
    _, *inputs = draw(110, 130)
    expected = attention(*inputs, *map(np.float64, times))
    assert_close(mtt.attend(*inputs, *times, kernel), expected)


@pytest.mark.parametrize("dtypes", ["II", "Ii", "iI"])
def test_unsigned_times_do_not_wrap(kernel, dtypes):
    rng = np.random.default_rng(2)
    times = [
        rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size, dtype)
        for size, dtype in zip((110, 130), dtypes, strict=True)
    ]
    _, *inputs = draw(110, 130)
    expected = attention(*inputs, *map(np.float64, times))
    assert_close(mtt.attend(*inputs, *times, kernel), expected)


def test_a_query_that_sees_no_mass_gets_zero(kernel):
    g, q, k, v, w = draw(3, 4)
    w[:2] = 0
    out, *gradients = forward_and_backward(
        kernel, g, q, k, v, w, jnp.array([-1, 1, 2]), jnp.arange(4)
    )
    assert not out[:2].any()
    assert_close(out[2], v[2])
    chex.assert_tree_all_finite(gradients)
    assert not mtt.attend(q, k, v, np.zeros(4), kernel=kernel).any()


@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf, 1e20, 1e10])
def test_a_dead_key_changes_nothing_whatever_it_holds(kernel, junk):
    g, q, k, v, w = draw(9, 17)
    live = w > 0
    expected = attention(q, k, v, w), *attention_gradients(g, q, k, v, w)
    k[1], v[4], k[7], v[7] = junk, junk, junk, junk
    *results, dw = forward_and_backward(kernel, g, q, k, v, w)
    for actual, right in zip(results, expected, strict=False):
        assert_close(actual, right)
    assert_close(dw[live], expected[-1][live])
    chex.assert_tree_all_finite(dw)


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["k", "v"])
def test_a_bad_key_reaches_the_queries_that_see_it_and_no_others(kernel, junk, where):
    _, q, k, v, w = draw(12, 12)
    times = np.arange(12)
    expected = attention(q, k, v, w, times, times)
    {"k": k, "v": v}[where][8] = junk * np.sign(np.arange(3 if where == "k" else 5) - 0.5)
    out = mtt.attend(np.abs(q) if junk == np.inf else q, k, v, w, times, times, kernel)
    assert not np.isfinite(out[8:]).any()
    assert_close(mtt.attend(q, k, v, w, times, times, kernel)[:8], expected[:8])


def two_keys(kernel, far_key, far_weight):
    """One query of 10, a key at 0 with value 0, and another with value 1: out and d out/dw."""
    q, k, v = (jnp.reshape(jnp.array(x), (-1, 1, 1)) for x in ([10.0], [0, far_key], [0.0, 1.0]))
    w = jnp.array([1.0, far_weight])
    out, *_, dw = forward_and_backward(kernel, jnp.ones((1, 1, 1)), q, k, v, w)
    return float(out.item()), float(dw[1])


@pytest.mark.parametrize("weight", [0.0, 1e-25, 1e-34])
@pytest.mark.parametrize("key", [-2.0, 1.0, 5.75, 7.5])
def test_the_derivative_in_a_tiny_or_zero_weight_is_exact(kernel, key, weight):
    e = np.exp(10 * key)
    out, dw = two_keys(kernel, key, weight)
    assert out == pytest.approx(weight * e / (1 + weight * e), abs=2e-5)
    # dw is the product of e/(1 + we) and 1 - out, and float32 holds the latter to about 1e-7.
    size = e / (1 + weight * e)
    assert dw == pytest.approx(size / (1 + weight * e), abs=3e-5 * size)


@pytest.mark.parametrize("key", [10.0, 1e6])
def test_the_derivative_in_a_zero_weight_saturates(kernel, key):
    out, dw = two_keys(kernel, key, 0.0)
    assert out == 0
    assert 1e34 < dw < 1e35


@pytest.mark.parametrize("factor", [1e-60, 1e-30, 1e30, 1e60])
def test_the_scale_of_the_weights_is_free(kernel, factor):
    _, q, k, v, w = draw(9, 17)
    scaled = w.astype("d") * factor
    scaled = jnp.asarray(scaled) if 1e-38 < factor < 1e38 else scaled
    assert_close(mtt.attend(q, k, v, scaled, kernel=kernel), attention(q, k, v, w))


@pytest.mark.parametrize("sharpness", [1e4, 1e12])
def test_huge_logits_pick_the_best_live_key(kernel, sharpness):
    g, q, k, v, w = draw(9, 17)
    best = np.where(w > 0, np.einsum("mhk,nhk->mhn", q, k), -np.inf).argmax(-1)
    out, dq, dk, dv, dw = forward_and_backward(kernel, g, q * sharpness, k, v, w)
    assert_close(out, v[best, np.arange(2)])
    assert_close(dv.sum(0), g.sum(0))
    chex.assert_tree_all_finite((dq, dk, dw))


def test_batch_axes_broadcast(kernel):
    rng = np.random.default_rng(3)
    q, k = rng.normal(size=(2, 1, 4, 2, 3)), rng.normal(size=(3, 6, 2, 3))
    v, w = rng.normal(size=(6, 2, 5)), rng.random((2, 3, 6))
    expected = [[attention(q[a, 0], k[b], v, w[a, b]) for b in range(3)] for a in range(2)]
    assert_close(mtt.attend(q, k, v, w, kernel=kernel), expected)


def test_no_queries(kernel):
    _, q, k, v, w = draw(0, 4)
    chex.assert_shape(mtt.attend(q, k, v, w, kernel=kernel), (0, 2, 5))


@pytest.mark.parametrize("kernel", [None, mtt.kernels.Dense(), mtt.kernels.Tiled(5, 7)])
def test_float64(kernel, float64):
    check(kernel, *(array.astype("d") for array in draw(9, 17)), tolerance=1e-13)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_rounded_only_once(kernel, dtype):
    q, k, v, w = (jnp.asarray(array, dtype) for array in draw(9, 300)[1:])
    out = mtt.attend(q, k, v, w, kernel=kernel)
    chex.assert_type(out, dtype)
    np.testing.assert_allclose(
        np.asarray(out, "d"), attention(q, k, v, w), rtol=float(jnp.finfo(dtype).eps), atol=1e-6
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(777, 1001, 1, 16, 16), (200, 210, 9, 70, 33)])
def test_the_fused_kernel_on_several_threads(fused, sizes, causal):
    rng = np.random.default_rng(4)
    times = [rng.integers(0, 500, size) for size in sizes[:2]] if causal else []
    g, *inputs = draw(*sizes)
    check(fused, g, *inputs, *times)

    # Without a gradient in w, the backward pass drops the dead keys.
    pull = jax.vjp(lambda *qkv: mtt.attend(*qkv, inputs[3], *times, kernel=fused), *inputs[:3])[1]
    for actual, right in zip(pull(g), attention_gradients(g, *inputs, *times), strict=False):
        assert_close(actual, right)


def test_the_fused_kernel_at_every_ragged_edge(fused):
    for size in [*range(1, 34, 4), 8, 16, 24, 48, 64, 65, 96, 97]:
        g, q, k, v, w = draw(size, size, 1, size, 98 - size, seed=size)
        check(fused, g, q, k, v, w + 0.1)


@pytest.mark.parametrize("kernel", [None, mtt.kernels.Tiled()])
def test_rounding_does_not_pile_up_over_a_million_equal_keys(kernel):
    k, v = np.zeros((10**6, 1, 2), "f"), np.full((10**6, 1, 1), 0.7, "f")
    assert_close(mtt.attend(k[:1], k, v, np.ones(10**6), kernel=kernel), v[:1], 5e-6)


def test_a_users_kernel_needs_only_the_average():
    class Doubled(mtt.kernels.Kernel):
        def average(self, *inputs):
            return 2 * mtt.kernels.Dense().average(*inputs)

    ones, values = jnp.ones((2, 1, 1)), jnp.array([[[0.0]], [[4.0]]])
    out, log = mtt.attend(ones[:1], ones, values, [1, 3], kernel=Doubled(), return_log_mass=True)
    assert_close(out, [[[6]]])
    assert_close(log, [[1]])
