"""The time of a whole `fit` with its defaults, compilation included, for each transformer."""

import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import tyro
from flax import nnx
from racing import row

import mtt

NETWORKS = {"Transformer": mtt.Transformer, "GeometricTransformer": mtt.GeometricTransformer}


def seconds_to_fit(name: str, steps: int) -> float:
    """In the setting of `make functionals`, on the mean shift."""
    task = mtt.Task(mtt.tasks.GaussianMixtures(dim=2), mtt.tasks.MeanShift())
    start = time.perf_counter()
    mtt.fit(NETWORKS[name](2, 2, width=32, rngs=nnx.Rngs(0)), task, steps, progress=False)
    return time.perf_counter() - start


def main(steps: int = 2000, rounds: int = 3) -> None:
    """The networks take turns, each time in a new process, so that nothing is compiled already."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        seconds = list(
            pool.map(functools.partial(seconds_to_fit, steps=steps), [*NETWORKS] * rounds)
        )
    plain, geometric = statistics.median(seconds[0::2]), statistics.median(seconds[1::2])
    row(*(f"{name} s" for name in NETWORKS), "Ratio", heading=True)
    row(f"{plain:.1f}", f"{geometric:.1f}", f"{geometric / plain:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
