import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close, derivative

import mtt
from mtt.models._network import fourier_features

rng = np.random.default_rng(0)
POINTS, X = rng.integers(-16, 16, (2, 6, 2)) / 8  # exact in float32 at any scale or offset below
WEIGHTS = np.array([1, 0, 2, 3, 1, 1]) / 8
MU = mtt.Measure(POINTS, WEIGHTS)
call = jax.jit(lambda model, mu, x: model(mu, x))


def small(network=mtt.Transformer, out_dim=2, **options):
    return network(2, out_dim, width=8, depth=2, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("network", [mtt.Transformer, mtt.DeepSets, mtt.ContextFree])
def test_a_network_holds_only_floats_and_trains_all_its_parameters(network):
    model = small(network, 3, octaves=2)
    chex.assert_shape(call(model, MU, X), (6, 3))
    gradient = jax.jit(jax.grad(lambda model: jnp.sin(model(MU, X)).sum()))(model)
    chex.assert_trees_all_equal_shapes_and_dtypes(gradient, model)
    assert all(leaf.any() for leaf in jax.tree.leaves(nnx.state(gradient, nnx.Param)))


def test_a_residual_model_starts_as_the_identity():
    np.testing.assert_array_equal(call(small(residual=True), MU, X), X)


def test_fourier_features():
    expected = [[0.25, 0.5**0.5, 1, 0, 0.5**0.5, 0, -1]]
    assert_close(fourier_features(jnp.array([[0.25]]), 3), expected, 1e-6)


@pytest.mark.parametrize(("scale", "shift"), [(1, 4096), (2.0**-80, 0), (2.0**70, 2.0**72)])
@pytest.mark.parametrize("residual", [False, True])
def test_standardising_gives_a_symmetry(scale, shift, residual):
    model = randomised(small(standardize=True, residual=residual))
    y = np.asarray(call(model, MU, X), float)
    moved = call(model, mtt.Measure(POINTS * scale + shift, WEIGHTS), X * scale + shift)
    if residual:
        np.testing.assert_allclose(moved, y * scale + shift, rtol=1e-6, atol=2e-5 * scale)
    else:
        assert_close(moved, y)


def test_standardising_is_by_the_mean_and_one_spread():
    y = POINTS - WEIGHTS @ POINTS
    spread = np.sqrt(WEIGHTS @ (y**2).mean(1))
    expected = call(small(), mtt.Measure(y / spread, WEIGHTS), (X - WEIGHTS @ POINTS) / spread)
    assert_close(call(small(standardize=True), MU, X), expected)


def test_standardising_a_dirac_mass():
    mu = mtt.Measure(np.full((6, 2), 0.1), WEIGHTS)
    assert_close(
        call(small(standardize=True), mu, X), call(small(), mu.push(jnp.zeros_like), X - 0.1)
    )
    gradient = jax.jit(jax.grad(lambda m, mu: m(mu, X).sum(), (0, 1)))(small(standardize=True), mu)
    chex.assert_tree_all_finite(gradient)


def test_pushforward_head():
    chex.assert_trees_all_equal(mtt.Pushforward(small())(MU), small().push(MU))


@pytest.mark.parametrize(("sharpness", "collapses"), [(1, False), (1000, True)])
def test_reweighting_head(sharpness, collapses):
    with pytest.warns(RuntimeWarning, match="collapsed") if collapses else contextlib.nullcontext():
        nu = mtt.Reweighting(mtt.Pointwise(lambda x: sharpness * x[:1]))(MU)
    scores = np.where(WEIGHTS > 0, sharpness * POINTS[:, 0], -np.inf)
    expected = WEIGHTS * np.exp(scores - scores.max())
    assert_close(nu.weights, expected / expected.sum())
    np.testing.assert_array_equal(nu.points, POINTS)


def test_the_gradient_of_reweighting_in_the_weights():
    head = mtt.Reweighting(mtt.Pointwise(lambda x: x[:1]))
    gradient = jax.grad(lambda w: head(mtt.Measure(POINTS, w)).mean()[1])(WEIGHTS)

    def mean(w):
        return np.average(POINTS[:, 1], weights=w * np.exp(POINTS[:, 0]))

    assert_close(gradient, [derivative(mean, WEIGHTS, e) for e in np.eye(6)])


def test_readout_head():
    body = mtt.Pointwise(jnp.sin)
    assert_close(mtt.Readout(body)(MU), WEIGHTS @ np.sin(POINTS))
    assert_close(mtt.Readout(body, mtt.Pointwise(jnp.exp))(MU), np.exp(WEIGHTS @ np.sin(POINTS)))


@pytest.mark.parametrize("head", [mtt.Pushforward, mtt.Reweighting, mtt.Readout])
def test_a_head_ignores_a_dead_nan(head):
    def value(model, points):
        out = model(mtt.Measure(points, WEIGHTS))
        return (out.mean() if isinstance(out, mtt.Measure) else out).sum()

    both = jax.jit(jax.value_and_grad(value, (0, 1)))
    model, spoilt = head(small(out_dim=1)), np.where(WEIGHTS[:, None] > 0, POINTS, np.nan)
    jax.tree.map(assert_close, both(model, spoilt), both(model, POINTS))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small(out_dim=3, residual=True), "must be equal, got 2 and 3"),
        (lambda: small(causal=True, standardize=True), "Choose one"),
        (lambda: small(octaves=-1), "octaves must be a whole number of at least 0, got -1"),
        (lambda: small(kernel="fused"), "kernel must be"),
        (lambda: small().push(mtt.Measure([[1, 2, 3]])), "Transformer takes points of dimension 2"),
        (lambda: mtt.Reweighting(small())(MU), "returns 2. Build the body with out_dim=1"),
        (lambda: mtt.Readout(small(), jnp.exp), "then must be an in-context map"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_repr():
    model = mtt.Readout(mtt.Pointwise(jnp.tanh) @ mtt.Attention(2, causal=True, rngs=nnx.Rngs(0)))
    assert (
        repr(model)
        == str(model)
        == (
            "Readout(body=Chain(Attention(token_dim=2, key_dim=2, value_dim=2, causal=True), "
            "Pointwise(fn=tanh)))  # 16 parameters"
        )
    )


def test_derivatives_of_a_batch_agree_with_flax():
    model = randomised(mtt.ContextFree(2, 2, width=4, depth=1, rngs=nnx.Rngs(0)))
    other = randomised(model, 1)

    def in_flax(model, x):
        h, (block,) = model.embedding(x), model.blocks.layers
        up, down = block.mlp.layers
        return model.output(model.norm(h + down(jax.nn.gelu(up(block.mlp_norm(h))))))

    def derivatives(forward):
        def loss(model, x):
            return jnp.sin(jax.vmap(forward, (None, 0))(model, x)).sum()

        x = np.stack([POINTS, X])
        ensemble = jax.tree.map(lambda *p: jnp.stack(p), model, other)
        return jax.vmap(jax.grad(loss), (0, None))(ensemble, x), jax.hessian(loss, 1)(model, x)

    ours = jax.jit(lambda: derivatives(lambda model, x: model(MU, x)))()
    jax.tree.map(assert_close, ours, jax.jit(lambda: derivatives(in_flax))())
