"""The command `mtt`."""

import sys
from collections.abc import Sequence

import tyro

from mtt.cli._demo import demo
from mtt.cli._info import info

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. A user's mistake gets one clear message."""
    commands = {"demo": demo, "info": info}
    try:
        return tyro.extras.subcommand_cli_from_dict(
            commands, prog="mtt", description="Measure-theoretic transformers.", args=arguments
        )
    except (ValueError, OSError) as error:
        print(f"mtt: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("mtt: interrupted.", file=sys.stderr)
        return 130
