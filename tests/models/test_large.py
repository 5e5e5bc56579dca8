"""`dtype=jnp.bfloat16` and `remat=True`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracles import assert_close

import mtt

rng = np.random.default_rng(0)
MU = mtt.Measure(rng.uniform(-1, 1, (40, 2)), rng.random(40))
X = rng.uniform(-1, 1, (7, 2)).astype("f")
NETWORKS = [mtt.Transformer, mtt.GeometricTransformer]


def build(network, **options):
    return network(2, 2, width=16, depth=2, rngs=nnx.Rngs(0), **options)


def outputs(model, mu=MU):
    f, nu = model.condition(mu)
    return jnp.vstack([f(X), nu.points])


@jax.jit
def both_ways(model):
    out, pull = jax.vjp(outputs, model)
    (gradient,) = pull(out)
    return out, jnp.concatenate(
        [x.ravel() for x in jax.tree.leaves(nnx.state(gradient, nnx.Param))]
    )


def kept_bytes(model):
    """What a gradient holds on to for each atom, between its two passes."""
    mu = mtt.Measure(np.ones((1000, 2)))
    pull = jax.eval_shape(lambda model: jax.vjp(lambda model: outputs(model, mu), model)[1], model)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pull) if 1000 in x.shape) / 1000


@pytest.mark.parametrize("network", NETWORKS)
def test_remat_keeps_less_and_changes_nothing(network):
    plain, again = build(network), build(network, remat=True)
    jax.tree.map(assert_close, both_ways(again), both_ways(plain))
    assert kept_bytes(again) < kept_bytes(plain) / 2


def test_remat_saves_memory_in_the_compiled_program():
    def temporary_bytes(**options):
        model = mtt.Transformer(2, 2, width=16, depth=6, rngs=nnx.Rngs(0), **options)
        gradient = jax.jit(jax.grad(lambda model, mu: model.push(mu).points.sum()))
        mu = mtt.Measure(np.ones((50_000, 2)))  # enough to outweigh the workspace of a GPU
        compiled = gradient.lower(model, mu).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(remat=True) < temporary_bytes() / 2


def test_remat_answers_from_the_summary_and_in_the_wider_type(float64):
    options = {"width": 8, "depth": 1, "inducing": 4, "rngs": nnx.Rngs(0)}
    f, _ = mtt.GeometricTransformer(2, 2, remat=True, **options).condition(
        mtt.Measure(np.ones((999, 2)))
    )
    assert max(leaf.size for leaf in jax.tree.leaves(f)) < 999
    assert f(X).dtype == "d"


@pytest.mark.parametrize("network", NETWORKS)
def test_bfloat16_rounds_the_layers_alone(network):
    rounded = build(network, dtype=jnp.bfloat16)
    assert {x.dtype for x in jax.tree.leaves(nnx.state(rounded, nnx.Param))} == {np.dtype("f")}
    for actual, right in zip(both_ways(rounded), both_ways(build(network)), strict=True):
        assert actual.dtype == "f"
        assert 1e-4 < np.linalg.norm(actual - right) / np.linalg.norm(right) < 3e-2
    program = jax.jit(outputs).lower(rounded).as_text()
    assert "xbf16>) -> tensor<40x" in program


def test_bfloat16_leaves_the_places_their_digits():
    model = build(mtt.GeometricTransformer, dtype=jnp.bfloat16)
    tokens = np.hstack([MU.points, np.zeros((40, 16))])
    near, far = (MU.with_points(tokens + shift * (np.arange(18) < 2)) for shift in (0, 300))
    mixer = model.blocks.layers[0].mixer
    assert_close(mixer.push(far).points, mixer.push(near).points, 1e-2)  # bfloat16 steps by 2 there


def test_both_are_saved(tmp_path):
    model = build(mtt.Transformer, dtype="bfloat16", remat=True)
    mtt.save(model, tmp_path / "model")
    loaded = mtt.load(tmp_path / "model")
    assert (loaded.dtype, loaded.remat) == ("bfloat16", True)
    np.testing.assert_array_equal(loaded(MU, X), model(MU, X))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float64, "half", np.ones(2)])
def test_other_types_are_refused(dtype):
    with pytest.raises(ValueError, match=r"dtype must be jnp\.bfloat16 or None"):
        build(mtt.DeepSets, dtype=dtype)
