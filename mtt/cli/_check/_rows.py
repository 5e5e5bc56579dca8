"""A check, and its row in the table."""

from collections.abc import Callable
from typing import NamedTuple

FAILED = "FAILED"
# Errors are shares of the largest true value. A rounded product would give 5e-4 or more.
FLOAT32 = 5e-5
_LONGEST = 200  # characters of an error's message


class Row(NamedTuple):
    """Its text is a line of Markdown."""

    name: str
    found: str
    limit: str = ""
    verdict: str = ""

    def __str__(self) -> str:
        cells = (" ".join(cell.split()).replace("|", r"\|") for cell in self)
        return f"| {' | '.join(cells)} |"


class Found(NamedTuple):
    """A number that should be small, and anything else that was measured."""

    value: float
    details: str = ""


class Check(NamedTuple):
    """What to measure, and the most that it may be."""

    name: str
    measure: Callable[[], Found]
    limit: float
    is_advisory: bool = False  # it may exceed its limit, and nothing is broken

    def row(self) -> Row:
        """Run it. An exception is a result too, so that the other checks still run."""
        limit = f"{self.limit:.2g}"
        try:
            value, details = self.measure()
        except Exception as error:
            return Row(self.name, f"{type(error).__name__}: {error}"[:_LONGEST], limit, FAILED)
        if_over = "over (advisory)" if self.is_advisory else FAILED
        found = f"{value:.3g} ({details})" if details else f"{value:.3g}"
        return Row(self.name, found, limit, "ok" if value <= self.limit else if_over)
