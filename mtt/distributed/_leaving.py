"""Ends a process that would otherwise wait for one that has failed or left."""

import atexit
import os
import sys
import threading
import time
from types import TracebackType
from typing import NoReturn

import jax

from mtt._jax import announce, announcements
from mtt._util import processes

_GRACE = 5  # seconds in which processes that fail alike can each say why
_PATIENCE = 2  # seconds between two looks for a process that has left
_LEFT = "mtt/left/"


def abandon(status: int = 1) -> None:
    """After a failure, end soon. At exit JAX would wait for processes that wait for this one."""
    if jax.distributed.is_initialized():
        exit_after(_GRACE, "", status)


class _Exit(SystemExit):
    """Python has no hook for an exit's status. But if nothing catches this, it reads `code`."""

    def __getattribute__(self, name: str) -> object:
        value = super().__getattribute__(name)
        is_uncaught = name == "code" and sys._getframe().f_back is None
        if is_uncaught and value not in (None, 0):
            abandon(value if isinstance(value, int) else 1)
        return value


def _exit(status: object = None, /) -> NoReturn:
    raise _Exit() if status is None else _Exit(status)


def leave_together() -> None:
    """From now on, an uncaught exception or an early exit in one process ends the others."""
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        abandon()

    sys.excepthook = hook
    sys.exit = _exit
    atexit.register(_say_goodbye, jax.process_index())  # it runs before JAX's own
    threading.Thread(target=_watch, daemon=True).start()


def _say_goodbye(index: int) -> None:
    if jax.distributed.is_initialized():
        announce(f"{_LEFT}{index}", str(processes.exchanges.begun))


def _watch() -> None:
    """An exchange never ends if another process has left without beginning it."""
    while jax.distributed.is_initialized():
        begun = processes.exchanges.begun
        time.sleep(_PATIENCE)
        if processes.exchanges.ended < begun:
            for key, count in announcements(_LEFT):
                if int(count) < begun:
                    _leave(f"mtt: process {key.rpartition('/')[2]} has exited, so this one ends.")


def exit_after(seconds: float, message: str, status: int = 1) -> threading.Timer:
    """End the process then, whatever it waits for, unless the timer is cancelled."""
    timer = threading.Timer(seconds, _leave, [message, status])
    timer.daemon = True
    timer.start()
    return timer


def _leave(message: str, status: int = 1) -> None:
    sys.stdout.flush()
    if message:
        print(message, file=sys.stderr)
    sys.stderr.flush()
    os._exit(status)
