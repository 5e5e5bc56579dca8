"""Finds the compiled libraries, registers them with XLA, and calls them."""

import ctypes
import functools
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from mtt._jax import varying

Shapes = Sequence[tuple[int, ...]]

INSTRUCTION_SETS = ("avx512", "avx2", "neon")  # the fastest first
_TARGETS = (
    "mtt_forward",
    "mtt_backward",
    "mtt_geometric_forward",
    "mtt_geometric_backward",
    "mtt_layer_forward",
    "mtt_layer_backward",
)
_CUDA_FILE = "libmtt_cuda.so"
_CUDA_TARGETS = ("mtt_cuda_forward", "mtt_cuda_backward")
_OLDEST_GPU = 8.0  # Ampere's compute capability, the first with tensor cores for float32


class Library(NamedTuple):
    """The instruction sets that the fused kernel can use here, or else why there are none."""

    instruction_sets: tuple[str, ...] = ()
    problem: str | None = None


def _locate(name: str) -> Path | None:
    """Find the file of a compiled library, if it was built."""
    candidates = [Path(__file__).with_name(name)]
    # An editable install keeps what it built in site-packages, away from the source.
    for distribution in importlib.metadata.distributions(name="mtt"):
        candidates.append(Path(str(distribution.locate_file(f"mtt/kernels/{name}"))))
    return next((path for path in candidates if path.is_file()), None)


@functools.cache
def library() -> Library:
    """Load the library and register its functions with XLA, on the first call alone."""
    path = _locate("libmtt_fused.so")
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


def has_cuda() -> bool:
    """Tell whether this process has an NVIDIA GPU."""
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


def cuda_is_built() -> bool:
    """Tell whether mtt was installed with its CUDA kernel."""
    return _locate(_CUDA_FILE) is not None


@functools.cache
def cuda_problem() -> str | None:
    """Load the CUDA kernel and register it with XLA, or else say why it cannot run here."""
    if not has_cuda():
        return "JAX sees no NVIDIA GPU"
    oldest = min(float(gpu.compute_capability) for gpu in jax.local_devices(backend="cuda"))
    if oldest < _OLDEST_GPU:
        return f"it needs a GPU of compute capability {_OLDEST_GPU}, and this one has {oldest}"
    path = _locate(_CUDA_FILE)
    if path is None:
        return (
            "it was not built when mtt was installed. Put nvcc from CUDA 12 or later on the PATH, "
            "then install mtt again; `pip install -v` shows the build"
        )
    try:
        native = ctypes.CDLL(str(path))
    except OSError as error:
        return f"its library does not load ({error}). Install mtt again"
    native.mtt_cuda_problem.restype = ctypes.c_char_p
    if error := native.mtt_cuda_problem():
        return f"CUDA says: {error.decode()}. Install mtt again with an nvcc that suits the driver"
    for name in _CUDA_TARGETS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(native[name]), platform="CUDA")
    return None


def call_entry_point(name: str, shapes: Shapes, *trees: PyTree, **settings: Any) -> Sequence[Array]:
    """Call a function of either library, whose float32 results have these shapes."""
    arrays = jax.tree.leaves(trees)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    call = jax.ffi.ffi_call(name, results, vmap_method="expand_dims")
    return varying(call(*arrays, **settings), like=arrays)
