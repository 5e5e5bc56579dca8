"""Attention over a measure whose atoms are split between devices."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from mtt._jax import automatic, varying
from mtt._util import check_mesh, is_traced
from mtt.kernels._cuda import OnGpu, runs_in_cuda
from mtt.kernels._derivatives import Gradients, Softmax, differentiable
from mtt.kernels._kernel import OnePass
from mtt.kernels._native import Native, runs_natively
from mtt.kernels._softmax import attended
from mtt.kernels._tiled import InTiles, KeyBlock, accelerator_tiles, by_platform, cpu_tiles, merged
from mtt.kernels._types import Attended, Averages, Inputs, PerHead

Tree = TypeVar("Tree")
Local = InTiles | Native | OnGpu  # the passes that a device runs on one block


@final
@dataclass(frozen=True)
class Ring(OnePass):
    """Attention with the atoms split between the devices along one axis of a mesh.

    Each device keeps its queries, while the blocks of keys and values go round the ring. On each
    block it runs the fused kernel where it can, and otherwise the tiled one. So its memory is
    linear in its own share of the atoms, in the backward pass too.

    Args:
        mesh: The devices.
        axis: The name of the axis that splits the atoms.

    >>> import jax
    >>> import jax.numpy as jnp
    >>> import mtt
    >>> ring = mtt.kernels.Ring(jax.make_mesh((jax.device_count(),), ("atoms",)))
    >>> zeros, values = jnp.zeros((2, 1, 1)), jnp.array([[[0.0]], [[4.0]]])
    >>> print(f"{mtt.attend(zeros[:1], zeros, values, [1, 3], kernel=ring).item():.3f}")
    3.000
    """

    mesh: Mesh
    axis: str = "atoms"

    def __post_init__(self) -> None:
        check_mesh(self.mesh, self.axis)

    def _receive(self, arrays: Tree) -> Tree:
        def unpin(array: Array) -> Array:  # JAX moves an array that is pinned to no device
            if not is_traced(array) and array.committed and len(array.devices()) == 1:
                return jnp.asarray(np.asarray(array))
            return array

        return jax.tree.map(unpin, arrays)

    def _log_total(self, inputs: Inputs) -> PerHead:
        """Sum the weights on all devices, by attention with one head whose logits are 0."""
        q, k, _, w, times = inputs
        no_query = jnp.zeros_like(q[..., :1, :1])
        if times is None:  # all queries see the same
            no_query = no_query[..., :1, :, :]
        no_key = jnp.zeros_like(k[..., :1, :1])
        _, log_total = self._attend(Inputs(no_query, no_key, no_key, w, times), wants_log=True)
        assert log_total is not None
        return log_total

    def _attend(self, inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
        passes = _RingPasses(self.axis, space)
        on_each_device = functools.partial(differentiable, passes, wants_log=wants_log)

        manual = jax.sharding.get_abstract_mesh().manual_axes
        if self.axis in manual:  # the caller's `shard_map` has split the atoms
            return on_each_device(inputs)
        if manual:  # JAX cannot differentiate one `shard_map` inside another
            raise ValueError(
                f"A Ring inside a shard_map over {manual} needs that to split {self.axis!r} too. "
                f"For a batch, use jax.vmap(..., spmd_axis_name={manual[0]!r})."
            )
        atoms_axis = inputs.w.ndim - 1
        devices = self.mesh.shape[self.axis]

        def pad(array: Array) -> Array:  # with dead keys, and queries that are dropped again
            padding = [(0, 0)] * array.ndim
            padding[atoms_axis] = (0, -array.shape[atoms_axis] % devices)
            return jnp.pad(array, padding)

        spec = jax.P(*[None] * atoms_axis, self.axis)
        mesh = automatic(self.mesh)
        # Unchecked, as JAX's check fails under `vmap` with `spmd_axis_name`.
        split = jax.shard_map(
            on_each_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        m = inputs.q.shape[-3]
        return jax.tree.map(lambda array: array[..., :m, :, :], split(jax.tree.map(pad, inputs)))


class _Visit(NamedTuple, Generic[Tree]):
    """A device's result so far, and the block of keys that it holds now."""

    state: Tree
    block: KeyBlock


class _RingPasses(NamedTuple):
    """The passes on one device of the ring. In each, every block of keys visits its queries."""

    axis: str
    space: int  # how many leading coordinates of q and k are places

    def forward(self, inputs: Inputs) -> Softmax:
        def over_all_blocks(local: Local, inputs: Inputs) -> Softmax:
            def visit(so_far: Softmax, block: Inputs) -> Softmax:
                both = jax.tree.map(lambda *pair: jnp.stack(pair), so_far, local.forward(block))
                return merged(both, local.exp)

            return self._circulate(visit, _empty_softmax(inputs), inputs)

        return self._with_local_kernel(over_all_blocks, inputs)

    def log_sum(self, known: Softmax) -> PerHead:
        on_cpu = Native() if runs_natively(known.out) else cpu_tiles()
        elsewhere = accelerator_tiles()  # which shares the natural logarithm with CUDA
        return jax.lax.platform_dependent(known, cpu=on_cpu.log_sum, default=elsewhere.log_sum)

    def backward(self, inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
        def summed(local: Local, inputs: Inputs, known: Softmax, g: Attended) -> Gradients:
            # Given the whole measure's softmax, a block's terms need nothing of the other blocks.
            # Its own gradients follow it round, and the last pass brings them home.
            def visit(sums: Gradients, block: Inputs) -> Gradients:
                terms = local.backward(block, known, g, wants_dw)
                dq, dk, dv, dw = jax.tree.map(jnp.add, sums, terms)
                return Gradients(dq, *self._pass_on((dk, dv, dw)))

            zeros = Gradients(*map(jnp.zeros_like, inputs.variables))
            return self._circulate(visit, zeros, inputs)

        return self._with_local_kernel(summed, inputs, known, g)

    def plain(self, inputs: Inputs, wants_log: bool) -> Attended:
        on_cpu = functools.partial(self._in_two_rounds, cpu_tiles(space=self.space))
        elsewhere = functools.partial(self._in_two_rounds, accelerator_tiles(space=self.space))
        return by_platform(inputs, wants_log, on_cpu, elsewhere)

    def _in_two_rounds(self, local: InTiles, inputs: Inputs, wants_log: bool) -> Attended:
        """Attend in plain JAX, with one round for the peak and one for the sums."""
        empty = _empty_softmax(inputs)

        # The peak comes first. A merge would lose the derivative in the weights of an empty block.
        def higher(peak: PerHead, block: Inputs) -> PerHead:
            return jnp.maximum(peak, local.peak(block))

        peak = self._circulate(higher, empty.peak, jax.lax.stop_gradient(inputs))

        def add(sums: tuple[Averages, PerHead], block: Inputs) -> tuple[Averages, PerHead]:
            return jax.tree.map(jnp.add, sums, local.integrals(block, peak))

        numerator, mass = self._circulate(add, (empty.out, empty.mass), inputs)
        return attended(numerator, mass, peak, wants_log)

    def _circulate(
        self, visit: Callable[[Tree, Inputs], Tree], state: Tree, inputs: Inputs
    ) -> Tree:
        """Fold `visit` over all blocks of keys. The next can travel while this one is in use."""
        query_times, key_times = inputs.times or (None, None)
        own_block = KeyBlock(inputs.k, inputs.v, inputs.w, key_times)

        def step(now: _Visit[Tree], _: None) -> tuple[_Visit[Tree], None]:
            state = visit(now.state, now.block.seen_by(inputs.q, query_times))
            return _Visit(state, self._pass_on(now.block)), None

        # The last pass is not needed. Without it a ring of two would be no loop, and XLA would keep
        # the block that came by until the backward pass.
        start = varying(_Visit(state, own_block), like=inputs)
        end, _ = jax.lax.scan(step, start, length=jax.lax.axis_size(self.axis))
        return end.state

    def _pass_on(self, arrays: Tree) -> Tree:
        """Send the arrays to the next device, and return those of the one before."""
        size = jax.lax.axis_size(self.axis)
        if size == 1:
            return arrays
        neighbours = [(i, (i + 1) % size) for i in range(size)]
        return jax.lax.ppermute(arrays, self.axis, neighbours)

    def _with_local_kernel(
        self, work: Callable[..., Tree], inputs: Inputs, *more: Softmax | Attended
    ) -> Tree:
        """Call work(local, inputs, *more), with the passes for the program's platform."""
        space = self.space
        on_cpu = Native(space=space) if runs_natively(inputs.q) else cpu_tiles(space=space)
        elsewhere = OnGpu(space) if runs_in_cuda(inputs, space) else accelerator_tiles(space=space)
        return jax.lax.platform_dependent(
            inputs,
            *more,
            cpu=functools.partial(work, on_cpu),
            default=functools.partial(work, elsewhere),
        )


def _empty_softmax(inputs: Inputs) -> Softmax:
    """Return the softmax over no keys, from which a merge starts."""
    rows = inputs.q.shape[:-1]
    out = jnp.zeros((*rows, inputs.v.shape[-1]), inputs.q.dtype)
    mass = jnp.zeros((*rows, 1), inputs.q.dtype)
    return Softmax(out, jnp.full_like(mass, -jnp.inf), mass)
