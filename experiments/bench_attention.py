"""Claim: the fused kernel is ahead of torch's attention, forward plus backward.

Every contender gets the same float32 inputs, laid out as it prefers, and non-uniform weights.
torch and jax.nn take log w as a mask, and compute no gradient in w. mtt computes that too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch  # pyright: ignore[reportMissingImports]
import tyro
from racing import Contender, race, row

import mtt


class Shape(NamedTuple):
    """One row of the table."""

    batch: int
    heads: int
    size: int
    atoms: int
    causal: bool = False


SHAPES = (
    Shape(32, 4, 16, 128),
    Shape(16, 4, 16, 512),
    Shape(2, 4, 16, 1999),
    Shape(1, 4, 16, 4096),
    Shape(1, 4, 16, 4096, causal=True),
    Shape(1, 8, 64, 2048),
)


@dataclass(frozen=True)
class Config:
    """Time attention in mtt, torch and jax.nn, side by side."""

    rounds: int = 9
    """The contenders take turns this many times, and each reports its median."""
    seed: int = 0


def in_jax(attend: Callable[..., jax.Array], arrays: list[np.ndarray]) -> Contender:
    """A contender from a function of (q, k, v, w)."""

    @jax.jit
    def both_ways(g: jax.Array, *inputs: jax.Array) -> tuple[jax.Array, ...]:
        out, pull = jax.vjp(attend, *inputs)
        return out, *pull(g)

    inputs = [jnp.asarray(array) for array in arrays]
    return Contender(
        lambda: jax.block_until_ready(both_ways(*inputs)),
        lambda result: [np.asarray(array) for array in result[:4]],
    )


def in_torch(shape: Shape, arrays: list[np.ndarray]) -> Contender:
    """`scaled_dot_product_attention`, on the same kind of device as JAX."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    g, *qkv = (torch.tensor(x, device=device).transpose(1, 2).contiguous() for x in arrays[:4])
    qkv = [x.requires_grad_() for x in qkv]
    mask = torch.tensor(arrays[4], device=device).log()[:, None, None, :]

    def run() -> tuple[Any, ...]:
        out = torch.nn.functional.scaled_dot_product_attention(
            *qkv, attn_mask=mask, is_causal=shape.causal
        )
        gradients = torch.autograd.grad(out, qkv, g)
        if device == "cuda":
            torch.cuda.synchronize()
        return out, *gradients

    return Contender(run, lambda result: [x.detach().transpose(1, 2).cpu().numpy() for x in result])


def contenders(shape: Shape, seed: int) -> dict[str, Contender]:
    """Everyone's forward and backward pass on one set of inputs."""
    rng = np.random.default_rng(seed)
    arrays = list(
        rng.normal(size=(4, shape.batch, shape.atoms, shape.heads, shape.size)).astype("f")
    )
    arrays.append(rng.uniform(0.1, 1, (shape.batch, shape.atoms)).astype("f"))
    times = jnp.arange(shape.atoms) if shape.causal else None

    def ours(kernel: mtt.kernels.Kernel | None) -> Contender:
        return in_jax(lambda q, k, v, w: mtt.attend(q, k, v, w, times, times, kernel), arrays)

    def jax_nn(q: jax.Array, k: jax.Array, v: jax.Array, w: jax.Array) -> jax.Array:
        bias = jnp.log(jax.lax.stop_gradient(w))[:, None, None, :]
        return jax.nn.dot_product_attention(q, k, v, bias, is_causal=shape.causal)

    return {
        "mtt": ours(mtt.kernels.Fused() if jax.default_backend() == "cpu" else None),
        "torch": in_torch(shape, arrays),
        "tiled": ours(mtt.kernels.Tiled()),
        "jax.nn": in_jax(jax_nn, arrays),
    }


def main(config: Config) -> None:
    """Print the table."""
    print(
        f"jax {jax.__version__}, torch {torch.__version__} on {torch.get_num_threads()} threads\n"
    )
    names = ["mtt ms", "torch ms", "tiled ms", "jax.nn ms", "torch / mtt", "jax.nn / mtt"]
    row("Batch, heads, head size, atoms", *names, heading=True)
    for shape in SHAPES:
        ms = race(contenders(shape, config.seed), config.rounds)
        label = ", ".join(map(str, shape[:4])) + (", causal" if shape.causal else "")
        ratios = [f"{ms[peer] / ms['mtt']:.2f}" for peer in ("torch", "jax.nn")]
        row(label, *(f"{t:.1f}" for t in ms.values()), *ratios)


if __name__ == "__main__":
    main(tyro.cli(Config))
