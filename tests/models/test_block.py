"""A block built from a user's own parts equals its formula, and so do the initial parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close, gamma

import mtt
from mtt import Block, Measure, Residual

RNG = np.random.default_rng(0)
Y, X, W = RNG.normal(size=(5, 4)), RNG.normal(size=(3, 4)), RNG.random(5)
MU = Measure(np.vstack([Y, np.full(4, np.nan)]), [*W, 0])


class Halving(Residual):
    def add(self, x, update):
        return x + update / 2


class SingularWhereDead(mtt.InContextMap):
    def condition(self, mu, key=None):
        spoilt = jnp.where(mu.weights[:, None] == 0, jnp.nan, mu.points)
        return (lambda x, times=None: x), mu.with_points(spoilt)


def build(norm=nnx.LayerNorm, skip=False, **options):
    rngs = nnx.Rngs(0)
    mixer = mtt.Attention(4, 2, skip=skip, rngs=rngs)
    return randomised(Block(mixer, mtt.MLP(4, 4, (), rngs=rngs), norm(4, rngs=rngs), **options))


def in_numpy(block, share):
    """The outputs of the atoms and then of the queries, in float64."""

    def norm(layer, z):
        if isinstance(layer, nnx.LayerNorm):
            z = z - z.mean(1, keepdims=True)
        z = z / np.sqrt((z**2).mean(1, keepdims=True) + layer.epsilon) * np.array(layer.scale[...])
        return z + np.array(layer.bias[...]) if isinstance(layer, nnx.LayerNorm) else z

    def mix(z):
        theta = [np.array(getattr(block.mixer, name)[...]) for name in "QKVW"]
        return gamma(*theta, z[:5], W / W.sum(), z) - (0 if block.mixer.skip else z)

    def mlp(z):
        (linear,) = block.mlp.layers
        return z @ np.array(linear.kernel[...]) + np.array(linear.bias[...])

    z = np.vstack([Y, X])
    for f, layer in [(mix, block.mixer_norm), (mlp, block.mlp_norm)]:
        if block.residual.norm_first:
            z = z + share * f(norm(layer, z))
        else:
            z = norm(layer, z + share * f(z))
    return z


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 1),
        ({"skip": True}, 1),
        ({"norm": nnx.RMSNorm, "residual": Halving()}, 0.5),
        ({"residual": Residual(norm_first=False)}, 1),
    ],
)
def test_a_block_is_its_formula(options, share):
    block = build(**options)
    f, nu = block.condition(MU)
    assert_close(np.vstack([nu.points[:5], f(X)]), in_numpy(block, share))


def test_a_part_that_spoils_dead_atoms_spoils_no_gradient():
    rngs = nnx.Rngs(0)
    block = Block(SingularWhereDead(), mtt.MLP(4, 4, (), rngs=rngs), nnx.LayerNorm(4, rngs=rngs))
    gradient = jax.jit(jax.grad(lambda block: block.push(MU).mean().sum()))(block)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_each_sublayer_has_a_norm_of_its_own():
    rngs = nnx.Rngs(0)
    mlp = mtt.MLP(4, 4, (), rngs=rngs)
    block = Block(mlp, mlp, nnx.LayerNorm(4, rngs=rngs), cross=mlp)
    norms = block.mixer_norm, block.cross_norm, block.mlp_norm
    assert len({norm.scale[...].unsafe_buffer_pointer() for norm in norms}) == 3


def test_a_block_loads_without_a_skeleton(tmp_path):
    block = build(residual=Residual(norm_first=False, dropout=0.5))
    mtt.save(block, tmp_path)
    loaded = mtt.load(tmp_path)
    assert loaded.residual.dropout == 0.5
    assert_close(loaded(MU, X), in_numpy(block, 1)[5:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Block(mtt.Attention, mtt.Chain(), None), "mixer must be an in-context map"),
        (lambda: Block(None, jnp.tanh, None), "mlp must be an in-context map"),
        (lambda: Block(None, mtt.Chain(), nnx.LayerNorm), "norm must be a flax module"),
        (lambda: Block(None, mtt.Chain(), None, residual=True), "must be an mtt.Residual"),
        (lambda: Block(None, mtt.Chain(), None).given([1]), "takes no condition"),
        (lambda: Residual(dropout=1), "dropout must be a probability"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_seed_gives_the_same_parameters_under_jit_and_vmap():
    def matrix(seed):
        return mtt.MLP(100, 50, (), rngs=nnx.Rngs(jax.random.key(seed))).layers[0].kernel[...]

    first, second = jax.jit(jax.vmap(matrix))(jnp.arange(2))
    assert_close(second, matrix(1))
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05
    assert np.std(first) == pytest.approx(0.1, rel=0.05)
