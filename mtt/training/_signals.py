"""Puts off Ctrl-C and SIGTERM until training has saved a checkpoint."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NoReturn

import jax

_DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@contextlib.contextmanager
def deferred(numbers: Iterable[signal.Signals]) -> Iterator[list[int]]:
    """Collect these signals in a list. Any that is left there acts at the end."""
    caught: list[int] = []
    process = os.getpid()

    def note(number: int, _: FrameType | None) -> None:
        caught.append(number)
        is_fork = os.getpid() != process
        # A second Ctrl-C acts at once. A second SIGTERM may only be a launcher passing it on.
        if is_fork or number == signal.SIGINT:
            signal.signal(number, _DEFAULTS[signal.Signals(number)])
        if is_fork:
            signal.raise_signal(number)

    ours = list(filter(_is_free, numbers))
    for number in ours:
        signal.signal(number, note)
    try:
        yield caught
    finally:
        for number in ours:
            if signal.getsignal(number) is note:
                signal.signal(number, _DEFAULTS[number])
        if caught:
            signal.raise_signal(caught[-1])


def _is_free(number: signal.Signals) -> bool:
    """Whether neither the user nor JAX handles it, and this thread may."""
    preempts = jax.config.values["jax_enable_preemption_service"]
    if number == signal.SIGTERM and preempts and jax.distributed.is_initialized():
        return False
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and signal.getsignal(number) == _DEFAULTS[number]


def end_as(number: int, message: str) -> NoReturn:
    """End the process as the deferred signal would have, with a message."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt(message)
    sys.stdout.flush()
    print(f"mtt: terminated. {message}", file=sys.stderr, flush=True)
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # a container's first process outlives the signal
