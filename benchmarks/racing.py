"""Side-by-side timing, shared by the benchmarks."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

jax.config.update("jax_default_matmul_precision", "highest")  # on a GPU, as torch does
jax.config.update("jax_enable_compilation_cache", False)  # some of the times include compiling


class Contender(NamedTuple):
    """One timed call, and how to read its result as arrays that all contenders must agree on."""

    run: Callable[[], Any]
    read: Callable[[Any], list[np.ndarray]]


def race(field: dict[str, Contender], rounds: int) -> dict[str, float]:
    """Check that all agree, then return each one's median time in milliseconds."""
    results = {name: read(run()) for name, (run, read) in field.items()}
    for name, arrays in results.items():
        for actual, expected in zip(arrays, results["torch"], strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=f"{name} and torch")

    return time_in_turns({name: run for name, (run, _) in field.items()}, rounds)


def time_in_turns(runs: dict[Any, Callable[[], Any]], rounds: int) -> dict[Any, float]:
    """Each call's median time in milliseconds."""
    seconds: dict[Any, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.05)  # the last contender's threads spin for a while
            if min(seconds[name], default=0) < 0.5:  # a short call feels cold caches and threads
                run()
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(times) for name, times in seconds.items()}


def ratio(numerator: float, denominator: float) -> str:
    """A cell of a table that compares two times or two errors."""
    return f"{numerator / denominator:.3g}"


def row(*cells: str, heading: bool = False) -> None:
    """Print a row of a Markdown table."""
    text = f"| {' | '.join(cells)} |"
    print(f"\n{text}\n{'|---' * len(cells)}|" if heading else text, flush=True)
