"""What every kernel implements."""

import abc
from typing import TypeVar

from jaxtyping import Array, Float, Real

from mtt._util import share_method

Tree = TypeVar("Tree")

Queries = Float[Array, "*batch m H k"]
Keys = Float[Array, "*batch n H k"]
Values = Float[Array, "*batch n H d_head"]
Weights = Float[Array, "*batch n"]
Times = tuple[Real[Array, "*batch m"], Real[Array, "*batch n"]] | None
Averages = Float[Array, "*batch m H d_head"]
LogMasses = Float[Array, "*batch m H"]

REMEDY = "Use kernel=None or mtt.kernels.Tiled()."  # for a call that a kernel cannot take


class Kernel(abc.ABC):
    """A way to compute `mtt.attend`: `Dense`, `Tiled`, `Fused`, `Scalar`, `Flash` or `Ring`.

    A kernel of your own is a frozen dataclass that implements `average`. This one asks a GPU not
    to round its products:

    >>> import dataclasses
    >>> import jax
    >>> import jax.numpy as jnp
    >>> import mtt
    >>> @dataclasses.dataclass(frozen=True)
    ... class Precise(mtt.kernels.Kernel):
    ...     def average(self, q, k, v, w, times):
    ...         with jax.default_matmul_precision("highest"):
    ...             return mtt.kernels.Tiled().average(q, k, v, w, times)
    >>> zeros, values = jnp.zeros((2, 1, 1)), jnp.array([[[0.0]], [[4.0]]])
    >>> print(f"{mtt.attend(zeros[:1], zeros, values, [1, 3], kernel=Precise()).item():.3f}")
    3.000
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        share_method(cls, "average", "_average")

    @abc.abstractmethod
    def average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        """Σⱼ wⱼ exp(⟨q, kⱼ⟩/√k) vⱼ / Σⱼ wⱼ exp(⟨q, kⱼ⟩/√k), for each query and head.

        `mtt.attend` calls it under `jax.jit`, with the kernel as a static argument. The arrays
        are checked and not empty. They share one batch shape, and q, k, v and w share one float
        type of at least 32 bits. A kernel must guarantee that:

        - A key of weight zero changes no value, even if it holds NaN or has the largest logit.
        - A query sees only the keys whose time is at most its own, whatever the others hold.
        - A query that sees no mass gets zero.
        - JAX can batch and differentiate it. At a weight of zero, the derivative is one-sided.

        A call that it cannot take should raise `ValueError`.

        Args:
            q: Queries, (*batch, m, H, k).
            k: Keys, (*batch, n, H, k).
            v: Values, (*batch, n, H, d_head).
            w: The keys' weights, (*batch, n). They are non-negative, and need not sum to 1.
            times: `None`, or the queries' times (*batch, m) and the keys' (*batch, n), in one type.

        Returns:
            The averages, (*batch, m, H, d_head).
        """

    def average_and_log_mass(
        self, q: Queries, k: Keys, v: Values, w: Weights, times: Times
    ) -> tuple[Averages, LogMasses]:
        """`average`, and the log-mass log(Σⱼ wⱼ exp(⟨q, kⱼ⟩/√k) / Σⱼ wⱼ) over the visible keys.

        The log-mass is −∞ where a query sees no mass. Unless a kernel overrides this method, it
        comes from a second pass, through the default kernel.
        """
        from mtt.kernels._default import Default  # which is itself a kernel

        _, log_mass = Default().average_and_log_mass(q, k, v[..., :1], w, times)
        return self.average(q, k, v, w, times), log_mass

    def _receive(self, arrays: Tree) -> Tree:
        """The arrays, on devices that this kernel can take them from."""
        return arrays


def check_kernel(kernel: object) -> None:
    """Refuse anything but a kernel or `None`."""
    if kernel is not None and not isinstance(kernel, Kernel):
        raise ValueError(
            f"kernel must be None or a value such as mtt.kernels.Tiled(), got {kernel!r}."
        )
