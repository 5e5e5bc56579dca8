"""The encoder, the decoder and the encoder-decoder: flax's values, and the laws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close
from sequence_models import V, build, flax_attention, in_flax

import mtt

IDS, OTHER = np.array([3, 1, 4, 1, 5, 9, 2]), np.array([0, 7, 10, 8])
KEY = jax.random.key(0)


def outputs(model, *arguments, **options):
    return (model.encode if hasattr(model, "encode") else model.logits)(*arguments, **options)


@pytest.mark.parametrize("name", ["encoder", "norm last", "decoder"])
def test_uniform_weights_give_flaxs_transformer(name):
    assert_close(outputs(build(name), IDS), in_flax(build(name), IDS)[0])


def test_the_encoder_decoder_equals_flaxs_through_every_kernel(kernel):
    model = build("both")
    assert_close(model.with_kernel(kernel).logits(IDS, OTHER), in_flax(model, IDS, OTHER)[0])


@pytest.mark.parametrize(("width", "m"), [(8, 5), (288, 5), (288, 80)])
def test_attention_with_biases_equals_flaxs_on_each_way_to_multiply(width, m):
    layer = mtt.Attention(width, 2, skip=False, bias=True, rngs=nnx.Rngs(0))
    layer = jax.tree.map(lambda a, b: a + (b - a) / 10, layer, randomised(layer))
    x, context = np.split(np.random.default_rng(0).normal(size=(m + 6, width)).astype("f"), [m])
    expected = jax.jit(flax_attention, static_argnums=3)(layer, x, context, False)
    assert_close(jax.jit(lambda f: f(mtt.Measure(context), x))(layer), expected)


@pytest.mark.slow
@pytest.mark.parametrize("future", [7.0, np.nan, np.inf])
def test_no_future_atom_reaches_an_earlier_output(kernel_or_default, future):
    """Irregular times, out of order and with a tie."""
    model = build("series").with_kernel(kernel_or_default)
    x = np.random.default_rng(0).normal(size=(7, 2)).astype("f")
    times = np.array([0.1, 3.5, 0.7, 0.7, 9, 2.25, 0.75], "f")
    later = times > 0.7
    push = jax.jit(lambda model, x: model.push(mtt.Measure(x, times=times)).points)
    y, other = push(model, x), push(model, np.where(later[:, None], np.float32(future), x))
    np.testing.assert_array_equal(other[~later], y[~later])
    assert not np.isclose(other[later], y[later]).all(1).any()


def test_no_future_token_reaches_earlier_logits_even_if_its_embedding_is_nan(kernel):
    for name, table, sources in (("decoder", "embedding", []), ("both", "target", [IDS])):
        model = build(name).with_kernel(kernel)
        expected = model.logits(*sources, OTHER)
        poisoned = getattr(model, table).table
        poisoned[...] = poisoned[...].at[OTHER[2]].set(jnp.nan)
        logits = model.logits(*sources, OTHER)
        np.testing.assert_array_equal(logits[:2], expected[:2])
        assert np.isnan(logits[2:]).all()


@pytest.mark.parametrize("name", ["norm last", "decoder"])
def test_a_weight_repeats_or_masks_a_token(name):
    model, places = build(name), np.arange(7)
    twice, without = np.r_[places, 2], places != 2
    repeated = outputs(model, IDS[twice], times=twice)[:7]
    assert_close(outputs(model, IDS, 1 + (places == 2)), repeated)
    left_out = outputs(model, IDS[without], times=places[without])
    assert_close(outputs(model, IDS, without)[without], left_out)
    assert np.abs(repeated - outputs(model, IDS)).max() > 1e-2


@pytest.mark.parametrize("name", ["encoder", "norm last", "decoder"])
def test_padding_at_either_end_takes_up_no_position(name):
    model, weights = build(name), np.array([1, 2, 0, 1])
    expected = outputs(model, OTHER, weights, times=np.arange(4))
    gaps = [(3, 0), (1, 2)]
    ids = np.array([np.pad(OTHER, gap, constant_values=-100) for gap in gaps])
    masks = np.array([np.pad(weights, gap) for gap in gaps])
    for found in (outputs(model, ids, masks), outputs(model, mtt.sequence.tokens(ids, masks))):
        assert_close(found[0, 3:], expected)
        assert_close(found[1, 1:5], expected)


def test_padding_takes_up_no_position_in_a_series_a_source_or_under_jit():
    mask, x = np.array([0, 0, 1, 1, 1, 1]), np.arange(12.0).reshape(6, 2) / 10
    assert_close(build("series").encode(x, mask)[2:], build("series").encode(x[2:]))
    model, ids = build("both"), np.pad(OTHER, (2, 0))
    padded = mtt.sequence.tokens(ids, mask)
    assert_close(model.logits(padded, IDS), model.logits(OTHER, IDS))
    times = jax.jit(lambda mask: mtt.sequence.tokens(ids, mask).times)(mask)
    assert times.tolist() == [0, 0, 0, 1, 2, 3]


def test_sequences_of_different_lengths_batch_together():
    model = build("encoder")
    rows, pooled = model.encode([OTHER, IDS]), model.pool([OTHER, IDS])
    for i, ids in enumerate([OTHER, IDS]):
        expected = in_flax(model, ids)[0]
        assert_close(rows[i, : len(ids)], expected)
        assert_close(rows[i, -1], expected[-1])
        assert_close(model.encode([OTHER, IDS], [np.ones(4), np.ones(7)])[i], rows[i])
        assert_close(pooled[i], expected.mean(0))
    both = build("both")
    batch = both.logits([OTHER, IDS], [IDS, OTHER])
    assert_close(batch[1, :4], in_flax(both, IDS, OTHER)[0])
    assert_close(batch[0], both.logits(OTHER, IDS))


@jax.jit
def with_dropout(model, ids, weights, times, key):
    mu = mtt.Measure(ids[:, None], weights, times=times)
    f, nu = model.condition(mu, key)
    return f(IDS[:, None], np.arange(7)), nu.points


@pytest.mark.slow
@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_with_dropout_a_model_is_still_a_function_of_the_measure(name):
    model, places = build(name), np.arange(7)

    def run(order, weights, key=KEY, junk=None):
        ids, times = IDS[order].astype("f"), order.astype("f")
        if junk is not None:
            ids[-1] = times[-1] = junk
        return with_dropout(model, ids, np.float32(weights), times, key)

    y, atoms = run(np.r_[places, 0], np.r_[np.ones(7), 0])
    assert_close(atoms[:7], y)
    assert_close(run(np.r_[places[::-1], 6], [0.25, *[1] * 6, 0.75])[0], y)
    for junk in (np.nan, -np.inf, 1e5, -3.5):
        assert_close(run(np.r_[places, 0], np.r_[np.ones(7), 0], junk=junk)[0], y)
    assert np.abs(run(np.r_[places, 0], np.r_[np.ones(7), 0], jax.random.key(1))[0] - y).max() > 0.1
    assert np.abs(outputs(model, IDS) - y).max() > 0.1


def test_junk_in_a_dead_atom_changes_no_gradient():
    @jax.jit
    def gradient(model, ids, times):
        mu = mtt.Measure(ids[:, None], [1, 2, 0], times=times)
        return jax.grad(lambda model: model.push(mu).mean().sum())(model)

    expected = gradient(build("encoder"), np.float32([1, 2, 3]), np.float32([0, 1, 2]))
    for junk in (np.nan, V):
        found = gradient(build("encoder"), np.float32([1, 2, junk]), np.float32([0, 1, junk]))
        jax.tree.map(assert_close, found, expected)


def test_dropout_drops_its_rate_independently_for_each_time():
    mu = mtt.Measure(np.ones((200, 100)), times=np.arange(200))
    f, nu = mtt.Dropout(0.2).condition(mu, KEY)
    y = np.asarray(nu.points)
    assert set(np.unique(y)) == {0, 1.25}
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert ((y[1:] == 0) & (y[:-1] == 0)).mean() == pytest.approx(0.04, abs=0.005)
    np.testing.assert_array_equal(f(np.ones((2, 100)), [-0.0, 3.0]), y[[0, 3]])
    np.testing.assert_array_equal(mtt.Dropout(0.2).push(mu).points, 1)
    stamps = f(np.ones((2, 100)), [2**30, 2**30 + 1])
    assert (stamps[0] != stamps[1]).any()


@pytest.mark.slow
def test_other_precisions(float64):
    model, expected = build("decoder"), in_flax(build("decoder"), IDS)[0]
    for dtype, tolerance in ((jnp.float64, 2e-5), (jnp.bfloat16, 0.05)):
        cast = jax.tree.map(lambda x, dtype=dtype: x.astype(dtype), model)
        assert cast.logits(IDS).dtype == dtype
        assert_close(cast.logits(IDS), expected, tolerance)
        assert cast.generate(IDS, 2)[0] == expected[-1].argmax()
