"""The command `mtt`."""

import io
import sys
import warnings
from collections.abc import Callable, Sequence

import jax
import tyro

from mtt.cli._demo import demo
from mtt.cli._example import example
from mtt.cli._info import info
from mtt.cli._tables import evaluate, fit, predict
from mtt.distributed._hosts import abandon

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. A user's mistake gets one clear message."""
    commands: dict[str, Callable[..., int]] = {"fit": fit, "predict": predict, "evaluate": evaluate}
    commands |= {"example": example, "demo": demo, "info": info}
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a table's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    status = 1
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            return tyro.extras.subcommand_cli_from_dict(
                commands, prog="mtt", description="Measure-theoretic transformers.", args=arguments
            )
    except (ValueError, OSError) as error:
        message = str(error)
    except jax.errors.JaxRuntimeError as error:
        if not jax.distributed.is_initialized():
            raise
        cause = str(error).partition("\n")[0]
        message = f"a process failed or was lost. The same command resumes. {cause}"
    except MemoryError:
        message = "out of memory. Use a smaller table or model."
    except KeyboardInterrupt as interruption:
        status = 130
        message = f"interrupted. {interruption}".strip()
    _tell(message)
    abandon()
    return status


def _tell(message: str) -> None:
    print(f"mtt: {message}", file=sys.stderr)
