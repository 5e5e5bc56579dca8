"""Splits a measure by its atoms."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from mtt._jax.sharding import automatic
from mtt._util.checks import check_mesh, describe, is_key, is_traced
from mtt.measure import Measure
from mtt.measure._measure import unchecked


def shard(mu: Measure, mesh: Mesh, axis: str = "atoms") -> Measure:
    """The same measure or batch, with an equal share of its atoms on each device along `axis`.

    Dead copies of the last atom pad it to a multiple of their number. Inside `jit` this is a
    constraint, so a measure that is computed there need never be whole on any device. If you use
    `jax.set_mesh`, call this inside it.

    Args:
        mu: A measure, or a batch of them.
        mesh: The devices.
        axis: The name of the axis that splits the atoms.

    >>> mesh = jax.make_mesh((jax.device_count(),), ("atoms",))
    >>> mtt.distributed.shard(mtt.Measure([[1], [3]]), mesh).mean().tolist()
    [2.0]
    """
    if not isinstance(mu, Measure):
        raise ValueError(f"mu must be a Measure, got {describe(mu)}. Make one with mtt.Measure.")
    check_mesh(mesh, axis)
    atoms, extra = len(mu.batch_shape), -mu.size % mesh.shape[axis]
    # A batch that is split along other axes of the mesh stays so.
    before: Any = getattr(mu.weights, "sharding", None)
    kept = tuple(before.spec) if isinstance(before, NamedSharding) else ()
    others = set(mesh.axis_names) - {axis}
    spec = jax.P(*(x if x in others else None for x in (*kept, *[None] * atoms)[:atoms]), axis)
    # Under `jax.set_mesh`, JAX wants every array on just that mesh.
    in_force = jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
    sharding = NamedSharding(mesh if in_force else automatic(mesh), spec)

    def split(array: Any, mode: Any) -> jax.Array:
        padding = [(0, extra if i == atoms else 0) for i in range(array.ndim)]
        if not is_traced(array):
            return placed(np.pad(np.asarray(array), padding, mode), sharding)
        array = jnp.pad(array, padding, mode) if extra else array
        if sharding.mesh.explicit_axes:
            return jax.reshard(array, sharding)
        return jax.lax.with_sharding_constraint(array, sharding)

    times = None if mu.times is None else split(mu.times, "edge")
    return unchecked(split(mu.points, "edge"), split(mu.weights, "constant"), times)


def placed(array: Any, sharding: NamedSharding) -> jax.Array:
    """An array that every process holds, on a mesh. Each copies only its own devices' parts."""
    return via_host(array, lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__))


def via_host(array: Any, put: Callable[[np.ndarray], jax.Array] = jnp.asarray) -> jax.Array:
    """An array or a key, copied to the host and put back: by default, on the default device."""
    if is_key(array):
        bits = via_host(jax.random.key_data(array), put)
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(array))
    return put(np.asarray(array))
