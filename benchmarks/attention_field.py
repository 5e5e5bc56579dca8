"""The contenders at attention, on the same float32 inputs with non-uniform weights.

Each gets the layout that it prefers. torch and jax.nn take log w as a mask, and compute no
gradient in w. mtt computes that too.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch  # pyright: ignore[reportMissingImports]
from racing import Contender

import mtt

KERNELS = {"mtt": None, "tiled": mtt.kernels.Tiled()}


class Shape(NamedTuple):
    """The sizes of one race."""

    batch: int
    heads: int
    size: int
    atoms: int
    causal: bool = False

    def __str__(self) -> str:
        return ", ".join(map(str, self[:4])) + (", causal" if self.causal else "")

    def operations(self) -> float:
        """Those of the two matrix products forward and the five backward, on the visible pairs."""
        pairs = self.atoms * (self.atoms + 1) / 2 if self.causal else self.atoms**2
        return 7 * 2 * self.batch * self.heads * pairs * self.size


def inputs(shape: Shape, seed: int) -> list[np.ndarray]:
    """The output's cotangent, q, k, v and w."""
    rng = np.random.default_rng(seed)
    normal = rng.normal(size=(4, shape.batch, shape.atoms, shape.heads, shape.size))
    return [*normal.astype("f"), rng.uniform(0.1, 1, (shape.batch, shape.atoms)).astype("f")]


def in_jax(
    attend: Callable[..., jax.Array], arrays: list[np.ndarray], backward: bool = True
) -> Contender:
    """A contender from a function of (q, k, v, w)."""

    def passes(g: jax.Array, *qkvw: jax.Array) -> tuple[jax.Array, ...]:
        if not backward:
            return (attend(*qkvw),)
        out, pull = jax.vjp(attend, *qkvw)
        return out, *pull(g)

    on_device = jax.block_until_ready([jnp.asarray(array) for array in arrays])
    compiled = jax.jit(passes).lower(*on_device).compile()
    return Contender(
        lambda: jax.block_until_ready(compiled(*on_device)),
        lambda result: [np.asarray(array) for array in result[:4]],
    )


def in_torch(arrays: list[np.ndarray], causal: bool, backward: bool) -> Contender:
    """`scaled_dot_product_attention`, on the same kind of device as JAX."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    g, *qkv = (torch.tensor(x, device=device).transpose(1, 2).contiguous() for x in arrays[:4])
    q, k, v = qkv = [x.requires_grad_(backward) for x in qkv]
    mask = torch.tensor(arrays[4], device=device).log()[:, None, None, :]

    def run() -> tuple[Any, ...]:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
        gradients = torch.autograd.grad(out, qkv, g) if backward else ()
        if device == "cuda":
            torch.cuda.synchronize()
        return out, *gradients

    return Contender(run, lambda result: [x.detach().transpose(1, 2).cpu().numpy() for x in result])


def contender(name: str, shape: Shape, seed: int, backward: bool = True) -> Contender:
    """One of "mtt", "tiled", "torch" and "jax.nn"."""
    arrays = inputs(shape, seed)
    if name == "torch":
        return in_torch(arrays, shape.causal, backward)
    if name == "jax.nn":
        return in_jax(functools.partial(_jax_nn, causal=shape.causal), arrays, backward)
    times = jnp.arange(shape.atoms) if shape.causal else None
    attend = functools.partial(mtt.attend, query_times=times, key_times=times, kernel=KERNELS[name])
    return in_jax(attend, arrays, backward)


def _jax_nn(q: jax.Array, k: jax.Array, v: jax.Array, w: jax.Array, causal: bool) -> jax.Array:
    bias = jnp.log(jax.lax.stop_gradient(w))[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, bias, is_causal=causal)
