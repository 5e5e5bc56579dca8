"""The laws of in-context maps, as seeded properties, through every kernel."""

import functools

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, gamma

import mtt
from mtt.maps._ensemble import Ensemble

N, DIM = 12, 3
seeds = st.integers(0, 2**32 - 1)


@functools.cache
def build(name):
    rngs = nnx.Rngs(0)
    small = {"width": 8, "depth": 2, "rngs": rngs}
    return randomised(
        {
            "attention": lambda: mtt.Attention(DIM, 2, 4, 5, rngs=rngs),
            "stack": lambda: (
                mtt.Attention(4, 2, rngs=rngs)
                @ mtt.MLP(DIM, 4, 6, rngs=rngs)
                @ mtt.Attention(DIM, 1, 1, 1, rngs=rngs)
            ),
            "transformer": lambda: mtt.Transformer(
                DIM, DIM, heads=2, octaves=1, residual=True, standardize=True, **small
            ),
            "causal": lambda: mtt.Transformer(DIM, 2, heads=2, causal=True, **small),
            "geometric": lambda: mtt.GeometricTransformer(
                DIM, DIM, heads=2, residual=True, **small
            ),
            "causal geometric": lambda: mtt.GeometricTransformer(
                DIM, 2, heads=2, space=2, causal=True, **small
            ),
            "inducing": lambda: (
                mtt.GeometricTransformer(DIM, 2, heads=2, inducing=5, **small)
                @ mtt.mixers.Inducing(DIM, 2, inducing=3, rngs=rngs)
            ),
            "other kinds": lambda: mtt.Chain(
                mtt.mixers.L2(DIM, 2, rngs=rngs),
                mtt.mixers.Sigmoid(DIM, 2, rngs=rngs),
                mtt.mixers.Sinkhorn(DIM, 2, iterations=3, rngs=rngs),
            ),
            "causal flow": lambda: mtt.Flow(
                mtt.mixers.L2(DIM, causal=True, rngs=rngs)
                @ mtt.mixers.Sigmoid(DIM, causal=True, rngs=rngs),
                duration=0.5,
                steps=2,
                sphere=True,
            ),
            "adaptive flow": lambda: mtt.Flow(mtt.mixers.L2(DIM, causal=True, rngs=rngs)),
            "ensemble": lambda: Ensemble([mtt.Attention(DIM, 2, rngs=rngs) for _ in range(2)]),
            "deep sets": lambda: mtt.DeepSets(DIM, 2, **small),
            "context-free": lambda: mtt.ContextFree(DIM, 2, **small),
        }[name]()
    )


@pytest.fixture(params=["attention", "stack", "transformer", "causal", "causal geometric"])
def model(request, kernel):
    return build(request.param).with_kernel(kernel)


@jax.jit
def apply(model, points, weights, times, x, query_times):
    mu = mtt.Measure(points, weights, times=times)
    f, nu = model.condition(mu)
    return f(x, query_times), nu


def draw(seed):
    """Atoms, the last of them dead, and queries. The tests share shapes, to compile once."""
    rng = np.random.default_rng(seed)
    points, x = rng.normal(size=(2, N, DIM)).astype("f")
    weights = rng.exponential(size=N).astype("f")
    weights[-1] = 0
    return rng, [points, weights, rng.integers(0, 5, N)], [x, rng.integers(0, 6, N)]


def check_only_the_measure_counts(model, seed):
    rng, (points, weights, times), queries = draw(seed)
    expected = apply(model, points, weights, times, *queries)[0]

    def same(*atoms):
        assert_close(apply(model, *atoms, *queries)[0], expected)

    order = rng.permutation(N)
    same(points[order], weights[order], times[order])
    same(points, weights * np.float32(10 ** rng.uniform(-20, 20)), times)

    # Atom 0 shares its mass with the spare atom. Read backwards, this is merging.
    twin, share = np.r_[: N - 1, 0], rng.random()
    split = np.r_[share * weights[0], weights[1:-1], (1 - share) * weights[0]].astype("f")
    same(points[twin], split, times[twin])

    for junk in (np.nan, np.inf, 1e20, 1e5):
        same(np.vstack([points[:-1], np.full(DIM, junk, "f")]), weights, times)

    # Each of those must be a test: moving a live atom does change the output.
    moved = apply(model, points + (np.arange(N) < 6)[:, None], weights, times, *queries)[0]
    return np.abs(moved - expected).max()


@pytest.mark.slow
@given(seed=seeds)
def test_law_1_the_output_depends_on_the_measure_alone(model, seed):
    assert check_only_the_measure_counts(model, seed) > 1e-3


@given(seed=seeds)
def test_law_1_for_the_other_networks(seed):
    assert check_only_the_measure_counts(build("geometric"), seed) > 1e-3
    assert check_only_the_measure_counts(build("inducing"), seed) > 1e-3
    assert check_only_the_measure_counts(build("other kinds"), seed) > 1e-3
    assert check_only_the_measure_counts(build("causal flow"), seed) > 1e-3
    assert check_only_the_measure_counts(build("adaptive flow"), seed) > 1e-3
    assert check_only_the_measure_counts(build("deep sets"), seed) > 1e-3
    assert check_only_the_measure_counts(build("ensemble"), seed) > 1e-3
    assert check_only_the_measure_counts(build("context-free"), seed) == 0


@pytest.mark.slow
def test_law_1_dead_atoms_may_be_left_out(model):
    _, atoms, queries = draw(0)
    fewer = [array[:-1] for array in atoms]
    assert_close(apply(model, *fewer, *queries)[0], apply(model, *atoms, *queries)[0])


@given(seed=seeds)
def test_law_2_queries_see_neither_each_other_nor_themselves(model, seed):
    rng, atoms, (x, times) = draw(seed)
    y, nu = apply(model, *atoms, x, times)
    kept = rng.random(N) < 0.5
    other_y, other_nu = apply(model, *atoms, np.where(kept[:, None], x, np.float32("nan")), times)
    assert_close(other_y[kept], y[kept])
    np.testing.assert_array_equal(other_nu.points, nu.points)


@given(seed=seeds)
def test_law_3_the_pushforward_moves_the_atoms_and_keeps_the_weights(model, seed):
    _, (points, weights, times), _ = draw(seed)
    y, nu = apply(model, points, weights, times, points, times)
    assert_close(nu.points, y)
    assert_close(nu.weights, weights / weights.sum(), 1e-6)
    np.testing.assert_array_equal(nu.times, times)


class Opaque(mtt.InContextMap):
    """Hides a composition from `@`, which would otherwise flatten both groupings into one."""

    def __init__(self, inner):
        self.inner = inner

    def condition(self, mu, key=None):
        return self.inner.condition(mu, key)


def matrices(rng, H=2, k=4, d_head=1):
    shapes = [(H, k, DIM), (H, k, DIM), (H, d_head, DIM), (H, DIM, d_head)]
    return [0.5 * rng.normal(size=shape).astype("f") for shape in shapes]


@given(seed=seeds)
def test_law_4_composition_is_associative_and_follows_its_definition(kernel, seed):
    rng, (points, weights, times), queries = draw(seed)
    thetas = [matrices(rng) for _ in range(3)]
    y, x = points, queries[0]
    for theta in thetas:
        y, x = gamma(*theta, y, weights, y), gamma(*theta, y, weights, x)

    a, b, c = (mtt.Attention.from_weights(*theta, kernel=kernel) for theta in thetas)
    for model in (Opaque(c @ b) @ a, c @ Opaque(b @ a), c @ b @ a):
        out, nu = apply(model, points, weights, times, *queries)
        assert_close(out, x)
        assert_close(nu.points, y)


def ordinary_transformer(model, X):
    """The same parameters in flax's own layers, on a sequence of tokens."""
    x = model.embedding(X)
    for block in model.blocks.layers:
        layer = block.mixer
        parameters = {
            "query": {"kernel": layer.Q[...].transpose(2, 0, 1)},
            "key": {"kernel": layer.K[...].transpose(2, 0, 1)},
            "value": {"kernel": layer.V[...].transpose(2, 0, 1)},
            "out": {"kernel": layer.W[...].transpose(0, 2, 1)},
        }
        mask = flax.linen.make_causal_mask(X[:, 0]) if model.causal else None
        attention = flax.linen.MultiHeadDotProductAttention(model.heads, use_bias=False)
        x += attention.apply({"params": parameters}, block.mixer_norm(x), mask=mask)
        up, down = block.mlp.layers
        x += down(jax.nn.gelu(up(block.mlp_norm(x))))
    return model.output(model.norm(x))


@functools.cache
def plain_transformer(causal):
    model = mtt.Transformer(DIM, 2, width=8, depth=2, heads=2, causal=causal, rngs=nnx.Rngs(1))
    return randomised(model)


@pytest.mark.parametrize("causal", [False, True])
@given(seed=seeds)
def test_law_5_uniform_weights_give_the_ordinary_transformer(kernel, causal, seed):
    X = draw(seed)[1][0]
    model = plain_transformer(causal).with_kernel(kernel)
    assert_close(jax.jit(mtt.discrete.T)(model, X), jax.jit(ordinary_transformer)(model, X))


futures = given(seed=seeds, now=st.integers(0, 3), future=st.sampled_from([7.0, np.nan, np.inf]))


@pytest.mark.parametrize("name", ["causal", "causal geometric", "causal flow"])
@futures
def test_law_6_the_future_does_not_reach_the_present(kernel, name, seed, now, future):
    check_the_future_is_unseen(build(name).with_kernel(kernel), seed, now, future)


@pytest.mark.parametrize("kind", [mtt.mixers.Geometric, mtt.mixers.L2])
def test_law_6_a_query_before_every_live_atom_is_left_alone(kernel, kind):
    model = randomised(kind(DIM, 2, causal=True, kernel=kernel, rngs=nnx.Rngs(0)))
    _, (points, weights, times), (x, _) = draw(0)
    times = np.r_[times[:-1] + 1, 0]  # only the dead atom is at time 0
    query_times = np.arange(N) % 2
    early = query_times == 0
    for future in (7.0, 1e20, np.inf, np.nan):
        y, _ = apply(model, np.full_like(points, future), weights, times, x, query_times)
        np.testing.assert_array_equal(y[early], x[early])
    assert np.isnan(y[~early]).all()  # those at the first live time do see it


@futures
def test_law_6_holds_though_later_atoms_choose_steps(seed, now, future):
    check_the_future_is_unseen(build("adaptive flow"), seed, now, future)


def check_the_future_is_unseen(model, seed, now, future):
    rng, (points, weights, times), (x, query_times) = draw(seed)
    y, nu = apply(model, points, weights, times, x, query_times)
    later = times > now
    points = np.where(later[:, None], np.float32(future), points)
    weights = np.where(later, 100 * rng.random(N, "f"), weights)
    other_y, other_nu = apply(model, points, weights, times, x, query_times)
    assert_close(other_y[query_times <= now], y[query_times <= now])
    assert_close(other_nu.points[~later], nu.points[~later])


@jax.jit
def gradients(model, points, weights, times, x, query_times):
    def loss(model, points, weights):
        y, nu = apply(model, points, weights, times, x, query_times)
        return (y**2).sum() + nu.integrate(jnp.sin).sum()

    return jax.grad(loss, (0, 1, 2))(model, points, weights)


@pytest.mark.slow
def test_junk_in_a_dead_atom_changes_no_other_gradient(model):
    check_gradients_beside_junk(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["other kinds", "causal flow", "adaptive flow"])
def test_nor_in_the_other_maps(name):
    check_gradients_beside_junk(build(name))


def check_gradients_beside_junk(model):
    _, (points, weights, times), queries = draw(1)
    expected = gradients(model, points, weights, times, *queries)
    for junk in (np.nan, -np.inf, 1e20, 1e5, 0):
        points = np.vstack([points[:-1], np.full(DIM, junk, "f")])  # JAX may still be reading it
        in_model, in_points, in_weights = gradients(model, points, weights, times, *queries)
        jax.tree.map(assert_close, (in_model, in_points), expected[:2])
        assert_close(in_weights[:-1], expected[2][:-1])
        assert np.isfinite(in_weights[-1])
