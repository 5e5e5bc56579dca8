"""`from_pretrained` on tiny folders that transformers wrote, and on damaged copies of them."""

import json
import shutil
import sys

import huggingface_hub
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import assert_close
from safetensors.numpy import load_file, save_file
from sequence_models import REFERENCES

import mtt
from mtt.sequence import _tokenizer, from_pretrained

EXPECTED = dict(np.load(REFERENCES / "tiny.npz"))
IDS = EXPECTED.pop("ids")


def outputs(model):
    return model.logits(IDS) if isinstance(model, mtt.sequence.Decoder) else model.encode(IDS)


@pytest.fixture
def copy(tmp_path):
    def copy(name, tensors=None, **config):
        folder = shutil.copytree(REFERENCES / name, tmp_path / name)
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
        if tensors:
            save_file(
                tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors"
            )
        return folder

    return copy


@pytest.mark.parametrize("name", EXPECTED)
def test_each_family_matches_transformers(name):
    assert_close(outputs(from_pretrained(REFERENCES / name)), EXPECTED[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pad"), [("roberta", 1), ("xlm-roberta", 1), ("bert", 0), ("distilbert", 0)]
)
def test_the_padding_id_is_passed_over(name, pad):
    model = from_pretrained(REFERENCES / name)
    ids = np.array([np.insert(IDS, places, pad) for places in ([8, 8, 8], [0, 0, 4])])
    live = ids != pad
    for rows, mask in zip(model.encode(ids), live, strict=True):
        assert_close(rows[mask], EXPECTED[name])
    assert_close(model.pool(ids)[1], EXPECTED[name].mean(0))


@pytest.mark.slow
def test_the_padding_id_never_has_weight():
    model, ids = from_pretrained(REFERENCES / "roberta"), np.r_[1, IDS, 1]
    assert_close(model.encode(ids, np.ones(10))[1:-1], EXPECTED["roberta"])
    assert_close(jax.jit(model.encode)(ids)[1:-1], EXPECTED["roberta"])
    padded, plain = (
        mtt.sequence.influence(model, given, score=lambda nu: nu.mean()[0]) for given in (ids, IDS)
    )
    assert_close(padded[1:-1], plain)

    mu = mtt.sequence.tokens(ids[1:])
    with pytest.raises(ValueError, match=r"padding id 1 at index \[8\] has weight"):
        model.encode(mu)
    assert np.isnan(jax.jit(model.push)(mu).points).all()
    with pytest.raises(ValueError, match="holds only the padding id 1"):
        model.encode([[5], [1, 1]])


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_older_names_of_tensors(name, copy):
    def older(tensors):
        renamed = {
            key.removeprefix("transformer.")
            .removeprefix("bert.")
            .replace("LayerNorm.weight", "LayerNorm.gamma")
            .replace("LayerNorm.bias", "LayerNorm.beta"): value
            for key, value in tensors.items()
        }
        return renamed | {"h.0.attn.bias": np.ones(1), "embeddings.position_ids": np.arange(3)}

    assert_close(outputs(from_pretrained(str(copy(name, older)))), EXPECTED[name])


@pytest.mark.slow
def test_a_column_of_texts_is_a_batch():
    lm, texts = from_pretrained(REFERENCES / "gpt2"), ["badge", "cab"]
    for column in (pl.Series(texts), pd.Series(texts, index=[5, 3])):
        assert_close(lm.logits(column), lm.logits(texts), 0)
        assert lm.generate(column, 2) == lm.generate(texts, 2)


def test_text_goes_in_and_comes_out_and_is_never_cut():
    lm = from_pretrained(REFERENCES / "gpt2")
    assert lm.tokenizer.encode("badge").tolist() == [2, 1, 4, 7, 5]
    assert lm.tokenizer.pieces([2, 0]) == ["b", "<end>"]
    ids, text = lm.generate([[2, 1, 4, 7, 5], "badge"], 6, stop=())
    assert text == "".join(chr(96 + i) for i in ids if i) != ""
    with pytest.raises(ValueError, match="The prompt is empty"):
        lm.generate("", 3)
    with pytest.raises(ValueError, match="outside the tokenizer's vocabulary"):
        lm.tokenizer.decode([27])


def test_new_text_keeps_its_leading_space_and_passes_over_ids_without_text():
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    model = {"type": "WordLevel", "vocab": {"▁a": 0, "▁b": 1}, "unk_token": "▁a"}
    definition = json.loads((REFERENCES / "gpt2" / "tokenizer.json").read_text())
    definition |= {"added_tokens": [], "model": model, "pre_tokenizer": spaces, "decoder": spaces}
    tokenizer = mtt.sequence.Tokenizer(json.dumps(definition))
    assert tokenizer._continuation(tokenizer.encode("a b"), np.array([1, 7, 0])) == " b a"


def test_a_text_to_stop_at():
    lm = from_pretrained(REFERENCES / "gpt2", dropout=0)
    whole = lm.generate("badge", 12, key=0, stop=())
    assert lm.generate("badge", 12, key=0, stop=whole[-1]) == whole[: whole.index(whole[-1])]
    assert lm.dropout == 0
    with pytest.raises(ValueError, match="must be one token"):
        lm.generate("badge", 12, stop="ab")


def test_a_head_of_its_own_is_not_dropped(copy):
    with pytest.raises(ValueError, match=r"lm_head\.weight differs from wte"):
        from_pretrained(copy("gpt2-odd", tie_word_embeddings=True))


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("gpt2", {"model_type": "llama"}, "does not implement model_type='llama'"),
        ("gpt2", {"architectures": ["GPT2DoubleHeadsModel"]}, "GPT2DoubleHeadsModel"),
        ("gpt2", {"activation_function": "mish"}, "activation_function='mish'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("gpt2", {"rope_theta": 1e4}, r"rope_theta=10000.0.*ignore=\['rope_theta'\]"),
        ("gpt2", {"n_head": 4}, "n_head=4 must divide n_embd=6"),
        ("gpt2", {"n_layer": "2"}, "n_layer must be a whole number"),
        ("gpt2", {"n_layer": 3}, "lack h.2.attn.c_attn.weight"),
        ("gpt2", {"n_layer": 1}, "hold h.1.attn.c_attn.bias, which has no place"),
        ("gpt2", {"vocab_size": 30}, r"shape \(30, 6\) at wte.weight"),
        ("gpt2", {"tie_word_embeddings": False}, "lack lm_head.weight"),
        ("bert", {"position_embedding_type": "relative_key"}, "'relative_key', only 'absolute'"),
        ("bert", {"is_decoder": True}, "is_decoder=True"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, r'ignore=\["architectures"\]'),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, config, message, copy):
    with pytest.raises(ValueError, match=message):
        from_pretrained(copy(name, **config))


def test_keys_can_be_ignored(copy):
    folder = copy("bert", architectures=["BertForTokenClassification"], note="mine")
    model = from_pretrained(folder, ignore=["architectures", "note"])
    assert_close(outputs(model), EXPECTED["bert"])


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(name, copy):
    folder = copy("gpt2")
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        from_pretrained(folder)
    (folder / name).unlink()
    with pytest.raises((FileNotFoundError, ValueError), match=name):
        from_pretrained(folder).logits("a")


def test_a_nan_in_the_file_is_named(copy):
    folder = copy("gpt2", lambda tensors: tensors | {"transformer.ln_f.bias": np.full(6, np.nan)})
    with pytest.raises(ValueError, match=r"ln_f\.bias must be finite"):
        from_pretrained(folder)


def test_a_failed_download_says_so(monkeypatch, tmp_path):
    def fail(*arguments, **options):
        raise OSError("the network is down")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(ConnectionError, match=r"download of config.json from a/b failed.*is down"):
        from_pretrained("a/b")
    with pytest.raises(FileNotFoundError, match="neither a folder nor a name"):
        from_pretrained(tmp_path / "absent")


@pytest.mark.parametrize("package", ["huggingface_hub", "safetensors", "tokenizers"])
def test_a_missing_extra_names_the_install_command(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    _tokenizer._compiled.cache_clear()
    name = "a/b" if package == "huggingface_hub" else REFERENCES / "gpt2"
    with pytest.raises(ImportError, match=rf"{package}.*pip install 'mtt\[pretrained\]'"):
        from_pretrained(name).logits("a")
