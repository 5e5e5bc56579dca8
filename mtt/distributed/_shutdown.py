"""Ends a process that would otherwise wait for one that has failed or left.

JAX's heartbeat notices a process that has died. But one that exits in good order keeps its
heartbeat while it waits for the others to exit too, and they may be waiting for it.
"""

import atexit
import os
import sys
import threading
import time

import jax

from mtt._jax import announce, announcements
from mtt._util import processes

_GRACE = 5  # seconds in which processes that fail alike can each say why
_INTERVAL = 2  # seconds between two looks for a process that has left
_LEFT = "mtt/left/"


def abandon() -> None:
    """After a failure, end this process within seconds, and let the heartbeat end the others."""
    if jax.distributed.is_initialized():
        exit_after(_GRACE, "")


def watch_for_exits() -> None:
    """From now on, let an uncaught exception or an early exit in one process end the others."""
    atexit.register(_announce_exit, jax.process_index())  # it runs before JAX's own
    threading.Thread(target=_watch, daemon=True).start()


def _announce_exit(index: int) -> None:
    """Tell the others how many exchanges this process took part in."""
    if jax.distributed.is_initialized():
        announce(f"{_LEFT}{index}", str(processes.exchanges.begun))


def _watch() -> None:
    """End this process if it has crashed, or waits in an exchange that another will never begin."""
    while jax.distributed.is_initialized():
        begun = processes.exchanges.begun
        time.sleep(_INTERVAL)
        if _has_crashed():
            time.sleep(_GRACE)
            _exit_now("")
        if processes.exchanges.ended < begun:
            for key, count in announcements(_LEFT):
                if int(count) < begun:
                    index = key.rpartition("/")[2]
                    _exit_now(f"mtt: process {index} has exited, so this one ends.")


def _has_crashed() -> bool:
    """Tell whether the script has ended in an uncaught exception, which Python then records."""
    is_interactive = hasattr(sys, "ps1")
    has_ended = not threading.main_thread().is_alive()
    return has_ended and hasattr(sys, "last_value") and not is_interactive


def exit_after(seconds: float, message: str) -> threading.Timer:
    """End the process after so many seconds, whatever it waits for, unless this is cancelled."""
    timer = threading.Timer(seconds, _exit_now, [message])
    timer.daemon = True
    timer.start()
    return timer


def _exit_now(message: str) -> None:
    """Print any message, and end with status 1, without the handlers in which JAX would wait."""
    sys.stdout.flush()
    if message:
        print(message, file=sys.stderr)
    sys.stderr.flush()
    os._exit(1)
