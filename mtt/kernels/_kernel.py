"""What every kernel implements."""

import abc
from typing import Any

from jaxtyping import Array, Float, Real

Queries = Float[Array, "*batch m H k"]
Keys = Float[Array, "*batch n H k"]
Values = Float[Array, "*batch n H d_head"]
Weights = Float[Array, "*batch n"]
Times = tuple[Real[Array, "*batch m"], Real[Array, "*batch n"]] | None
Averages = Float[Array, "*batch m H d_head"]

REMEDY = "Use kernel=None or mtt.kernels.Tiled()."  # for a call that a kernel cannot take


class Kernel(abc.ABC):
    """A way to compute `mtt.attend`: `Dense`, `Tiled`, `Fused`, `Scalar`, `Flash` or `Ring`."""

    @abc.abstractmethod
    def _average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        """Attend, given checked and non-empty arrays of one dtype and one batch shape."""

    def _receive(self, arrays: Any) -> Any:
        """The arrays, on devices that this kernel can take them from."""
        return arrays


def check_kernel(kernel: object) -> None:
    """Refuse anything but a kernel or `None`."""
    if kernel is not None and not isinstance(kernel, Kernel):
        raise ValueError(
            f"kernel must be None or a value such as mtt.kernels.Tiled(), got {kernel!r}."
        )
