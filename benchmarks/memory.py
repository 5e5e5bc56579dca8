"""Claim: `remat=True` saves most of a gradient's memory, and on a GPU bfloat16 saves time.

The memory is what XLA sets aside for the intermediate arrays of the compiled program.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from flax import nnx
from racing import row, time_calls

import mtt

OPTIONS: dict[str, dict[str, Any]] = {
    "None": {},
    "`remat=True`": {"remat": True},
    "`dtype=jnp.bfloat16`": {"dtype": jnp.bfloat16},
    "Both": {"remat": True, "dtype": jnp.bfloat16},
}


@dataclass(frozen=True)
class Config:
    """Measure the gradient of a `GeometricTransformer`, with and without each option."""

    width: int = 256
    depth: int = 8
    heads: int = 8
    batch: int = 4
    atoms: int = 512
    rounds: int = 5
    seed: int = 0


def main(config: Config) -> None:
    """Print the table."""
    rng = np.random.default_rng(config.seed)
    batch = mtt.Measure(rng.uniform(-1, 1, (config.batch, config.atoms, 2)))

    @jax.jit
    def gradient(model: mtt.GeometricTransformer, batch: mtt.Measure) -> list[jax.Array]:
        with jax.default_matmul_precision("default"):  # as in training
            found = jax.grad(lambda model: (jax.vmap(model.push)(batch).points ** 2).mean())(model)
        return jax.tree.leaves(found)

    calls, megabytes = {}, {}
    for name, options in OPTIONS.items():
        sizes: Any = {"width": config.width, "depth": config.depth, "heads": config.heads}
        model = mtt.GeometricTransformer(2, 2, **sizes, **options, rngs=nnx.Rngs(config.seed))
        compiled: Any = gradient.lower(model, batch).compile()
        megabytes[name] = compiled.memory_analysis().temp_size_in_bytes / 1e6
        calls[name] = functools.partial(compiled, model, batch)

    row("Options", "MB", "ms", heading=True)
    for name, ms in time_calls(calls, config.rounds).items():
        row(name, f"{megabytes[name]:.0f}", f"{ms:.3g}")


if __name__ == "__main__":
    main(tyro.cli(Config))
