"""The CUDA kernel's own source, compiled to run on a CPU. See cuda/hardware.cuh."""

import ctypes
import dataclasses
import functools
import hashlib
import os
import pathlib
import subprocess

import filelock
import jax

import mtt
from mtt._jax import _library_calls
from mtt.kernels import _cuda, _library
from mtt.kernels._kernel import OnePass

ROOT = pathlib.Path(__file__).parents[2]
FOLDERS = [ROOT / "tests/support/cuda", ROOT / "mtt/kernels/native/cuda"]  # the stand-in first
SHARED = ["batch.h", "buffers.h", "layout.h"]  # with the kernel for the CPU
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
FLAGS += ["-Wall", "-Werror", "-Wno-unknown-pragmas", *os.environ.get("CXXFLAGS", "").split()]


def built():
    """The library's file, which is kept until its source changes."""
    sources = [path.read_bytes() for folder in FOLDERS for path in sorted(folder.iterdir())]
    sources += [(FOLDERS[1].parent / name).read_bytes() for name in SHARED]
    digest = hashlib.sha256(repr([sources, FLAGS, jax.__version__]).encode()).hexdigest()
    path = ROOT / ".pytest_cache" / "cuda_on_host" / f"{digest[:16]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            includes = [f"-I{folder}" for folder in FOLDERS] + ["-isystem", jax.ffi.include_dir()]
            partial = path.with_suffix(".partial")
            source = FOLDERS[0] / "library.cc"
            subprocess.run(["c++", *FLAGS, *includes, source, "-o", partial], check=True)
            partial.rename(path)
    return path


@functools.cache
def register():
    native = ctypes.CDLL(str(built()))
    for name in _library._CUDA_TARGETS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(native[name]), platform="cpu")
    _library_calls._PLATFORMS.add("cpu")  # no other kernel reaches that choice on a CPU


@dataclasses.dataclass(frozen=True)
class CudaOnHost(OnePass):
    """What `Fused` does on a GPU."""

    def _attend(self, inputs, wants_log, space=0):
        register()
        if not _cuda.suits_cuda(inputs, space):
            return mtt.kernels.Fused()._attend(inputs, wants_log, space)
        return _cuda.in_cuda(inputs, wants_log, space)
