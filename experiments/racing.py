"""Side-by-side timing, shared by the benchmarks."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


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

    seconds: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(rounds):
        for name, (run, _) in field.items():
            time.sleep(0.05)  # the last contender's threads spin for a while
            run()
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(times) for name, times in seconds.items()}


def row(*cells: str, heading: bool = False) -> None:
    """Print a row of a Markdown table."""
    text = f"| {' | '.join(cells)} |"
    print(f"\n{text}\n{'|---' * len(cells)}|" if heading else text, flush=True)
