"""A model is exported for a CPU as it is, and then runs without mtt's library."""

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close

import mtt

SMALL = {"width": 4, "depth": 1, "heads": 2}
MODELS = {
    "geometric": lambda rngs: mtt.GeometricTransformer(3, 2, standardize=True, **SMALL, rngs=rngs),
    "causal": lambda rngs: mtt.Transformer(3, 2, causal=True, **SMALL, rngs=rngs),
    "equivariant": lambda rngs: mtt.EquivariantTransformer(1, **SMALL, rngs=rngs),
    "mixers": lambda rngs: mtt.Chain(
        mtt.Attention(3, key_dim=1, kernel=mtt.kernels.Scalar(), rngs=rngs),
        mtt.mixers.Sigmoid(3, rngs=rngs),
        mtt.mixers.Inducing(3, inducing=2, rngs=rngs),
    ),
}


def measure(n):
    rng = np.random.default_rng(n)
    return mtt.Measure(rng.normal(size=(n, 3)), 1 + rng.random(n), times=rng.integers(0, 9, n))


def shipped(f, *specs):
    exported = jax.export.export(jax.jit(f))(*specs)
    assert "custom_call @mtt" not in exported.mlir_module()
    return jax.export.deserialize(exported.serialize()).call


@pytest.mark.parametrize("name", MODELS)
def test_one_export_takes_any_number_of_atoms(name):
    model = randomised(MODELS[name](nnx.Rngs(0)))
    push = shipped(
        lambda mu: model.push(mu), *jax.export.symbolic_args_specs((measure(2),), "n, ...")
    )
    for mu in (measure(1), measure(300)):  # the larger takes two tiles
        assert_close(push(mu).points, model.push(mu).points)


def test_the_queries_have_a_number_of_their_own():
    model = mtt.GeometricTransformer(3, 1, space=2, query_features=False, **SMALL, rngs=nnx.Rngs(0))
    mu, x = measure(5), np.ones((2, 2), "f")
    specs = jax.export.symbolic_args_specs((measure(9), x[:1]), ("n, ...", "m, _"))
    assert_close(shipped(lambda mu, x: model(mu, x), *specs)(mu, x), model(mu, x))


@pytest.mark.parametrize("name", ["geometric", "causal"])
def test_a_gradient_is_exported_too(name):
    model, mu = randomised(MODELS[name](nnx.Rngs(0))), measure(6)
    gradient = jax.grad(
        lambda x, w: model.push(mtt.Measure(x, w, times=mu.times)).mean().sum(), (0, 1)
    )
    arrays = mu.points, mu.weights
    for found, expected in zip(
        shipped(gradient, *arrays)(*arrays), jax.jit(gradient)(*arrays), strict=True
    ):
        assert_close(found, expected)
