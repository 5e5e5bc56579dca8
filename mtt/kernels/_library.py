"""Finds the compiled library, and registers it with XLA."""

import ctypes
import functools
import importlib.metadata
from pathlib import Path
from typing import NamedTuple

import jax

INSTRUCTION_SETS = ("avx512", "avx2", "neon")  # the fastest first
_FILE = "libmtt_fused.so"
_TARGETS = ("mtt_forward", "mtt_backward", "mtt_layer_forward", "mtt_layer_backward")


class Library(NamedTuple):
    """The instruction sets that the fused kernel can use here, or else why there are none."""

    instruction_sets: tuple[str, ...] = ()
    problem: str | None = None


def _locate() -> Path | None:
    """Find the file of the compiled library, if it was built."""
    candidates = [Path(__file__).with_name(_FILE)]
    # An editable install keeps what it built in site-packages, away from the source.
    for distribution in importlib.metadata.distributions(name="mtt"):
        candidates.append(Path(str(distribution.locate_file(f"mtt/kernels/{_FILE}"))))
    return next((path for path in candidates if path.is_file()), None)


@functools.cache
def library() -> Library:
    """Load the library and register its functions with XLA, on the first call alone."""
    path = _locate()
    if path is None:
        return Library(
            problem="it was not built when mtt was installed. Install GCC or Clang with C++17, "
            "then install mtt again; `pip install -v` shows the build"
        )
    try:
        native = ctypes.CDLL(str(path))
    except OSError as error:
        return Library(problem=f"its library does not load ({error}). Install mtt again")
    native.mtt_supports.restype = ctypes.c_bool
    supported = tuple(name for name in INSTRUCTION_SETS if native.mtt_supports(name.encode()))
    if not supported:
        return Library(problem="this CPU has neither AVX2 with FMA nor NEON")
    for name in _TARGETS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(native[name]), platform="cpu")
    return Library(supported)
