"""How a batch of examples, and the atoms of each, lie on a mesh."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PyTree

from mtt._jax import automatic, for_several_cpus, quick_options, reusing_jit
from mtt._util import AnyArray, check_mesh, processes
from mtt.distributed._shard import placed, via_host
from mtt.kernels import Ring
from mtt.maps import Model, rings_of

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


class Layout(NamedTuple):
    """The roles of a mesh's axes: one may split the atoms, and all the others split the batch.

    Attributes:
        mesh: The devices. With `None`, everything runs on the default device.
        atoms: The name of the axis that splits the atoms, if there is one.
    """

    mesh: Mesh | None = None  # with none, all is on the default device
    atoms: str | None = None

    @classmethod
    def of(cls, mesh: Mesh | None, model: object = None) -> "Layout":
        """Choose the layout. Atoms are split along the axis of the model's `Ring`, or "atoms"."""
        rings = rings_of(model)
        if mesh is None and not rings:
            return cls()
        mesh = rings[0].mesh if mesh is None else mesh
        check_mesh(mesh)
        layout = cls(automatic(mesh), rings[0].axis if rings else "atoms")
        for ring in rings:
            if cls(automatic(ring.mesh), ring.axis) != layout:
                raise ValueError(
                    f"The model has a Ring on the axis {ring.axis!r} of {_describe(ring.mesh)}, "
                    f"but is to run on {_describe(mesh)}. Use one mesh and one axis throughout. "
                    "model.with_kernel(None) leaves the choice to mesh=."
                )
        owners = sorted({device.process_index for device in mesh.devices.flat})
        if len(owners) < jax.process_count() and owners != [jax.process_index()]:
            raise ValueError(
                f"The mesh has devices of only {len(owners)} of the {jax.process_count()} "
                "processes. Build it from all of jax.devices()."
            )
        return layout if layout.atoms in mesh.axis_names else layout._replace(atoms=None)

    @property
    def spans_hosts(self) -> bool:
        """Whether other processes hold some of the devices."""
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def _batch(self) -> dict[str, int]:
        """The sizes of the axes that split the batch, by name."""
        sizes = {} if self.mesh is None else self.mesh.shape
        return {name: size for name, size in sizes.items() if name != self.atoms}

    def fitted(self, model: T) -> T:
        """Return the model with a `Ring` as its kernel if the atoms are split, or else as it is."""
        if self.mesh is None or self.atoms is None or not isinstance(model, nnx.Module):
            return model
        return Model.with_kernel(model, Ring(self.mesh, self.atoms))  # pyright: ignore[reportArgumentType]

    def place(self, tree: PyTree) -> PyTree:
        """Put a whole copy of each array on every device."""
        if self.mesh is None:
            return tree
        whole = NamedSharding(self.mesh, jax.P())
        return jax.tree.map(lambda array: placed(array, whole), tree)

    def place_by_atoms(self, batch: PyTree) -> PyTree:
        """Pad arrays of shape (batch, atoms, …), and split them by atoms. See `unpadded`."""
        assert self.mesh is not None
        sharding = NamedSharding(self.mesh, jax.P(None, self.atoms))
        parts = self.mesh.shape[self.atoms]

        def place(array: AnyArray) -> _Padded:
            size = array.shape[1]
            padding = [(0, 0), (0, -size % parts)] + [(0, 0)] * (array.ndim - 2)
            return _Padded(placed(np.pad(array, padding), sharding), size)

        return jax.tree.map(place, batch)

    def split(self, tree: PyTree) -> PyTree:
        """Inside `map`, tell XLA to split arrays that have a row for each atom."""
        if self.mesh is None or self.atoms is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, jax.P(self.atoms)))

    def jit(self, f: Callable[..., T]) -> Callable[..., T]:
        """Compile a function, and give every device the whole of its results."""
        if self.mesh is None:
            return reusing_jit(f)
        whole = NamedSharding(self.mesh, jax.P())
        compiled = jax.jit(f, out_shardings=whole, compiler_options=quick_options())
        seen = set()

        def checked(*arguments: PyTree) -> T:
            # Programs that differ by as little as a constant would wait for each other for ever.
            shapes = tuple(map(jnp.shape, jax.tree.leaves(arguments)))
            if shapes not in seen:
                text = compiled.lower(*arguments).as_text().encode()
                processes.agree({"task, loss, optimizer or mesh": hashlib.sha256(text).hexdigest()})
                seen.add(shapes)
            return compiled(*arguments)

        call = checked if self.spans_hosts else compiled
        return for_several_cpus(call) if self.mesh.devices.flat[0].platform == "cpu" else call

    def local(self, tree: PyTree) -> PyTree:
        """Copy arrays that are whole on every device to this process's default device."""
        return tree if self.mesh is None else jax.tree.map(via_host, tree)

    def map(
        self, f: Callable[[PyTree, PyTree], T], shared: PyTree, xs: PyTree, in_turn: bool = False
    ) -> T:
        """Apply f(shared, x) to each example. A device takes its own at once, or else `in_turn`."""

        def each(shared: PyTree, xs: PyTree) -> T:
            one = functools.partial(f, shared)
            return jax.lax.map(one, xs) if in_turn else jax.vmap(one)(xs)

        if self.mesh is None or not self._batch:
            return each(shared, xs)
        axes = tuple(self._batch)
        parts = math.prod(self._batch.values())
        count = len(jax.tree.leaves(xs)[0])
        if count % parts:  # repeat some examples, and drop their results
            xs = jax.tree.map(lambda x: x[np.arange(count + -count % parts) % count], xs)

        # Sums over atoms cross devices, so there XLA splits the program, all but the ring.
        together = jax.vmap(functools.partial(f, shared), spmd_axis_name=axes)
        if self.atoms is None:
            # Each device runs the program of a single one, with its C++. Unchecked, because the
            # loops in ott and in users' code do not say how their carries vary.
            on_each_device = jax.shard_map(
                each,
                mesh=self.mesh,
                in_specs=(jax.P(), jax.P(axes)),
                out_specs=jax.P(axes),
                check_vma=False,
            )
            ys = on_each_device(shared, xs)
        elif in_turn:
            rounds = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]), xs)
            ys = jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), jax.lax.map(together, rounds))
        else:
            ys = together(xs)
        return jax.tree.map(lambda y: y[:count], ys)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Padded:
    """An array that is padded to split evenly, as a program's arguments must, and its own size."""

    array: jax.Array
    size: int = dataclasses.field(metadata={"static": True})


def unpadded(tree: PyTree) -> PyTree:
    """Under `jit`, remove the padding that `Layout.place_by_atoms` added."""

    def is_padded(part: object) -> bool:
        return isinstance(part, _Padded)

    def cut(part: _Padded | jax.Array) -> jax.Array:
        return part.array[:, : part.size] if isinstance(part, _Padded) else part

    return jax.tree.map(cut, tree, is_leaf=is_padded)


def without_set_mesh(f: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Decorate a function that takes its mesh as an argument, to ignore `jax.set_mesh`."""

    @functools.wraps(f)
    def wrapped(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
        with jax.set_mesh(None):
            return f(*arguments, **keywords)

    return wrapped


def all_devices(most: int | None = None) -> Mesh | None:
    """Return a mesh that splits the batch between all devices, or `None` if there is only one."""
    devices = jax.devices()[:most]
    return Mesh(np.array(devices), ("batch",)) if len(devices) > 1 else None


def _describe(mesh: Mesh) -> str:
    """Describe a mesh for an error message."""
    return f"the mesh {dict(mesh.shape)} of the devices {mesh.device_ids.ravel().tolist()}"
