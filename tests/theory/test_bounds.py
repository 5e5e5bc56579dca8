import jax.numpy as jnp
import pytest
from flax import nnx

import mtt
from mtt.theory import check_bounds, fixed_width


def around(layer):
    """A model from ℝ² to ℝ², so the bounds are d_tok ≤ 8 and H ≤ 2."""
    width = layer.token_dim
    return mtt.Chain(mtt.MLP(2, width, rngs=nnx.Rngs(0)), layer, mtt.Pointwise(lambda x: x[:2]))


@pytest.mark.parametrize(
    ("sizes", "fault"),
    [
        ((8, 2, 1, 1), None),
        ((9, 2, 1, 1), "d_tok = 9 > 8"),
        ((8, 3, 1, 1), "H = 3 > 2"),
        ((8, 2, 2, 1), "k = 2 > 1"),
        ((8, 2, 1, 2), "d_head = 2 > 1"),
    ],
)
def test_each_bound_is_sharp_and_names_its_layer(sizes, fault):
    verdict = check_bounds(around(mtt.Attention(*sizes, rngs=nnx.Rngs(0))))
    assert bool(verdict) == (fault is None)
    assert verdict.violations == ({"model.layers[1]": fault} if fault else {})


class Centre(mtt.InContextMap):
    def condition(self, mu, key=None):
        return (lambda x, times=None: x - mu.mean()), mu.with_points(mu.points - mu.mean())


def test_other_ways_to_read_the_context_do_not_pass():
    small = {"width": 2, "depth": 1, "rngs": nnx.Rngs(0)}
    assert check_bounds(mtt.Transformer(2, 2, heads=2, causal=True, **small))
    assert check_bounds(mtt.ContextFree(2, 2, **small))
    standardised = mtt.Readout(mtt.Transformer(2, 2, heads=2, standardize=True, **small))
    assert "standardize" in check_bounds(standardised).violations["model.body"]
    assert list(check_bounds(mtt.DeepSets(2, 2, **small)).violations) == [
        "model.blocks.layers[0].mixer"
    ]
    assert "Centre is neither" in str(check_bounds(Centre(), in_dim=3))


def test_every_part_of_a_block_is_checked():
    block = mtt.Block(None, Centre(), None, cross=mtt.Attention(2, 1, 2, 1, rngs=nnx.Rngs(0)))
    assert list(check_bounds(block, in_dim=2).violations) == ["model.cross", "model.mlp"]


def test_the_trainable_model_has_just_the_theorems_width():
    model = fixed_width(3, 2, depth=3, hidden=5, rngs=nnx.Rngs(0))
    layers = [layer for layer in model.layers if isinstance(layer, mtt.Attention)]
    assert [(x.token_dim, x.heads, x.key_dim, x.value_dim) for x in layers] == [(9, 2, 1, 1)] * 3
    verdict = check_bounds(model)
    assert (bool(verdict), verdict.in_dim, verdict.out_dim) == (True, 3, 2)


@pytest.mark.slow
def test_the_trainable_model_learns_what_needs_the_context():
    task = mtt.Task(mtt.tasks.UniformBoxes(1, atoms=4, queries=8), lambda mu, x: x * mu.mean())
    model = fixed_width(1, 1, depth=1, hidden=16, rngs=nnx.Rngs(0))
    model = mtt.fit(model, task, 400, learning_rate=2e-2, progress=False).model
    for y in (-0.5, 0.5):
        assert model(mtt.Measure([[y]]), [0.6]).item() == pytest.approx(0.6 * y, abs=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_bounds(jnp.sin), "must be an in-context map"),
        (lambda: check_bounds(Centre()), "Pass in_dim="),
        (lambda: check_bounds(mtt.Attention(2, rngs=nnx.Rngs(0)), 3), "points of dimension 2"),
        (lambda: fixed_width(1, 1, depth=0, rngs=nnx.Rngs(0)), "depth must be a whole number"),
        (lambda: mtt.MLP(1, 2, skip=True, rngs=nnx.Rngs(0)), "must be equal, got 1 and 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
