"""Group keys: one spelling for each value, and warnings where keys look like a mistake."""

from collections.abc import Iterable, Sequence

import polars as pl

from mtt._util import warn
from mtt.tables._groups import Key
from mtt.tables._names import NUMBER
from mtt.tables._totals import warn_of_total_keys

_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?"
_ZONE = r"Z| ?UTC|[+-]\d\d(?::?\d\d)?"
# Each rule rewrites what the one before it left, towards 2020-01-31 10:30:00.25+01:00.
_MOMENT_RULES = (
    (r"^(\d{4}-\d\d-\d\d)T", "$1 "),
    (r"(Z| ?UTC)$", "+00:00"),
    (r"(:.*[+-]\d\d)$", "$1:00"),
    (r"([+-]\d\d)(\d\d)$", "$1:$2"),
    (r"^(\S+ \d\d:\d\d)($|[+-])", "$1:00$2"),
    (r"(\.\d*[1-9])0+($|[+-])", "$1$2"),
    (r"\.0+($|[+-])", "$1"),
    (r" 00:00:00$", ""),
)
_MISREAD = "[ÂÃ][\u00a0-\u00bf€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ]|â€"  # UTF-8, taken for cp1252


def keys_of(spelled: pl.DataFrame, names: Sequence[str], table: str) -> tuple[list[Key], list[Key]]:
    """The keys in mtt's spelling, and in the table's, from a row for each group."""
    if not names:
        return [()], [()]
    columns = []
    for name, column in zip(names, spelled, strict=True):
        standard = standard_spelling(column)
        if standard.n_unique() < column.n_unique():  # a spelling must never merge two groups
            standard = column
        columns.append(standard)
        _warn_of_mistakes(standard, f"{table}, column {name!r}")
    return pl.DataFrame(columns).rows(), spelled.rows()


def standard_spelling(keys: pl.Series) -> pl.Series:
    """Programs spell truth values, moments and floats in their own ways. Other text stays."""
    if _all_match(keys, "true|True|TRUE|false|False|FALSE"):
        return keys.str.to_lowercase()
    if _all_match(keys, f"{_DATE}(?:[T ]{_TIME}(?:{_ZONE})?)?|{_TIME}"):
        for pattern, replacement in _MOMENT_RULES:
            keys = keys.str.replace(pattern, replacement)
        return keys
    if _all_match(keys, NUMBER):
        has_exponent = keys.str.contains(r"^-?\d(\.\d+)?e[+-]\d+$")
        return keys.cast(pl.Float64).cast(pl.String).zip_with(has_exponent, keys)
    return keys


def likenesses(keys: Iterable[Key]) -> list[Key]:
    """Keys that may mean one group are equal in this form, as 7 and 7.0 are."""
    columns = []
    for parts in zip(*keys, strict=True):
        text = _look(pl.Series(values=parts, dtype=pl.String))
        # As text, because a float would round long codes together.
        columns.append(text.str.replace(r"^\+?(-?)0*(\d+)(?:[.,]0*)?$", "$1$2"))
    return list(zip(*columns, strict=True))


def _all_match(keys: pl.Series, pattern: str) -> bool:
    return keys.str.contains(f"^(?:{pattern})$").all()


def _look(keys: pl.Series) -> pl.Series:
    return (
        standard_spelling(keys)
        .str.normalize("NFKC")
        .str.to_lowercase()
        .str.replace_all("[‘’]", "'")
        .str.replace_all(r"\p{C}", "")  # invisible characters
        .str.replace_all(r"\s+", " ")
        .str.strip_suffix(".")
    )


def _warn_of_mistakes(column: pl.Series, where: str) -> None:
    """Each of these would make a wrong group, and nobody would see why."""
    keys = column.unique(maintain_order=True)
    looks = _look(keys)
    duplicated = looks.is_duplicated()
    if duplicated.any():
        look = looks.filter(duplicated)[0]
        first, second = keys.filter(looks == look)[:2]
        warn(
            f"{where}: {first!a} and {second!a} look alike, but are different keys. If they mean "
            "one group, spell them the same."
        )
    misread = keys.filter(keys.str.contains(_MISREAD))
    if len(misread):
        warn(
            f"{where}: {misread[0]!r:.60} looks like UTF-8 that was read as cp1252. That happens "
            "if a file is not all in one of the encodings. Save it as UTF-8."
        )
    warn_of_total_keys(keys, where)
