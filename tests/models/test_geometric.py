"""Geometric attention and its transformer, beside their formulas in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close

import mtt


def linear(layer, z):
    bias = 0 if layer.bias is None else np.asarray(layer.bias[...], float)
    return z @ np.asarray(layer.kernel[...], float) + bias


def attention(mixer, x, x_tokens, y, y_tokens, w):
    """The definition, with the weights w (m, n) that each query sees."""

    def by_head(layer, z):
        return linear(layer, z).reshape(len(z), mixer.heads, -1)

    q = by_head(mixer.query, x_tokens)
    k, v = by_head(mixer.key, y_tokens), by_head(mixer.value, y_tokens)
    w = w / np.maximum(w.sum(1, keepdims=True), 1e-300)
    offsets = y - x[:, None]
    heads = []
    for h, gamma in enumerate(np.exp(np.asarray(mixer.log_gamma[...], float))):
        mass = w * np.exp(q[:, h] @ k[:, h].T / q.shape[-1] ** 0.5 - gamma * (offsets**2).sum(-1))
        Z = mass.sum(1, keepdims=True)
        sums = [mass @ v[:, h], gamma**0.5 * np.einsum("mn,mnd->md", mass, offsets), Z]
        heads.append(np.hstack(sums) / (Z + 1))
    return linear(mixer.output, np.hstack(heads))


def network(model, y, w, times, x, query_times, c):
    points, n = np.vstack([y, x]).astype(float), len(y)
    w = w * ((times <= np.r_[times, query_times][:, None]) | (not model.causal))
    places = points[:, : model.space]

    def norm(h):
        return h / np.sqrt(1 + (h**2).mean(1, keepdims=True) / 4)

    h = linear(model.embedding, np.hstack([points, np.tile(c, (len(points), 1))]))
    for block in model.blocks.layers:
        h = h + attention(block.mixer, places, norm(h), places[:n], norm(h)[:n], w)
        gate = linear(block.mlp.gate, norm(h))
        h = h + linear(block.mlp.down, linear(block.mlp.up, norm(h)) * gate / (1 + np.exp(-gate)))
    return linear(model.output, h)[n:]


def draw(dim, shift=0):
    rng = np.random.default_rng(0)
    y, x = (shift + rng.uniform(-1, 1, (2, 9, dim))).astype("f")
    weights = rng.exponential(size=9) * (np.arange(9) != 2)
    times, query_times = rng.integers(1, 5, 9), np.arange(9) % 6  # the first query sees nothing
    return y, weights, times, x, query_times


@jax.jit
def apply(model, y, weights, times, x, query_times):
    return model(mtt.Measure(y, weights, times=times), x, times=query_times)


def build(**options):
    sizes = {"width": 8, "depth": 2, "heads": 3, "covariates": 2, "out_dim": 2}
    return randomised(mtt.GeometricTransformer(3, rngs=nnx.Rngs(0), **sizes | options))


@pytest.mark.parametrize(("space", "causal"), [(None, False), (1, True), (0, False)])
def test_the_network_computes_its_formula(space, causal):
    model, c = build(space=space, causal=causal), np.array([0.5, -1])
    assert_close(apply(model.given(c), *draw(3)), network(model, *draw(3), c))


@pytest.mark.parametrize("causal", [False, True])
def test_heads_are_accurate_far_from_the_origin(kernel, causal):
    mixer = mtt.mixers.Geometric(6, 3, space=2, causal=causal, kernel=kernel, rngs=nnx.Rngs(0))
    y, w, times, x, query_times = draw(6, np.array([1e4, -3e5, 0, 0, 0, 0]))
    y[2, :2] = 0  # a dead atom would be a bad centre
    seen = w * ((times <= query_times[:, None]) | (not causal))
    parts = [z.astype(float)[:, part] for z in (x, y) for part in (np.s_[:2], np.s_[2:])]
    moved = apply(mixer, y, w, times, x, query_times)
    np.testing.assert_array_equal(moved[:, :2], x[:, :2])
    assert_close(moved[:, 2:], x[:, 2:] + attention(mixer, *parts, seen))


def test_an_outlier_and_half_precision_cost_the_other_atoms_nothing():
    mixer = mtt.mixers.Geometric(6, 3, space=2, skip=False, rngs=nnx.Rngs(0))
    y, _, times, x, query_times = draw(6)
    y[0, :2] = 1e4
    y, x = (jnp.asarray(z, jnp.bfloat16) for z in (y, x))
    parts = [np.asarray(z, float)[:, part] for z in (x, y) for part in (np.s_[:2], np.s_[2:])]
    moved = apply(mixer, y, np.ones(9), times, x, query_times)
    assert_close(moved[:, 2:], attention(mixer, *parts, np.ones((9, 9))))


@pytest.mark.parametrize("residual", [False, True])
def test_standardising_stays_tame_beside_a_dirac_mass(residual):
    model = build(out_dim=3, depth=1, covariates=0, standardize=True, residual=residual)
    y, _, times, x, query_times = draw(3)

    @jax.jit
    @jax.value_and_grad
    def size(model, weights):
        return jnp.abs(apply(model, y, weights, times, x, query_times)).mean()

    for rest in (0, 1e-8, 1e-24, 2e-38):
        value, gradient = size(model, np.r_[1, np.full(8, rest)].astype("f"))
        assert value < 20
        assert all(np.abs(leaf).max() < 1e3 for leaf in jax.tree.leaves(gradient))


def test_one_head_holds_a_density_and_a_mean_shift():
    mixer = mtt.mixers.Geometric(5, 1, 1, 1, space=2, skip=False, rngs=nnx.Rngs(0))
    mixer = jax.tree.map(jnp.zeros_like, mixer)
    gamma = 1 / (2 * 0.7**2)
    mixer.log_gamma[...] = jnp.log(jnp.array([gamma]))
    mixer.output.kernel[...] = jnp.eye(4)[:, 1:]
    y, w, _, x, _ = inputs = draw(5)
    offset, share = np.split(apply(mixer, *inputs)[:, 2:], [2], axis=1)
    mu, x = mtt.Measure(y[:, :2], w), x[:, :2]
    assert_close(share / (1 - share) * gamma / np.pi, mtt.tasks.Density(0.7)(mu, x))
    assert_close(x + offset / share / gamma**0.5, mtt.tasks.MeanShift(0.7)(mu, x))


def test_gradients_are_those_of_the_formula(float64):
    model = jax.tree.map(lambda p: p.astype(float), build(causal=True, depth=1))
    direction = randomised(jax.tree.map(jnp.zeros_like, model), 1)
    y, w, times, x, query_times = draw(3)
    y, x, c = y.astype(float), x.astype(float), np.ones(2)

    def along(evaluate, t):
        moved = jax.tree.map(lambda p, d: p + t * d, model, direction)
        return evaluate(moved, y + t * x, w + t * w**2, times, x - t * y, query_times).sum()

    slope = jax.jit(jax.grad(functools.partial(along, lambda m, *a: apply(m.given(c), *a))))(0.0)
    ends = [along(functools.partial(network, c=c), t) for t in (1e-6, -1e-6)]
    assert_close(slope, (ends[0] - ends[1]) / 2e-6, 1e-6)


def test_the_mixer_obeys_the_laws_and_fits_into_a_transformer():
    mtt.testing.check_map(mtt.mixers.Geometric(3, 2, rngs=nnx.Rngs(0)), 3)
    model = mtt.Transformer(2, 1, width=4, depth=1, mixer=mtt.mixers.Geometric, rngs=nnx.Rngs(0))
    assert jax.eval_shape(model.push, mtt.Measure(np.eye(2))).points.shape == (2, 1)


def test_a_trajectory_holds_the_tokens_alone():
    steps = jax.eval_shape(build().given([0, 1]).trajectory, mtt.Measure(np.eye(3)))
    assert [nu.dim for nu in steps] == [8, 8]


def test_it_has_no_more_parameters_than_the_plain_transformer():
    kinds = mtt.GeometricTransformer, mtt.Transformer
    models = [nnx.eval_shape(lambda k=k: k(2, 2, width=32, rngs=nnx.Rngs(0))) for k in kinds]
    geometric, plain = (sum(x.size for x in jax.tree.leaves(model)) for model in models)
    assert 0.9 * plain < geometric <= plain


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build(space=4), "space=4 counts the leading .* only in_dim=3"),
        (lambda: build(space=-1), "space must be"),
        (lambda: build(space=1.5), "space must be"),
        (lambda: build(standardize_features=True), "needs standardize=True"),
        (lambda: build(causal=True, standardize=True), "causal=True forbids"),
        (lambda: build(causal=True).given([0, 0]).push(mtt.Measure(np.eye(3))), "needs times"),
        (lambda: mtt.mixers.Geometric(2, space=2, rngs=nnx.Rngs(0)), "space=2 leaves none"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.slow
def test_it_learns_a_density_with_no_further_argument():
    task = mtt.Task(mtt.tasks.UniformBoxes(dim=1, atoms=8, queries=8), mtt.tasks.Density())
    model = mtt.GeometricTransformer(1, 1, width=16, depth=1, rngs=nnx.Rngs(0))
    model = mtt.fit(model, task, 400, progress=False).model
    mu, x = jax.jit(jax.vmap(task.sample))(jax.random.split(jax.random.key(1), 32))
    prediction, truth = (jax.jit(jax.vmap(f))(mu, x) for f in (model, task.target))
    assert np.std(prediction - truth) < np.std(truth) / 30


@pytest.mark.parametrize("residual", [False, True])
def test_only_the_places_are_standardised(residual):
    options = {"out_dim": 3, "depth": 1, "covariates": 0, "space": 2, "residual": residual}
    model = build(standardize=True, **options)
    y, w, times, x, query_times = draw(3)
    y, x = (z * np.float32([300, 100, 1]) + np.float32([1000, -40, 5]) for z in (y, x))
    mean = np.average(y[:, :2].astype(float), 0, w)
    spread = np.sqrt(np.average((y[:, :2] - mean) ** 2, 0, w).mean())
    shift, scale = np.r_[mean, 0], np.r_[spread, spread, 1]

    plain = nnx.clone(model)
    plain.standardize = False
    seen_y, seen_x = (((z - shift) / scale).astype("f") for z in (y, x))
    found = apply(model, y, w, times, x, query_times)
    if residual:
        found = (found - shift) / scale
    assert_close(found, apply(plain, seen_y, w, times, seen_x, query_times))


@pytest.mark.parametrize(
    ("options", "ignores"),
    [
        ({"space": 2}, False),
        ({"space": 0}, False),
        ({"space": 2, "standardize_features": True}, True),
    ],
)
def test_a_shift_of_a_feature_counts_unless_features_are_standardised(options, ignores):
    model = build(depth=1, covariates=0, standardize=True, **options)
    y, w, times, x, query_times = draw(3)
    before, after = (
        apply(model, y + shift, w, times, x + shift, query_times)
        for shift in np.float32([[0, 0, 0], [0, 0, 5]])
    )
    assert np.allclose(before, after, atol=1e-3) == ignores


@pytest.mark.parametrize("kind", [mtt.mixers.Geometric, mtt.mixers.Inducing])
def test_the_flash_kernel_does_not_blur_distances(kind):
    mixer = randomised(kind(4, 2, space=2, rngs=nnx.Rngs(0)))
    flash = mixer.with_kernel(mtt.kernels.Flash())
    assert_close(apply(flash, *draw(4)), apply(mixer, *draw(4)))
