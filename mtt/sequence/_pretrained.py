"""Builds a pretrained model, and fills it with the tensors of transformers' own layout."""

import os
import re
from collections.abc import Collection, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._util.checks import check_finite
from mtt.kernels import Kernel
from mtt.maps import Attention
from mtt.sequence._config import Config, understand
from mtt.sequence._embedding import Embedding
from mtt.sequence._files import Files, read_object
from mtt.sequence._models import Decoder, Encoder
from mtt.sequence._tokenizer import Tokenizer

Affine = tuple[np.ndarray, np.ndarray]  # a matrix (out, in), and a bias

_PREFIX = re.compile(r"^(transformer|bert|distilbert|roberta)\.(?!layer\.)")
_BODY = re.compile(r"(wte|wpe|h|ln_f|embeddings|encoder|transformer)\.")
_BUFFER = re.compile(r"\.(attn\.bias|attn\.masked_bias|position_ids|token_type_ids)$")

# A block's name, then its query, key, value, output, norm, two linear layers and second norm.
_BERT = """encoder.layer attention.self.query attention.self.key attention.self.value
    attention.output.dense attention.output.LayerNorm intermediate.dense output.dense
    output.LayerNorm"""
_DISTILBERT = """transformer.layer attention.q_lin attention.k_lin attention.v_lin
    attention.out_lin sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm"""


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    ignore: Collection[str] = (),
    dropout: float | None = None,
    kernel: Kernel | None = None,
) -> Any:
    """A GPT-2 as a `Decoder`, or a BERT, DistilBERT or RoBERTa as an `Encoder`, in float32.

    It reads config.json, the safetensors and any tokenizer.json, and runs no code from them. An
    encoder returns the last hidden states, without the pooler or the head for masked words.
    This needs `pip install 'mtt[pretrained]'`.

    Args:
        name: A name on the Hugging Face hub, such as "distilbert/distilgpt2", or a folder.
        revision: A branch, tag or commit on the hub.
        ignore: Keys of config.json to pass over. Any other that mtt does not know is refused.
        dropout: The rate in training, in place of the configuration's.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
    """
    files = Files(name, revision)
    config = understand(
        read_object(files.need("config.json")), [ignore] if isinstance(ignore, str) else ignore
    )
    config = config if dropout is None else config._replace(dropout=dropout)
    path = files.find("tokenizer.json")
    if path is not None:
        read_object(path)  # to name the file if it is damaged
    tokenizer = None if path is None else Tokenizer(path.read_text(encoding="utf-8-sig"))
    tensors = _Tensors(files.tensors())
    model = nnx.eval_shape(lambda: _build(config, tokenizer, kernel, nnx.Rngs(0)))
    (_fill_decoder if config.family == "gpt2" else _fill_encoder)(model, tensors, config)
    tensors.check_none_left()
    return model


def _build(c: Config, tokenizer: Tokenizer | None, kernel: Kernel | None, rngs: nnx.Rngs) -> Any:
    embedding = Embedding(
        c.width,
        vocabulary=c.vocabulary,
        positions="learned",
        length=c.length - c.padding - 1,
        segments=c.segments,
        tokenizer=tokenizer,
        rngs=rngs,
    )
    shared = "depth", "heads", "hidden", "dropout", "activation", "epsilon"
    settings: Any = {name: getattr(c, name) for name in shared} | {"kernel": kernel, "rngs": rngs}
    if c.family == "gpt2":
        return Decoder(embedding, tied=c.tied, stop=c.stop, **settings)
    return Encoder(embedding, norm_first=False, **settings)


class _Tensors:
    """A checkpoint's tensors, to be taken once each."""

    def __init__(self, named: Iterable[tuple[str, np.ndarray]]) -> None:
        def plain(name: str) -> str:
            name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
            return _PREFIX.sub("", name)

        self.left = {plain(name): x for name, x in named if not _BUFFER.search(name)}

    def take(self, name: str, *shape: int) -> np.ndarray:
        if name not in self.left:
            raise ValueError(f"The safetensors lack {name}, which config.json calls for.")
        tensor = self.left.pop(name)
        if tensor.shape != shape or not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise ValueError(
                f"config.json calls for floats of shape {shape} at {name}, "
                f"but the safetensors hold {tensor.dtype} of shape {tensor.shape}."
            )
        tensor = tensor.astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():  # first, as the full check copies it to float64
            check_finite(**{name: tensor})
        return tensor

    def affine(self, name: str, a: int, b: int, transposed: bool = False) -> Affine:
        """A layer from size a to size b. GPT-2 stores its matrices transposed."""
        matrix = self.take(f"{name}.weight", *((a, b) if transposed else (b, a)))
        return matrix.T if transposed else matrix, self.take(f"{name}.bias", b)

    def fill_norm(self, norm: Any, name: str) -> None:
        scale, bias = (self.take(f"{name}.{x}", norm.num_features) for x in ("weight", "bias"))
        _set(norm, scale=scale, bias=bias)

    def fill_linear(self, linear: Any, name: str, transposed: bool = False) -> None:
        matrix, bias = self.affine(name, linear.in_features, linear.out_features, transposed)
        _set(linear, kernel=matrix.T, bias=bias)

    def check_none_left(self) -> None:
        if unused := sorted(filter(_BODY.match, self.left)):
            raise ValueError(
                f"The safetensors hold {unused[0]}, which has no place in the model that "
                "config.json describes."
            )


def _set(module: nnx.Module, **arrays: np.ndarray) -> None:
    for name, array in arrays.items():
        setattr(module, name, nnx.Param(jnp.asarray(array)))


def _fill_attention(gamma: Attention, q: Affine, k: Affine, v: Affine, out: Affine) -> None:
    """The keys' bias adds the same to all logits of a query, so it is left out."""
    H, d = gamma.heads, gamma.token_dim
    Q, K, V = (matrix.reshape(H, -1, d) for matrix, _ in (q, k, v))
    _set(gamma, Q=Q, K=K, V=V, W=out[0].reshape(d, H, -1).swapaxes(0, 1))
    _set(gamma, Q_bias=q[1].reshape(H, -1), V_bias=v[1].reshape(H, -1), W_bias=out[1])


def _fill_decoder(model: Decoder, tensors: _Tensors, config: Config) -> None:
    d, V = config.width, config.vocabulary
    table = tensors.take("wte.weight", V, d)
    _set(model.embedding, table=table)
    _set(model.embedding, position_table=tensors.take("wpe.weight", config.length, d)[None])
    for i, block in enumerate(model.stack.blocks):
        together = tensors.affine(f"h.{i}.attn.c_attn", d, 3 * d, transposed=True)
        q, k, v = zip(*(np.split(array, 3) for array in together), strict=True)
        # Attention divides by √k. Any other factor moves into the queries.
        factor = 1 if config.scaled else block.attention.key_dim**0.5
        factor /= i + 1 if config.scaled_by_layer else 1
        out = tensors.affine(f"h.{i}.attn.c_proj", d, d, transposed=True)
        _fill_attention(block.attention, (factor * q[0], factor * q[1]), k, v, out)
        tensors.fill_norm(block.attention_norm, f"h.{i}.ln_1")
        tensors.fill_norm(block.mlp_norm, f"h.{i}.ln_2")
        for linear, name in zip(block.mlp.layers, ("c_fc", "c_proj"), strict=True):
            tensors.fill_linear(linear, f"h.{i}.mlp.{name}", transposed=True)
    tensors.fill_norm(model.stack.norm, "ln_f")
    if model.output is not None:
        matrix = tensors.take("lm_head.weight", V, d)
        _set(model.output, kernel=matrix.T, bias=np.zeros(V, np.float32))
    elif "lm_head.weight" in tensors.left and (tensors.take("lm_head.weight", V, d) != table).any():
        raise ValueError(
            "lm_head.weight differs from wte.weight, but config.json ties them. "
            'Set "tie_word_embeddings" to false there.'
        )


def _fill_encoder(model: Encoder, tensors: _Tensors, config: Config) -> None:
    d = config.width

    def table(kind: str, rows: int) -> np.ndarray:
        return tensors.take(f"embeddings.{kind}_embeddings.weight", rows, d)

    positions = table("position", config.length)[None, config.padding + 1 :]
    _set(model.embedding, table=table("word", config.vocabulary), position_table=positions)
    if config.segments:
        _set(model.embedding, segment_table=table("token_type", config.segments))
    tensors.fill_norm(model.stack.norm, "embeddings.LayerNorm")
    stem, *parts = (_DISTILBERT if config.family == "distilbert" else _BERT).split()
    for i, block in enumerate(model.stack.blocks):
        *projections, first_norm, up, down, second_norm = (f"{stem}.{i}.{part}" for part in parts)
        _fill_attention(block.attention, *(tensors.affine(name, d, d) for name in projections))
        tensors.fill_norm(block.attention_norm, first_norm)
        tensors.fill_norm(block.mlp_norm, second_norm)
        for linear, name in zip(block.mlp.layers, (up, down), strict=True):
            tensors.fill_linear(linear, name)
