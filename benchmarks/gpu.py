"""Claim: on an NVIDIA GPU, the fused kernel is ahead of the tiled one and of torch, and near cuDNN.

Each time is that of a call among many in a row, so that the host does not wait for each.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import geometric_in_torch
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch  # pyright: ignore[reportMissingImports]
import tyro
from attention_field import Shape, inputs
from flax import nnx
from racing import ratio, row, time_in_turns

import mtt

Call = Callable[[], Any]

SHAPES = [
    Shape(16, 4, 16, 64),
    Shape(16, 4, 16, 512),
    Shape(1, 4, 16, 4096),
    Shape(4, 4, 16, 4096),
    Shape(4, 4, 16, 4096, causal=True),
    Shape(1, 4, 16, 32768),
    Shape(4, 8, 64, 2048),
]
STEPS = [(16, 64), (16, 512), (4, 4096)]  # (batch, atoms)
TILED = mtt.kernels.Tiled(1024, 1024)  # the tiles that an accelerator has by default
CALLS = 10  # in a row
RATE = 1e-3


@dataclass(frozen=True)
class Config:
    """Time attention and a geometric model's training step on a GPU, beside cuDNN and torch."""

    rounds: int = 5
    """The contenders take turns this many times, and each reports its median."""
    compile_torch: bool = True
    """Whether to race `torch.compile` too, which takes a minute for each size."""
    seed: int = 0


def milliseconds(field: dict[str, Call], rounds: int) -> dict[str, float]:
    """Each contender's median time for one call."""

    def in_a_row(call: Call) -> None:
        for _ in range(CALLS - 1):
            call()
        jax.block_until_ready(call())
        torch.cuda.synchronize()

    runs = {name: functools.partial(in_a_row, call) for name, call in field.items()}
    return {name: ms / CALLS for name, ms in time_in_turns(runs, rounds).items()}


def first_results(fields: list[dict[str, Call]]) -> list[dict[str, Any]]:
    """Call each contender once. JAX's compile side by side, which saves minutes."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        started = [
            {name: pool.submit(call).result for name, call in field.items() if "torch" not in name}
            for field in fields
        ]
        return [
            {name: waiting.get(name, call)() for name, call in field.items()}
            for field, waiting in zip(fields, started, strict=True)
        ]


def attention_field(shape: Shape, seed: int) -> dict[str, Call]:
    """Forward plus backward. cuDNN gets bfloat16 and no weights, and torch gets log w as a mask."""
    g, *qkv, w = map(jnp.asarray, inputs(shape, seed))
    times = jnp.arange(shape.atoms) if shape.causal else None

    def in_mtt(kernel: mtt.kernels.Kernel | None, precision: str) -> Call:
        def passes(g: jax.Array, *qkvw: jax.Array) -> tuple[jax.Array, ...]:
            attend = functools.partial(
                mtt.attend, query_times=times, key_times=times, kernel=kernel
            )
            with jax.default_matmul_precision(precision):
                out, pull = jax.vjp(attend, *qkvw)
                return out, *pull(g)

        return functools.partial(jax.jit(passes), g, *qkv, w)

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
        "rounded": in_mtt(None, "default"),
        "tiled, rounded": in_mtt(TILED, "default"),
        "cuDNN": functools.partial(jax.jit(in_cudnn), *(x.astype(jnp.bfloat16) for x in (g, *qkv))),
        "precise": in_mtt(None, "highest"),
        "tiled, precise": in_mtt(TILED, "highest"),
        "torch": in_torch,
    }


def attention(config: Config) -> None:
    """Print a table for each precision."""
    fields = [attention_field(shape, config.seed) for shape in SHAPES]
    for results in first_results(fields):
        expected = [x.detach().cpu().numpy() for x in results.pop("torch")]
        del results["cuDNN"]  # it has no weights
        for name, arrays in results.items():
            tolerance = 1e-4 if "precise" in name else 2e-2
            for actual, right in zip(arrays[:4], expected, strict=True):
                np.testing.assert_allclose(actual, right, atol=tolerance, err_msg=name)

    times = [milliseconds(field, config.rounds) for field in fields]
    for precision, peer in [("rounded", "cuDNN"), ("precise", "torch")]:
        headings = f"mtt ms, {precision}", "Tiled ms", f"{peer} ms", "Tiled / mtt", f"{peer} / mtt"
        row("Batch, heads, head size, atoms", *headings, heading=True)
        for shape, ms in zip(SHAPES, times, strict=True):
            own, *others = ms[precision], ms[f"tiled, {precision}"], ms[peer]
            ratios = [ratio(other, own) for other in others]
            row(str(shape), *(f"{t:.3g}" for t in (own, *others)), *ratios)


def step_in_jax(model: Any, batch: mtt.Measure, y: np.ndarray) -> Call:
    """An Adam step in full precision, which returns the loss."""
    adam = optax.adam(RATE)
    state, structure = jax.tree.flatten((model, adam.init(model)))
    target = jnp.asarray(y)

    @jax.jit
    def step(state: list[jax.Array], batch: mtt.Measure, y: jax.Array) -> Any:
        def loss(model: Any) -> jax.Array:
            return ((jax.vmap(model.push)(batch).points - y) ** 2).mean()

        model, moments = jax.tree.unflatten(structure, state)
        value, gradient = jax.value_and_grad(loss)(model)
        changes, moments = adam.update(gradient, moments)
        return jax.tree.leaves((optax.apply_updates(model, changes), moments)), value

    def run() -> jax.Array:
        state[:], value = step(state, batch, target)
        return value

    return run


def step_in_torch(model: Any, batch: mtt.Measure, y: np.ndarray, compiled: bool) -> Call:
    """The same model and step, with torch's fused Adam."""
    theta = geometric_in_torch.parameters_of(model, "cuda")
    x, w, target = map(tensor, (batch.points, batch.weights, y))
    adam = torch.optim.Adam(theta.values(), RATE, fused=True)
    # `torch.compile` need not look inside the JAX model.
    sizes: Any = SimpleNamespace(depth=model.depth, heads=model.heads, inducing=None)

    def loss() -> Any:
        return torch.nn.functional.mse_loss(geometric_in_torch.push(sizes, theta, x, w), target)

    if compiled:
        loss = torch.compile(loss, mode="reduce-overhead", dynamic=False)

    def run() -> Any:
        adam.zero_grad()
        value = loss()
        value.backward()
        adam.step()
        return value.detach().clone()

    return run


def steps(config: Config) -> None:
    """Print the table of a geometric model with 3 blocks of width 64."""
    fields: list[dict[str, Call]] = []
    for size, atoms in STEPS:
        rng = np.random.default_rng(config.seed)
        x = rng.uniform(-1, 1, (size, atoms, 2))
        data = mtt.Measure(x, rng.uniform(0.1, 1, (size, atoms))), np.sin(x)
        model = mtt.GeometricTransformer(2, 2, width=64, depth=3, rngs=nnx.Rngs(config.seed))
        field = {
            "mtt": step_in_jax(model, *data),
            "Tiled": step_in_jax(model.with_kernel(TILED), *data),
            "torch": step_in_torch(model, *data, compiled=False),
        }
        if config.compile_torch:
            field["torch.compile"] = step_in_torch(model, *data, compiled=True)
        fields.append(field)

    for field, first in zip(fields, first_results(fields), strict=True):
        losses = {name: [float(first[name]), float(field[name]())] for name in field}
        for name, both in losses.items():
            np.testing.assert_allclose(both, losses["torch"], atol=1e-4, err_msg=name)

    _, *peers = fields[0]
    headings = [f"{name} ms" for name in fields[0]] + [f"{peer} / mtt" for peer in peers]
    row("Batch, atoms", *headings, heading=True)
    for (size, atoms), field in zip(STEPS, fields, strict=True):
        ms = milliseconds(field, config.rounds)
        ratios = [ratio(ms[peer], ms["mtt"]) for peer in peers]
        row(f"{size}, {atoms}", *(f"{t:.3g}" for t in ms.values()), *ratios)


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
    steps(config)


if __name__ == "__main__":
    main(tyro.cli(Config))
