"""Checks the kernels of a model, which a folder never holds.

Leaving a kernel out loses nothing, as long as it computes softmax attention.
"""

import jax
import numpy as np
from flax import nnx

from mtt._util import warn
from mtt.kernels import Dense, Kernel, attend
from mtt.saving._records import is_record

_ATOMS = 300  # more than the usual window or top-k
_ROUNDING = 0.03  # of the largest average, which allows for bfloat16


def warn_of_lost_kernels(model: nnx.Module) -> None:
    """Warn of each kernel of the user's that gives other averages than mtt's own."""
    held = (vars(module).get("kernel") for _, module in nnx.iter_modules(model))
    for kernel in {kernel for kernel in held if isinstance(kernel, Kernel)}:
        if not is_record(type(kernel)) and not _is_softmax(kernel):
            warn(
                f"The kernel {type(kernel).__name__} does not give softmax attention on a trial "
                "call. A kernel is never saved, so the loaded model will compute something else. "
                "To save another kind of attention, write it as an mtt.Mixer. Or else, after "
                "loading, call model.with_kernel(kernel)."
            )


def _is_softmax(kernel: Kernel) -> bool:
    """Compare a kernel with the dense one on random inputs, without times and with them."""
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(3, _ATOMS, 2, 8)).astype(np.float32)
    q *= np.geomspace(0.3, 4, _ATOMS, dtype=np.float32)[:, None, None]  # from flat to sharp
    weights = rng.exponential(size=_ATOMS)
    for times in (None, np.arange(_ATOMS)):
        expected = attend(q, k, v, weights, times, times, Dense())
        try:
            found = jax.device_get(attend(q, k, v, weights, times, times, kernel))
        except Exception:  # it may refuse these shapes in any way, which must not stop the save
            if times is None:
                return False
            continue  # it need not be causal
        if not np.abs(found - expected).max() <= _ROUNDING * np.abs(expected).max():
            return False
    return True
