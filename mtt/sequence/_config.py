"""Reads a Hugging Face config.json, and refuses by name whatever mtt does not implement."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from mtt._util import check_counts, check_positive
from mtt.maps import check_rate
from mtt.sequence._stack import exact_gelu

_ACTIVATIONS = {
    "gelu": exact_gelu,
    "gelu_python": exact_gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "tanh": jax.nn.tanh,
}

# Keys that change no output of a model's body once it is trained.
_HARMLESS = """
    attention_dropout attention_probs_dropout_prob attn_pdrop bad_words_ids bos_token_id
    chunk_size_feed_forward classifier_dropout directionality do_sample dtype embd_pdrop
    eos_token_id eos_token_ids finetuning_task gradient_checkpointing id2label initializer_range
    label2id length_penalty max_length min_length n_ctx n_special no_repeat_ngram_size num_beams
    num_labels num_return_sequences output_attentions output_hidden_states output_past pad_token_id
    pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type
    predict_special_tokens problem_type qa_dropout reorder_and_upcast_attn repetition_penalty
    return_dict sbert_ce_default_activation_function sentence_transformers seq_classif_dropout
    sinusoidal_pos_embds summary_activation summary_first_dropout summary_proj_to_labels
    summary_type summary_use_proj task_specific_params temperature tie_weights_ tie_word_embeddings
    tokenizer_class top_k top_p torch_dtype torchscript transformers_version use_bfloat16 use_cache
"""

# Keys that are implemented for one value only.
_FIXED = {
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
}

# For each field of `Config`: its key, and the default in transformers.
_GPT2 = {
    "vocabulary": ("vocab_size", 50257),
    "length": ("n_positions", 1024),
    "width": ("n_embd", 768),
    "depth": ("n_layer", 12),
    "heads": ("n_head", 12),
    "hidden": ("n_inner", None),
    "activation": ("activation_function", "gelu_new"),
    "dropout": ("resid_pdrop", 0.1),
    "epsilon": ("layer_norm_epsilon", 1e-5),
    "tied": ("tie_word_embeddings", True),
    "stop": ("eos_token_id", 50256),
    "scaled": ("scale_attn_weights", True),
    "scaled_by_layer": ("scale_attn_by_inverse_layer_idx", False),
}
_BERT = {
    "vocabulary": ("vocab_size", 30522),
    "length": ("max_position_embeddings", 512),
    "width": ("hidden_size", 768),
    "depth": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "hidden": ("intermediate_size", 3072),
    "activation": ("hidden_act", "gelu"),
    "dropout": ("hidden_dropout_prob", 0.1),
    "epsilon": ("layer_norm_eps", 1e-12),
    "segments": ("type_vocab_size", 2),
    "padding": ("pad_token_id", 0),
}
_ROBERTA = _BERT | {"vocabulary": ("vocab_size", 50265), "padding": ("pad_token_id", 1)}
_DISTILBERT = {
    "vocabulary": ("vocab_size", 30522),
    "length": ("max_position_embeddings", 512),
    "width": ("dim", 768),
    "depth": ("n_layers", 6),
    "heads": ("n_heads", 12),
    "hidden": ("hidden_dim", 3072),
    "activation": ("activation", "gelu"),
    "dropout": ("dropout", 0.1),
    "padding": ("pad_token_id", 0),
}


class _Family(NamedTuple):
    """The keys of a model_type, and the classes in transformers whose bodies mtt implements."""

    keys: Mapping[str, tuple[str, object]]
    classes: list[str]


def _encoders(prefix: str) -> list[str]:
    return [f"{prefix}Model", f"{prefix}ForMaskedLM", f"{prefix}ForPreTraining"]


_FAMILIES = {
    "gpt2": _Family(_GPT2, ["GPT2Model", "GPT2LMHeadModel"]),
    "bert": _Family(_BERT, _encoders("Bert")),
    "distilbert": _Family(_DISTILBERT, _encoders("DistilBert")),
    "roberta": _Family(_ROBERTA, _encoders("Roberta")),
    "xlm-roberta": _Family(_ROBERTA, _encoders("XLMRoberta")),
}


class Config(NamedTuple):
    """A pretrained model's architecture."""

    family: str
    vocabulary: int
    length: int
    width: int
    depth: int
    heads: int
    hidden: int | None
    activation: Callable[[Array], Array]
    dropout: float
    epsilon: float = 1e-12
    segments: int = 0
    padding: int | None = None
    tied: bool = True
    stop: int | None = None
    scaled: bool = True
    scaled_by_layer: bool = False

    @property
    def first_position(self) -> int:
        """The first token's row in the table of positions. RoBERTa's follows its padding id."""
        if self.family.endswith("roberta") and self.padding is not None:
            return self.padding + 1
        return 0


def parse_config(given: Mapping[str, object], ignore: Collection[str]) -> Config:
    """Return the architecture that a config.json describes, passing over the keys in `ignore`."""
    given = {key: value for key, value in given.items() if key not in ignore}
    family = given.pop("model_type", None)
    if not isinstance(family, str) or family not in _FAMILIES:
        raise _refusal("model_type", family, _FAMILIES)
    keys, classes = _FAMILIES[family]
    _check_classes(given.pop("architectures", None), classes)
    # The values are JSON's, until `_checked` has seen them.
    fields: dict[str, Any] = {
        field: given.pop(key, default) for field, (key, default) in keys.items()
    }
    _check_other_keys(given, family)
    key_of = {field: key for field, (key, _) in keys.items()}
    return _checked(Config(family, **fields), key_of)


def _check_classes(named: object, classes: list[str]) -> None:
    """Refuse a model whose `architectures` has a class with a head that mtt would drop."""
    if not named:
        return
    if not isinstance(named, list) or any(name not in classes for name in named):
        advice = ' To load the body without that head, pass ignore=["architectures"].'
        raise _refusal("architectures", named, classes, advice)


def _check_other_keys(given: Mapping[str, object], family: str) -> None:
    """Refuse a key that is no field of `Config`, unless it changes no output."""
    for key, value in _FIXED.items():
        if given.get(key) and given[key] != value:
            raise _refusal(key, given[key], [value or False])
    # GPT-2 is causal whatever this says. The other families would become so.
    if given.get("is_decoder") and family != "gpt2":
        raise _refusal("is_decoder", given["is_decoder"], [False])

    known = {*_FIXED, "is_decoder", *_HARMLESS.split()}
    unknown = [key for key in given if key not in known and not key.startswith("_")]
    if unknown:
        settings = ", ".join(f"{key}={given[key]!r}" for key in unknown)
        raise ValueError(
            f"mtt does not know the configuration {settings}. "
            f"If it changes no output, pass ignore={unknown}."
        )


def _checked(config: Config, keys: dict[str, str]) -> Config:
    """Check and complete the values. `keys` has each field's name in the file, for errors."""
    values = config._asdict()
    sizes = {"vocabulary", "length", "width", "depth", "heads", "hidden", "segments"} & set(keys)
    if config.family == "gpt2" and config.hidden is None:  # which stands for 4 × width
        sizes.remove("hidden")
    check_counts(**{keys[field]: values[field] for field in sorted(sizes)})
    if config.padding is not None or config.family.endswith("roberta"):
        check_counts(least=-1, pad_token_id=config.padding)
    if config.padding == -1:  # which some files write for none
        config = config._replace(padding=None)
    check_positive(**{keys.get("epsilon", "epsilon"): config.epsilon})
    check_rate(config.dropout, keys["dropout"])
    for field in ("tied", "scaled", "scaled_by_layer"):
        if not isinstance(values[field], bool):
            raise _refusal(keys[field], values[field], [True, False])
    if config.width % config.heads:
        raise ValueError(
            f"{keys['heads']}={config.heads} must divide {keys['width']}={config.width}."
        )
    if not isinstance(config.activation, str) or config.activation not in _ACTIVATIONS:
        raise _refusal(keys["activation"], config.activation, _ACTIVATIONS)
    if config.stop is not None:
        check_counts(least=0, eos_token_id=config.stop)
        # A small model often keeps GPT-2's own stop token, which it can never produce.
        if config.stop >= config.vocabulary:
            config = config._replace(stop=None)
    return config._replace(activation=_ACTIVATIONS[values["activation"]])


def _refusal(key: str, value: object, known: Collection[object], advice: str = "") -> ValueError:
    return ValueError(
        f"mtt does not implement {key}={value!r}, only {', '.join(map(repr, known))}.{advice}"
    )
