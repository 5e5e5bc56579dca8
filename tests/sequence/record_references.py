"""Writes the folder `references`: what the transformers package computes, for the tests to match.

It holds outputs of two real models, and tiny random models with their outputs. The script needs
the extra `bench`, and uses nothing of mtt.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers as hf

FOLDER = Path(__file__).parent / "references"
TEXTS = [
    "The Eiffel Tower stands in the city of Paris, and the Colosseum stands in the city of",
    'A naïve café owner wrote:\n\n"Measures move under maps',
    "Hello",
]
IDS = [5, 3, 17, 3, 9, 22, 4, 11]


def array(tensor):
    return tensor.detach().numpy()


def weighted(model, ids, weights, causal):
    """A weight is an additive mask of its logarithm."""
    n = len(weights)
    hidden = torch.ones(n, n).triu(1).bool() & causal
    mask = weights.log().expand(n, n).masked_fill(hidden, -torch.inf)
    return model(ids, attention_mask=mask[None, None], output_attentions=True)


def greedy(model, ids, steps):
    settings = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
    return model.generate(ids, max_new_tokens=steps, **settings)[0, ids.shape[1] :]


def gpt2(name="distilbert/distilgpt2"):
    model = hf.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager").eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    record = {"texts": TEXTS, "columns": np.arange(0, model.config.vocab_size, 97)}
    for i, text in enumerate(TEXTS):
        ids = tokenizer(text, return_tensors="pt").input_ids
        logits, new = model(ids).logits[0], greedy(model, ids, 40)
        # Whole rows would take megabytes. Every logit still counts in its row's log-sum.
        record[f"logits_{i}"] = array(logits[:, record["columns"]])
        record[f"log_sums_{i}"] = array(logits.logsumexp(-1))
        record[f"ids_{i}"], record[f"new_ids_{i}"] = array(ids[0]), array(new)
        record[f"new_text_{i}"] = tokenizer.decode(new, skip_special_tokens=True)

    ids = tokenizer(TEXTS[0], return_tensors="pt").input_ids
    weights = torch.linspace(0.5, 3, ids.shape[1]).double().requires_grad_()
    out = weighted(model.double(), ids, weights, causal=True)
    out.logits[0, -1].log_softmax(-1).max().backward()
    record |= {"weights": array(weights), "influence": array(weights.grad)}
    record["weighted_logits"] = array(out.logits[0][:, record["columns"]].float())
    record["attention_4_7"] = array(out.attentions[4][0, 7])
    np.savez_compressed(FOLDER / "distilgpt2.npz", **record)


def minilm(name="sentence-transformers/all-MiniLM-L6-v2"):
    model = hf.AutoModel.from_pretrained(name, attn_implementation="eager").eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def states(ids, **inputs):
        tensors = {key: torch.tensor(value)[None] for key, value in inputs.items()}
        return array(model(torch.tensor(ids)[None], **tensors).last_hidden_state[0])

    record = {"texts": TEXTS}
    for i, text in enumerate(TEXTS):
        record[f"ids_{i}"] = tokenizer(text).input_ids
        record[f"states_{i}"] = states(record[f"ids_{i}"])
    ids = np.array(record["ids_1"])
    places = np.arange(len(ids))
    twice = np.r_[places, 3]
    record["third_masked"] = states(ids, attention_mask=places != 3)
    # Without a mask, transformers reads a drop in the positions as the start of another sequence.
    record["third_twice"] = states(ids[twice], position_ids=twice, attention_mask=twice >= 0)[:-1]
    record["two_segments"] = states(ids, token_type_ids=(places > 5).astype(int))
    record["long_ids"] = tokenizer(" ".join(TEXTS * 5)).input_ids
    record["long_mean"] = states(record["long_ids"]).mean(0)
    np.savez_compressed(FOLDER / "minilm.npz", **record)


def tiny():
    gpt = {"vocab_size": 27, "n_positions": 24, "n_embd": 6, "n_layer": 2, "n_head": 2}
    gpt |= {"bos_token_id": 0, "eos_token_id": 0}
    odd = {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 5}
    odd |= {"tie_word_embeddings": False, "activation_function": "relu", "layer_norm_epsilon": 0.1}
    sizes = {"vocab_size": 27, "max_position_embeddings": 12}
    bert = sizes | {"hidden_size": 6, "num_hidden_layers": 2, "num_attention_heads": 3}
    bert |= {"intermediate_size": 7}
    distil = sizes | {"dim": 6, "n_layers": 1, "n_heads": 2, "hidden_dim": 7, "activation": "silu"}
    models = {
        "gpt2": hf.GPT2LMHeadModel(hf.GPT2Config(**gpt)),
        "gpt2-odd": hf.GPT2LMHeadModel(hf.GPT2Config(**gpt, **odd)),
        "bert": hf.BertForMaskedLM(hf.BertConfig(**bert)),
        "distilbert": hf.DistilBertModel(hf.DistilBertConfig(**distil)),
        "roberta": hf.RobertaForMaskedLM(hf.RobertaConfig(**bert, type_vocab_size=1)),
        "xlm-roberta": hf.XLMRobertaModel(hf.XLMRobertaConfig(**bert, hidden_act="gelu_new")),
    }
    stored = {"gpt2-odd": torch.bfloat16, "distilbert": torch.float16}
    record, ids = {"ids": IDS}, torch.tensor([IDS])
    for name, model in models.items():
        for parameter in model.eval().parameters():
            parameter.data += 0.5 * torch.randn_like(parameter)
        shard = "1KB" if name == "gpt2-odd" else "1GB"
        model.to(stored.get(name, torch.float32)).save_pretrained(
            FOLDER / name, max_shard_size=shard
        )
        (FOLDER / name / "generation_config.json").unlink(missing_ok=True)
        body = model.float() if name.startswith("gpt2") else model.float().base_model
        record[name] = array(body(ids)[0][0])
    np.savez_compressed(FOLDER / "tiny.npz", **record)

    letters = {c: i for i, c in enumerate(["<end>", *"abcdefghijklmnopqrstuvwxyz"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.enable_truncation(3)
    tokenizer.save(str(FOLDER / "gpt2" / "tokenizer.json"), pretty=False)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    torch.manual_seed(0)
    for part in (gpt2, minilm, tiny):
        part()
    versions = {module.__name__: module.__version__ for module in (hf, tokenizers, torch)}
    (FOLDER / "versions.json").write_text(json.dumps(versions) + "\n")
