"""Claim: a `GeometricTransformer`'s gradient costs about a `Transformer`'s, and beats torch's.

torch runs the same model from the same parameters, and must give the same gradient.
"""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import geometric_in_torch
import jax
import jax.numpy as jnp
import numpy as np
import torch  # pyright: ignore[reportMissingImports]
import tyro
from flax import nnx
from racing import Call, first_results, ratio, row, time_calls

import mtt

ON_GPU = jax.default_backend() == "gpu"
DEVICE = "cuda" if ON_GPU else "cpu"
SHAPES = [(16, 64), (16, 512), *[(4, 4096)] * ON_GPU]  # (batch, atoms)


@dataclass(frozen=True)
class Config:
    """Time the gradient of a geometric model with 3 blocks of width 64, in mtt and in torch."""

    rounds: int = 45
    """The contenders take turns this many times, and each reports its median."""
    compile_torch: bool = True
    """Whether to race `torch.compile` too, which takes a minute for each size."""
    seed: int = 0


def in_jax(model: nnx.Module, batch: mtt.Measure, y: np.ndarray) -> Call:
    """The gradient of the mean squared error, in the order of the model's parameters."""
    graph, parameters, units = nnx.split(model, nnx.Param, ...)
    leaves, structure = jax.tree.flatten(parameters)

    def loss(leaves: list[jax.Array], batch: mtt.Measure, y: jax.Array) -> jax.Array:
        model: Any = nnx.merge(graph, jax.tree.unflatten(structure, leaves), units)
        return ((jax.vmap(model.push)(batch).points - y) ** 2).mean()

    return functools.partial(jax.jit(jax.grad(loss)), leaves, batch, jnp.asarray(y))


def in_torch(model: Any, batch: mtt.Measure, y: np.ndarray, compiled: bool) -> Call:
    """The same gradient. On a GPU, `torch.compile` also records CUDA graphs."""
    theta = geometric_in_torch.parameters_of(model, DEVICE)
    arrays = batch.points, batch.weights, y
    x, w, target = (torch.tensor(np.asarray(array, "f"), device=DEVICE) for array in arrays)
    # `torch.compile` need not look inside the JAX model.
    sizes: Any = SimpleNamespace(depth=model.depth, heads=model.heads, inducing=None)

    def loss() -> Any:
        return torch.nn.functional.mse_loss(geometric_in_torch.push(sizes, theta, x, w), target)

    if compiled:
        loss = torch.compile(loss, mode="reduce-overhead" if ON_GPU else None, dynamic=False)
    return lambda: torch.autograd.grad(loss(), list(theta.values()))


def field(size: int, atoms: int, config: Config) -> dict[str, Call]:
    """The contenders on one batch."""
    rng = np.random.default_rng(config.seed)
    x = rng.uniform(-1, 1, (size, atoms, 2))
    data = mtt.Measure(x, rng.uniform(0.1, 1, (size, atoms))), np.sin(x)
    model = mtt.GeometricTransformer(2, 2, width=64, depth=3, rngs=nnx.Rngs(config.seed))
    plain = mtt.Transformer(2, 2, width=64, depth=3, rngs=nnx.Rngs(config.seed))
    calls = {
        "mtt": in_jax(model, *data),
        "Plain": in_jax(plain, *data),
    }
    if ON_GPU:
        calls["Tiled"] = in_jax(model.with_kernel(mtt.kernels.Tiled(1024, 1024)), *data)
    calls["torch"] = in_torch(model, *data, compiled=False)
    if config.compile_torch:
        calls["torch.compile"] = in_torch(model, *data, compiled=True)
    return calls


def main(config: Config) -> None:
    """Print the table."""
    fields = [field(*shape, config) for shape in SHAPES]
    for gradients in first_results(fields):
        del gradients["Plain"]  # another model
        flat = {name: np.hstack([x.ravel() for x in xs]) for name, xs in gradients.items()}
        for name, gradient in flat.items():
            tolerance = 1e-4 * np.abs(flat["torch"]).max()
            np.testing.assert_allclose(gradient, flat["torch"], atol=tolerance, err_msg=name)

    _, _, *peers = fields[0]
    times = [f"{name} ms" for name in fields[0]]
    ratios = ["mtt / plain", *(f"{peer} / mtt" for peer in peers)]
    row("Batch, atoms", *times, *ratios, heading=True)
    for (size, atoms), calls in zip(SHAPES, fields, strict=True):
        ms = time_calls(calls, config.rounds)
        ratios = [ratio(ms["mtt"], ms["Plain"]), *(ratio(ms[peer], ms["mtt"]) for peer in peers)]
        row(f"{size}, {atoms}", *(f"{t:.3g}" for t in ms.values()), *ratios)


if __name__ == "__main__":
    main(tyro.cli(Config))
