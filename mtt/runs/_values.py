"""The cells of a target or a condition: as classes, and as one value for each group."""

import numpy as np
import polars as pl
from jaxtyping import Int, Shaped

from mtt._util import listed
from mtt.tables import Groups, RawTable, canonical_spelling, is_number

_MOST_WHOLE_CLASSES = 20
_MOST_CLASSES = 10_000


def are_words(cells: RawTable, name: str) -> bool:
    """Whether no cell is a number. A column of both kinds is refused."""
    if cells.columns[name].dtype.is_numeric():
        return False
    text = cells.text(name)
    numeric = is_number(text)
    if numeric.any() and not numeric.all():
        index = int(numeric.argmin())
        raise cells.error(
            index,
            name,
            f"{text[index]!r:.80} is not a number, though other cells are. Correct it, or choose "
            "the loss cross-entropy to take all of them as classes.",
        )
    return not numeric.any()


def are_codes(labels: np.ndarray) -> bool:
    """Whether they are a few whole numbers, each of which recurs."""
    distinct = np.unique(labels)
    few = len(distinct) <= min(_MOST_WHOLE_CLASSES, len(labels) // 3)
    return few and len(distinct) > 1 and bool((distinct == distinct.round()).all())


def class_names(text: pl.Series, known: tuple[str, ...] | None = None) -> pl.Series:
    """Programs spell classes in their own ways, and each must be the same from all of them."""
    text = text.str.replace(r"^(-?\d+)\.0+$", "$1")
    text = text.str.replace("^(True|TRUE)$", "true").str.replace("^(False|FALSE)$", "false")
    if known is None:
        return text
    return text.replace(_respelled(text.unique().to_list(), known))


def _respelled(found: list[str], known: tuple[str, ...]) -> dict[str, str]:
    """For each class, the run's own spelling of it, as of a date that came through Parquet."""
    theirs = dict(zip(canonical_spelling(pl.Series(known)), known, strict=True))
    theirs |= dict(zip(known, known, strict=True))
    pairs = zip(found, canonical_spelling(pl.Series(found)), strict=True)
    return {name: theirs.get(name, theirs.get(standard, name)) for name, standard in pairs}


def classes_in(text: pl.Series, name: str, fewest: int = 2) -> tuple[str, ...]:
    """Those of a column, in order."""
    found = text.unique().sort().to_list()
    if not fewest <= len(found) <= _MOST_CLASSES:
        raise ValueError(
            f"The column {name!r} must hold from {fewest} to {_MOST_CLASSES:,} classes, but it "
            f"holds {len(found):,}: {listed(found, 5)}."
        )
    return tuple(found)


def numbered(text: pl.Series, classes: tuple[str, ...]) -> Int[np.ndarray, " n"]:
    """Each cell's place among the classes, or −1."""
    places = {label: i for i, label in enumerate(classes)}
    return text.replace_strict(places, default=-1).to_numpy().astype(np.int32)


def target_classes(
    cells: RawTable, name: str, known: tuple[str, ...] | None, notes: list[str]
) -> tuple[tuple[str, ...], Int[np.ndarray, " n"]]:
    """The classes, and each row's number among them. One that a run never met gets −1."""
    text = class_names(cells.text(name), known)
    classes = classes_in(text, name) if known is None else known
    found = text.unique().sort().to_list()
    if set(found).isdisjoint(classes):
        raise ValueError(
            f"The column {name!r} holds {listed(found, 5)}, but the run's classes are "
            f"{listed(classes, 5)}."
        )
    new = sorted(set(found) - set(classes))
    if new:
        notes.append(f"Classes that the run never met count as errors: {listed(new, 5)}.")
    return classes, numbered(text, classes)


def per_group(
    cells: RawTable,
    name: str,
    groups: Groups,
    values: Shaped[np.ndarray, "n *k"],
    what: str,
    rule: str,
) -> Shaped[np.ndarray, "groups *k"]:
    """From values in the table's order. `what` and `rule` explain a group that has two."""
    values = values[groups.order]
    firsts = groups.starts[:-1]
    differs = (values != values[firsts[groups.owners]]).ravel()
    if differs.any():
        row = int(differs.argmax())
        group = groups.owners[row]
        index = int(groups.order[row])
        first = int(groups.order[firsts[group]])
        raise cells.error(
            index,
            name,
            f"the group {groups.names[group]} has the {what} {cells.columns[name][index]!r} here, "
            f"and {cells.columns[name][first]!r} in {cells.location(first, name)}. {rule}",
        )
    return values[firsts]
