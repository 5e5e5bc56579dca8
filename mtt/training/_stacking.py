"""All the arrays of a pytree, as a few stacks of matrices.

Each stack costs seconds to compile, so matrices of similar shapes share one, padded with zeros.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

Matrices = Float[Array, "count rows columns"]
Shape = tuple[int, int]

_SMALL = 2 * 64 * 64  # entries, up to which padding a leaf costs less than compiling
_NUMBER = 1, 1  # a vector is many matrices of one entry


def stacked(tree: optax.Params, max_side: int) -> list[Matrices]:
    """Stack the leaves, in at least float32. Padding makes no side longer than `max_side`."""
    leaves = jax.tree.leaves(tree)
    stacks = [
        jnp.concatenate([_padded(leaves[place], shape) for place in places])
        for shape, places in _places_by_shape(leaves, max_side).items()
    ]
    return [stack.astype(jnp.promote_types(stack.dtype, jnp.float32)) for stack in stacks]


def unstacked(stacks: list[Matrices], like: optax.Params, max_side: int) -> optax.Params:
    """Undo `stacked`, and return a pytree with the structure of `like`."""
    leaves, structure = jax.tree.flatten(like)
    for stack, places in zip(stacks, _places_by_shape(leaves, max_side).values(), strict=True):
        *cuts, _ = itertools.accumulate(_count(leaves[place]) for place in places)
        for place, part in zip(places, jnp.split(stack, cuts), strict=True):
            leaves[place] = _unpadded(part, leaves[place])
    return jax.tree.unflatten(structure, leaves)


def rows_of_leaves(leaves: list[Array], max_side: int) -> list[np.ndarray]:
    """For each stack, give the index of the leaf that each of its matrices comes from."""
    stacks = _places_by_shape(leaves, max_side).values()
    return [np.repeat(places, [_count(leaves[place]) for place in places]) for places in stacks]


def _shape(leaf: Array) -> Shape:
    """Return the shape of the leaf's matrices, with the longer side first."""
    if jnp.ndim(leaf) < 2 or not jnp.size(leaf):
        return _NUMBER
    sides = jnp.shape(leaf)[-2:]
    return max(sides), min(sides)


def _count(leaf: Array) -> int:
    """Count the matrices in a leaf."""
    return jnp.size(leaf) // math.prod(_shape(leaf))


def _is_wide(leaf: Array) -> bool:
    return _shape(leaf) != _NUMBER and leaf.shape[-2] < leaf.shape[-1]


def _padded(leaf: Array, shape: Shape) -> Matrices:
    rows, columns = _shape(leaf)
    matrices = jnp.reshape(leaf.mT if _is_wide(leaf) else leaf, (-1, rows, columns))
    return jnp.pad(matrices, [(0, 0), (0, shape[0] - rows), (0, shape[1] - columns)])


def _unpadded(part: Matrices, leaf: Array) -> Array:
    rows, columns = _shape(leaf)
    matrices = part[:, :rows, :columns]
    if _is_wide(leaf):
        matrices = matrices.mT
    return matrices.reshape(jnp.shape(leaf)).astype(jnp.result_type(leaf))


def _places_by_shape(leaves: list[Array], max_side: int) -> dict[Shape, list[int]]:
    """Map the shape of each stack to the indices of the leaves in it."""

    def holds(outer: Shape, leaf: Array) -> bool:
        inner = _shape(leaf)
        if inner == _NUMBER:
            return False
        pairs = zip(inner, outer, strict=True)
        fits = all(a <= b and (a > max_side) == (b > max_side) for a, b in pairs)
        return fits and _count(leaf) * math.prod(outer) <= max(_SMALL, 2 * jnp.size(leaf))

    places: dict[Shape, list[int]] = {}
    shapes = list(map(_shape, leaves))
    for place in sorted(range(len(leaves)), key=shapes.__getitem__, reverse=True):
        shape = next((outer for outer in places if holds(outer, leaves[place])), shapes[place])
        places.setdefault(shape, []).append(place)
    return places
