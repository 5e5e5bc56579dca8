"""The flash kernel: its folding, and each routine as far as this machine can take it.

The tests through `attend` run on cuDNN or splash wherever JAX's default device is a GPU or a TPU.
"""

import cProfile
import functools
import pstats

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn
from oracles import assert_close, attention, attention_gradients

import mtt
from mtt.kernels import Flash, _routines
from mtt.kernels._folding import folded
from mtt.kernels._routines import in_bfloat16

M, N = 140, 200  # neither is whole blocks, and each spans two
ROUNDED = 2**-6  # four roundings to bfloat16, of up to 2⁻⁸ each: q, k, v and the result


def draw(m=M, n=N, key_dim=3, value_dim=5, seed=0):
    """A cotangent, q, k, v, and weights of which a third are zero."""
    rng = np.random.default_rng(seed)
    shapes = [(m, 2, value_dim), (m, 2, key_dim), (n, 2, key_dim), (n, 2, value_dim)]
    w = rng.exponential(size=n) * (np.arange(n) % 3 != 1)
    return *(rng.normal(size=shape).astype("f") for shape in shapes), w.astype("f")


def draw_times(kind, m=M, n=N):
    rng = np.random.default_rng(1)
    times = {
        "none": (),
        "ordered": (np.arange(m), np.arange(n)),
        "tied": (rng.integers(-3, 9, m), rng.integers(0, 6, n)),
        "real": (3 * rng.normal(size=m), rng.normal(size=n)),
        "odd": [rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1], size) for size in (m, n)],
    }[kind]
    return [array.astype("f") for array in times]


def plain(q, k, v, causal):
    """What a routine computes, with nothing rounded."""
    logits = jnp.einsum("bmhk,bnhk->bhmn", q, k)
    p = jax.nn.softmax(logits, where=np.tri(*logits.shape[-2:], dtype=bool) if causal else None)
    return jnp.einsum("bhmn,bnhd->bmhd", p, v)


def with_gradients(attend):
    @jax.jit
    def run(g, q, k, v, w, *times):
        out, pull = jax.vjp(lambda *qkvw: attend(*qkvw, *times), q, k, v, w)
        return out, *pull(g)

    return run


def through(routine):
    return lambda q, k, v, w, *times: folded(routine, q, k, v, w, times or None)


def flash(*inputs):
    return mtt.attend(*inputs, kernel=Flash())


EXACT = with_gradients(through(plain))
FLASH = with_gradients(flash)


def expected(g, q, k, v, w, *times):
    *dqkv, dw = attention_gradients(g, q, k, v, w, *times)
    return attention(q, k, v, w, *times), *dqkv, np.where(w > 0, dw, 0)


def check(results, right, tolerance=2e-5):
    for pair in zip(results, right, strict=True):
        assert_close(*pair, tolerance)


@pytest.mark.parametrize("kind", ["none", "ordered", "tied", "real", "odd"])
def test_the_folding_is_exact(kind):
    inputs = *draw(), *draw_times(kind)
    check(EXACT(*inputs), expected(*inputs))


@pytest.mark.parametrize("kind", ["none", "real"])
@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf, 1e37, 1e10])
def test_a_dead_key_changes_nothing_whatever_it_holds(junk, kind):
    inputs = _, _, k, v, *_ = *draw(), *draw_times(kind)
    before = [np.asarray(result) for result in EXACT(*inputs)]
    k[1], v[4], k[7], v[7] = junk, junk, junk, junk
    check(EXACT(*inputs), before, tolerance=0)


def test_a_dead_key_loses_to_a_live_one_with_a_huge_negative_logit():
    g, q, k, v, w = draw()
    out = EXACT(g, 1e30 * np.abs(q), -np.abs(k), v, w)[0]
    best = np.where(w > 0, np.einsum("mhk,nhk->mhn", np.abs(q), np.abs(k)), np.inf).argmin(-1)
    assert_close(out, v[best, np.arange(2)])


@pytest.mark.parametrize("kind", ["none", "real"])
def test_with_no_mass_all_is_zero(kind):
    *arrays, w = draw()
    assert not any(result.any() for result in EXACT(*arrays, 0 * w, *draw_times(kind)))


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_the_scale_of_the_weights_is_free(factor):
    *arrays, w = draw()
    *results, dw = EXACT(*arrays, w * factor)
    check([*results, dw * factor], expected(*arrays, w))


@pytest.mark.parametrize(
    ("index", "junk"), [(2, np.nan), (2, np.inf), (3, np.inf), (4, np.nan), (4, -1)]
)
def test_a_bad_key_or_weight_reaches_the_queries_that_see_it_and_no_others(index, junk):
    inputs = *draw(), *draw_times("ordered")
    right = attention(*inputs[1:])
    inputs[index][8] = junk
    out = np.asarray(EXACT(*inputs)[0])
    assert_close(out[:8], right[:8])
    assert np.isnan(out[8:]).all()
    assert np.isnan(EXACT(*inputs[:5])[0]).all()


def test_in_bfloat16_weights_of_any_size_cost_no_accuracy():
    g, q, k, v, w = draw()
    times = np.linspace(10, N, M, dtype="f"), np.arange(N, dtype="f")
    # Early queries see only the light keys, so the light keys' ratios matter.
    wide = w * np.repeat(np.logspace(-30, 0, 5, dtype="f"), N // 5)

    def error(out, w):
        right = attention(q, k, v, w, *times)
        return np.linalg.norm(out - right) / np.linalg.norm(right)

    def high_alone(q, k, v, causal):
        return plain(*(x.astype("f") for x in (q, k.at[..., -1].set(0), v)), causal)

    uniform, both = (error(FLASH(g, q, k, v, w, *times)[0], w) for w in (np.ones(N, "f"), wide))
    one = jax.jit(through(functools.partial(in_bfloat16, high_alone)))(q, k, v, wide, *times)
    assert both < 1.5 * uniform < ROUNDED
    assert error(one, wide) > 10 * uniform


def test_values_and_gradients():
    inputs = _, _, k, v, *_ = *draw(), *draw_times("tied")
    right = expected(*inputs)
    k[1], v[4] = np.nan, np.inf
    check(FLASH(*inputs), right, ROUNDED)


def test_batch_axes_and_vmap():
    rng = np.random.default_rng(2)
    q, k = rng.normal(size=(2, 4, 2, 3)), rng.normal(size=(3, 1, 6, 2, 3))
    v, w = rng.normal(size=(6, 2, 5)), rng.random((2, 6))
    right = [[[attention(x, y[0], v, u) for x in q] for y in k] for u in w]
    assert_close(jax.jit(jax.vmap(lambda w: flash(q, k, v, w)))(w), right, ROUNDED)


def test_few_queries_with_times_go_to_the_tiled_kernel():
    inputs = *draw(m=2)[1:], *draw_times("real", m=2)
    assert_close(flash(*inputs), attention(*inputs))


@pytest.mark.parametrize("kind", ["none", "tied"])
def test_splash_in_interpret_mode(kind):
    splash = functools.partial(in_bfloat16, functools.partial(_routines.splash, interpret=True))
    *_, w = inputs = draw(m=230, n=300)  # with times, five blocks
    w[:128] = 0  # a whole block of dead keys comes first
    inputs = *inputs, *draw_times(kind, m=230, n=300)
    check(with_gradients(through(splash))(*inputs), expected(*inputs), ROUNDED)


@pytest.mark.parametrize("n", [128, 640, 128 * 131])
def test_the_causal_blocks_are_those_that_splash_would_find(n):
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    from mtt.kernels._splash import triangle

    mask = library.MultiHeadMask([library.CausalMask((n, n))])
    theirs = library.make_splash_mha_single_device(mask, block_sizes=library.BlockSizes(*[128] * 8))
    chex.assert_trees_all_equal(triangle(n, 128), (theirs.fwd_mask_info, theirs.dkv_mask_info))
    chex.assert_trees_all_equal_dtypes(triangle(n, 128)[0], theirs.fwd_mask_info)


def test_tracing_takes_as_many_steps_of_python_at_any_size():
    def calls(n):
        q, w = jax.ShapeDtypeStruct((n, 2, 3), "f"), jax.ShapeDtypeStruct((n,), "f")
        with cProfile.Profile() as profile:
            jax.make_jaxpr(jax.grad(lambda q, w: flash(q, q, q, w, w, w).sum()))(q, w)
        return pstats.Stats(profile).total_calls

    calls(2560)
    assert calls(32768) < 1.2 * calls(4096)


def test_cudnn_gets_no_logit_below_jaxs_own_mask(monkeypatch):
    def lowest_key(q, k, v, **_):
        return jnp.full_like(v, k.min())

    monkeypatch.setattr(jax.nn, "dot_product_attention", lowest_key)
    out = through(_routines.cudnn)(*draw(N)[1:])
    assert out.min() == jax_cudnn.get_large_negative_number(jnp.bfloat16)


def test_it_gives_the_log_mass():
    inputs = *draw()[1:], *draw_times("ordered")
    _, log_mass = mtt.attend(*inputs, kernel=Flash(), return_log_mass=True)
    q, k, _, w, query_times, key_times = (array.astype(float) for array in inputs)
    w = w * (key_times <= query_times[:, None])
    mass = np.einsum("mn,mnh->mh", w, np.exp(np.einsum("mhk,nhk->mnh", q, k) / 3**0.5))
    assert_close(log_mass, np.log(mass / w.sum(1, keepdims=True)))


def test_the_arguments_for_cudnn_mean_the_same_to_xla(monkeypatch):
    xla = functools.partial(jax.nn.dot_product_attention, implementation="xla")
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *qkv, implementation, **rest: xla(*qkv, **rest)
    )
    inputs = *draw(value_dim=9)[1:], *draw_times("tied")
    assert_close(jax.jit(through(_routines.cudnn))(*inputs), attention(*inputs))


def mapped_gradient(*times):
    """Only the queries are mapped, and not on their first axis. The cotangent is not mapped."""
    _, q, *kvw = draw()
    gradient = jax.grad(lambda *qkvw: Flash().average(*qkvw, times or None).sum(), range(4))
    return jax.jit(jax.vmap(gradient, (1, None, None, None))), np.stack([q, q], 1), *kvw


def test_splash_lowers_for_a_tpu_even_with_64_bits_enabled(float64):
    step, *inputs = mapped_gradient(*draw_times("real"))
    program = jax.export.export(step, platforms=["tpu"])(*inputs).mlir_module()
    assert program.count("@tpu_custom_call") == 3  # forward, dq, and dk with dv


@pytest.mark.parametrize(("kind", "mask"), [("none", "NO_MASK"), ("real", "CAUSAL")])
def test_cudnn_passes_the_checks_of_jax_and_lowers(monkeypatch, kind, mask):
    monkeypatch.setattr(_routines, "has_cuda", lambda: True)
    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91100)
    monkeypatch.setattr(jax_cudnn, "check_compute_capability", lambda least: least <= "8.0")
    step, *inputs = mapped_gradient(*draw_times(kind))
    program = step.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert "@__cudnn$fmhaSoftmax(" in program
    assert "@__cudnn$fmhaSoftmaxBackward(" in program
    assert mask in program


@pytest.mark.skipif(
    not (_routines.has_cuda() or jax.default_backend() == "tpu"), reason="there is no GPU or TPU"
)
@pytest.mark.parametrize("kind", ["none", "tied", "real"])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (700, 2100, 64, 64), (300, 300, 126, 16)])
def test_on_an_accelerator(sizes, kind):
    *_, w = inputs = draw(*sizes)
    w[: len(w) // 2] = 0
    inputs = *inputs, *draw_times(kind, *sizes[:2])
    program = FLASH.lower(*inputs).as_text()
    assert "@__cudnn$fmha" in program or "@tpu_custom_call" in program
    # What is rounded is the gradient in log w, and some of these many weights are small.
    (*results, dw), (*right, right_dw) = FLASH(*inputs), expected(*inputs)
    check([*results, w * dw], [*right, w * right_dw], ROUNDED)


@pytest.mark.parametrize("sizes", [(255, 1), (1, 257)])
def test_heads_that_are_too_large(sizes):
    with pytest.raises(ValueError, match=f"at most 254 .* 256, got {sizes[0]} and {sizes[1]}"):
        flash(*draw(2, 2, *sizes)[1:])


def test_float64_is_not_rounded(float64):
    with pytest.raises(ValueError, match="computes in bfloat16, got float64"):
        flash(*(array.astype("d") for array in draw()[1:]))


def test_other_derivatives_are_refused():
    _, q, *kvw = draw()

    def loss(scale):
        return flash(scale * q, *kvw).sum()

    with pytest.raises(TypeError, match="forward-mode"):
        jax.jit(jax.jacfwd(loss)).lower(1.0)
    with pytest.raises(NotImplementedError, match="no higher derivatives"):
        jax.jit(jax.grad(jax.grad(loss))).lower(1.0)


def test_it_is_a_value():
    assert len({Flash(), Flash()}) == 1
