"""Claim: with inducing atoms, a whole model takes a million atoms in linear time, ahead of torch.

Plots a whole model's time against the number of atoms.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import tyro
from attention_field import Shape, in_jax, inputs
from flax import nnx
from gauges import footprint
from matplotlib.figure import Figure
from racing import Contender, race, ratio, row, time_in_turns

import mtt

SMALL, LARGE = 10**5, 10**6
PASSES = {False: "Forward", True: "Forward plus backward"}


@dataclass(frozen=True)
class Config:
    """Time models of width 32 and depth 3, with 32 inducing atoms and without."""

    rounds: int = 3
    """The contenders take turns this many times, and each reports its median."""
    picture: Path = Path("runs/bench/million.png")


def network(inducing: int | None) -> mtt.GeometricTransformer:
    """Untrained, which makes no difference to its time."""
    return mtt.GeometricTransformer(2, 2, width=32, inducing=inducing, rngs=nnx.Rngs(0))


def cloud(atoms: int) -> mtt.Measure:
    """Weighted atoms in the square."""
    rng = np.random.default_rng(0)
    return mtt.Measure(rng.uniform(-1, 1, (atoms, 2)), rng.uniform(0.1, 1, atoms))


def in_mtt(atoms: int, backward: bool) -> Contender:
    """The atoms' images, or the gradient of their mean square in the parameters."""

    def images(model: mtt.InContextMap, mu: mtt.Measure) -> jax.Array:
        return model.push(mu).points

    gradient = jax.grad(lambda model, mu: (images(model, mu) ** 2).mean())
    model, mu = network(32), cloud(atoms)
    program = jax.jit(gradient if backward else images).lower(model, mu).compile()

    def read(result: jax.Array | nnx.Module) -> list[np.ndarray]:
        is_gradient = isinstance(result, nnx.Module)
        return jax.tree.leaves(nnx.state(result, nnx.Param) if is_gradient else result)

    return Contender(lambda: jax.block_until_ready(program(model, mu)), read)


def in_torch(atoms: int, backward: bool) -> Contender:
    """The same."""
    import geometric_in_torch as peer
    import torch  # pyright: ignore[reportMissingImports]

    model, mu = network(32), cloud(atoms)
    theta = peer.parameters_of(model)
    x, w = (torch.tensor(np.asarray(array)) for array in (mu.points, mu.weights))

    def run() -> tuple[torch.Tensor, ...]:
        with torch.set_grad_enabled(backward):
            images = peer.push(model, theta, x, w)
        if backward:
            return torch.autograd.grad(images.square().mean(), list(theta.values()))
        return (images,)

    return Contender(run, lambda tensors: [tensor.numpy() for tensor in tensors])


def call_of(make: Callable[[int, bool], Contender], backward: bool) -> Callable[[], object]:
    """For a fresh process."""
    return make(LARGE, backward).run


def against_torch(config: Config) -> float:
    """Print the table, and return torch's seconds going forward."""
    heading = "Pass", "10⁵ atoms s", "10⁶ atoms s", "Ratio", "torch s", "torch / mtt"
    row(*heading, "mtt MB", "torch MB", heading=True)
    seconds = {}
    for backward, name in PASSES.items():
        field = {"mtt": in_mtt(SMALL, backward), "torch": in_torch(SMALL, backward)}
        race(field, rounds=1)  # they must agree
        runs = {"small": field["mtt"].run, "mtt": call_of(in_mtt, backward)}
        ms = time_in_turns(runs | {"torch": call_of(in_torch, backward)}, config.rounds)
        ours, theirs = (footprint(call_of, make, backward).megabytes for make in (in_mtt, in_torch))
        row(
            name,
            f"{ms['small'] / 1e3:.2f}",
            f"{ms['mtt'] / 1e3:.1f}",
            ratio(ms["mtt"], ms["small"]),
            f"{ms['torch'] / 1e3:.1f}",
            ratio(ms["torch"], ms["mtt"]),
            f"{ours:,.0f}",
            f"{theirs:,.0f}",
        )
        seconds[backward] = ms["torch"] / 1e3
    return seconds[False]


def busy_cores() -> None:
    """Print how well one lopsided head uses the cores."""
    row("Queries, keys of one head", "Pass", "ms", "Busy cores", heading=True)
    g, q, k, v, w = inputs(Shape(1, 1, 16, LARGE), seed=0)
    lopsided = {
        "32, 10⁶": [g[:, :32], q[:, :32], k, v, w],
        "10⁶, 32": [g, q, k[:, :32], v[:, :32], w[:, :32]],
    }
    for sizes, arrays in lopsided.items():
        for backward, name in PASSES.items():
            run = in_jax(mtt.attend, arrays, backward).run
            run()
            wall, busy = time.perf_counter(), time.process_time()
            for _ in range(5):
                run()
            wall, busy = time.perf_counter() - wall, time.process_time() - busy
            row(sizes, name, f"{200 * wall:.0f}", f"{busy / wall:.1f}")


def draw(config: Config, torch_seconds: float) -> None:
    """As a user calls them, outside `jit`, once they are compiled."""
    full, linear = network(None), network(32)
    routes = {
        "full attention": (full.push, (1000, 4096, 16384, 65536)),
        "push_by_coreset": (functools.partial(mtt.push_by_coreset, full), (16384, SMALL, LARGE)),
        "32 inducing atoms": (linear.push, (1000, 16384, SMALL, LARGE)),
    }
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(title="A whole model, forward", xlabel="atoms", ylabel="seconds")
    row("Route", "Atoms: seconds", heading=True)
    for name, (push, sizes) in routes.items():
        seconds = []
        for atoms in sizes:
            mu = cloud(atoms)
            jax.block_until_ready(push(mu))  # which compiles
            start = time.perf_counter()
            jax.block_until_ready(push(mu))
            seconds.append(time.perf_counter() - start)
        row(name, "; ".join(f"{n:,}: {t:.2g}" for n, t in zip(sizes, seconds, strict=True)))
        axes.loglog(sizes, seconds, "o-", label=name)
    axes.loglog(LARGE, torch_seconds, "s", label="32 inducing atoms, in torch")
    axes.grid(alpha=0.3)
    axes.legend()
    config.picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(config.picture, dpi=110)
    print(f"\nWrote {config.picture}")


def main(config: Config) -> None:
    """Print the tables, and draw the picture."""
    torch_seconds = against_torch(config)
    busy_cores()
    draw(config, torch_seconds)


if __name__ == "__main__":
    main(tyro.cli(Config))
