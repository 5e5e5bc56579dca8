"""Under `jax.shard_map`, an array's type says over which axes of devices it varies."""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def varying(tree: Tree, like: Any = ()) -> Tree:
    """Mark each array as varying wherever another does, in `tree` or in `like`.

    JAX's own operations do so themselves. The transpose of the mark is what sums the gradient of
    a shared array over the devices, and the C++ sees only one device's share.
    """

    def axes(array: Any) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    every = frozenset().union(*map(axes, jax.tree.leaves((tree, like))))

    def mark(array: Any) -> Any:
        return jax.lax.pcast(array, tuple(sorted(every - axes(array), key=str)), to="varying")

    return jax.tree.map(mark, tree)
