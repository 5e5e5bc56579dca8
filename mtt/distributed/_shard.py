"""Splits the atoms of a measure between devices."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from mtt._jax import automatic
from mtt._util import Numbers, check_mesh, describe, is_key, is_traced
from mtt.measure import Measure, unchecked


def shard(mu: Measure, mesh: Mesh, axis: str = "atoms") -> Measure:
    """Split a measure or a batch, so that each device along `axis` has an equal share of atoms.

    Use it with `mtt.kernels.Ring` for a measure that is too large for one device. Atoms of weight
    zero pad it to a multiple of the number of devices. Inside `jit` this is a sharding constraint,
    so a measure that is computed there need never be whole on any device. If you use
    `jax.set_mesh`, call this inside it.

    Args:
        mu: A measure, or a batch of them.
        mesh: The devices.
        axis: The name of the axis that splits the atoms.

    Returns:
        The same measure, on the mesh.

    >>> import jax
    >>> import mtt
    >>> mesh = jax.make_mesh((jax.device_count(),), ("atoms",))
    >>> mtt.distributed.shard(mtt.Measure([[1], [3]]), mesh).mean().tolist()
    [2.0]
    """
    if not isinstance(mu, Measure):
        raise ValueError(f"mu must be a Measure, got {describe(mu)}. Make one with mtt.Measure.")
    check_mesh(mesh, axis)
    atoms_axis = len(mu.batch_shape)
    extra = -mu.size % mesh.shape[axis]
    spec = jax.P(*_batch_spec(mu, set(mesh.axis_names) - {axis}), axis)
    # Under `jax.set_mesh`, JAX wants every array on just that mesh.
    if jax.sharding.get_abstract_mesh() != mesh.abstract_mesh:
        mesh = automatic(mesh)
    sharding = NamedSharding(mesh, spec)

    def split(array: jax.Array, mode: Literal["edge", "constant"]) -> jax.Array:
        padding = [(0, 0)] * array.ndim
        padding[atoms_axis] = (0, extra)
        if not is_traced(array):
            return placed(np.pad(np.asarray(array), padding, mode), sharding)
        if extra:
            array = jnp.pad(array, padding, mode)
        if sharding.mesh.explicit_axes:
            return jax.reshard(array, sharding)
        return jax.lax.with_sharding_constraint(array, sharding)

    times = None if mu.times is None else split(mu.times, "edge")
    return unchecked(split(mu.points, "edge"), split(mu.weights, "constant"), times)


def _batch_spec(mu: Measure, other_axes: set[str]) -> list[str | None]:
    """Name the mesh axis of each batch axis, so that a batch that is already split stays so."""
    spec: list[str | None] = [None] * len(mu.batch_shape)
    sharding = getattr(mu.weights, "sharding", None)
    if isinstance(sharding, NamedSharding):
        for i, name in enumerate(tuple(sharding.spec)[: len(spec)]):
            if name in other_axes:
                spec[i] = name
    return spec


def placed(array: Numbers, sharding: NamedSharding) -> jax.Array:
    """Put an array that every process holds on a mesh. Each copies only its own devices' parts."""

    def put(whole: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    return via_host(array, put)


def via_host(array: Numbers, put: Callable[[np.ndarray], jax.Array] = jnp.asarray) -> jax.Array:
    """Copy an array or a key to the host, and `put` it back: by default, on the default device."""
    if isinstance(array, jax.Array) and is_key(array):
        bits = via_host(jax.random.key_data(array), put)
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(array))
    return put(np.asarray(array))
