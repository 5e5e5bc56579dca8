"""From one table, or two, to examples. Import it late, because polars is slow to load."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from mtt._util import listed
from mtt.measure import Indices
from mtt.runs._checksum import checksum_of
from mtt.runs._control import settled_control, split
from mtt.runs._data import Data, Relatives
from mtt.runs._descriptors import with_descriptors
from mtt.runs._given import covariates, settled
from mtt.runs._question import Question, Table
from mtt.runs._values import are_codes, are_words, numbered, per_group, target_classes
from mtt.sklearn import Condition, Given
from mtt.tables import Groups, RawTable, fuzzy_keys, parse_numbers, read_columns

_ONE_LABEL = "A label is one value for each group, and a target one for each row."
_ONE_FAMILY = "A column of related groups has one value for each group."
_NO_TARGETS = "The first table holds only the inputs, and each group has one condition there."

Conditions = dict[str, tuple[Condition, Given]]
Settle = Callable[[RawTable, Condition], Condition]  # finds its classes, unless they are known


def read_data(
    question: Question,
    table: Table,
    target_table: Table,
    classify: bool | None,
    notes: list[str],
    trained: bool = False,
    descriptors: Table | None = None,
) -> Data:
    """Unless `classify` settles it, the cells decide whether the targets are classes.

    The question of a `trained` run knows its conditions, and does not need its related column.
    """
    related = [question.related] if question.related else []
    needs_related = not trained and target_table is None
    wanted = [*question.columns.names, *question.targets, *related * needs_related]
    if question.kind != "measure" or question.control is not None:
        wanted += question.given_names
    optional = _distinct([*question.given_names, *related])
    compensate = question.compensation(trained)
    cells = read_columns(
        table, _distinct(wanted), optional=optional, compensate=compensate, roles=question.columns
    )
    question = question._replace(columns=question.columns.found_in(cells))

    def settle(cells: RawTable, condition: Condition) -> Condition:
        if trained:
            return condition
        return settled(cells, condition.name, question, descriptors is not None)

    if question.kind != "measure":
        data, others = _with_columns(question, cells, classify, notes, settle), cells
    elif question.control is None:
        data, others = _with_target_table(question, cells, target_table, notes, trained, settle)
    else:
        if not trained:
            question = question._replace(control=settled_control(question, cells))
        cells, others = split(question, cells, notes)
        inputs = Groups.from_table(cells, question.columns)
        data, others = _with_measures(question, inputs, cells, others, notes, trained, settle)

    if related and data.relatives is None:
        if not trained:
            raise ValueError(f"Neither {cells.name} nor {others.name} has a column {related[0]!r}.")
        notes.append(
            f"The table has no column {question.related!r}, so the verdict takes its groups to be "
            "unrelated."
        )
    if descriptors is not None:
        data = data._replace(question=with_descriptors(data.question, descriptors))
    if not trained:
        data = data._replace(checksum=checksum_of(data, cells, others))
    if question.kind == "measure":
        data = data._replace(y=data.y.arcsinh(question.arcsinh))
    return data._replace(groups=data.groups.arcsinh(question.arcsinh))


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _with_columns(
    question: Question, cells: RawTable, classify: bool | None, notes: list[str], settle: Settle
) -> Data:
    columns, kind, targets = question[:3]
    guess = classify is None and kind == "label"
    if classify is None:
        classify = len(targets) == 1 and are_words(cells, targets[0])
    values = parse_numbers(
        cells, [*columns.unparsed(cells), *(() if classify else targets)], columns.weights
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
    given = _conditions(question.given, cells, inputs, settle)
    relatives = _relatives(question, cells, inputs)
    return _data(question, inputs, y, given, relatives, np.arange(len(inputs)))


def _with_target_table(
    question: Question,
    cells: RawTable,
    target_table: Table,
    notes: list[str],
    trained: bool,
    settle: Settle,
) -> tuple[Data, RawTable]:
    columns = question.columns
    inputs = Groups.from_table(cells, columns)
    optional = _distinct([*question.given_names, *filter(None, [question.related])])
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
    return _with_measures(question, inputs, cells, others, notes, trained, settle)


def _with_measures(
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
    given = _conditions(of_targets, others, targets, settle)
    for name, (condition, values) in _conditions(of_inputs, cells, inputs, settle).items():
        given[name] = condition, values[owners]
    if question.related in parting or question.related not in cells.columns:
        relatives = _relatives(question, others, targets)
    else:
        relatives = _relatives(question, cells, inputs)[owners]  # pyright: ignore[reportOptionalSubscript]
    return _data(question, inputs, targets, given, relatives, owners), others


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
    conditions: Iterable[Condition], cells: RawTable, groups: Groups, settle: Settle
) -> Conditions:
    conditions = [settle(cells, condition) for condition in conditions]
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
    values = np.hstack([np.empty((len(owners), 0)), *(values for _, values in in_order)])
    return Data(question, inputs, y, values, relatives, owners)
