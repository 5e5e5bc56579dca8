"""Claim: on an NVIDIA GPU, the fused kernel beats the tiled one and torch, and nears cuDNN."""

import functools
import os
import time
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch  # pyright: ignore[reportMissingImports]
import tyro
from attention_field import Shape, inputs
from flax import nnx
from racing import Call, first_results, ratio, row, time_calls

import mtt

SHAPES = [
    Shape(16, 4, 16, 512),
    Shape(4, 4, 16, 4096),
    Shape(4, 4, 16, 4096, causal=True),
    Shape(1, 4, 16, 32768),
    Shape(4, 8, 64, 2048),
]
SPACES = [2, 8, 32]  # the coordinates of a place
ATOMS = [64, 2048]  # in training
TILED = mtt.kernels.Tiled(1024, 1024)  # what a GPU runs without the CUDA kernel


@dataclass(frozen=True)
class Config:
    """Time attention on a GPU, beside cuDNN and torch."""

    rounds: int = 5
    """The contenders take turns this many times, and each reports its median."""
    seed: int = 0


def in_mtt(
    arrays: list[jax.Array], kernel: mtt.kernels.Kernel | None, precision: str, **options: Any
) -> Call:
    """`mtt.attend`, forward plus backward. The arrays are the cotangent, q, k, v and w."""

    def passes(g: jax.Array, *qkvw: jax.Array) -> tuple[jax.Array, ...]:
        with jax.default_matmul_precision(precision):
            out, pull = jax.vjp(functools.partial(mtt.attend, kernel=kernel, **options), *qkvw)
            return out, *pull(g)

    return functools.partial(jax.jit(passes), *arrays)


def attention_field(shape: Shape, seed: int) -> dict[str, Call]:
    """Forward plus backward. cuDNN gets bfloat16 and no weights, and torch gets log w as a mask."""
    g, *qkv, w = map(jnp.asarray, inputs(shape, seed))
    times = jnp.arange(shape.atoms) if shape.causal else None

    timed = functools.partial(in_mtt, [g, *qkv, w], query_times=times, key_times=times)

    def in_cudnn(g: jax.Array, *qkv: jax.Array) -> tuple[jax.Array, ...]:
        attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
        out, pull = jax.vjp(functools.partial(attend, is_causal=shape.causal), *qkv)
        return out, *pull(g)

    cotangent, *tensors = (tensor(x).transpose(1, 2).contiguous() for x in (g, *qkv))
    q, k, v = tensors = [x.requires_grad_() for x in tensors]
    mask = tensor(w).log()[:, None, None, :]

    def in_torch() -> list[Any]:
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=shape.causal
        )
        return [x.transpose(1, 2) for x in (out, *torch.autograd.grad(out, tensors, cotangent))]

    return {
        "rounded": timed(None, "default"),
        "tiled, rounded": timed(TILED, "default"),
        "cuDNN": functools.partial(jax.jit(in_cudnn), *(x.astype(jnp.bfloat16) for x in (g, *qkv))),
        "precise": timed(None, "highest"),
        "tiled, precise": timed(TILED, "highest"),
        "torch": in_torch,
    }


def places_field(space: int, seed: int) -> dict[str, Call]:
    """Forward plus backward, for a geometric model's 4 heads on 16 measures of 1,024 atoms."""
    rng = np.random.default_rng(seed)
    q, k = rng.normal(size=(2, 16, 1024, 4, space + 8)) / np.sqrt(space)
    g, v = rng.normal(size=(2, 16, 1024, 4, 16 + space))
    arrays = [jnp.asarray(array) for array in (g, q, k, v, rng.uniform(0.1, 1, (16, 1024)))]

    timed = functools.partial(in_mtt, arrays, precision="highest", space=space)
    return {"mtt": timed(None), "tiled": timed(TILED)}


def places(config: Config) -> None:
    """Print the table of attention with distances."""
    fields = [places_field(space, config.seed) for space in SPACES]
    for results in first_results(fields):
        for actual, right in zip(results["mtt"], results["tiled"], strict=True):
            np.testing.assert_allclose(actual, right, atol=1e-4 * np.abs(right).max())

    row("Coordinates of a place", "mtt ms", "Tiled ms", "Tiled / mtt", heading=True)
    for space, field in zip(SPACES, fields, strict=True):
        own, tiled = time_calls(field, config.rounds).values()
        row(str(space), f"{own:.3g}", f"{tiled:.3g}", ratio(tiled, own))


def attention(config: Config) -> None:
    """Print a table for each precision."""
    fields = [attention_field(shape, config.seed) for shape in SHAPES]
    for results in first_results(fields):
        expected = results.pop("torch")
        del results["cuDNN"]  # it has no weights
        for name, arrays in results.items():
            tolerance = 1e-4 if "precise" in name else 2e-2
            for actual, right in zip(arrays[:4], expected, strict=True):
                np.testing.assert_allclose(actual, right, atol=tolerance, err_msg=name)

    times = [time_calls(field, config.rounds) for field in fields]
    for precision, peer in [("rounded", "cuDNN"), ("precise", "torch")]:
        headings = f"mtt ms, {precision}", "Tiled ms", f"{peer} ms", "Tiled / mtt", f"{peer} / mtt"
        row("Batch, heads, head size, atoms", *headings, heading=True)
        for shape, ms in zip(SHAPES, times, strict=True):
            own, *others = ms[precision], ms[f"tiled, {precision}"], ms[peer]
            ratios = [ratio(other, own) for other in others]
            row(str(shape), *(f"{t:.3g}" for t in (own, *others)), *ratios)


def step_time(device: Any, atoms: int) -> float:
    """The median milliseconds for a step of `fit` on this device, once it is compiled."""
    every = 200 if device.platform == "gpu" or atoms < 1000 else 10
    stamps: list[float] = []

    def stamp(_: object) -> None:
        stamps.append(time.perf_counter())

    with jax.default_device(device), jax.default_matmul_precision(None):
        task = mtt.Task(mtt.tasks.GaussianMixtures(dim=2, atoms=atoms), mtt.tasks.Density())
        model = mtt.GeometricTransformer(2, 1, rngs=nnx.Rngs(0))
        mtt.fit(model, task, 4 * every, every=every, callback=stamp, progress=False)
    return 1e3 * float(np.median(np.diff(stamps))) / every


def training() -> None:
    """Print the table of whole steps, beside this machine's own CPU."""
    row("Atoms", "GPU ms", f"{os.cpu_count()} CPU cores, ms", "CPU / GPU", heading=True)
    for atoms in ATOMS:
        gpu, cpu = (step_time(jax.devices(kind)[0], atoms) for kind in ("gpu", "cpu"))
        row(str(atoms), f"{gpu:.3g}", f"{cpu:.3g}", ratio(cpu, gpu))


def tensor(array: Any) -> Any:
    """A copy for torch, on the GPU."""
    return torch.tensor(np.asarray(array, "f"), device="cuda")


def main(config: Config) -> None:
    """Print the tables."""
    if problem := mtt.kernels.cuda_problem():
        print(f"The CUDA kernel is not timed: {problem}.")
        return
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, torch {torch.__version__}")
    attention(config)
    places(config)
    training()


if __name__ == "__main__":
    main(tyro.cli(Config))
