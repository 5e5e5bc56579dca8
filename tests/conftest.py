import gc
import os
import pathlib

import jax
import pytest
from cuda_on_host import CudaOnHost

import mtt
from mtt.kernels._library import cuda_problem, library

collect_ignore = [
    "sequence/record_references.py",  # a script, which needs torch
    "support",  # a second import would register its classes again
]

ON_CPU = jax.default_backend() == "cpu"
KERNELS = {
    "dense": mtt.kernels.Dense(),
    "tiled": mtt.kernels.Tiled(queries=5, keys=7),  # small, so that small inputs span many tiles
    **{name: mtt.kernels.Fused(name) for name in library().instruction_sets if ON_CPU},
}
ON_HOST = "MTT_CUDA_ON_HOST" in os.environ  # then the CUDA kernel takes the place of all others
if ON_HOST:
    KERNELS = {"cuda": CudaOnHost()}
elif not ON_CPU and not cuda_problem():
    KERNELS["cuda"] = mtt.kernels.Fused()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and not ON_CPU:
        pytest.skip("JAX is not on the CPU")


@pytest.fixture(autouse=True, scope="module")
def _room_for_programs():
    """Each compiled program holds memory maps, and Linux allows a process 65,530 of them."""
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="module")
def optimised():
    """Compiles as for users, which pays where training takes longer than compiling."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(params=KERNELS)
def kernel(request):
    """Runs a test through every kernel that this machine has."""
    return KERNELS[request.param]


@pytest.fixture(params=["default", *KERNELS])
def kernel_or_default(request):
    """The same, and then through the choice that `kernel=None` makes."""
    return KERNELS.get(request.param)


@pytest.fixture
def fused():
    """The fused kernel of the device that JAX uses."""
    if "cuda" in KERNELS:
        return KERNELS["cuda"]
    if library().problem or not ON_CPU:
        pytest.skip(f"no fused kernel: {library().problem or 'JAX is not on the CPU'}")
    return mtt.kernels.Fused()


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
