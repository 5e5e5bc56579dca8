"""The kernels for one device. Each checks its settings, and chooses a pass."""

from dataclasses import dataclass
from typing import final

from mtt._util import check_counts, is_symbolic
from mtt.kernels._default import MOST_PANELS, by_default, fastest, with_scalar_keys
from mtt.kernels._kernel import OnePass
from mtt.kernels._library import library
from mtt.kernels._native import Native
from mtt.kernels._softmax import dense
from mtt.kernels._tiled import InTiles, by_platform
from mtt.kernels._types import Attended, Inputs


@final
@dataclass(frozen=True)
class Default(OnePass):
    """The kernel that `kernel=None` stands for."""

    def _attend(self, inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
        return by_default(inputs, wants_log, space)


@final
@dataclass(frozen=True)
class Dense(OnePass):
    """Attention by the plain formula, which holds all m × n logits at once.

    It is the reference for the other kernels. Its memory is quadratic, so use it on few atoms.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> dense = mtt.kernels.Dense()
    >>> zeros, values = jnp.zeros((2, 1, 1)), jnp.array([[[0.0]], [[4.0]]])
    >>> print(f"{mtt.attend(zeros[:1], zeros, values, [1, 3], kernel=dense).item():.3f}")
    3.000
    """

    def _attend(self, inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
        return dense(inputs, wants_log, space)


@final
@dataclass(frozen=True)
class Tiled(OnePass):
    """Attention one tile of logits at a time, for any platform and dtype.

    Memory is linear in the atoms, because the backward pass computes each tile again. On a CPU it
    skips a tile of dead or future keys, if all the examples of a batch allow it.

    Args:
        queries: The most queries in a tile.
        keys: The most keys in a tile.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> tiled = mtt.kernels.Tiled(queries=64, keys=512)
    >>> zeros, values = jnp.zeros((2, 1, 1)), jnp.array([[[0.0]], [[4.0]]])
    >>> print(f"{mtt.attend(zeros[:1], zeros, values, [1, 3], kernel=tiled).item():.3f}")
    3.000
    """

    queries: int = 256
    keys: int = 256

    def __post_init__(self) -> None:
        check_counts(queries=self.queries, keys=self.keys)

    def _attend(self, inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
        on_cpu = InTiles(self.queries, self.keys, skips=True, space=space)
        return by_platform(inputs, wants_log, on_cpu.attend, on_cpu._replace(skips=False).attend)


@final
@dataclass(frozen=True)
class Fused(OnePass):
    """Attention in C++ on a CPU's vector instructions, and in CUDA on an NVIDIA GPU's tensor cores.

    It computes in float32, in memory linear in the atoms, and skips dead and future keys. On a GPU
    its products follow `jax.default_matmul_precision`, as JAX's own do. The tiled kernel stands in
    for float64, on an accelerator that lacks the CUDA kernel, and there for heads larger than 64.

    Args:
        instruction_set: On a CPU, "avx512", "avx2" or "neon". The default is its fastest.

    >>> from flax import nnx
    >>> import mtt
    >>> try:
    ...     kernel = mtt.kernels.Fused()
    ... except ValueError:  # mtt was installed without a compiler
    ...     kernel = mtt.kernels.Tiled()
    >>> gamma = mtt.Attention(3, kernel=kernel, rngs=nnx.Rngs(0))
    """

    instruction_set: str | None = None

    def __post_init__(self) -> None:
        supported, problem = library()
        if problem:
            raise ValueError(f"The fused kernel is not available: {problem}.")
        if self.instruction_set not in (None, *supported):
            raise ValueError(
                f"instruction_set must be one that this CPU has, {' or '.join(supported)}, "
                f"got {self.instruction_set!r}."
            )

    def _attend(self, inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
        return fastest(inputs, wants_log, Native(self.instruction_set, space=space))


@final
@dataclass(frozen=True)
class Scalar(OnePass):
    """Attention with keys of size k = 1, in time linear in the atoms, and accurate to rounding.

    The queries fall into panels of width 4 / (the largest key − the smallest), and each occupied
    panel costs one pass over the keys. Causal attention, and queries beyond the range that
    `panels` sets, go to a quadratic kernel.

    Args:
        panels: The most panels that a head's queries may occupy. A query may also lie at most
            eight times this many panels from 0.

    >>> import numpy as np
    >>> import mtt
    >>> x = np.linspace(0, 1, 100_001).reshape(-1, 1, 1)
    >>> out = mtt.attend(x, x, x, np.ones(len(x)), kernel=mtt.kernels.Scalar())
    >>> print(f"{out[-1].item():.4f} {1 / (np.e - 1):.4f}")
    0.5820 0.5820
    """

    panels: int = MOST_PANELS

    def __post_init__(self) -> None:
        check_counts(panels=self.panels)
        if self.panels > 2**16:  # farther out, a float32 query could round into the wrong panel
            raise ValueError(f"panels must be at most {2**16}, got {self.panels}.")

    def _attend(self, inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
        key_dim = inputs.q.shape[-1]
        if key_dim != 1:
            raise ValueError(
                f"The scalar kernel needs keys of size k = 1, got k = {key_dim}. "
                "Use kernel=None, which takes it for the heads that it suits."
            )
        if is_symbolic(inputs.q.shape[-3], inputs.k.shape[-3]):  # the series must know its sizes
            return by_default(inputs, wants_log)
        return with_scalar_keys(inputs, wants_log, int(self.panels))
