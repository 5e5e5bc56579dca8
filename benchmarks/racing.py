"""Side-by-side timing, shared by the benchmarks."""

import concurrent.futures
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

jax.config.update("jax_default_matmul_precision", "highest")  # on a GPU, as torch does
jax.config.update("jax_enable_compilation_cache", False)  # some of the times include compiling


Call = Callable[[], Sequence[Any]]  # which returns arrays of JAX or of torch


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


def first_results(fields: list[dict[str, Call]]) -> list[dict[str, list[np.ndarray]]]:
    """Call each contender once. Those in JAX compile side by side, which saves minutes on a GPU."""

    def result(call: Call) -> list[np.ndarray]:
        return [
            np.array(x if isinstance(x, jax.Array) else x.detach().cpu().numpy()) for x in call()
        ]

    def compile_only(call: Any) -> None:
        call.func.lower(*call.args).compile()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        for field in fields:
            for name, call in field.items():
                # None runs yet, as that could disturb the trials by which XLA tunes the others.
                if "torch" not in name:
                    pool.submit(compile_only, call)
    return [{name: result(call) for name, call in field.items()} for field in fields]


def time_calls(calls: dict[str, Call], rounds: int) -> dict[str, float]:
    """Like `time_in_turns`, for calls that do not wait. A GPU gets ten in a row, to stay busy."""
    count = 1 if jax.default_backend() == "cpu" else 10

    def in_a_row(call: Call) -> None:
        for _ in range(count - 1):
            call()
        first, *_ = jax.block_until_ready(call())
        if not isinstance(first, jax.Array):
            first[(0,) * first.ndim].item()  # which waits for torch's stream

    runs = {name: functools.partial(in_a_row, call) for name, call in calls.items()}
    return {name: ms / count for name, ms in time_in_turns(runs, rounds).items()}


def ratio(numerator: float, denominator: float) -> str:
    """A cell of a table that compares two times or two errors."""
    return f"{numerator / denominator:.3g}"


def row(*cells: str, heading: bool = False) -> None:
    """Print a row of a Markdown table."""
    text = f"| {' | '.join(cells)} |"
    print(f"\n{text}\n{'|---' * len(cells)}|" if heading else text, flush=True)
