"""`attend` under JAX's transformations, against a plain formula in float64."""

import concurrent.futures
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close, attention

import mtt
from mtt.kernels._library import library

rng = np.random.default_rng(0)
X, DIRECTION = rng.normal(size=(2, 6, 1, 2))
WEIGHTS = np.array([1, 2, 0, 1, 3, 1.0])
TIMES = np.array([0, 1, 1, 2, 4, 3])


def plain(q, k, v, w, query_times, key_times):
    e = jnp.exp(jnp.einsum("mhk,nhk->mhn", q, k) / np.sqrt(q.shape[-1])) * w
    e *= key_times <= query_times[:, None, None]
    return jnp.einsum("mhn,nhd->mhd", e / e.sum(-1, keepdims=True), v)


def loss(f):
    return lambda x: (f(x) ** 2).sum()


PAIR = np.stack([X, DIRECTION])
TRANSFORMS = {
    "jvp": lambda f: jax.jvp(f, (jnp.asarray(X),), (jnp.asarray(DIRECTION),))[1],
    "jacrev": lambda f: jax.jacrev(f)(X),
    "hessian": lambda f: jax.hessian(loss(f))(X),
    "grad of grad": lambda f: jax.grad(loss(jax.grad(loss(f))))(X),
    "grad of jvp": lambda f: jax.grad(loss(lambda x: jax.jvp(f, (x,), (x,))[1]))(jnp.asarray(X)),
    "vmap of grad": lambda f: jax.vmap(jax.grad(loss(f)))(PAIR),
    "grad of nested vmap": lambda f: jax.grad(loss(jax.vmap(jax.vmap(f))))(np.stack([PAIR, -PAIR])),
    "grad of checkpoint": lambda f: jax.grad(loss(jax.checkpoint(f)))(X),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(kernel_or_default, name):
    def through(attend):
        def f(x):  # x moves all four inputs, and moves the zero weight off zero
            w = WEIGHTS + x[:, 0, 0] - jax.lax.stop_gradient(x[:, 0, 0])
            return attend(x, 0.5 * x, jnp.sin(x), w, TIMES, TIMES)

        return jax.jit(lambda: TRANSFORMS[name](f))()

    with jax.enable_x64():
        expected = np.asarray(through(plain))
    assert_close(through(lambda *arrays: mtt.attend(*arrays, kernel=kernel_or_default)), expected)


@pytest.mark.parametrize("mapped", range(6))
def test_vmap_over_one_input(mapped):
    inputs = [X, DIRECTION, np.sin(X), WEIGHTS + 1, TIMES + 1, TIMES]
    both = np.stack([inputs[mapped], inputs[mapped][::-1]])

    def gradient(attend, x):
        others = [*inputs[:mapped], x, *inputs[mapped + 1 :]]
        return jax.value_and_grad(lambda k: (attend(others[0], k, *others[2:]) ** 2).sum())(
            others[1]
        )

    actual = jax.vmap(lambda x: gradient(mtt.attend, x))(both)
    jax.tree.map(assert_close, actual, jax.vmap(lambda x: gradient(plain, x))(both))


def step(x):
    return jax.grad(lambda x: (mtt.attend(x, x, x, jnp.exp(x[:, 0, 0])) ** 2).sum())(x)


def exported(platform, n):
    export = jax.export.export(jax.jit(step), platforms=[platform])
    return export(jax.ShapeDtypeStruct((n, 1, 4), jnp.float32)).mlir_module()


@pytest.mark.cpu
def test_the_default_on_a_cpu_is_native_both_ways(fused):
    program = jax.jit(step).lower(jnp.ones((6, 1, 4))).as_text()
    assert "@mtt_forward" in program
    assert "@mtt_backward" in program


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_default_elsewhere_is_portable_and_tiled(platform):
    program = exported(platform, 2048)
    assert "custom_call @mtt" not in program
    assert "2048x2048" not in program


def test_the_tiled_kernel_stores_no_square_for_its_gradient():
    x = jnp.ones((2048, 1, 2))
    pull = jax.vjp(lambda x: mtt.attend(x, x, x, x[:, 0, 0], kernel=mtt.kernels.Tiled()), x)[1]
    assert sum(leaf.size for leaf in jax.tree.leaves(pull)) < 100 * 2048


def test_calls_from_several_threads(fused):
    inputs = [rng.normal(size=(300, 2, 8)).astype("f") for _ in range(16)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outs = pool.map(
            lambda x: np.asarray(mtt.attend(x, x, x, np.ones(300), kernel=fused)), inputs
        )
    for x, out in zip(inputs, outs, strict=True):
        assert_close(out, attention(x, x, x, np.ones(300)))


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no compiler")
def test_the_library_is_built_where_there_is_a_compiler():
    # The install falls back to pure Python on any build error, which must not hide one of ours.
    assert library().instruction_sets or "this CPU" in library().problem
