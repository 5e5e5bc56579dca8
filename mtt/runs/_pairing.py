"""Pairs each group with its target measures."""

from dataclasses import replace

import numpy as np

from mtt._util import listed
from mtt.measure import Indices
from mtt.runs._assembling import Settle, assembled, conditions_of, relatives_of
from mtt.runs._data import Data
from mtt.runs._question import Question, Table
from mtt.runs._values import per_group
from mtt.tables import Groups, RawTable, read_columns

_NO_TARGETS = "The first table holds only the inputs, and each group has one condition there."


def with_target_table(
    question: Question,
    cells: RawTable,
    target_table: Table,
    notes: list[str],
    trained: bool,
    settle: Settle,
) -> tuple[Data, RawTable]:
    """Read the targets from a second table. Return the examples, and the targets' cells."""
    columns = question.columns
    inputs = Groups.from_table(cells, columns)
    optional = list(dict.fromkeys([*question.given_names, *filter(None, [question.related])]))
    # Only those stay in memory while the second table is read.
    for name in {*columns.names} - {*optional}:
        cells.columns.pop(name, None)
    others = read_columns(
        target_table,
        columns.names,
        "The frame of targets",
        optional=optional,
        compensate=question.compensation(trained),
        roles=columns,
    )
    return with_measures(question, inputs, cells, others, notes, trained, settle)


def with_measures(
    question: Question,
    inputs: Groups,
    cells: RawTable,
    others: RawTable,
    notes: list[str],
    trained: bool,
    settle: Settle,
) -> tuple[Data, RawTable]:
    """A condition among the targets' cells, `others`, parts a group into several targets."""
    columns = question.columns
    of_targets = [c for c in question.given if c.name in others.columns]
    of_inputs = [c for c in question.given if c.name not in others.columns]
    for name, _ in of_inputs:
        if name not in cells.columns:
            raise ValueError(f"Neither {cells.name} nor {others.name} has a column {name!r}.")
    parting = [name for name, _ in of_targets if name not in columns.group]
    for name in parting:
        if name in cells.columns:
            own = cells.columns[name].rank("dense").fill_null(0)  # a control's may be empty
            per_group(cells, name, inputs, own.to_numpy(), "condition", _NO_TARGETS)
            notes.append(f"Both tables have the column {name!r}. That of the targets is used.")

    targets = Groups.from_table(others, columns._replace(group=(*columns.group, *parting)))
    is_strict = bool(question.given) and not trained
    owners, used = _matched(inputs, targets, others.name, notes, is_strict)
    if len(used) < len(targets):  # the rest must not count as classes
        others, targets = _only(others, targets.take(used))
    else:
        targets = targets.take(used)
    given = conditions_of(of_targets, others, targets, settle)
    for name, (condition, values) in conditions_of(of_inputs, cells, inputs, settle).items():
        given[name] = condition, values[owners]
    if question.related in parting or question.related not in cells.columns:
        relatives = relatives_of(question, others, targets)
    else:
        relatives = relatives_of(question, cells, inputs)[owners]  # pyright: ignore[reportOptionalSubscript]
    return assembled(question, inputs, targets, given, relatives, owners), others


def _only(cells: RawTable, groups: Groups) -> tuple[RawTable, Groups]:
    """The cells of these groups alone."""
    return cells.take(groups.order), replace(groups, order=np.arange(len(groups.order)))


def _matched(
    inputs: Groups, targets: Groups, table: str, notes: list[str], is_strict: bool
) -> tuple[Indices, Indices]:
    """For each example, its input and its target. They follow the order of the inputs."""
    width = len(inputs.columns.group)
    found = inputs.numbers
    keys = zip(targets.names, targets.spellings, strict=True)
    owners = np.array([found.get(a[:width], found.get(b[:width], -1)) for a, b in keys])
    missing = [inputs.names[i] for i in np.setdiff1d(np.arange(len(inputs)), owners)]
    if missing:
        raise ValueError(
            f"{table} has no target for {len(missing):,} of the {len(inputs):,} groups: "
            f"{listed(missing, 5)}. Its first group is {targets.names[0][:width]}."
        )
    spare = [targets.names[i] for i in np.flatnonzero(owners < 0)]
    if spare and is_strict:
        raise ValueError(
            f"{table} has {len(spare):,} targets without an input: {listed(spare, 5)}. Add their "
            "groups to the first table, or remove them."
        )
    if spare:
        unused = f"{len(spare):,} groups of the targets have no input, and are not used"
        notes.append(f"{unused}: {listed(spare, 2)}.")
    used = np.argsort(owners, kind="stable")[len(spare) :]
    return owners[used], used
