"""Sequence models through `fit`, `evaluate`, `save` and `load`."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from oracles import assert_close
from scipy.special import log_softmax
from sequence_models import REFERENCES, V, build, embedding, in_flax

import mtt
from mtt import sequence
from mtt.tasks import teacher_forcing

SAVED = REFERENCES.parents[1] / "saving" / "saved"
IDS, OTHER = [3, 1, 4, 1, 5, 9, 2], [0, 7, 10, 8]


def small(kind, *arguments, **options):
    return kind(*arguments, depth=1, heads=2, rngs=nnx.Rngs(0), **options)


def cross_entropy(logits, following):
    return -log_softmax(np.float64(logits), -1)[np.arange(len(following)), following].mean()


def test_teacher_forcing_scores_each_next_token_and_no_padding():
    model = build("decoder")
    data = teacher_forcing(model, [[1] * 12, [*IDS, 6], [*OTHER, 6]], holdout=[1, 2])
    losses = [cross_entropy(in_flax(model, ids)[0], [*ids[1:], 6]) for ids in (IDS, OTHER)]
    assert_close(mtt.evaluate(model, data)["cross_entropy"], np.mean(losses))


def test_an_encoder_decoder_is_fed_its_start_and_asked_for_its_stop():
    model = nnx.clone(build("both"))
    model.stop = 6
    data = teacher_forcing(model, [[1] * 9, OTHER[1:]], sources=[[2] * 9, IDS], holdout=[1])
    expected = cross_entropy(in_flax(model, IDS, OTHER)[0], [*OTHER[1:], 6])
    assert_close(mtt.evaluate(model, data)["cross_entropy"], expected)


def test_sources_of_features_and_fed_tokens_differ_in_dimension():
    model = small(sequence.EncoderDecoder, embedding(16, features=3), embedding(16), start=3)
    sources = [np.eye(3), np.ones((2, 3))]
    data = teacher_forcing(model, [[0, 1, 2], [2, 1]], sources=sources, holdout=[1])
    expected = cross_entropy(model.logits(sources[1], [3, 2]), [2, 1])
    assert_close(mtt.evaluate(model, data)["cross_entropy"], expected)


@pytest.mark.slow
def test_a_decoder_learns_to_count():
    model = small(sequence.Decoder, embedding(), tied=True, dropout=0.1, stop=V - 1)
    data = teacher_forcing(model, [np.arange(first, V) for first in range(V - 1)], holdout=0)
    result = mtt.fit(model, data, 150, learning_rate=0.02, progress=False)
    assert result.history["loss"][0] == pytest.approx(np.log(V), abs=0.3)
    assert result.model.generate([4, 5], 20).tolist() == [6, 7, 8, 9]


@pytest.mark.slow
def test_an_encoder_decoder_learns_to_spell_out_features():
    source = embedding(16, features=3)
    model = small(sequence.EncoderDecoder, source, embedding(16), start=3, stop=4)
    words = [[0], [1], [2], [0, 1], [1, 2], [2, 0], [2, 2, 1]]
    sources = [np.eye(3)[word] for word in words]
    data = teacher_forcing(model, words, sources=sources, holdout=0)
    model = mtt.fit(model, data, 200, learning_rate=0.01, progress=False).model
    assert [ids.tolist() for ids in model.generate(sources, 5)] == words


@pytest.mark.slow
def test_a_pooled_encoder_learns_where_in_an_image_a_spot_is():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=100)
    images = np.kron(np.eye(4)[labels].reshape(-1, 2, 2), np.ones((2, 2)))
    images += 0.1 * rng.normal(size=images.shape)
    data = mtt.Dataset([sequence.patches(image, 2) for image in images], labels)
    model = mtt.Readout(small(sequence.Encoder, embedding(16, features=4, axes=2), 4))
    model = mtt.fit(model, data, 300, learning_rate=0.01, progress=False).model
    assert mtt.evaluate(model, data)["accuracy"] == pytest.approx(1)


@pytest.mark.slow
def test_fit_and_evaluate_name_an_id_that_only_shows_under_jit():
    model = small(sequence.Encoder, embedding(), 1)
    measures = [sequence.tokens([1, 2])] * 19 + [sequence.tokens([1, V])]
    data = mtt.Dataset(measures, [np.zeros((2, 1))] * 20, holdout=0)
    with pytest.warns(RuntimeWarning, match="refuses an example at step .* id 11 at index"):
        assert len(mtt.fit(model, data, 200, batch_size=1, progress=False).history["loss"])
    task = mtt.Task(
        lambda key: sequence.tokens(jax.random.randint(key, (2,), V, 99)), lambda mu, x: x
    )
    with pytest.raises(ValueError, match=r"refuses an example.*outside the vocabulary"):
        mtt.fit(model, task, 5, batch_size=1, progress=False)
    with pytest.raises(ValueError, match=r"refuses example 0.*outside the vocabulary"):
        mtt.evaluate(model, task, count=2)


@pytest.mark.parametrize(
    ("name", "sequences", "options", "message"),
    [
        ("decoder", [[1, 2], [1, V]], {}, "Sequence 1: The id 11"),
        ("decoder", [[1, 2], [1]], {}, "Sequence 1: It is too short"),
        ("decoder", [[1] * 50], {}, "longer than the learned table"),
        ("decoder", [1, 2, 3], {}, "a list of sequences"),
        ("both", [[1]], {}, "needs sources="),
        ("both", [[1]], {"sources": [[1], [2]]}, "need a list of 1 sources"),
        ("encoder", [[1, 2]], {}, "must be a Decoder or"),
    ],
)
def test_bad_data_is_refused(name, sequences, options, message):
    with pytest.raises(ValueError, match=message):
        teacher_forcing(build(name), sequences, **options)


def test_a_shared_embedding_is_stored_once():
    table = embedding()
    model = small(sequence.EncoderDecoder, table, table, start=0)
    assert sum(x is table.table[...] for x in jax.tree.leaves(model)) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: build("both"),
        lambda: sequence.from_pretrained(REFERENCES / "gpt2"),
        lambda: mtt.Readout(mtt.Dropout(0.5) @ sequence.from_pretrained(REFERENCES / "bert")),
    ],
)
def test_a_model_comes_back_whole_with_its_tokenizer(make, tmp_path):
    model = make()
    mtt.save(model.with_kernel(mtt.kernels.Dense()), tmp_path)
    chex.assert_trees_all_equal_structs(mtt.load(tmp_path), model)
    chex.assert_trees_all_equal(mtt.load(tmp_path), model, strict=True)


def test_the_sequence_parts_of_format_1_still_open_and_compute_the_same():
    expected = np.load(REFERENCES / "tiny.npz")
    head = mtt.load(SAVED / "format-1-sequence")
    lm, (bert, dropout, image) = head.then, head.body.layers
    assert_close(lm.logits(lm.tokenizer.decode(expected["ids"])), expected["gpt2"])
    assert_close(bert.encode(expected["ids"]), expected["bert"])
    assert (dropout.rate, image.embedding.axes, image.causal, image.out_dim) == (0.5, 2, True, 1)
    both = mtt.load(SAVED / "format-1-translation")
    assert_close(both.logits(IDS, OTHER), np.load(SAVED / "format-1-translation" / "logits.npy"))
