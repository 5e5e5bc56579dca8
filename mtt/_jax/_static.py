"""Carries any pytree into and out of `jax.jit`, by making all that is not an array static."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import jax
import numpy as np
from jaxtyping import Array, PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A pytree whose only leaves are its arrays. JAX compares all the rest by value."""

    arrays: list[Array | None]
    static: Hashable = field(metadata={"static": True})


def pack(tree: PyTree) -> Packed:
    """Separate the arrays of a pytree from its structure and its other leaves."""
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if _is_numeric(leaf) else _Static(leaf) for leaf in leaves)
    arrays = [None if other else leaf for leaf, other in zip(leaves, others, strict=True)]
    return Packed(arrays, (structure, others))


def unpack(packed: Packed) -> PyTree:
    """Rebuild the pytree that `pack` took apart."""
    structure, others = packed.static  # pyright: ignore[reportGeneralTypeIssues]
    pairs = zip(packed.arrays, others, strict=True)
    return jax.tree.unflatten(structure, [other.value if other else x for x, other in pairs])


def _is_numeric(leaf: object) -> bool:
    """Tell whether JAX can trace this leaf as an array."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUTMm"
    return isinstance(leaf, jax.Array)


class _Static:
    """A leaf that is no array of numbers. Its type counts too, as Python holds 1 == 1.0 == True."""

    def __init__(self, value: object) -> None:
        self.value = value
        is_labels = isinstance(value, np.ndarray)
        self._key = type(value), (value.shape, tuple(value.flat)) if is_labels else value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)
