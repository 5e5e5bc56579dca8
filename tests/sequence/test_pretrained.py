"""Two real models against the values that `record_references.py` took from transformers."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from helpers import pretrained
from scipy.special import logsumexp
from sequence_models import REFERENCES

from mtt import sequence

pytestmark = pytest.mark.slow

GPT2, BERT = (dict(np.load(REFERENCES / f"{name}.npz")) for name in ("distilgpt2", "minilm"))
close = functools.partial(np.testing.assert_allclose, rtol=0)


@pytest.fixture(scope="module")
def lm():
    return pretrained("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def encoder():
    return pretrained("sentence-transformers/all-MiniLM-L6-v2")


def test_distilgpt2s_logits(lm):
    for i, text in enumerate(GPT2["texts"]):
        assert lm.tokenizer.encode(text).tolist() == GPT2[f"ids_{i}"].tolist()
        logits = np.asarray(lm.logits(text))
        close(logits[:, GPT2["columns"]], GPT2[f"logits_{i}"], atol=5e-3)
        close(logsumexp(logits, -1), GPT2[f"log_sums_{i}"], atol=5e-3)


def test_distilgpt2s_greedy_text(lm):
    prompts = [*GPT2["texts"], GPT2["ids_0"]]
    *texts, ids = lm.generate(prompts, steps=40)
    assert texts == [GPT2[f"new_text_{i}"] for i in range(3)]
    assert ids.tolist() == GPT2["new_ids_0"].tolist()


def test_distilgpt2s_weights_attention_and_influence(lm):
    ids, weights = GPT2["ids_0"], GPT2["weights"]
    close(lm.logits(ids, weights)[:, GPT2["columns"]], GPT2["weighted_logits"], atol=5e-3)
    found = sequence.attention(lm, ids, layer=4, head=7, weights=weights)
    close(found.weights, GPT2["attention_4_7"], atol=1e-4)
    close(sequence.influence(lm, ids, weights=weights), GPT2["influence"], atol=1e-4)


def test_minilms_hidden_states(encoder):
    batch = np.asarray(encoder.encode(BERT["texts"]))
    for i, states in enumerate(batch):
        close(states[: len(BERT[f"ids_{i}"])], BERT[f"states_{i}"], atol=1e-4)
    long = " ".join(list(BERT["texts"]) * 5)
    assert len(BERT["long_ids"]) > 128  # where its tokenizer would cut
    close(encoder.pool(long), BERT["long_mean"], atol=1e-4)


def test_in_minilm_a_weight_repeats_or_masks_a_token(encoder):
    ids = BERT["ids_1"]
    places = np.arange(len(ids))
    close(encoder.encode(ids, 1 + (places == 3)), BERT["third_twice"], atol=1e-4)
    close(encoder.encode(ids, places != 3), BERT["third_masked"], atol=1e-4)
    pair = sequence.tokens(ids, segments=(places > 5).astype(int))
    close(encoder.encode(pair), BERT["two_segments"], atol=1e-4)


def test_neither_torch_nor_transformers_is_needed():
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None); import mtt;"
        f"print(mtt.sequence.from_pretrained({str(REFERENCES / 'gpt2')!r}).logits('abc').shape)"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout.strip() == "(3, 27)", run.stderr
