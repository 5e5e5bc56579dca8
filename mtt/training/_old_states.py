"""Reads the flat state in a checkpoint of revision 3 or earlier.

Its arrays are numbered in the order of the parameters' paths, and some paths have changed since.
"""

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import PyTree

from mtt.training._optimizers import GradientUnit
from mtt.training._soap import SoapState, reordered


def old_numbers(tree: PyTree, paths: list[str]) -> list[int | None]:
    """For each leaf of the tree, give the number that it was saved under, or `None` if it is new.

    Args:
        tree: Parameters, with or without an optimiser's state.
        paths: Today's path of each of the model's arrays, in the order in which they were saved.
    """
    leaves, structure = jax.tree.flatten(tree)
    numbered = jax.tree.unflatten(structure, range(len(leaves)))
    order: list[int] = []
    for node in jax.tree.leaves(numbered, is_leaf=_is_special):
        if isinstance(node, nnx.State):
            order += jax.tree.leaves(_in_saved_order(node, paths))
        elif not isinstance(node, GradientUnit):
            order.append(node)
    saved_as = {leaf: number for number, leaf in enumerate(order)}
    return [saved_as.get(leaf) for leaf in range(len(leaves))]


def migrated_optimizer(
    state: optax.OptState, parameters: nnx.State, paths: list[str]
) -> optax.OptState:
    """Return the optimiser's state with which training goes on as it would have."""
    order = np.argsort(old_numbers(parameters, paths)).tolist()  # pyright: ignore[reportArgumentType]

    def migrated(node: PyTree) -> PyTree:
        if isinstance(node, GradientUnit):
            return GradientUnit(np.float32(1))  # pyright: ignore[reportArgumentType]
        if isinstance(node, SoapState):
            return reordered(node, jax.tree.leaves(parameters), order)
        return node

    return jax.tree.map(migrated, state, is_leaf=lambda x: isinstance(x, GradientUnit | SoapState))


def _is_special(node: PyTree) -> bool:
    return isinstance(node, nnx.State | GradientUnit)


def _in_saved_order(state: nnx.State, paths: list[str]) -> list[PyTree]:
    def place(path: tuple[object, ...]) -> int:
        name = "/".join(map(str, path))
        return next(i for i, saved in enumerate(paths) if f"{saved}/".startswith(f"{name}/"))

    entries = sorted(nnx.to_flat_state(state), key=lambda entry: place(entry[0]))
    return [variable for _, variable in entries]
