"""The linear layer that is fused with a layer norm or a GELU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from kernel_checks import check_layer
from oracles import assert_close, linear_layer

import mtt
from mtt.kernels._layer import layer
from mtt.maps._fusion import affine


@pytest.mark.parametrize("before", ["nothing", "standardise", "rms", "gelu", "gate"])
@pytest.mark.parametrize("sizes", [(1, 1, [1]), (1001, 37, [5, 64, 30])])
def test_values_and_gradients(sizes, before):
    check_layer(*sizes, before)


@pytest.mark.parametrize("sizes", [(0, 3, [2]), (3, 300, [300])])
def test_sizes_that_are_left_to_xla(sizes):
    check_layer(*sizes, "standardise")


@pytest.mark.parametrize("before", ["standardise", "gelu"])
def test_rows_are_independent_and_may_be_large(before):
    rng = np.random.default_rng(0)
    x, matrix = rng.normal(size=(200, 3)).astype("f"), rng.normal(size=(3, 2)).astype("f")
    x[1:100] *= np.logspace(-6, 12, 99)[:, None]
    x[100:150] += 100
    x[0] = np.nan
    (y,) = jax.jit(lambda x: layer(x, matrix, before=before, epsilon=1e-6))(x)
    assert np.isnan(y[0]).all()
    for actual, right in zip(y[1:], linear_layer(x[1:], matrix, 0, before, 1e-6), strict=True):
        assert_close(actual, right, 1e-4)  # float32 holds the rows near 100 to 4e-6


def loss(f):
    return lambda x, matrix: (f(x, matrix) ** 2).sum()


TRANSFORMS = {
    "hessian": lambda f, x, M: jax.hessian(loss(f), (0, 1))(x[0], M[0]),
    "grad of grad": lambda f, x, M: jax.grad(loss(jax.grad(loss(f), 1)), (0, 1))(x[0], M[0]),
    "vmap of grad": lambda f, x, M: jax.vmap(jax.grad(loss(f), (0, 1)), (0, None))(x, M[0]),
    "grad of vmap": lambda f, x, M: jax.grad(loss(jax.vmap(f, (1, None))), (0, 1))(x, M[0]),
    "grad of an ensemble": lambda f, x, M: jax.grad(loss(jax.vmap(f, (None, 0))), 1)(x[0], M),
    "transpose of grad": lambda f, x, M: jax.linear_transpose(
        jax.vjp(f, x[0], M[0])[1], f(x[0], M[0])
    )((x[1], M[1])),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    rng = np.random.default_rng(0)
    x, matrices = rng.normal(size=(2, 4, 3)), rng.normal(size=(2, 3, 2))

    def through(f):
        return jax.jit(lambda x, M: TRANSFORMS[name](f, x, M))(x, matrices)

    with jax.enable_x64():
        expected = through(lambda x, M: jax.nn.gelu(x) @ M + M[0])
    jax.tree.map(assert_close, through(lambda x, M: layer(x, M, M[0], before="gelu")[0]), expected)


@pytest.mark.cpu
def test_a_cpu_runs_it_natively_and_an_export_does_not(fused):
    step = jax.jit(jax.grad(loss(jax.vmap(lambda x, M: layer(x, M)[0], (0, None)))))
    arguments = jnp.ones((2, 4, 3)), jnp.ones((3, 2))
    program = step.lower(*arguments).as_text()
    assert "@mtt_layer_forward" in program
    assert "@mtt_layer_backward" in program
    assert_close(jax.export.export(step)(*arguments).call(*arguments), step(*arguments))


class Doubling(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("kind", "linear", "norm"),
    [
        (nnx.Linear, {}, {}),
        (nnx.Linear, {"use_bias": False}, {"epsilon": 0.5}),
        (nnx.Linear, {}, {"use_scale": False}),
        (nnx.Linear, {}, {"reduction_axes": 0}),
        (nnx.Linear, {"dtype": jnp.bfloat16}, {}),
        (Doubling, {}, {}),
    ],
)
def test_flax_layers_keep_their_meaning(kind, linear, norm):
    linear = randomised(kind(3, 2, **linear, rngs=nnx.Rngs(0)))
    norm = randomised(nnx.LayerNorm(3, **norm, rngs=nnx.Rngs(0)))
    x = jnp.asarray(np.random.default_rng(0).normal(size=(5, 3)))
    both = jax.jit(lambda linear, x, norm: (affine(linear, x, norm), linear(norm(x))))
    assert_close(*both(linear, x, norm))


def test_a_layer_swapped_into_a_model_is_used():
    model = mtt.MLP(3, 2, (), rngs=nnx.Rngs(0))
    mu = mtt.Measure(np.eye(3))
    before = model.push(mu).points
    doubling = Doubling(3, 2, rngs=nnx.Rngs(0))
    nnx.update(doubling, nnx.state(model.layers[0]))
    model.layers[0] = doubling
    assert_close(model.push(mu).points, 2 * before)
