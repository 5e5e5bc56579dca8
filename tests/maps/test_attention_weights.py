"""`attention_weights` gives the coefficients with which each mixer averages its values."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close, mixed

import mtt

RNG = np.random.default_rng(0)
Y, X = RNG.normal(size=(7, 4)), RNG.normal(size=(3, 4))
W = RNG.dirichlet(np.ones(7)) * (np.arange(7) != 1)
TIMES, QUERY_TIMES = np.array([1, 0, 2, 1, 3, 5, 4]), np.array([0, 2, 9])
MU = mtt.Measure(Y, W, times=TIMES)
SMALL = {"width": 8, "depth": 2, "heads": 2}


def linear(layer, z):
    return z @ np.asarray(layer.kernel[...], float) + np.asarray(layer.bias[...], float)


@pytest.mark.parametrize(
    ("kind", "causal"),
    [("Attention", True), ("L2", True), ("Sigmoid", True), ("Sigmoid", False), ("Sinkhorn", False)],
)
def test_the_weights_give_the_layers_formula(kind, causal):
    cls = mtt.Attention if kind == "Attention" else getattr(mtt.mixers, kind)
    layer = cls(4, 2, causal=causal, rngs=nnx.Rngs(0))
    theta = [np.asarray(getattr(layer, name)[...], float) for name in "QKVW"]
    (weights,) = mtt.attention_weights(layer, MU, X, times=QUERY_TIMES)
    found = np.einsum("mhn,nd,hvd,hov->mo", weights, Y, *theta[2:])
    assert_close(
        found, mixed(kind, theta, Y, W, X, (QUERY_TIMES, TIMES) if causal else (None, None))
    )


def test_geometric_weights_include_the_distance(kernel):
    layer = mtt.mixers.Geometric(4, 2, space=2, kernel=kernel, rngs=nnx.Rngs(0))
    q, k = linear(layer.query, X[:, 2:]), linear(layer.key, Y[:, 2:])
    squares = ((X[:, None, :2] - Y[:, :2]) ** 2).sum(-1)[:, None]
    mass = W * np.exp(
        q[..., None] * k.T - np.exp(np.array(layer.log_gamma[...], float))[:, None] * squares
    )
    (weights,) = mtt.attention_weights(layer, MU, X)
    assert_close(weights, mass / mass.sum(-1, keepdims=True))


def test_inducing_weights_give_the_average_of_the_values():
    layer = mtt.mixers.Inducing(4, 1, inducing=3, skip=False, rngs=nnx.Rngs(0))
    layer.down.kernel[...] *= 0  # so that the values are not corrected
    layer.output.kernel[...] = jnp.eye(5)[:, 1:]  # three of the values, and the share
    (weights,) = mtt.attention_weights(layer, MU, X)
    output = layer(MU, X)
    assert_close(weights[:, 0] @ linear(layer.value, Y)[:, 1:], output[:, :3] / output[:, 3:])


def test_later_layers_see_the_measure_that_earlier_ones_made():
    first, second = (mtt.Attention(4, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    pool = mtt.mixers.Pool(4, rngs=nnx.Rngs(0))
    _, middle, last = mtt.attention_weights(mtt.Readout(pool @ second @ first), MU, X)
    assert_close(middle, mtt.attention_weights(second, first.push(MU), first(MU, X))[0])
    assert_close(last, np.tile(W / W.sum(), (3, 1, 1)))


@pytest.mark.parametrize(
    "build",
    [
        lambda rngs: mtt.GeometricTransformer(4, 1, remat=True, **SMALL, rngs=rngs),
        lambda rngs: mtt.GeometricTransformer(
            4, 1, space=2, query_features=False, **SMALL, rngs=rngs
        ),
        lambda rngs: mtt.EquivariantTransformer(1, anisotropic=True, **SMALL, rngs=rngs),
    ],
)
def test_a_network_has_weights_for_each_block_and_a_picture(build):
    model = randomised(build(nnx.Rngs(0)))
    layers = mtt.attention_weights(model, MU)
    assert [weights.shape for weights in layers] == [(7, 2, 7)] * 2
    assert_close(np.sum(layers, -1), np.ones((2, 7, 2)))
    assert not np.array(layers)[..., 1].any()
    assert_close(mtt.sequence.attention(model, MU, layer=0, head=1).weights, layers[0][:, 1])
    query = Y[3] if model.takes_query_features() else Y[3, :2]
    colours = mtt.plot.attention_weights(model, MU, query).axes[-1].collections[0].get_array()
    assert_close(colours, layers[1][3, 1][W > 0] / MU.weights[W > 0])
    assert_close(mtt.plot.attention(layers[0]).axes[0].images[0].get_array(), layers[0].mean(1))


class Smoother(mtt.Mixer):
    def summarize(self, mu):
        return mu

    def answer(self, mu, x, times=None):
        y = mu.points[:, None]
        return mtt.attend(x[:, None], y, y, mu.weights)[:, 0]


class Mean(mtt.Mixer):
    def summarize(self, mu):
        return mu.mean()

    def answer(self, mean, x, times=None):
        return x - mean


class OpenMean(Mean):
    def attention_weights(self, mu, x, times=None):
        return jnp.tile(mu.weights, (len(x), 1, 1))


def test_a_users_mixer_is_seen_through_attend_or_says_its_weights():
    smoothing, mean = mtt.attention_weights(OpenMean() @ Smoother(), MU, X)
    mass = W * np.exp(X @ Y.T / 2)
    assert_close(smoothing[:, 0], mass / mass.sum(1, keepdims=True))
    assert_close(mean[0, 0], MU.weights)
    with pytest.raises(ValueError, match=r"Mean\.answer does not call mtt\.attend"):
        mtt.attention_weights(Mean(), MU, X)
    with pytest.raises(ValueError, match=r"attention weights of flow\.field"):
        mtt.attention_weights(mtt.Flow(Smoother()), MU, X)
