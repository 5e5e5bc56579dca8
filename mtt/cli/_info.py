"""`mtt info`."""

import importlib.metadata
import platform

import jax

from mtt.kernels._library import library

_PACKAGES = ("mtt", "jax", "jaxlib", "flax", "optax", "ott-jax", "pot", "orbax-checkpoint")


def default_kernel() -> str:
    """The kernel that `kernel=None` gives in float32, and why if it is not the fused one."""
    supported, problem = library()
    if jax.default_backend() != "cpu":
        problem = f"it is for CPUs, and JAX runs on the {jax.default_backend()}"
    if problem:
        return f"tiled. The fused kernel is not in use: {problem}."
    return f"fused, on {supported[0]}"


def info() -> int:
    """Print the versions, the devices, and the attention kernel in use."""
    lines = {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    lines |= {name: importlib.metadata.version(name) for name in _PACKAGES}
    lines["devices"] = ", ".join(f"{x.platform}:{x.id} ({x.device_kind})" for x in jax.devices())
    lines["kernel"] = default_kernel()
    lines["instruction sets"] = ", ".join(library().instruction_sets) or "none"
    for name, text in lines.items():
        print(f"{name:<18}{text}")
    return 0
