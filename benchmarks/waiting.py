"""Claim: in a notebook, a new size of measure and a second fit compile nothing."""

import doctest
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from gauges import in_fresh_process
from racing import ratio, row

import mtt

FIRST = 100
OTHERS = [size for size in range(70, 200, 10) if size != FIRST]  # padded to two sizes


def seconds_of(call: Callable[..., object], *arguments: object, **keywords: object) -> float:
    """Until its result is there."""
    start = time.perf_counter()
    jax.block_until_ready(call(*arguments, **keywords))
    return time.perf_counter() - start


def new_sizes() -> None:
    """Print the table. Each call makes its measures from NumPy's arrays."""
    model = mtt.GeometricTransformer(2, 2, width=32, rngs=nnx.Rngs(0))
    plain = mtt.Transformer(2, 2, width=32, rngs=nnx.Rngs(0))
    calls = {
        "`GeometricTransformer.push`": lambda mu, nu: model.push(mu),
        "`Transformer(mu, x)`": lambda mu, nu: plain(mu, nu.points),
        "`wasserstein(exact=False)`": functools.partial(mtt.wasserstein, exact=False),
        "`sinkhorn_divergence`": mtt.sinkhorn_divergence,
        "`sliced_wasserstein`": mtt.sliced_wasserstein,
        "`energy_distance`": mtt.energy_distance,
        "`compress`": lambda mu, nu: mtt.compress(mu, 16),
    }
    rng = np.random.default_rng(0)

    def at(call: Callable[[mtt.Measure, mtt.Measure], object], size: int) -> object:
        return call(*(mtt.Measure(points) for points in rng.normal(size=(2, size, 2))))

    row("Call", "First s", "Twelve more sizes s", "Ratio", "One more ms", heading=True)
    for name, call in calls.items():
        first = seconds_of(at, call, FIRST)
        more = sum(seconds_of(at, call, size) for size in OTHERS)
        last = 1e3 * seconds_of(at, call, FIRST + 1)
        row(name, f"{first:.2f}", f"{more:.2f}", ratio(more, first), f"{last:.0f}")


def second_fit(steps: int) -> None:
    """Print a row, for the README's model and task."""
    task = mtt.Task(mtt.tasks.GaussianMixtures(dim=2), mtt.tasks.MeanShift())
    model = mtt.GeometricTransformer(2, 2, width=32, depth=2, rngs=nnx.Rngs(0))
    first, *later = (
        seconds_of(mtt.fit, model, task, steps, progress=False, **change)
        for change in ({}, {"seed": 1}, {"learning_rate": 3e-3})
    )
    times = (f"{seconds:.1f}" for seconds in (first, *later))
    row(str(steps), *times, ratio(max(later), first))


def readme() -> None:
    """Print the time of the README's example, from the start of Python."""
    text = (Path(__file__).parents[1] / "README.md").read_text()
    program = "".join(example.source for example in doctest.DocTestParser().get_examples(text))
    environment = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    environment["POT_BACKEND_DISABLE_PYTORCH"] = "1"  # only the benchmarks install torch
    with tempfile.TemporaryDirectory() as folder:
        environment["JAX_COMPILATION_CACHE_DIR"] = folder
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        options = {"env": environment, "check": True, "capture_output": True}
        cold, again = (
            seconds_of(subprocess.run, [sys.executable, "-c", program], **options) for _ in range(2)
        )
        environment["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/empty"
        printing = [sys.executable, "-c", program + "print(report)"]
        printed = seconds_of(subprocess.run, printing, **options)
    headings = (
        "The README's example, from cold s",
        "With JAX's cache s",
        "From cold, with the report printed s",
    )
    row(*headings, heading=True)
    row(*(f"{seconds:.0f}" for seconds in (cold, again, printed)))


def main() -> None:
    """Print the tables."""
    in_fresh_process(new_sizes)
    row("Steps", "First fit s", "Another seed s", "Another rate s", "Ratio", heading=True)
    for steps in (50, 200):
        in_fresh_process(second_fit, steps)
    readme()


if __name__ == "__main__":
    main()
