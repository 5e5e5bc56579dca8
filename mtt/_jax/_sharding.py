"""What measures and kernels need to know of meshes of devices."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
from jax.interpreters import mlir
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import Array, PyTree

Tree = TypeVar("Tree")


def automatic(mesh: Mesh) -> Mesh:
    """Return the same mesh with automatic axes, along which XLA decides how arrays are split."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * mesh.devices.ndim)


def on_automatic_axes(f: Callable[..., Tree], *arrays: PyTree, kept: int = 0) -> Tree:
    """Call f with any explicit axes made automatic, where JAX would refuse to guess a sharding.

    Each result is split as the first array is along its first `kept` axes, and otherwise whole.
    """
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves(arrays)]
    explicit = [sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes]
    if not explicit:
        return f(*arrays)
    mesh = explicit[0]
    leading = tuple(shardings[0].spec)[:kept]
    result = NamedSharding(mesh, jax.P(*leading))
    # JAX's annotation does not tell the function from the decorator.
    wrapped: Any = jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=result)
    return wrapped(*arrays)


def split_like(model: Array, array: Array) -> Array:
    """Reshard the array as `model` is sharded, if that has explicit axes."""
    sharding = jax.typeof(model).sharding
    return jax.reshard(array, sharding) if sharding.mesh.explicit_axes else array


def largest_along(axes: tuple[Hashable, ...], x: Array) -> Array:
    """Under `shard_map`, return the largest x on the devices along these axes, if there are any."""
    return varying(jax.lax.pmax(x, axes), like=x) if axes else x


def is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    """Tell whether XLA will split this program between devices. It cannot split a call to C++."""
    devices: Any = context.module_context.axis_context  # one of several private classes
    if not hasattr(devices, "manual_axes"):
        return getattr(devices, "num_devices", 1) > 1
    sizes = devices.mesh.shape
    return any(size > 1 for axis, size in sizes.items() if axis not in devices.manual_axes)


def may_call_out(context: mlir.LoweringRuleContext, platforms: set[str]) -> bool:
    """Tell whether the program is for one device of these platforms, and is not being exported."""
    module = context.module_context
    if module.lowering_parameters.for_export or is_partitioned(context):
        return False
    return set(module.platforms) <= platforms


def varying(tree: Tree, like: PyTree = ()) -> Tree:
    """Under `shard_map`, mark each array as varying wherever one does in `tree` or in `like`.

    JAX's own operations do so themselves. The transpose of the mark is what sums the gradient of
    a shared array over the devices, and the C++ sees only one device's share.
    """

    def axes(array: Array) -> frozenset[Hashable]:
        return jax.typeof(array).manual_axis_type.varying

    every = frozenset().union(*map(axes, jax.tree.leaves((tree, like))))

    def mark(array: Array) -> Array:
        missing = sorted(every - axes(array), key=str)
        return jax.lax.pcast(array, tuple(missing), to="varying")

    return jax.tree.map(mark, tree)
