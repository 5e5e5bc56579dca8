"""Checks the column names that a user gives, and matches them with a table's header."""

import collections
import re
from collections.abc import Container, Iterable, Sequence

from mtt._util import MANY_COLUMNS, describe, listed

Names = str | Sequence[str]

# The start of text that a spreadsheet would run as a formula. A leading ' stops that.
# A spreadsheet passes over blanks before a formula, and may take the full-width signs too.
# Quotes that are already there count as well, or the escape could not be undone.
FORMULA = r"['\s]*[=+\-@＝＋－＠]"


def as_tuple(given: object, argument: str) -> tuple[str, ...]:
    """Convert an argument that is one name, several names or `None` to a tuple of names."""
    if given is None:
        return ()
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    names = list(given)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument} must be the names of columns, got {describe(given)}.")
    return tuple(map(str, names))


def check_distinct(**arguments: Sequence[str]) -> None:
    """Raise a `ValueError` if a column is named twice in these arguments."""
    seen: dict[str, str] = {}
    for argument, names in arguments.items():
        for name in names:
            if name in seen:
                raise ValueError(
                    f"The column {name!r} is named twice, in {seen[name]} and {argument}."
                )
            seen[name] = argument


def unescape(cell: str) -> str:
    """Strip a header's cell of the spaces around it, and of the ' before a formula."""
    return re.sub(f"^'({FORMULA})", r"\1", cell.strip())


def normalize(name: str) -> str:
    """Return the form in which names are compared: in lower case, without stray spaces."""
    return " ".join(unescape(name).split()).casefold()


def find(names: Sequence[str], header: Sequence[str], table: str) -> list[int]:
    """Return the position of each name in the header of `table`.

    An exact match is preferred to one that ignores letter case and spaces. A name that matches no
    column, or several, raises a `ValueError`.
    """
    exact = collections.defaultdict(list)
    loose = collections.defaultdict(list)
    for position, cell in enumerate(header):
        exact[unescape(cell)].append(position)
        loose[normalize(cell)].append(position)

    matches = [exact[name.strip()] or loose[normalize(name)] for name in names]
    positions: dict[int, str] = {}
    for name, found in zip(names, matches, strict=True):
        if not found:
            _, *others = (x for x, match in zip(names, matches, strict=True) if not match)
            more = f", and lacks {listed(others, 5)} too" if others else ""
            raise ValueError(f"{table} has no column {name!r}{more}. {what_there_is(header)}")
        if len(found) > 1:
            raise ValueError(
                f"{table} has {len(found)} columns that could be {name!r}: numbers "
                f"{' and '.join(str(i + 1) for i in found)}. Rename all but one."
            )
        if found[0] in positions:
            raise ValueError(f"The column {header[found[0]]!r} of {table} is named twice.")
        positions[found[0]] = name
    return list(positions)


def what_there_is(header: Sequence[str]) -> str:
    """Name a table's columns for a message. Of thousands of genes, a few are enough."""
    return f"Its columns are {listed(header, 60 if len(header) < MANY_COLUMNS else 12)}."


def in_brief(names: Sequence[str]) -> str:
    """Join names with commas. Of very many, give the first few and count the rest."""
    if len(names) <= 60:
        return ", ".join(names)
    return f"{', '.join(names[:5])} and {len(names) - 5:,} more"


def is_pattern(name: str) -> bool:
    """Return whether a name has a * for any text, or a ? for any one character."""
    return "*" in name or "?" in name


def matching(pattern: str, header: Sequence[str]) -> list[str]:
    """Return the names that fit a pattern. Letter case is ignored only if none fits otherwise."""
    expression = re.escape(pattern.strip()).replace(r"\*", ".*").replace(r"\?", ".")
    names = [name for name in map(unescape, header) if name]
    exact, loose = re.compile(expression), re.compile(expression, re.IGNORECASE)
    return list(filter(exact.fullmatch, names)) or list(filter(loose.fullmatch, names))


def make_unique(name: str, taken: Container[str]) -> str:
    """Append underscores to a name until it is not among those taken."""
    while name in taken:
        name += "_"
    return name
