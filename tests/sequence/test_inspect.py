"""Attention as a measure, influence, and their pictures."""

import jax
import numpy as np
import pytest
from flax import nnx
from oracles import assert_close
from scipy.special import log_softmax, softmax
from sequence_models import build, in_flax

import mtt
from mtt import sequence

IDS, OTHER = np.array([3, 1, 4, 1, 5, 9, 2]), np.array([0, 7, 10, 8])


def test_attention_equals_flaxs_weights():
    model = build("decoder")
    expected = in_flax(model, IDS)[1]
    found = sequence.attention(model, IDS, layer=0, head=1)
    assert_close(found.weights, expected[0][1])
    assert_close(found[4].points[:, 0], IDS)
    assert_close(sequence.attention(model, IDS).weights, expected[1].mean(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "index", "atoms"), [("encoder", 1, IDS), ("decoder", 4, OTHER), (None, 5, IDS)]
)
def test_each_attention_of_an_encoder_decoder(part, index, atoms):
    model = build("both")
    found = sequence.attention(model, IDS, OTHER, layer=1, head=0, part=part)
    assert_close(found.weights, in_flax(model, IDS, OTHER)[1][index][0])
    assert_close(found[0].points[:, 0], atoms)


def test_attention_of_any_map_on_a_weighted_measure():
    gamma = mtt.Attention(2, 2, causal=True, rngs=nnx.Rngs(0))
    y, w = np.random.default_rng(0).normal(size=(4, 2)), np.array([0, 1, 2, 5])
    found = sequence.attention(gamma @ gamma, mtt.Measure(y, w, times=range(4)), layer=0, head=1)
    tilted = np.tril(w * softmax(y @ gamma.Q[1].T @ gamma.K[1] @ y.T))[1:]
    assert_close(found.weights, np.vstack([np.zeros(4), tilted / tilted.sum(1, keepdims=True)]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["encoder", "decoder", "both"])
def test_influence_is_the_derivative_in_the_weights(name, float64):
    model = jax.tree.map(np.float64, build(name))
    weights, options = np.array([1, 2, 0, 1, 0.5, 3, 1]), {}
    if name == "encoder":
        options = {"score": lambda nu: nu.mean()[1]}
    elif name == "both":
        options = {"target": OTHER}

    def score(w):
        if name == "encoder":
            return model.pool(IDS, w)[1]
        logits = model.logits(sequence.tokens(IDS, w), *options.values())
        return log_softmax(logits[-1]).max()

    # A one-sided difference of second order, because one token is dead.
    steps = 1e-6 * np.eye(7)
    expected = [
        (4 * score(weights + h) - score(weights + 2 * h) - 3 * score(weights)) / 2e-6 for h in steps
    ]
    found = sequence.influence(model, IDS, weights=weights, **options)
    assert_close(found, expected, 1e-6)
    assert abs(found[2]) > 1e-4
    assert abs(found @ weights) < 1e-12


def test_the_influence_of_masked_first_tokens_is_the_limit_from_above():
    model, weights = build("decoder"), np.array([0, 0, 1, 1, 1, 1, 1.0])

    def influence(weights):
        return sequence.influence(model, IDS, weights=weights, times=np.arange(7))

    slight = [influence(weights + 1e-7 * np.eye(7)[j])[j] for j in (0, 1)]
    assert_close(influence(weights)[:2], slight)


def test_padding_changes_no_influence():
    model, gaps = build("decoder"), (2, 3)
    found = sequence.influence(model, np.pad(IDS[:2], gaps), weights=np.pad([1, 2], gaps))
    assert_close(found[2:4], sequence.influence(model, IDS[:2], weights=[1, 2]))
    assert np.isfinite(found).all()


def test_a_score_is_read_afresh_on_each_call():
    def score(nu):
        return factor * nu.points[-1, 0]

    factor = 1
    once = sequence.influence(build("decoder"), IDS, score=score)
    factor = -2
    assert_close(sequence.influence(build("decoder"), IDS, score=score), -2 * once)
    assert np.abs(once).max() > 0.01


def test_a_picture_of_cross_attention_does_not_name_its_queries_after_the_source():
    cross = sequence.attention(build("both"), IDS[:4], OTHER)
    assert "a" not in [
        x.get_text() for x in mtt.plot.attention(cross, [*"abcd"]).axes[0].get_yticklabels()
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: sequence.attention(m, IDS, layer=2), "no attention layer 2: the model has 2"),
        (lambda m: sequence.attention(m, IDS, head=-3), "no head -3: the model has 2"),
        (lambda m: sequence.attention(m, IDS, part="cross"), "part is for an EncoderDecoder"),
        (lambda m: sequence.attention(m, [IDS, IDS]), "must be one measure"),
        (lambda m: sequence.attention(build("both"), IDS), "needs a target"),
        (lambda m: sequence.influence(m, IDS), "Pass score="),
        (lambda m: sequence.influence(m, IDS, score=lambda nu: nu.points), "one number"),
        (
            lambda m: mtt.plot.attention(sequence.tokens(IDS), "out.png"),
            "list each of the 7 tokens",
        ),
        (lambda m: mtt.plot.overlay(sequence.patches(np.eye(4), 2), np.eye(8)), "does not hold"),
        (lambda m: mtt.plot.overlay(sequence.tokens(IDS), np.eye(4)), "does not hold the patches"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(build("encoder"))


def test_the_heat_map_and_the_bars_show_the_values_with_their_labels(tmp_path):
    weights, labels = [[1, 0, 0], [0.25, 0.25, 0.5]], [" $a^$", "\n", 7]
    ax = mtt.plot.attention(
        sequence.tokens([[1, 2, 3]] * 2, weights), labels, tmp_path / "a.png"
    ).axes[0]
    assert_close(ax.images[0].get_array(), weights)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["$a^$", r"\n", "7"]
    (ax,) = mtt.plot.influence([1, -3, 2], labels, tmp_path / "b.png").axes
    assert [bar.get_height() for bar in ax.patches] == [1, -3, 2]


@pytest.mark.parametrize("shape", [(4, 6), (4, 6, 1), (4, 6, 3)])
def test_the_overlay_puts_each_weight_on_its_patch(shape):
    image = np.random.default_rng(0).random(shape)
    mu = mtt.Measure(sequence.patches(image, 2).points[::-1], np.arange(6)[::-1])
    picture, heat = mtt.plot.overlay(mu, image).axes[1].images
    assert_close(heat.get_array(), np.arange(6).reshape(2, 3) / 15)
    assert list(heat.get_extent()) == list(picture.get_extent())
