"""Keeps the processes of `jax.distributed` in step, and makes them fail together.

All of them must make the same calls in the same order. A single process just does the work.
"""

import contextlib
import dataclasses
import json
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from mtt._util._files import DRAFT, Json
from mtt._util._files import locked as locked_here

T = TypeVar("T")


@dataclasses.dataclass
class _Exchanges:
    """The number of calls of `gather` that this process has begun, and the number that ended."""

    begun: int = 0
    ended: int = 0


exchanges = _Exchanges()


def alone() -> bool:
    """Tell whether this is the only process."""
    return jax.process_count() == 1


def leads() -> bool:
    """Tell whether this is process 0, which writes the logs and the manifests."""
    return jax.process_index() == 0


def gather(value: T, purpose: str = "value") -> list[T]:
    """Return the value of every process, in their order. It must be plain JSON.

    The purpose must be the same in all of them, which shows that they are in step.
    """
    if alone():
        return [value]
    text = json.dumps([purpose, value]).encode()
    exchanges.begun += 1
    with jax.set_mesh(None):
        longest = int(np.max(process_allgather(np.int32(len(text)))))
        padded = text.ljust(max(1024, 1 << longest.bit_length()))  # few sizes, so few programs
        rows = process_allgather(np.frombuffer(padded, np.uint8))
    exchanges.ended = exchanges.begun
    purposes, values = zip(*(json.loads(row.tobytes()) for row in rows), strict=True)
    if len(set(purposes)) > 1:
        raise ValueError("The processes are out of step. All must make the same calls of mtt.")
    return list(values)


def on_each(work: Callable[[], T]) -> T:
    """Call `work` in every process, and wait for all. If it refuses its input in any, all raise."""
    try:
        result = work()
    except (ValueError, OSError) as error:
        gather([isinstance(error, OSError), str(error)], "failure")
        raise
    failures: list[Json] = gather(None, "failure")
    for index, failure in enumerate(failures):
        if failure:
            is_os_error, message = failure
            kind = OSError if is_os_error else ValueError
            raise kind(f"Process {index}: {message}")
    return result


def on_leader(work: Callable[[], T]) -> T:
    """Call `work` in process 0 alone. All get its result, which must be plain JSON."""
    results: list[Json] = gather(on_each(work if leads() else lambda: None))
    return results[0]


def agree(settings: dict[str, Json]) -> None:
    """Raise a `ValueError` in all processes if any two have different settings."""
    own, *others = gather(settings, ", ".join(settings))
    for index, other in enumerate(others, 1):
        names = [name for name in own if other[name] != own[name]]
        if names:
            raise ValueError(
                f"Processes 0 and {index} have a different {names[0]}. Give all of them the same "
                "arguments and data: each takes its own share of the work."
            )


def check_shared(folder: Path) -> None:
    """Create a folder if need be, and refuse it unless every process sees the same one."""
    if alone():
        return
    on_leader(lambda: folder.mkdir(parents=True, exist_ok=True))
    mark = folder / (DRAFT + on_leader(lambda: secrets.token_hex(8)))
    on_leader(mark.touch)
    sees = gather(mark.exists())
    on_leader(mark.unlink)
    if not all(sees):
        raise ValueError(
            f"Process {sees.index(False)} does not see what process 0 writes to {folder}. Choose "
            "a folder on a file system that all hosts share."
        )


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the lock of a folder that all processes share, to keep other jobs out of it."""
    with contextlib.ExitStack() as held:
        on_leader(lambda: held.enter_context(locked_here(folder)))
        check_shared(folder)
        yield
