"""`mtt check-device`."""

import time
from pathlib import Path

from mtt._util import write_text
from mtt.cli._check._accuracy import accuracy_checks
from mtt.cli._check._models import model_checks
from mtt.cli._check._rows import FAILED, Row
from mtt.cli._check._speed import speed_checks
from mtt.cli._info import facts

_HEADING = "| Check | Found | Limit | Verdict |\n|---|---|---|---|"


def check_device(out: Path = Path("runs/check-device.md"), tiny: bool = False) -> int:
    """Check mtt's values, gradients, training and speed on the device that JAX uses.

    The reference is NumPy in float64. The table can be pasted into a bug report. The status is 1 if
    any check fails. The ratios of times are advisory, and fail only if they cannot be measured.

    Args:
        out: The file for the table, which is printed too.
        tiny: Whether to use sizes that only show that the check itself works.
    """
    out = out.expanduser()
    out.parent.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    lines: list[str] = []

    def add(line: object) -> None:
        lines.append(str(line))
        print(line, flush=True)
        write_text(out, "\n".join(lines) + "\n")  # each time, as a driver may crash the process

    add(_HEADING)
    for name, text in facts().items():
        add(Row(name, text))
    failures = 0
    for check in [*accuracy_checks(tiny), *model_checks(tiny), *speed_checks(tiny)]:
        row = check.row()
        failures += row.verdict == FAILED
        add(row)
    add(Row("all checks", f"{failures} failed, in {time.perf_counter() - start:.0f} s"))
    print(f"\nWrote {out}.")
    return 1 if failures else 0
