"""From one table, or two, to examples. Import it late, because polars is slow to load."""

import numpy as np

from mtt.runs._assembling import Settle, assembled, conditions_of, relatives_of
from mtt.runs._checksum import checksum_of
from mtt.runs._control import settled_control, split
from mtt.runs._data import Data
from mtt.runs._descriptors import with_descriptors
from mtt.runs._given import settled
from mtt.runs._pairing import with_measures, with_target_table
from mtt.runs._question import Question, Table
from mtt.runs._values import are_codes, are_words, per_group, target_classes
from mtt.sklearn import Condition
from mtt.tables import Groups, RawTable, parse_numbers, read_columns

_ONE_LABEL = "A label is one value for each group, and a target one for each row."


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
    optional = list(dict.fromkeys([*question.given_names, *related]))
    compensate = question.compensation(trained)
    cells = read_columns(
        table,
        list(dict.fromkeys(wanted)),
        optional=optional,
        compensate=compensate,
        roles=question.columns,
    )
    if not trained:
        question = question._replace(columns=question.columns.found_in(cells))

    def settle(cells: RawTable, condition: Condition) -> Condition:
        if trained:
            return condition
        return settled(cells, condition.name, question, descriptors is not None)

    if question.kind != "measure":
        data, others = _with_columns(question, cells, classify, notes, settle), cells
    elif question.control is None:
        data, others = with_target_table(question, cells, target_table, notes, trained, settle)
    else:
        if not trained:
            question = question._replace(control=settled_control(question, cells))
        cells, others = split(question, cells, notes)
        inputs = Groups.from_table(cells, question.columns)
        data, others = with_measures(question, inputs, cells, others, notes, trained, settle)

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
    given = conditions_of(question.given, cells, inputs, settle)
    relatives = relatives_of(question, cells, inputs)
    return assembled(question, inputs, y, given, relatives, np.arange(len(inputs)))
