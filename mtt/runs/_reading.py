"""From one table, or two, to examples. Import it late, because polars is slow to load."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mtt._util import listed
from mtt.measure import Indices
from mtt.runs._checksum import checksum_of
from mtt.runs._data import Data, Relatives
from mtt.runs._given import covariates, settled
from mtt.runs._question import Question, Table
from mtt.runs._values import are_codes, are_words, numbered, per_group, target_classes
from mtt.sklearn import Condition, Given
from mtt.tables import Groups, RawTable, fuzzy_keys, parse_numbers, read_columns

_ONE_LABEL = "A label is one value for each group, and a target one for each row."
_ONE_FAMILY = "A column of related groups has one value for each group."
_NO_TARGETS = "The first table holds only the inputs, and each group has one condition there."

Conditions = dict[str, tuple[Condition, Given]]


def read_data(
    question: Question,
    table: Table,
    target_table: Table,
    classify: bool | None,
    notes: list[str],
    trained: bool = False,
) -> Data:
    """Unless `classify` settles it, the cells decide whether the targets are classes.

    The question of a `trained` run knows its conditions, and does not need its related column.
    """
    related = [question.related] if question.related else []
    wanted = [*question.columns.names, *question.targets, *([] if trained else related)]
    if question.kind != "measure":
        wanted += question.given_names
    optional = _distinct([*question.given_names, *related])
    compensate = question.compensation(trained)
    cells = read_columns(table, _distinct(wanted), optional=optional, compensate=compensate)
    if related and question.related not in cells.columns:
        notes.append(
            f"The table has no column {question.related!r}, so the verdict takes its groups to be "
            "unrelated."
        )
    if question.kind == "measure":
        data = _with_measures(question, cells, target_table, notes, trained)
        data = data._replace(y=data.y.arcsinh(question.arcsinh))
    else:
        data = _with_columns(question, cells, classify, notes, trained)
    return data._replace(inputs=data.inputs.arcsinh(question.arcsinh))


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _with_columns(
    question: Question, cells: RawTable, classify: bool | None, notes: list[str], trained: bool
) -> Data:
    columns, kind, targets = question[:3]
    guess = classify is None and kind == "label"
    if classify is None:
        classify = len(targets) == 1 and are_words(cells, targets[0])
    values = parse_numbers(
        cells, [*columns.points, *(() if classify else targets)], columns.weights
    )
    inputs = Groups.from_table(cells, columns, values)
    if guess and not classify:
        classify = are_codes(values[targets[0]][inputs.order[inputs.starts[:-1]]])
    if classify:
        classes, y = target_classes(cells, targets[0], question.classes, notes)
        question = question._replace(classes=classes)
    else:
        y = np.stack([values[name] for name in targets], 1)
    if kind == "rows":
        y = y[inputs.order]
    else:
        y = per_group(cells, targets[0], inputs, y, "label", _ONE_LABEL)
    given = _conditions(question.given, cells, inputs, trained)
    relatives = _relatives(question, cells, inputs)
    data = _data(question, inputs, y, given, relatives, np.arange(len(inputs)))
    return data if trained else data._replace(checksum=checksum_of(data, cells, cells))


def _with_measures(
    question: Question, cells: RawTable, target_table: Table, notes: list[str], trained: bool
) -> Data:
    """A condition in the target table parts a group into several targets."""
    columns = question.columns
    inputs = Groups.from_table(cells, columns)
    relatives = _relatives(question, cells, inputs)
    # Only the conditions stay in memory while the second table is read.
    for name in {*columns.names} - {*question.given_names}:
        del cells.columns[name]

    others = read_columns(
        target_table,
        columns.names,
        "The frame of targets",
        optional=question.given_names,
        compensate=question.compensation(trained),
    )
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
    given = _conditions(of_targets, others, targets, trained)
    for name, (condition, values) in _conditions(of_inputs, cells, inputs, trained).items():
        given[name] = condition, values[owners]
    if len(owners) > len(inputs):
        inputs = inputs.take(owners)
    relatives = None if relatives is None else relatives[owners]
    data = _data(question, inputs, targets, given, relatives, owners)
    return data if trained else data._replace(checksum=checksum_of(data, cells, others))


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


def _conditions(
    conditions: Iterable[Condition], cells: RawTable, groups: Groups, trained: bool
) -> Conditions:
    if not trained:
        conditions = [settled(cells, name) for name, _ in conditions]
    return {c.name: (c, covariates(cells, c, groups)) for c in conditions}


def _relatives(question: Question, cells: RawTable, inputs: Groups) -> Relatives | None:
    """Return each group's related value. Those that look alike, as 7 and 7.0 do, become equal."""
    name = question.related
    if name is None or name not in cells.columns:
        return None
    text = cells.text(name)
    values = tuple(text.unique().sort())
    distinct, codes = np.unique(fuzzy_keys((value,) for value in values), return_inverse=True)
    codes = codes.ravel()[numbered(text, values)]
    return distinct[per_group(cells, name, inputs, codes, "value", _ONE_FAMILY)]


def _data(
    question: Question,
    inputs: Groups,
    y: Groups | np.ndarray,
    given: Conditions,
    relatives: Relatives | None,
    owners: Indices,
) -> Data:
    in_order = [given[name] for name in question.given_names]
    question = question._replace(given=tuple(condition for condition, _ in in_order))
    values = np.hstack([np.empty((len(inputs), 0)), *(values for _, values in in_order)])
    return Data(question, inputs, y, values, relatives, owners)
