"""Builds a pretrained model, and fills it with the tensors of transformers' own layout."""

import os
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt.kernels import Kernel
from mtt.maps import Attention
from mtt.sequence._config import Config, parse_config
from mtt.sequence._decoder import Decoder
from mtt.sequence._embedding import Embedding
from mtt.sequence._encoder import Encoder
from mtt.sequence._files import Files, read_object
from mtt.sequence._tensors import Affine, Tensors
from mtt.sequence._tokenizer import Tokenizer

_FINE_TUNING_RATE = 5e-5  # the default of transformers' own Trainer


class _Names(NamedTuple):
    """What an encoder's checkpoint calls its blocks, and the parts of each."""

    blocks: str
    projections: tuple[str, str, str, str]  # query, key, value and output
    attention_norm: str
    mlp: tuple[str, str]
    mlp_norm: str


_BERT = _Names(
    blocks="encoder.layer",
    projections=(
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
    ),
    attention_norm="attention.output.LayerNorm",
    mlp=("intermediate.dense", "output.dense"),
    mlp_norm="output.LayerNorm",
)
_DISTILBERT = _Names(
    blocks="transformer.layer",
    projections=("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
    attention_norm="sa_layer_norm",
    mlp=("ffn.lin1", "ffn.lin2"),
    mlp_norm="output_layer_norm",
)


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    ignore: Collection[str] = (),
    dropout: float | None = None,
    kernel: Kernel | None = None,
) -> Any:  # the files decide the class, and a union would make every caller narrow it
    """Load a GPT-2, BERT, DistilBERT or RoBERTa from Hugging Face's files, without torch.

    It reads config.json, the safetensors and any tokenizer.json, and runs no code from them. An
    encoder returns the last hidden states, without the pooler or the head for masked words.
    This needs `pip install 'mtt[pretrained]'`.

    Args:
        name: A name on the Hugging Face hub, such as "distilbert/distilgpt2", or a folder.
        revision: A branch, tag or commit on the hub.
        ignore: Keys of config.json to pass over. Any other that mtt does not know is refused.
        dropout: The rate in training, in place of the configuration's.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.

    Returns:
        A `Decoder` for GPT-2, and otherwise an `Encoder`, in float32.

    >>> import mtt
    >>> lm = mtt.sequence.from_pretrained("distilbert/distilgpt2")  # doctest: +SKIP
    >>> text = lm.generate("A measure is", steps=8)  # doctest: +SKIP
    """
    files = Files(name, revision)
    if isinstance(ignore, str):
        ignore = [ignore]
    config = parse_config(read_object(files.need("config.json")), ignore)
    if dropout is not None:
        config = config._replace(dropout=dropout)
    tokenizer = _read_tokenizer(files)
    tensors = Tensors(files.tensors())
    model = nnx.eval_shape(lambda: _build(config, tokenizer, kernel, nnx.Rngs(0)))
    if isinstance(model, Decoder):
        _fill_decoder(model, tensors, config)
    else:
        _fill_encoder(model, tensors, config)
    tensors.check_none_left()
    return model


def _read_tokenizer(files: Files) -> Tokenizer | None:
    path = files.find("tokenizer.json")
    if path is None:
        return None
    read_object(path)  # to name the file if it is damaged
    return Tokenizer(path.read_text(encoding="utf-8-sig"))


def _build(
    config: Config, tokenizer: Tokenizer | None, kernel: Kernel | None, rngs: nnx.Rngs
) -> Decoder | Encoder:
    """Build the model that the configuration describes, with random parameters."""
    embedding = Embedding(
        config.width,
        vocabulary=config.vocabulary,
        positions="learned",
        length=config.length - config.first_position,
        segments=config.segments,
        tokenizer=tokenizer,
        padding=config.padding,
        rngs=rngs,
    )
    shared = "depth", "heads", "hidden", "dropout", "activation", "epsilon"
    settings = {name: getattr(config, name) for name in shared}
    settings["fine_tuning_rate"] = _FINE_TUNING_RATE
    if config.family == "gpt2":
        return Decoder(
            embedding, tied=config.tied, stop=config.stop, kernel=kernel, rngs=rngs, **settings
        )
    return Encoder(embedding, norm_first=False, kernel=kernel, rngs=rngs, **settings)


def _set(module: nnx.Module, **arrays: np.ndarray) -> None:
    """Make these arrays the module's parameters."""
    for name, array in arrays.items():
        setattr(module, name, nnx.Param(jnp.asarray(array)))


def _fill_norm(norm: nnx.LayerNorm, tensors: Tensors, name: str) -> None:
    scale = tensors.take(f"{name}.weight", norm.num_features)
    bias = tensors.take(f"{name}.bias", norm.num_features)
    _set(norm, scale=scale, bias=bias)


def _fill_linear(linear: nnx.Linear, tensors: Tensors, name: str, transposed: bool = False) -> None:
    matrix, bias = tensors.affine(name, linear.in_features, linear.out_features, transposed)
    _set(linear, kernel=matrix.T, bias=bias)


def _fill_attention(gamma: Attention, q: Affine, k: Affine, v: Affine, out: Affine) -> None:
    """Split the matrices by head. The keys' bias cancels in the softmax, and is left out."""
    H = gamma.heads
    d = gamma.token_dim
    _set(
        gamma,
        Q=q.matrix.reshape(H, -1, d),
        K=k.matrix.reshape(H, -1, d),
        V=v.matrix.reshape(H, -1, d),
        W=out.matrix.reshape(d, H, -1).swapaxes(0, 1),
        Q_bias=q.bias.reshape(H, -1),
        V_bias=v.bias.reshape(H, -1),
        W_bias=out.bias,
    )


def _fill_decoder(model: Decoder, tensors: Tensors, config: Config) -> None:
    """Fill a decoder with the tensors of a GPT-2."""
    d = config.width
    table = tensors.take("wte.weight", config.vocabulary, d)
    positions = tensors.take("wpe.weight", config.length, d)
    _set(model.embedding, table=table, position_table=positions[None])
    for i, block in enumerate(model.stack.blocks):
        q, k, v = tensors.affine(f"h.{i}.attn.c_attn", d, 3 * d, transposed=True).split(3)
        out = tensors.affine(f"h.{i}.attn.c_proj", d, d, transposed=True)
        # Attention divides by √k. Any other factor moves into the queries.
        factor = 1.0
        if not config.scaled:
            factor = block.mixer.key_dim**0.5
        if config.scaled_by_layer:
            factor /= i + 1
        q = Affine(factor * q.matrix, factor * q.bias)
        _fill_attention(block.mixer, q, k, v, out)
        _fill_norm(block.mixer_norm, tensors, f"h.{i}.ln_1")
        _fill_norm(block.mlp_norm, tensors, f"h.{i}.ln_2")
        for linear, name in zip(block.mlp.layers, ("c_fc", "c_proj"), strict=True):
            _fill_linear(linear, tensors, f"h.{i}.mlp.{name}", transposed=True)
    _fill_norm(model.stack.norm, tensors, "ln_f")
    _fill_output(model, tensors, table)


def _fill_output(model: Decoder, tensors: Tensors, table: np.ndarray) -> None:
    """Fill the output layer or, if it is tied, check any copy of the table in the checkpoint."""
    if model.output is None and "lm_head.weight" not in tensors.left:
        return
    matrix = tensors.take("lm_head.weight", *table.shape)
    if model.output is not None:
        _set(model.output, kernel=matrix.T, bias=np.zeros(len(table), np.float32))
    elif (matrix != table).any():
        raise ValueError(
            "lm_head.weight differs from wte.weight, but config.json ties them. "
            'Set "tie_word_embeddings" to false there.'
        )


def _fill_encoder(model: Encoder, tensors: Tensors, config: Config) -> None:
    """Fill an encoder with the tensors of a BERT or one of its relatives."""
    d = config.width

    def table(kind: str, rows: int) -> np.ndarray:
        return tensors.take(f"embeddings.{kind}_embeddings.weight", rows, d)

    positions = table("position", config.length)[None, config.first_position :]
    _set(model.embedding, table=table("word", config.vocabulary), position_table=positions)
    if config.segments:
        _set(model.embedding, segment_table=table("token_type", config.segments))
    _fill_norm(model.stack.norm, tensors, "embeddings.LayerNorm")
    names = _DISTILBERT if config.family == "distilbert" else _BERT
    for i, block in enumerate(model.stack.blocks):
        stem = f"{names.blocks}.{i}"
        q, k, v, out = (tensors.affine(f"{stem}.{name}", d, d) for name in names.projections)
        _fill_attention(block.mixer, q, k, v, out)
        _fill_norm(block.mixer_norm, tensors, f"{stem}.{names.attention_norm}")
        _fill_norm(block.mlp_norm, tensors, f"{stem}.{names.mlp_norm}")
        for linear, name in zip(block.mlp.layers, names.mlp, strict=True):
            _fill_linear(linear, tensors, f"{stem}.{name}")
