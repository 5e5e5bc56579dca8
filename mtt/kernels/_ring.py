"""Attention over a measure whose atoms are split between devices."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from mtt._jax.sharding import automatic, varying
from mtt._util.checks import check_mesh, is_traced
from mtt.kernels._derivatives import Gradients, Inputs, Softmax, differentiable
from mtt.kernels._fused import Native, runs_natively
from mtt.kernels._kernel import Averages, Kernel, Keys, Queries, Times, Values, Weights
from mtt.kernels._softmax import quotient
from mtt.kernels._tiled import InTiles

State = TypeVar("State")


@final
@dataclass(frozen=True)
class Ring(Kernel):
    """Attention with the atoms split between the devices along one axis of a mesh.

    Each device keeps its queries, while the blocks of keys and values go round the ring. On each
    block it runs the fused kernel if it is a CPU, and otherwise the tiled one. So its memory is
    linear in its own share of the atoms, in the backward pass too.

    Args:
        mesh: The devices.
        axis: The name of the axis that splits the atoms.

    >>> ring = mtt.kernels.Ring(jax.make_mesh((jax.device_count(),), ("atoms",)))
    >>> zeros, values = jnp.zeros((2, 1, 1)), jnp.array([[[0.0]], [[4.0]]])
    >>> print(f"{mtt.attend(zeros[:1], zeros, values, [1, 3], kernel=ring).item():.3f}")
    3.000
    """

    mesh: Mesh
    axis: str = "atoms"

    def __post_init__(self) -> None:
        check_mesh(self.mesh, self.axis)

    def _receive(self, arrays: Any) -> Any:
        def free(array: Array) -> Array:  # JAX moves an array that is pinned to no device
            pinned = not is_traced(array) and array.committed and len(array.devices()) == 1
            return jnp.asarray(np.asarray(array)) if pinned else array

        return jax.tree.map(free, arrays)

    def _average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        def on_each_device(*inputs: Any) -> Averages:
            return differentiable(_Round(self.axis), inputs)

        manual = jax.sharding.get_abstract_mesh().manual_axes
        if self.axis in manual:  # the caller's `shard_map` has split the atoms
            return on_each_device(q, k, v, w, times)
        if manual:  # JAX cannot differentiate one `shard_map` inside another
            raise ValueError(
                f"A Ring inside a shard_map over {manual} needs that to split {self.axis!r} too. "
                f"For a batch, use jax.vmap(..., spmd_axis_name={manual[0]!r})."
            )
        atoms, devices = w.ndim - 1, self.mesh.shape[self.axis]

        def pad(array: Array) -> Array:  # with dead keys, and queries that are dropped again
            extra = [(0, -n % devices if i == atoms else 0) for i, n in enumerate(array.shape)]
            return jnp.pad(array, extra)

        spec = jax.P(*[None] * atoms, self.axis)
        mesh = automatic(self.mesh)
        # Unchecked, as JAX's check fails under `vmap` with `spmd_axis_name`.
        split = jax.shard_map(
            on_each_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        return split(*jax.tree.map(pad, (q, k, v, w, times)))[..., : q.shape[-3], :, :]


class _Round(NamedTuple):
    """The passes as one device sees them. Each has every block of keys visit its queries."""

    axis: str

    def forward(self, inputs: Inputs) -> Softmax:
        def merged(local: Any, inputs: Inputs) -> Softmax:
            def visit(so_far: Softmax, block: Inputs) -> Softmax:
                return _merge(so_far, local.forward(block), local.exp)

            return self._circulate(visit, _nothing(inputs), inputs)

        return _with_local_kernel(merged, inputs)

    def backward(self, inputs: Inputs, known: Softmax, g: Averages, wants_dw: bool) -> Gradients:
        def summed(local: Any, inputs: Inputs, known: Softmax, g: Averages) -> Gradients:
            # Given the whole measure's softmax, a block's terms need nothing of the other blocks.
            # Its own gradients follow it round, and the last pass brings them home.
            def visit(sums: Gradients, block: Inputs) -> Gradients:
                dq, *others = map(jnp.add, sums, local.backward(block, known, g, wants_dw))
                return dq, *self._pass_on(others)

            return self._circulate(visit, tuple(map(jnp.zeros_like, inputs[:4])), inputs)

        return _with_local_kernel(summed, inputs, known, g)

    def plain(self, inputs: Inputs) -> Averages:
        # The peak comes first. A merge would lose the derivative in the weights of an empty block.
        def higher(peak: Array, block: Inputs) -> Array:
            return jnp.maximum(peak, local.peak(block))

        def add(sums: tuple[Array, ...], block: Inputs) -> tuple[Array, ...]:
            return tuple(map(jnp.add, sums, local.integrals(block, peak)))

        local, start = InTiles(), _nothing(inputs)
        peak = self._circulate(higher, start.peak, jax.lax.stop_gradient(inputs))
        return quotient(*self._circulate(add, (start.out, start.mass), inputs))

    def _circulate(
        self, visit: Callable[[State, Inputs], State], state: State, inputs: Inputs
    ) -> State:
        """Fold `visit` over the blocks. The next one can travel while this one is worked on."""
        q, k, v, w, times = inputs
        query_times, key_times = times or (None, None)

        def at(block: Any) -> Inputs:
            k, v, w, key_times = block
            return q, k, v, w, None if query_times is None else (query_times, key_times)

        def step(carry: tuple[State, Any], _: None) -> Any:
            state, block = carry
            return (visit(state, at(block)), self._pass_on(block)), None

        # The last pass is not needed. Without it a ring of two would be no loop, and XLA would keep
        # the block that came by until the backward pass.
        start = varying((state, (k, v, w, key_times)), like=inputs)
        return jax.lax.scan(step, start, length=jax.lax.axis_size(self.axis))[0][0]

    def _pass_on(self, arrays: Any) -> Any:
        size = jax.lax.axis_size(self.axis)
        neighbours = [(i, (i + 1) % size) for i in range(size)]
        return jax.lax.ppermute(arrays, self.axis, neighbours) if size > 1 else arrays


def _with_local_kernel(work: Callable[..., Any], inputs: Inputs, *more: Any) -> Any:
    """work(local, inputs, *more), on the kernel of the platform that the program is lowered for."""
    in_jax = functools.partial(work, InTiles())
    if not runs_natively(inputs[0]):
        return in_jax(inputs, *more)
    native = functools.partial(work, Native.fastest())
    return jax.lax.platform_dependent(inputs, *more, cpu=native, default=in_jax)


def _nothing(inputs: Inputs) -> Softmax:
    """The softmax over no keys."""
    q, _, v, *_ = inputs
    out, mass = (jnp.zeros((*q.shape[:-1], size), q.dtype) for size in (v.shape[-1], 1))
    return Softmax(out, jnp.full_like(mass, -jnp.inf), mass)


def _merge(a: Softmax, b: Softmax, exp: Callable[[Array], Array]) -> Softmax:
    """Attention over a mixture: the mean of attention over its parts, weighted by their masses."""
    peak = jnp.maximum(a.peak, b.peak)
    shift = jnp.where(peak == -jnp.inf, 0, peak)
    left, right = (part.mass * exp(part.peak - shift) for part in (a, b))
    mass = left + right
    return Softmax(quotient(left, mass) * a.out + quotient(right, mass) * b.out, peak, mass)
