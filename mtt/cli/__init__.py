"""The command `mtt`."""

import io
import itertools
import sys
import warnings
from collections.abc import Callable, Sequence

import jax
import tyro

from mtt._util import MissingExtra
from mtt.cli._cache import FAILED, keep_programs
from mtt.cli._check import check_device
from mtt.cli._demo import demo
from mtt.cli._example import example
from mtt.cli._info import info
from mtt.cli._tables import evaluate, fit, predict
from mtt.cli._upgrade import upgrade
from mtt.distributed import abandon

__all__ = ["main"]

_COMMANDS: dict[str, Callable[..., int]] = {
    "fit": fit,
    "predict": predict,
    "evaluate": evaluate,
    "example": example,
    "demo": demo,
    "info": info,
    "check-device": check_device,
    "upgrade": upgrade,
}
_OUT_OF_MEMORY = "out of memory. Use a smaller table, or lower --width, --depth or --max-atoms."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. A user's mistake gets one clear message."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a table's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    keep_programs()
    status = 1
    try:
        _check_label(sys.argv[1:] if arguments is None else arguments)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", FAILED)
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            return tyro.extras.subcommand_cli_from_dict(
                _COMMANDS, prog="mtt", description="Measure-theoretic transformers.", args=arguments
            )
    except (ValueError, OSError, MissingExtra, jax.errors.JaxRuntimeError) as error:
        message = _in_words(error)
    except MemoryError:
        message = _OUT_OF_MEMORY
    except KeyboardInterrupt as interruption:
        status = 130
        message = f"interrupted. {interruption}".strip()
    _tell(message)
    abandon()
    return status


def _in_words(error: Exception) -> str:
    """Return the message for an error. One of JAX's that is no mistake of the user's is raised."""
    cause = str(error).partition("\n")[0]
    if cause.startswith("RESOURCE_EXHAUSTED") or "Out of memory allocating" in cause:
        return f"{_OUT_OF_MEMORY} {cause}"
    if not isinstance(error, jax.errors.JaxRuntimeError):
        return str(error)
    if not jax.distributed.is_initialized():
        raise error
    return f"a process failed or was lost. The same command resumes. {cause}"


def _check_label(arguments: Sequence[str]) -> None:
    """Refuse two labels. The parser would only say that it does not know the second."""
    if "--label" not in arguments or arguments[0] != "fit" or arguments[1].startswith("-"):
        return  # the word after a label may then be the table
    rest = arguments[arguments.index("--label") + 1 :]
    labels = list(itertools.takewhile(lambda word: not word.startswith("-"), rest))
    if len(labels) > 1:
        from mtt.runs import several_labels

        raise ValueError(several_labels(labels))


def _tell(message: str) -> None:
    """Print a message on standard error."""
    print(f"mtt: {message}", file=sys.stderr)
