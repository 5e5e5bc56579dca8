"""Huge points give an answer that depends on them, or NaN. They never give one constant."""

import jax
import numpy as np
import pytest
from flax import nnx

import mtt
from mtt.kernels._layer import _apply, _Form, layer

POINTS = np.random.default_rng(0).normal(size=(5, 2)).astype("f")


def encoder(rngs):
    embedding = mtt.sequence.Embedding(8, features=2, positions=None, rngs=rngs)
    return mtt.sequence.Encoder(embedding, depth=1, norm_first=False, rngs=rngs)


@pytest.mark.parametrize(
    "build",
    [
        lambda rngs: mtt.Transformer(2, 2, width=8, depth=1, rngs=rngs),
        lambda rngs: mtt.GeometricTransformer(2, 2, width=8, depth=1, rngs=rngs),
        lambda rngs: mtt.DeepSets(2, 2, width=8, depth=1, rngs=rngs),
        encoder,
    ],
)
def test_a_model(build):
    model = build(nnx.Rngs(0))
    push = jax.jit(lambda points: model.push(mtt.Measure(points)).points)
    assert np.isfinite(push(1e15 * POINTS)).all()
    for scale in (1e15, 1e19, 1e20, 1e30):
        y = np.asarray(push(scale * POINTS))
        finite = y[np.isfinite(y).all(1)]
        assert len(np.unique(finite, axis=0)) == len(finite)


def test_the_fused_layer_and_the_plain_one():
    x, matrix, bias = np.float32([[1e20, -1e20], [3, 1]]), np.eye(2, dtype="f"), np.zeros(2, "f")
    plain = _apply(jax.numpy.asarray(x), matrix, bias, form=_Form("standardise", 0, (2,)))
    for (y,) in (layer(x, matrix, bias, before="standardise"), plain):
        np.testing.assert_allclose(y, [[np.nan, np.nan], [1, -1]], rtol=1e-6)


def test_standardising_a_measure_that_is_nearly_a_dirac_mass_overflows_nothing():
    model = mtt.Transformer(2, 2, width=8, depth=1, standardize=True, rngs=nnx.Rngs(0))
    assert np.isfinite(model.push(mtt.Measure(POINTS, [1, *[2e-38] * 4])).points).all()
