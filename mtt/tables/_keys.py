"""Gives each group's key one spelling, and warns of keys that look like a mistake."""

from collections.abc import Iterable, Sequence

import polars as pl

from mtt._util import warn
from mtt.tables._numbers import NUMBER
from mtt.tables._totals import warn_of_total_keys

Key = tuple[str, ...]

_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?"
_ZONE = r"Z| ?UTC|[+-]\d\d(?::?\d\d)?"
# Each rule rewrites what the one before it left, towards 2020-01-31 10:30:00.25+01:00.
_DATETIME_RULES = (
    (r"^(\d{4}-\d\d-\d\d)T", "$1 "),
    (r"(Z| ?UTC)$", "+00:00"),
    (r"(:.*[+-]\d\d)$", "$1:00"),
    (r"([+-]\d\d)(\d\d)$", "$1:$2"),
    (r"^(\S+ \d\d:\d\d)($|[+-])", "$1:00$2"),
    (r"(\.\d*[1-9])0+($|[+-])", "$1$2"),
    (r"\.0+($|[+-])", "$1"),
    (r" 00:00:00$", ""),
)
_MOJIBAKE = "[ÂÃ][\u00a0-\u00bf€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ]|â[€‚]"  # UTF-8, decoded as cp1252


def canonical_keys(distinct: pl.DataFrame, names: Sequence[str], table: str) -> list[Key]:
    """Return the keys in their canonical spelling, from a frame with a row for each group."""
    columns = []
    for name, column in zip(names, distinct, strict=True):
        canonical = canonical_spelling(column)
        if canonical.n_unique() < column.n_unique():  # a spelling must never merge two groups
            canonical = column
        columns.append(canonical)
        _warn_of_mistakes(canonical, f"{table}, column {name!r}")
    return pl.DataFrame(columns).rows()


def canonical_spelling(keys: pl.Series) -> pl.Series:
    """Spell a column of truth values, datetimes or floats alike, whichever program wrote it.

    Any other column is returned as it is.
    """
    if _all_match(keys, "true|True|TRUE|false|False|FALSE"):
        return keys.str.to_lowercase()
    if _all_match(keys, f"{_DATE}(?:[T ]{_TIME}(?:{_ZONE})?)?|{_TIME}"):
        for pattern, replacement in _DATETIME_RULES:
            keys = keys.str.replace(pattern, replacement)
        return keys
    if _all_match(keys, NUMBER):
        has_exponent = keys.str.contains(r"^-?\d(\.\d+)?e[+-]\d+$")
        return keys.cast(pl.Float64).cast(pl.String).zip_with(has_exponent, keys)
    return keys


def fuzzy_keys(keys: Iterable[Key]) -> list[Key]:
    """Return a form in which keys that may mean one group are equal, such as "7" and "7.0"."""
    columns = []
    for parts in zip(*keys, strict=True):
        text = _appearance(pl.Series(values=parts, dtype=pl.String))
        # As text, because a float would round long codes together.
        columns.append(text.str.replace(r"^\+?(-?)0*(\d+)(?:[.,]0*)?$", "$1$2"))
    return list(zip(*columns, strict=True))


def _all_match(keys: pl.Series, pattern: str) -> bool:
    """Return whether each key matches the pattern from its start to its end."""
    return keys.str.contains(f"^(?:{pattern})$").all()


def _appearance(keys: pl.Series) -> pl.Series:
    """Remove the differences between keys that a reader would overlook."""
    return (
        canonical_spelling(keys)
        .str.normalize("NFKC")
        .str.to_lowercase()
        .str.replace_all("[‘’]", "'")
        .str.replace_all(r"\p{C}", "")  # invisible characters
        .str.replace_all(r"\s+", " ")
        .str.strip_suffix(".")
    )


def _warn_of_mistakes(column: pl.Series, where: str) -> None:
    """Warn of keys that look alike, that were decoded wrongly, or that name a total."""
    keys = column.unique(maintain_order=True)
    appearances = _appearance(keys)
    duplicated = appearances.filter(appearances.is_duplicated())
    if len(duplicated):
        first, second = keys.filter(appearances == duplicated[0])[:2]
        warn(
            f"{where}: {first!a} and {second!a} look alike, but are different keys. If they mean "
            "one group, spell them the same."
        )
    garbled = keys.filter(keys.str.contains(_MOJIBAKE))
    if len(garbled):
        warn(
            f"{where}: {garbled[0]!r:.60} looks like UTF-8 that was read as cp1252. That happens "
            "if a file is not all in one of the encodings. Save it as UTF-8."
        )
    warn_of_total_keys(keys, where)
