"""The symmetric networks, beside their formulas in NumPy and through every kernel."""

import functools
import pickle

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close

import mtt

SMALL = {"width": 8, "depth": 2, "heads": 2}


def array(parameter):
    return np.asarray(parameter[...], float)


def linear(layer, z):
    return z @ array(layer.kernel) + (0 if layer.bias is None else array(layer.bias))


def mixed(layer, vectors):
    return linear(layer, vectors.swapaxes(1, 2)).swapaxes(1, 2)


def norm(h):
    return h / np.sqrt(1 + (h**2).mean(1, keepdims=True) / 4)


def swiglu(mlp, h):
    gate = linear(mlp.gate, norm(h))
    return linear(mlp.down, linear(mlp.up, norm(h)) * gate / (1 + np.exp(-gate)))


def projections(block, h, n):
    """The logits ⟨q, k⟩/√k, as (m, H, n), and the values."""
    layers = block.query, block.key, block.value
    q, k, v = (linear(layer, norm(h)).reshape(len(h), block.heads, -1) for layer in layers)
    return np.einsum("mhk,nhk->mhn", q, k[:n]) / q.shape[-1] ** 0.5, v[:n]


def shares_of(logits, w):
    mass = w / w.sum() * np.exp(logits)
    return mass / (1 + mass.sum(-1, keepdims=True))


def on_a_cylinder(model, y, w, x, period):
    """The network for translations, from differences alone. Its first coordinate repeats."""
    n, radius = len(y), period / (2 * np.pi)
    places = np.r_[y[:, :2], x]
    angle, height = np.moveaxis((y[:, :2] - places[:, None]) / [radius, 1], -1, 0)
    offsets = np.stack([radius * (np.cos(angle) - 1), radius * np.sin(angle), height], -1)
    h = linear(model.embedding, np.r_[np.c_[y[:, 2], np.ones(n)], np.zeros((len(x), 2))])
    for block in model.blocks.layers:
        gamma = np.exp(array(block.mixer.log_gamma))[:, None]
        logits, v = projections(block.mixer, h, n)
        p = shares_of(logits - gamma * (offsets**2).sum(-1)[:, None], w)
        heads = [
            np.einsum("mhn,nhd->mhd", p, v),
            gamma**0.5 * np.einsum("mhn,mnd->mhd", p, offsets),
            p.sum(-1, keepdims=True),
        ]
        h = h + linear(block.mixer.output, np.concatenate(heads, -1).reshape(len(h), -1))
        h = h + swiglu(block.mlp, h)
    return linear(model.output, h)[n:]


def equivariant(model, y, w, x):
    """The equivariant network, with no expanded square and with LAPACK's inverse."""
    points, n, d = np.r_[y, x], len(y), y.shape[1] - model.features
    places, m = points[:, :d], len(points)
    offsets = places[:n] - places[:, None]
    h = linear(model.embedding, np.c_[np.ones(m), points[:, d:]])
    V, S = np.zeros((m, model.gates.out_features, d)), np.tile(np.eye(d), (m, 1, 1))
    for block in model.blocks:
        own = V / np.sqrt(1 + (V**2).sum(2).mean(1) / 4)[:, None, None]
        gamma = np.exp(array(block.log_gamma))[:, None]
        logits, v = projections(block, h, n)
        logits += np.einsum(
            "mhd,nhd->mhn", mixed(block.vector_query, own), mixed(block.vector_key, own)[:n]
        )
        logits -= gamma * (offsets**2).sum(-1)[:, None]
        if model.anisotropic:
            P = np.linalg.inv(S)
            around = offsets - np.einsum("mcd,c->md", own, array(block.ellipsoids.to_mean))[:, None]
            squares = np.einsum("mni,mij,mnj->mn", around, P, around)
            logits -= np.exp(array(block.ellipsoids.log_beta))[:, None] * squares[:, None]
        p = shares_of(logits - np.log(16), w) * (16 + 4 * gamma)
        pulls = gamma**0.5 * np.einsum("mhn,mnd->mhd", p, offsets)
        known = [own, np.einsum("mhn,nhd->mhd", p, mixed(block.vector_value, own)[:n]), pulls]
        scalars = [np.einsum("mhn,nhd->mhd", p, v).reshape(m, -1), p.sum(-1)]
        if model.anisotropic:
            spreads = np.einsum("mhn,mni,mnj->mhij", p, around, around)
            known.append(
                np.einsum("mij,mhj->mhi", P, pulls) / np.einsum("mii->m", P)[:, None, None]
            )
            sizes = (
                np.einsum("mhii->mh", spreads) / 1e-3**0.5,
                np.einsum("mij,mhij->mh", P, spreads),
            )
            scalars += [
                np.arcsinh(np.hstack(sizes) / d),
                np.linalg.slogdet(S)[1][:, None] / (2 * d),
            ]
            gates = np.exp(linear(block.ellipsoids.blend, norm(h)))
            old, new = gates[:, 0, None, None] / 16, gates[:, 1:]
            mass = old + (new * p.sum(-1)).sum(1)[:, None, None]
            S = (old * S + np.einsum("mh,mhij->mij", new, spreads)) / mass + 1e-3 * np.eye(d)
        known = np.concatenate(known, 1)
        products = (mixed(block.left, known) * mixed(block.right, known)).sum(-1)
        h = h + linear(block.output, np.hstack([*scalars, products]))
        h = h + swiglu(block, h)
        V = V + mixed(
            block.vector_output, (1 + linear(block.vector_gate, norm(h)))[..., None] * known
        )
    vectors = mixed(model.vector_output, (1 + linear(model.gates, norm(h)))[..., None] * V)
    return np.c_[vectors.reshape(m, -1), linear(model.scalar_output, norm(h))][n:]


def draw(dim, seed=0):
    rng = np.random.default_rng(seed)
    y, x = (rng.integers(-64, 64, (n, dim)) / 64 for n in (9, 5))  # which shifts do not round
    return y, rng.exponential(size=9) * (np.arange(9) != 2), x


@jax.jit
def apply(model, y, w, x):
    return model(mtt.Measure(y, w), x)


@functools.cache
def built(anisotropic):
    model = mtt.EquivariantTransformer(1, 2, 2, anisotropic=anisotropic, **SMALL, rngs=nnx.Rngs(0))
    model.vector_output.kernel[...] *= 100  # so that the vectors are as large as the scalars
    return randomised(model)


def geometric(*dims, **options):
    return randomised(mtt.GeometricTransformer(*dims, **SMALL | options, rngs=nnx.Rngs(0)))


def test_a_periodic_network_computes_its_formula_wherever_the_data_lie(kernel):
    options = {"symmetry": "translation", "period": (1.5, None), "query_features": False}
    model = geometric(3, 2, space=2, kernel=kernel, **options)
    y, w, x = draw(3)
    expected = on_a_cylinder(model, y, w, x[:, :2], 1.5)
    laps = np.arange(9)[:, None] * [1.5, 0, 0]
    for shift in ([0, 0, 0], [0.375, -4096, 0]):
        assert_close(apply(model, y + shift + laps, w, (x + shift)[:, :2]), expected)


@pytest.mark.parametrize("anisotropic", [False, True])
def test_the_equivariant_network_computes_its_formula_and_turns_with_it(kernel, anisotropic):
    model = built(anisotropic).with_kernel(kernel)
    y, w, x = draw(4)
    expected = equivariant(model, y, w, x)
    assert np.abs(expected).max(0).min() > 0.01
    far = np.array([4096, 0, 0, 0])
    assert_close(apply(model, y + far, w, x + far), expected)
    R, _ = np.linalg.qr(np.random.default_rng(1).normal(size=(3, 3)))
    for turn in (R, -R):
        moved_y, moved_x = (np.c_[z[:, :3] @ turn + 2, z[:, 3]] for z in (y, x))
        turned = np.c_[expected[:, :3] @ turn, expected[:, 3:6] @ turn, expected[:, 6:]]
        assert_close(apply(model, moved_y, w, moved_x), turned)


@pytest.mark.parametrize(("anisotropic", "dim"), [(False, 1), (False, 12), (True, 1), (True, 6)])
def test_one_set_of_parameters_takes_any_dimension(anisotropic, dim):
    y, w, x = draw(dim + 1)
    y[:, :dim], x[:, :dim] = y[:, :dim] / dim**0.5, x[:, :dim] / dim**0.5
    assert_close(apply(built(anisotropic), y, w, x), equivariant(built(anisotropic), y, w, x))


@pytest.mark.parametrize("anisotropic", [False, True])
def test_gradients_are_finite_on_degenerate_measures(anisotropic):
    gradient = jax.jit(jax.grad(lambda *inputs: (apply(*inputs) ** 2).sum(), (0, 1, 2)))
    y, w, x = draw(3)
    y[2] = np.nan
    for points in (0 * y, y * [1, 0, 1], y * [1e4, 1e4, 1]):
        leaves = jax.tree.leaves(gradient(built(anisotropic), points, w, x))
        assert all(np.isfinite(leaf).all() for leaf in leaves)


NETWORKS = {
    "equivariant": lambda: built(True),
    "translation": lambda: geometric(3, 3, symmetry="translation", residual=True, depth=1),
    "causal": lambda: geometric(3, 1, space=2, symmetry="translation", causal=True, depth=1),
    "torus": lambda: geometric(3, 2, space=2, period=1, query_features=False, residual=True),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_laws_and_the_symmetry_hold_and_survive_saving(name, tmp_path):
    model = NETWORKS[name]()
    mtt.save(model, tmp_path)
    loaded = mtt.load(tmp_path)
    for copy in (loaded, pickle.loads(pickle.dumps(model))):
        assert jax.tree.structure(copy) == jax.tree.structure(model)
    mtt.testing.check_map(loaded, 3, trials=2)


def test_the_laws_hold_through_every_kernel(kernel):
    field = mtt.EquivariantTransformer(1, width=4, depth=1, heads=1, rngs=nnx.Rngs(0))
    first = geometric(3, 3, space=2, symmetry="translation", residual=True, depth=1)
    chain = mtt.Chain(first, field).with_kernel(kernel)
    mtt.testing.check_map(chain, 3, symmetry="translation", trials=1)


class Scale(mtt.Mixer):
    def __init__(self, matrix):
        self.matrix = nnx.data(np.array(matrix, "f"))

    def summarize(self, mu):
        return mu.mean()

    def answer(self, mean, x, times=None):
        return (x - mean) @ self.matrix


@pytest.mark.parametrize(
    ("gamma", "options", "change"),
    [
        (Scale(np.eye(2)), {"symmetry": "translation", "moves": True}, "shifted"),
        (Scale(np.eye(2)), {"symmetry": "euclidean"}, "rotated"),
        (Scale([[1, 0], [0, 2]]), {"symmetry": "orthogonal", "vectors": 1}, "rotated"),
        (Scale([[0, 1], [-1, 0]]), {"symmetry": "euclidean", "vectors": 1}, "reflected"),
        (Scale(np.eye(2)), {"geometry": mtt.Geometry(period=1)}, "whole periods"),
    ],
)
def test_check_map_finds_a_broken_symmetry(gamma, options, change):
    mtt.testing.check_map(Scale(np.eye(2)), 2, symmetry="euclidean", vectors=1, trials=1)
    with pytest.raises(mtt.testing.LawError, match=f"breaks its symmetry.*{change}"):
        mtt.testing.check_map(gamma, 2, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": 0}, "period must be a positive"),
        ({"period": (1, 2, 3)}, "period has 3 entries"),
        ({"period": 1, "standardize": True}, "would break the period"),
        ({"symmetry": "rotation"}, "use mtt.EquivariantTransformer"),
        ({"symmetry": "translation", "inducing": 4}, "inducing= would break the symmetry"),
        ({"symmetry": "translation", "octaves": 2}, "octaves= would break the symmetry"),
        ({"symmetry": "translation", "space": 0}, "space=0 leaves none"),
    ],
)
def test_an_option_that_would_break_the_symmetry_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        geometric(2, 2, **options)


def test_the_equivariant_network_names_bad_input():
    with pytest.raises(ValueError, match="no output"):
        mtt.EquivariantTransformer(vectors=0, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="its dimension must be larger"):
        built(False).push(mtt.Measure([[1]]))
    with pytest.raises(ValueError, match="A query carries features"):
        built(False)(mtt.Measure(np.eye(3)), [0, 0])
