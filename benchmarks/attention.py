"""Claim: `mtt.attend` is ahead of torch's attention, forward plus backward, and wastes little."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import torch  # pyright: ignore[reportMissingImports]
import tyro
from attention_field import Shape, contender, in_jax, inputs
from gauges import fma_peak, footprint
from racing import race, ratio, row, time_in_turns

import mtt

SHAPES = [
    Shape(32, 4, 16, 128),
    Shape(16, 4, 16, 512),
    Shape(2, 4, 16, 1999),
    Shape(1, 4, 16, 4096),
    Shape(16, 4, 16, 512, causal=True),
    Shape(2, 4, 16, 1999, causal=True),
    Shape(1, 4, 16, 4096, causal=True),
    Shape(1, 8, 64, 2048),
]


@dataclass(frozen=True)
class Config:
    """Time attention in mtt, torch and jax.nn side by side, and measure its memory."""

    rounds: int = 9
    """The contenders take turns this many times, and each reports its median."""
    seed: int = 0


def speed(config: Config, peak: float | None) -> None:
    """The ratios to the peers, and the share of the cores' peak."""
    names = ["mtt", "torch", "tiled", "jax.nn"]
    headings = [*(f"{name} ms" for name in names), "torch / mtt", "jax.nn / mtt", "Share of peak"]
    row("Batch, heads, head size, atoms", *headings, heading=True)
    for shape in SHAPES:
        ms = race({name: contender(name, shape, config.seed) for name in names}, config.rounds)
        ratios = [ratio(ms[peer], ms["mtt"]) for peer in ("torch", "jax.nn")]
        share = f"{1e3 * shape.operations() / ms['mtt'] / peak:.0%}" if peak else ""
        row(str(shape), *(f"{t:.1f}" for t in ms.values()), *ratios, share)


def padding(config: Config) -> None:
    """The cost of dead keys, and how many cores one head keeps busy."""
    g, q, k, v, w = inputs(Shape(1, 1, 16, 8192), config.seed)
    live = 1024
    padded = w * (jax.numpy.arange(8192) < live)

    def without_dw(q: jax.Array, k: jax.Array, v: jax.Array, w: jax.Array) -> jax.Array:
        return mtt.attend(q, k, v, jax.lax.stop_gradient(w))

    runs = {
        "1,024 live": in_jax(without_dw, [g, q, k[:, :live], v[:, :live], w[:, :live]]).run,
        "1,024 live and 7,168 dead": in_jax(without_dw, [g, q, k, v, padded]).run,
        "The same, with the gradient in w": in_jax(mtt.attend, [g, q, k, v, padded]).run,
        "8,192 live": in_jax(without_dw, [g, q, k, v, w]).run,
    }
    row("Keys of one head of size 16, for 8,192 queries", "ms", "Busy cores", heading=True)
    for name, ms in time_in_turns(runs, config.rounds).items():
        wall, processor = time.perf_counter(), time.process_time()
        for _ in range(config.rounds):
            runs[name]()
        busy = (time.process_time() - processor) / (time.perf_counter() - wall)
        row(name, f"{ms:.1f}", f"{busy:.1f}")


def _both_ways(name: str, atoms: int, seed: int) -> Callable[[], bool]:
    contender(name, Shape(1, 4, 16, 600), seed).run()  # loads the code and starts the threads
    run = contender(name, Shape(1, 4, 16, atoms), seed).run
    return lambda: bool(run())


def memory(config: Config) -> None:
    """The growth of the peak RSS, outputs and gradients included."""
    names = ["mtt", "torch", "tiled"]
    row("Atoms, for 4 heads of size 16", *(f"{name} MB" for name in names), heading=True)
    for atoms in (4096, 16384):
        sizes = [footprint(_both_ways, name, atoms, config.seed).megabytes for name in names]
        row(str(atoms), *(f"{size:.0f}" for size in sizes))


def main(config: Config) -> None:
    """Print the tables."""
    print(f"jax {jax.__version__}, torch {torch.__version__} on {torch.get_num_threads()} threads")
    peak = fma_peak() if jax.default_backend() == "cpu" else None
    if peak:
        print(f"The cores' FMA peak is {peak / 1e9:.0f} GFLOP/s.")
    speed(config, peak)
    padding(config)
    if peak:
        memory(config)


if __name__ == "__main__":
    main(tyro.cli(Config))
