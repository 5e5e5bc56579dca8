"""One table that holds untreated and treated cells, and how to tell them apart."""

from dataclasses import replace

import numpy as np
import polars as pl
from jaxtyping import Bool

from mtt._util import listed
from mtt.runs._question import Control, Question
from mtt.runs._values import class_names
from mtt.tables import RawTable, fuzzy_keys

Rows = Bool[np.ndarray, " rows"]

_FEWEST_ROWS = 10  # of a population, among much larger ones


def settled_control(question: Question, cells: RawTable) -> Control:
    """Find the first condition that has the control's value, and those that vary within a group."""
    assert question.control is not None
    value, group = question.control.value, question.columns.group
    holders = [name for name in question.given_names if _holds(cells, name, value).any()]
    if not holders:
        raise _absent(cells, value, question.given_names[:3])
    if holders[0] in group:
        raise ValueError(
            f"The column {holders[0]!r} tells treated from untreated rows, so it cannot be part of "
            "the group. A group is what has both, such as a cell type or a donor."
        )
    groups, is_control = _group_numbers(cells, group), _holds(cells, holders[0], value)

    def varies(name: str, among_controls: bool = False) -> bool:
        pairs = pl.DataFrame({"group": groups, "value": cells.columns[name]})
        if among_controls:
            pairs = pairs.filter(is_control).fill_nan(None).drop_nulls()
        return pairs.n_unique() > pairs["group"].n_unique()

    others = [name for name in question.given_names if name != holders[0]]
    for name in others:
        if varies(name, among_controls=True):
            raise ValueError(
                f"The control rows of a group have several values of {name!r}, whose own effect "
                f"would pass for the treatment's. Add {name!r} to the group, so that treated rows "
                f"meet their own controls, and name {group[0]!r} as related."
            )
    treatments = tuple(x for x in question.given_names if x == holders[0] or varies(x))
    return Control(value, holders[0], treatments)


def untreated(question: Question, cells: RawTable) -> Rows:
    """Find the control's rows, which every group must have. Without its column, all are."""
    assert question.control is not None
    value, column, _ = question.control
    if column not in cells.columns:
        return np.ones(cells.height, bool)
    text, is_control = cells.text(column), _holds(cells, column, value)
    if not is_control.any():
        raise _absent(cells, value, (column,))
    others = text.filter(~is_control).unique().sort()
    control, *keys = fuzzy_keys((x,) for x in [value, *others])
    if control in keys:
        raise ValueError(
            f"{cells.name} has {others[keys.index(control)]!r} in {column!r}, which looks like the "
            f"control {value!r}, but would count as a treatment. Spell them the same."
        )
    if lacking := _groups_without(is_control, cells, question.columns.group):
        raise ValueError(
            f"{cells.name} has no control rows, whose {column!r} is {value!r}, for "
            f"{listed(lacking, 5)}. Predictions start from those rows, so remove these groups, or "
            "train on wider ones."
        )
    return is_control


def split(question: Question, cells: RawTable, notes: list[str]) -> tuple[RawTable, RawTable]:
    """Return the untreated rows and the treated ones, each with its own conditions."""
    assert question.control is not None
    (value, column, treatments), group = question.control, question.columns.group
    is_control = untreated(question, cells)
    if is_control.all():
        raise ValueError(f"{cells.name} has no treated rows: {column!r} is always {value!r}.")
    if unused := _groups_without(~is_control, cells, group):
        notes.append(f"These groups have no treated rows, and are not used: {listed(unused, 5)}.")
    groups = _group_numbers(cells, group)
    is_used = _in_large_enough_samples(question, cells, groups, is_control, notes)
    is_input, is_target = is_used & is_control, is_used & ~is_control
    is_input &= np.isin(groups, groups[is_target])
    is_target &= np.isin(groups, groups[is_input])

    def part(rows: Rows, without: set[str]) -> RawTable:
        columns = {x: cells.columns[x] for x in cells.columns if x not in without - {*group}}
        return replace(cells, columns=columns).take(np.flatnonzero(rows))

    # The related column is read from the treated rows, so that it may name their treatment.
    of_inputs = set(question.given_names) - {*treatments}
    of_targets = {*treatments, question.related or column} - of_inputs
    return part(is_input, of_targets), part(is_target, of_inputs)


def _in_large_enough_samples(
    question: Question, cells: RawTable, groups: np.ndarray, is_control: Rows, notes: list[str]
) -> Rows:
    """Leave out the few stray cells of a rare type, whose noise would pass for a response."""
    assert question.control is not None
    treatments = (cells.columns[x].rank("dense").fill_null(0) for x in question.control.treatments)
    keys = np.column_stack([groups, *(x.to_numpy() * ~is_control for x in treatments)])
    _, populations, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    sizes = counts[populations]
    is_large = sizes >= _FEWEST_ROWS
    typical = min(np.median(sizes[is_control]), np.median(sizes[~is_control]))
    has_pairs = np.isin(groups[is_large & is_control], groups[is_large & ~is_control]).any()
    if is_large.all() or question.columns.weight or typical < 3 * _FEWEST_ROWS or not has_pairs:
        return np.ones(len(sizes), bool)
    small = (
        cells.text(x).filter(~is_large) for x in (*question.columns.group, question.control.column)
    )
    names = list(dict.fromkeys(map(", ".join, zip(*small, strict=True))))
    notes.append(
        f"These have fewer than {_FEWEST_ROWS} rows, and are not used: {listed(names, 5)}."
    )
    return is_large


def _holds(cells: RawTable, name: str, value: str) -> Rows:
    """Find a value, in any spelling of a number or a truth value. Empty cells are passed over."""
    text = cells.unescape(cells.columns[name].cast(pl.String).str.strip_chars().fill_null(""))
    (wanted,) = class_names(pl.Series([value]))
    is_same = class_names(text, (wanted,)) == wanted
    if (number := pl.Series([value]).cast(pl.Float64, strict=False).item()) is not None:
        numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False)
        is_same |= (numbers == number).fill_null(False)
    return is_same.to_numpy()


def _absent(cells: RawTable, value: str, columns: tuple[str, ...]) -> ValueError:
    """Return the error for a control that none of these columns has."""
    values = (cells.columns[name].drop_nulls().unique().sort().to_list() for name in columns)
    found = (f"{name!r} holds {listed(own, 10)}" for name, own in zip(columns, values, strict=True))
    return ValueError(f"{cells.name} has no row with the control {value!r}: {'; '.join(found)}.")


def _group_numbers(cells: RawTable, group: tuple[str, ...]) -> np.ndarray:
    keys = pl.DataFrame({str(i): cells.text(name) for i, name in enumerate(group)})
    return keys.select(pl.struct(pl.all()).rank("dense")).to_series().to_numpy()


def _groups_without(rows: Rows, cells: RawTable, group: tuple[str, ...]) -> list[str]:
    """Name the groups that have none of these rows."""
    groups = _group_numbers(cells, group)
    _, firsts = np.unique(groups, return_index=True)
    lacking = firsts[~np.isin(groups[firsts], groups[rows])]
    return list(map(", ".join, zip(*(cells.text(x).gather(lacking) for x in group), strict=True)))
