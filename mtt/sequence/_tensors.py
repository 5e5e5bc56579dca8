"""The tensors of a pretrained model, each checked against the shape that it should have."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mtt._util import check_finite

_PREFIX = re.compile(r"^(transformer|bert|distilbert|roberta)\.(?!layer\.)")
_BODY = re.compile(r"(wte|wpe|h|ln_f|embeddings|encoder|transformer)\.")
_BUFFER = re.compile(r"\.(attn\.bias|attn\.masked_bias|position_ids|token_type_ids)$")


class Affine(NamedTuple):
    """The map x ↦ matrix x + bias."""

    matrix: Float[np.ndarray, "b a"]
    bias: Float[np.ndarray, " b"]

    def split(self, count: int) -> list["Affine"]:
        """Split the map into `count` maps, which give equal parts of its output."""
        matrices = np.split(self.matrix, count)
        biases = np.split(self.bias, count)
        return [Affine(matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)]


class Tensors:
    """A checkpoint's tensors, to be taken once each."""

    def __init__(self, named: Iterable[tuple[str, np.ndarray]]) -> None:
        self.left = {_canonical(name): x for name, x in named if not _BUFFER.search(name)}

    def take(self, name: str, *shape: int) -> np.ndarray:
        """Remove a tensor, check its shape and that it is finite, and return it in float32."""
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
        """Take a linear layer from size a to size b. GPT-2 stores its matrices transposed."""
        if transposed:
            matrix = self.take(f"{name}.weight", a, b).T
        else:
            matrix = self.take(f"{name}.weight", b, a)
        return Affine(matrix, self.take(f"{name}.bias", b))

    def check_none_left(self) -> None:
        """Refuse a tensor of the model's body that was not taken."""
        unused = sorted(filter(_BODY.match, self.left))
        if unused:
            raise ValueError(
                f"The safetensors hold {unused[0]}, which has no place in the model that "
                "config.json describes."
            )


def _canonical(name: str) -> str:
    """Strip the model's prefix from a name, and call a norm's parameters as PyTorch does."""
    name = re.sub(r"\.beta$", ".bias", name)
    name = re.sub(r"\.gamma$", ".weight", name)
    return _PREFIX.sub("", name)
