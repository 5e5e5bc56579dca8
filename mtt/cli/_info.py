"""`mtt info`."""

import os
import platform
from pathlib import Path

import jax

from mtt._util import version_of
from mtt.kernels import cuda_is_built, cuda_problem, library

_PACKAGES = ("mtt", "jax", "jaxlib", "flax", "optax", "ott-jax", "pot", "orbax-checkpoint")
_DEVICE_FILES = Path("/dev")


def default_kernel() -> str:
    """The kernel that `kernel=None` gives in float32, and why if it is not the fused one."""
    on_cpu = jax.default_backend() == "cpu"
    if problem := library().problem if on_cpu else cuda_problem():
        return f"tiled. The fused kernel is not in use: {problem}."
    return f"fused, on {library().instruction_sets[0]}" if on_cpu else "fused, in CUDA"


def unseen_gpu() -> str | None:
    """What to do, if NVIDIA's driver shows a GPU and JAX runs on the CPU."""
    if jax.default_backend() != "cpu" or not any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return None
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        if os.environ.get(name) in ("cpu", "", "-1"):
            return f"This machine has a GPU, which {name}={os.environ[name]} may hide from JAX."
    return (
        "This machine has a GPU that JAX does not see. Install mtt with the extra cuda, or pass "
        "DEVICE=cuda to make. If you have, check that nvidia-smi shows a driver of 580 or later."
    )


def facts() -> dict[str, str]:
    """What a bug report needs."""
    lines = {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    lines |= {name: version_of(name) for name in _PACKAGES}
    lines["devices"] = ", ".join(f"{x.platform}:{x.id} ({x.device_kind})" for x in jax.devices())
    if jax.default_backend() != "cpu":
        lines["runtime"] = " ".join(jax.devices()[0].client.platform_version.split())
    lines["kernel"] = default_kernel()
    lines["instruction sets"] = ", ".join(library().instruction_sets) or "none"
    lines["CUDA kernel"] = "built" if cuda_is_built() else "not built"
    lines["precision"] = jax.default_matmul_precision.value or "the device's default"
    if advice := unseen_gpu():
        lines["warning"] = advice
    return lines


def info() -> int:
    """Print the versions, the devices, and the attention kernel in use."""
    for name, text in facts().items():
        print(f"{name:<18}{text}")
    return 0
