import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close, derivative, gamma
from scipy.special import softmax

import mtt

rng = np.random.default_rng(0)
H, KEY, TOKEN, HEAD = 2, 3, 4, 5
THETA = [
    0.5 * rng.normal(size=shape)
    for shape in [(H, KEY, TOKEN), (H, KEY, TOKEN), (H, HEAD, TOKEN), (H, TOKEN, HEAD)]
]
POINTS, X = rng.normal(size=(6, TOKEN)), rng.normal(size=(7, TOKEN))
WEIGHTS = np.array([0.3, 0, 1, 2, 0.5, 0.1])
MU = mtt.Measure(POINTS, WEIGHTS)


def test_attention_is_the_formula(kernel):
    layer = mtt.Attention.from_weights(*THETA, kernel=kernel)
    assert (layer.token_dim, layer.heads, layer.key_dim, layer.value_dim) == (TOKEN, H, KEY, HEAD)
    expected = gamma(*THETA, POINTS, WEIGHTS, X)
    assert_close(layer(MU, X), expected)
    assert_close(layer(MU, X[0].tolist()), expected[0])


def test_attention_in_float64(float64):
    actual = mtt.Attention.from_weights(*THETA)(mtt.Measure(POINTS, WEIGHTS), X)
    assert_close(actual, gamma(*THETA, POINTS, WEIGHTS, X), 1e-14)


def test_gradients_of_two_layers_in_parameters_points_weights_and_queries(kernel):
    def ours(Q, K, V, W, points, weights, x):
        layer = mtt.Attention.from_weights(Q, K, V, W, kernel=kernel)
        return jnp.sin((layer @ layer)(mtt.Measure(points, weights), x)).sum()

    def oracle(*arguments):
        *theta, points, weights, x = arguments
        y, x = gamma(*theta, points, weights, points), gamma(*theta, points, weights, x)
        return np.sin(gamma(*theta, y, weights, x)).sum()

    arguments = [*THETA, POINTS, WEIGHTS, X]
    for i, gradient in enumerate(jax.jit(jax.grad(ours, range(7)))(*arguments)):

        def along(value, i=i):
            return oracle(*arguments[:i], value, *arguments[i + 1 :])

        directions = np.eye(gradient.size).reshape(-1, *gradient.shape)
        assert_close(gradient.ravel(), [derivative(along, arguments[i], e) for e in directions])


def test_the_discrete_forms(kernel):
    Q, K, V, W = THETA
    columns = POINTS.T
    scores = [softmax(columns.T @ Q[h].T @ K[h] @ columns / KEY**0.5, axis=1) for h in range(H)]
    expected = (columns + sum(W[h] @ V[h] @ columns @ scores[h].T for h in range(H))).T
    layer = mtt.Attention.from_weights(*THETA, kernel=kernel)
    assert_close(mtt.discrete.MAtt(layer, POINTS), expected)
    assert_close(mtt.discrete.G(layer, POINTS, POINTS[2]), expected[2])
    assert_close(mtt.discrete.T(mtt.Pointwise(jnp.tanh) @ layer, POINTS), np.tanh(expected))


def test_causal_attention_restricts_and_renormalises(kernel):
    times = np.array([0.5, 0.5, 2.0, -1.0, 2.0, 7.25])
    f, _ = mtt.Attention.from_weights(*THETA, causal=True, kernel=kernel).condition(
        mtt.Measure(POINTS, WEIGHTS, times=times)
    )
    assert_close(f(X, 2), gamma(*THETA, POINTS, WEIGHTS * (times <= 2), X))
    assert_close(f(X, -3), X)


def test_an_mlp_is_the_formula():
    mlp = randomised(mtt.MLP(TOKEN, 2, (5, 3), activation=jnp.tanh, rngs=nnx.Rngs(0)))
    (A, a), (B, b), (C, c) = (
        (np.asarray(x.kernel[...]), np.asarray(x.bias[...])) for x in mlp.layers
    )
    assert_close(mlp(MU, X), np.tanh(np.tanh(X @ A + a) @ B + b) @ C + c)


class Shift(mtt.InContextMap):
    """A user's map, which reads its atoms with no thought for dead ones."""

    def __init__(self, rate):
        self.rate = nnx.Param(jnp.asarray(rate))
        self.calls = nnx.static(lambda: None)

    def condition(self, mu, key=None):
        self.calls()
        mean = mu.weights @ mu.points
        noise = 0 if key is None else jax.random.normal(key)

        def f(x, times=None):
            return x + self.rate[...] * mean + noise

        return f, mtt.Measure(f(mu.points), mu.weights, times=mu.times)


def test_a_users_map_composes_trains_and_is_spared_dead_atoms():
    mu = mtt.Measure([[1], [np.nan], [3]], [1, 0, 1])
    model = mtt.Pointwise(jnp.square) @ Shift(1.0) @ Shift(0.5)
    assert model(mu, [0]).tolist() == [16]  # 0, then 0 + 1, then 1 + 3
    assert Shift(1.0)(mu, [0]).tolist() == [2]
    gradient = jax.jit(jax.grad(lambda model: model(mu, [0])[0]))(model)
    assert [layer.rate[...] for layer in gradient.layers[:2]] == [32, 24]


def test_a_stack_reads_the_context_once_for_each_layer():
    calls = []
    layer = Shift(0.0)
    layer.calls = nnx.static(lambda: calls.append(1))
    f, _ = mtt.Chain(*[layer] * 8).condition(MU)
    f(X), f(X)
    assert len(calls) == 8


def test_each_layer_gets_a_key_of_its_own():
    layer, key = Shift(0.0), jax.random.key(0)
    noise = [jax.random.normal(jax.random.fold_in(key, i)) for i in range(2)]
    assert_close((layer @ layer)(MU, X, key=key), X + sum(noise))
    assert_close((layer @ layer)(MU, X), X)


def test_a_layer_used_twice_stays_tied():
    layer = mtt.Attention.from_weights(*THETA)
    model = layer @ (mtt.Pointwise(jnp.tanh) @ layer)
    assert len(jax.tree.leaves(model)) == 4
    updated = randomised(model)
    assert updated.layers[0] is updated.layers[2]


def test_pointwise_holds_the_parameters_of_a_module_and_sees_single_points():
    model = mtt.Pointwise(nnx.Linear(TOKEN, 2, rngs=nnx.Rngs(0)))
    chex.assert_shape(jax.tree.leaves(model), [(2,), (TOKEN, 2)])
    assert_close(mtt.Pointwise(lambda x: x - x.mean())(MU, X), X - X.mean(1, keepdims=True))


def test_f_is_a_pytree_that_crosses_jit_and_vmap():
    model = mtt.Pointwise(jnp.tanh) @ mtt.Attention.from_weights(*THETA)
    f = jax.jit(lambda model, mu: model.condition(mu)[0])(model, MU)
    expected = np.tanh(gamma(*THETA, POINTS, WEIGHTS, X))
    assert_close(jax.jit(lambda f, x: f(x))(f, X), expected)
    assert_close(jax.vmap(f)(X), expected)
    assert_close(MU.push(f).points, model.push(MU).points)


def test_a_batch_compiles_once_for_any_parameters_and_sizes():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def push(model, batch):
        return jax.vmap(lambda m, mu: m.push(mu), (None, 0))(model, batch)

    for seed, n in enumerate([2, 5]):
        model = mtt.Transformer(TOKEN, 2, width=8, depth=1, rngs=nnx.Rngs(seed))
        small = mtt.Measure(POINTS[:n])
        assert_close(push(model, mtt.stack([small, MU])).points[0, :n], model.push(small).points)


def test_with_kernel_copies():
    model = mtt.Readout(mtt.Transformer(2, 2, width=8, depth=2, rngs=nnx.Rngs(0)))
    dense = model.with_kernel(mtt.kernels.Dense())
    assert [block.mixer.kernel for block in dense.body.blocks.layers] == [mtt.kernels.Dense()] * 2
    assert [block.mixer.kernel for block in model.body.blocks.layers] == [None] * 2


class Forgetful(mtt.InContextMap):
    def condition(self, mu, key=None):
        return lambda x, times=None: x


LAYER = mtt.Attention.from_weights(*THETA)
CAUSAL = mtt.Attention.from_weights(*THETA, causal=True)
TIMED = mtt.Measure(POINTS, times=range(6))


def test_a_map_that_drops_the_weights_is_warned_of():
    class Careless(mtt.InContextMap):
        def condition(self, mu, key=None):
            return (lambda x: x), mtt.Measure(mu.points)

    for push in (Careless().push, jax.jit(Careless().push)):
        with pytest.warns(UserWarning, match="Careless.condition returns .* weights of its own"):
            push(mtt.Measure([[0], [1]], [1, 3]))


def test_a_real_time_does_not_see_a_later_timestamp():
    zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
    add_the_mean = mtt.Attention.from_weights(zero, zero, one, one, causal=True)
    mu = mtt.Measure([[2], [100]], times=[1_700_000_000, 1_700_000_030])
    assert add_the_mean(mu, [0], times=1.7e9).tolist() == [2]
    with pytest.warns(RuntimeWarning, match="A query at that time sees no atom"):
        assert add_the_mean(mu, [0], times=np.nan).tolist() == [0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LAYER(POINTS, X), r"must be a Measure, got an array of shape \(6, 4\)"),
        (lambda: LAYER(mtt.stack([MU, MU]), X), "batch of 2.*jax.vmap"),
        (lambda: LAYER(mtt.Measure([[1, 2]]), [1, 2]), "dimension 4, got .*ℝ²"),
        (lambda: LAYER(MU, X[:, :3]), r"\(m, 4\) or \(4,\), got \(7, 3\)"),
        (lambda: LAYER(MU, X[None]), r"got \(1, 7, 4\)"),
        (
            lambda: (LAYER @ mtt.MLP(4, 3, rngs=nnx.Rngs(0))).push(MU),
            "Attention takes .* 4, got .*ℝ³",
        ),
        (lambda: mtt.Pointwise(nnx.Linear(2, 2, rngs=nnx.Rngs(0))).push(MU), "dimension 2"),
        (lambda: CAUSAL.push(MU), "Causal attention needs times"),
        (lambda: CAUSAL(TIMED, X), "needs the queries' times"),
        (lambda: CAUSAL(TIMED, X, times=[1, 2]), r"times of shape \(7,\), got \(2,\)"),
        (lambda: LAYER @ jnp.tanh, "mtt.Pointwise"),
        (lambda: jnp.tanh @ LAYER, "mtt.Pointwise"),
        (lambda: mtt.Pointwise(LAYER), "function of one array"),
        (lambda: Forgetful().push(MU), "Forgetful.condition must return a function and a measure"),
        (
            lambda: mtt.Attention.from_weights(*THETA[:3], THETA[2]),
            r"got Q \(2, 3, 4\).*W \(2, 5, 4\)",
        ),
        (lambda: mtt.Attention.from_weights(*(x[0] for x in THETA)), r"got Q \(3, 4\)"),
        (lambda: mtt.Attention(4, heads=0, rngs=nnx.Rngs(0)), "heads must be a whole number"),
        (lambda: mtt.MLP(1, 1, (4, 2.5), rngs=nnx.Rngs(0)), r"hidden\[1\] must be .* got 2.5"),
        (lambda: mtt.discrete.MAtt(LAYER @ LAYER, X), "use T"),
        (lambda: mtt.discrete.T(LAYER, X[0]), r"a token in each row, got \(4,\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
