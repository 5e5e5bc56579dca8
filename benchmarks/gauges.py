"""What the benchmarks measure besides time: the cores' peak rate, and a process's memory."""

import concurrent.futures
import ctypes
import multiprocessing
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # fresh processes share the GPU


def fma_peak() -> float:
    """The float32 operations per second of all the cores on pure multiply-adds, at their best."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("fma_peak.c"), f"{folder}/fma_peak.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", built], check=True)
        spin = ctypes.CDLL(built).spin
    spin.restype, spin.argtypes = ctypes.c_double, [ctypes.c_long]
    cores = len(os.sched_getaffinity(0))

    def rate(pool: concurrent.futures.Executor) -> float:
        start = time.perf_counter()
        return sum(pool.map(spin, [2 * 10**7] * cores)) / (time.perf_counter() - start)

    with concurrent.futures.ThreadPoolExecutor(cores) as pool:
        return max(rate(pool) for _ in range(10))


class Footprint(NamedTuple):
    """What one call returned, how long it took, and by how much the peak RSS grew."""

    result: Any
    seconds: float
    megabytes: float


def footprint(prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> Footprint:
    """Measure the call that `prepare(*arguments)` returns, in a process of its own, on Linux.

    XLA's own estimate leaves out what a custom call allocates, so this asks the operating system.
    """
    return in_fresh_process(footprint_here, prepare, *arguments)


def in_fresh_process(f: Callable[..., T], *arguments: Any) -> T:
    """f(*arguments), where nothing has been compiled or allocated yet."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(f, *arguments).result()


def footprint_here(prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> Footprint:
    """The same in this process, which should be a fresh one."""
    run = prepare(*arguments)
    ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = _megabytes("VmRSS"), time.perf_counter()
    result = run()
    return Footprint(result, time.perf_counter() - start, _megabytes("VmHWM") - before)


def _megabytes(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6
