"""Claim: `compile_integral` meets its tolerance for smooth kernels, in seconds, on any box."""

import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import tyro

import mtt
from mtt import theory


def gaussian(x: jax.Array, y: jax.Array) -> jax.Array:
    """exp(−|x − y|²)."""
    return jnp.exp(-((x - y) ** 2).sum())


# The kernel, the corners of the box, and the tolerance.
CASES = {
    "exp(−r²) on [−1, 1]": (gaussian, -1, 1, 1e-4),
    "exp(−100r²) on [1000, 1002]": (lambda x, y: gaussian(x, y) ** 100, 1000, 1002, 1e-4),
    "exp(−r²) on [−1, 1]²": (gaussian, [-1, -1], [1, 1], 1e-4),
    "exp(−4r²) on [−1, 1]²": (lambda x, y: gaussian(x, y) ** 4, [-1, -1], [1, 1], 1e-3),
    "(y − x) exp(−r²) on [0, 1] × [−3, 1]": (
        lambda x, y: (y - x) * gaussian(x, y),
        [0, -3],
        [1, 1],
        1e-3,
    ),
    "exp(−r²) on [−1, 1]³": (gaussian, [-1] * 3, [1] * 3, 1e-2),
}


@dataclass(frozen=True)
class Config:
    """Compile several kernels, and search each model for its worst case."""

    seed: int = 0


def main(config: Config) -> None:
    """Print the table."""
    print("| κ and Ω | Tolerance | Seconds | Depth | Parameters | `grid_error` | Worst searched |")
    print("|---" * 7 + "|")
    for name, (kernel, low, high, tolerance) in CASES.items():
        start = time.perf_counter()
        model = theory.compile_integral(kernel, low, high, tolerance)
        seconds = time.perf_counter() - start
        target = mtt.tasks.KernelIntegral(kernel)
        worst = theory.worst_case(model, target, low, high, atoms=2, seed=config.seed).error
        depth = sum(isinstance(layer, mtt.Attention) for layer in model.layers)
        size = sum(array.size for array in jax.tree.leaves(model))
        figures = f"{seconds:.0f} | {depth} | {size:,} | {model.grid_error:.1e} | {worst:.1e}"
        print(f"| {name} | {tolerance:.0e} | {figures} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Config))
