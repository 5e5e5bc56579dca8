import functools

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import largest_array, randomised
from oracles import assert_close, f64
from scipy.special import expit, logsumexp

import mtt
from mtt.mixers import Inducing

RNG = np.random.default_rng(0)
POINTS, QUERIES = RNG.uniform(-1, 1, (2, 9, 6)).astype("f")
WEIGHTS = RNG.exponential(size=9)


def by_the_formulas(mixer, points, weights, queries):
    """In float64, a head at a time, from distances and not from products."""

    def value(parameter):
        return f64(parameter[...])[0]

    def linear(layer, x):
        return x @ value(layer.kernel) + (0 if layer.bias is None else value(layer.bias))

    def attend(logits, values):
        log_mass = logsumexp(logits, 1, keepdims=True)
        return np.exp(logits - log_mass) @ values, log_mass

    def distances(a, b):
        return ((a[:, None] - b) ** 2).sum(-1)

    s, H, m, K, D = mixer.space, mixer.heads, mixer.inducing, mixer.key_dim, mixer.value_dim
    (y, tokens), (x, own) = (np.split(f64(rows)[0], [s], 1) for rows in (points, queries))
    heads = []
    for h in range(H):
        of_keys, of_values = slice(h * K, (h + 1) * K), slice(h * D, (h + 1) * D)
        z = 0.3 * value(mixer.places).reshape(H, m, s)[h] if s else np.zeros((m, 0))
        gamma, own_gamma = np.exp([value(mixer.log_gamma)[h], value(mixer.own_log_gamma)[h]])
        logits = value(mixer.own_queries)[:, of_keys] @ linear(mixer.key, tokens)[:, of_keys].T
        logits = logits / K**0.5 - own_gamma * distances(z, y) + np.log(weights / weights.sum())
        found, log_mass = attend(logits, np.c_[linear(mixer.value, tokens)[:, of_values], y])

        t = np.c_[found[:, :D], own_gamma**0.5 * (found[:, D:] - z), expit(log_mass), z]
        t /= np.sqrt(1 + (t**2).mean(1, keepdims=True) / 4)
        gate = linear(mixer.gate, t)
        changes = linear(mixer.down, np.c_[t, linear(mixer.up, t) * gate * expit(gate)])
        dv, dk, dy, dz, gain, tightness = np.split(changes, np.cumsum([D, K, s, s, 1]), 1)

        keys = value(mixer.own_keys)[:, of_keys] + dk
        logits = linear(mixer.query, own)[:, of_keys] @ keys.T / K**0.5
        logits -= gamma * np.log2(1 + np.exp(tightness.T)) * distances(x, z + dz / own_gamma**0.5)
        logits += (log_mass + gain).T + np.log((1 + gamma + own_gamma) ** (s / 2) / m)
        found, log_mass = attend(logits, found + np.c_[dv, dy / own_gamma**0.5])
        offset = gamma**0.5 * (found[:, D:] - x)
        heads.append(expit(log_mass) * np.c_[found[:, :D], offset, np.ones(len(x))])
    return np.c_[x, own + linear(mixer.output, np.hstack(heads))]


@pytest.mark.parametrize("space", [0, 2])
def test_it_follows_its_formulas_and_the_laws(space):
    mixer = randomised(Inducing(6, 2, 3, 4, inducing=5, space=space, rngs=nnx.Rngs(0)))
    expected = by_the_formulas(mixer, POINTS, WEIGHTS, QUERIES)
    assert_close(mixer(mtt.Measure(POINTS, WEIGHTS), QUERIES), expected)
    mtt.testing.check_map(mixer, 6)


def network(**options):
    sizes = {"width": 8, "depth": 2, "heads": 2, "inducing": 4}
    return mtt.GeometricTransformer(6, 2, **sizes | options, rngs=nnx.Rngs(0))


def test_repeating_each_atom_changes_nothing_and_weights_matter():
    model = randomised(network())
    y = model(mtt.Measure(POINTS, WEIGHTS), QUERIES)
    for copies in (10, 300):  # the second is cut into slices
        repeated = mtt.Measure(POINTS.repeat(copies, 0), WEIGHTS.repeat(copies))
        assert_close(model(repeated, QUERIES), y)
    assert np.abs(model(mtt.Measure(POINTS), QUERIES) - y).max() > 1e-3


def test_no_array_is_quadratic_even_with_the_dense_kernel():
    model = network(kernel=mtt.kernels.Dense())
    gradient = jax.grad(lambda model, mu: model.push(mu).points.sum())
    assert largest_array(gradient, model, mtt.Measure(np.ones((3000, 6)))) <= 3000 * 64


def test_points_far_from_the_inducing_atoms_give_finite_answers():
    assert np.isfinite(network().push(mtt.Measure(1e6 * POINTS)).points).all()


@pytest.mark.parametrize(
    "build",
    [
        lambda: network(causal=True),
        lambda: Inducing(4, causal=True, rngs=nnx.Rngs(0)),
        lambda: mtt.Transformer(2, 2, mixer=Inducing, causal=True, rngs=nnx.Rngs(0)),
    ],
)
def test_it_cannot_be_causal(build):
    with pytest.raises(ValueError, match=r"inducing atoms cannot be causal.*the future"):
        build()


@pytest.mark.parametrize("count", [0, 2.5, True])
def test_the_count_is_checked(count):
    with pytest.raises(ValueError, match="inducing must be a whole number of at least 1"):
        network(inducing=count)


def test_both_networks_are_saved_whole(tmp_path):
    few = functools.partial(Inducing, inducing=3)
    plain = mtt.Transformer(2, 2, width=8, depth=1, mixer=few, rngs=nnx.Rngs(0))
    model = randomised(plain @ network())
    mtt.save(model, tmp_path / "model")
    mu = mtt.Measure(POINTS, WEIGHTS)
    assert_close(mtt.load(tmp_path / "model").push(mu).points, model.push(mu).points, 0)


@pytest.mark.slow
def test_it_learns_a_density():
    task = mtt.Task(mtt.tasks.GaussianMixtures(dim=1), mtt.tasks.Density())
    model = mtt.GeometricTransformer(1, 1, width=8, depth=1, inducing=8, rngs=nnx.Rngs(0))
    model = mtt.fit(model, task, 200, progress=False).model
    mu, x = task.sample(jax.random.key(1), n=5000)
    assert np.abs(model(mu, x) - task.target(mu, x)).mean() < 0.02
