"""Column names, and text that a spreadsheet would run as a formula."""

import collections
import re
from collections.abc import Container, Iterable, Sequence

from mtt._util import describe

# A spreadsheet passes over blanks before a formula, and may take the full-width signs too.
# Quotes that are already there count as well, or the escape could not be undone.
FORMULA = r"['\s]*[=+\-@＝＋－＠]"
NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"

Names = str | Sequence[str]
# Which of the columns that were not asked for to read as well: all, none, or those of some names.
Others = bool | tuple[str, ...]


def names_of(given: object, role: str) -> tuple[str, ...]:
    """One name, several, or none."""
    if given is None:
        return ()
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    names = list(given)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{role} must be the names of columns, got {describe(given)}.")
    return tuple(map(str, names))


def check_distinct(**roles: Sequence[str]) -> None:
    """Refuse a column with two roles."""
    seen: dict[str, str] = {}
    for role, names in roles.items():
        for name in names:
            if name in seen:
                raise ValueError(f"The column {name!r} is named twice, in {seen[name]} and {role}.")
            seen[name] = role


def _unescaped(name: str) -> str:
    """A header's cell, as the name that it stands for."""
    return re.sub(f"^'({FORMULA})", r"\1", name.strip())


def folded(name: str) -> str:
    """A name without its letter case and stray spaces."""
    return " ".join(_unescaped(name).split()).casefold()


def locate(wanted: Sequence[str], header: Sequence[str], table: str) -> list[int]:
    """The position of each wanted column. An exact match goes before one that ignores case."""
    exact = collections.defaultdict(list)
    loose = collections.defaultdict(list)
    for position, cell in enumerate(header):
        exact[_unescaped(cell)].append(position)
        loose[folded(cell)].append(position)

    positions: dict[int, str] = {}
    for name in wanted:
        found = exact[name.strip()] or loose[folded(name)]
        if not found:
            raise ValueError(f"{table} has no column {name!r}. Its columns are {listed(header)}.")
        if len(found) > 1:
            raise ValueError(
                f"{table} has {len(found)} columns that could be {name!r}: numbers "
                f"{' and '.join(str(i + 1) for i in found)}. Rename all but one."
            )
        if found[0] in positions:
            raise ValueError(f"The column {header[found[0]]!r} of {table} is named twice.")
        positions[found[0]] = name
    return list(positions)


def other_columns(header: Sequence[str], used: Iterable[int], which: Others) -> dict[str, int]:
    """The positions of some columns that are not used, under names that are filled and distinct."""
    spare = set(range(len(header) if which else 0)) - set(used)
    if isinstance(which, tuple):
        names = set(map(folded, which))
        spare = {position for position in spare if folded(header[position]) in names}
    others: dict[str, int] = {}
    for position in sorted(spare):
        name = _unescaped(header[position]) or f"column {position + 1}"
        others[free_name(name, others)] = position
    return others


def free_name(name: str, taken: Container[str]) -> str:
    """The name, with as many underscores after it as make it new."""
    while name in taken:
        name += "_"
    return name


def listed(values: Sequence[object], most: int = 60) -> str:
    """Some values, for a message."""
    text = ", ".join(f"{value!r:.80}" for value in values[:most])
    if len(values) > most:
        text += f" and {len(values) - most:,} more"
    return text
