"""Reads the numbers that describe each treatment, by which a run predicts for new ones."""

import re
from dataclasses import replace

import numpy as np

from mtt._util import listed
from mtt.runs._question import Descriptors, Question, Table
from mtt.runs._values import class_names
from mtt.sklearn import Condition
from mtt.tables import RawTable, parse_numbers, read_columns

_FRAME = "The frame of descriptors"
_ROUNDING = 1e-3  # of a column's largest number, as a text file may keep few digits


def with_descriptors(question: Question, table: Table) -> Question:
    """Describe the classes of the first condition by all the other columns of a table."""
    (column, classes), *_ = question.given
    assert classes is not None
    try:
        cells = read_columns(table, [column], _FRAME, others=True)
    except ValueError as error:
        if len(question.given) > 1:
            raise ValueError(f"{error} Descriptors belong to the first given column.") from None
        raise
    # A column without a name is the index that pandas and R write.
    others = {x: cells.others[x] for x in cells.others if not re.fullmatch(r"column \d+", x)}
    if not others:
        raise ValueError(f"{cells.name} has no column of numbers beside {column!r}.")
    rows = _rows(replace(cells, columns=others | cells.columns), question, tuple(others))
    if missing := [name for name in classes if name not in rows]:
        raise ValueError(f"{cells.name} has no row for {listed(missing, 5)} in {column!r}.")
    return question._replace(descriptors=Descriptors(tuple(others), tuple(map(rows.get, classes))))  # pyright: ignore[reportArgumentType]


def with_more_descriptors(question: Question, table: Table | None) -> Question:
    """Add the treatments that a table describes to those that a run was trained on."""
    if table is None:
        return question
    if question.descriptors is None:
        raise ValueError("This run was trained without descriptors, so none can be given.")
    (column, classes), *others = question.given
    names, values = question.descriptors
    rows = dict(zip(classes or (), values, strict=True))
    cells = read_columns(table, [column, *names], _FRAME)
    new, tolerance = _rows(cells, question, names), _ROUNDING * np.abs(values).max(0)
    if changed := [
        x for x in new if (abs(np.subtract(new[x], rows.get(x, new[x]))) > tolerance).any()
    ]:
        raise ValueError(
            f"{cells.name} describes {listed(changed, 5)} by other numbers than training saw. The "
            "new treatments must be described in the same way, or the run must be fitted again."
        )
    rows |= new | rows
    return question._replace(
        given=(Condition(column, tuple(rows)), *others),
        descriptors=Descriptors(names, tuple(rows.values())),
    )


def _rows(
    cells: RawTable, question: Question, names: tuple[str, ...]
) -> dict[str, tuple[float, ...]]:
    """Return the numbers of each treatment. The control needs none, and its row is passed over."""
    column, classes = question.given[0]
    if question.control is not None and question.control.column == column:
        cells = cells.take(np.flatnonzero(cells.text(column) != question.control.value))
    treatments = class_names(cells.text(column), classes)
    if not cells.height:
        raise ValueError(f"{cells.name} describes no treatment but the control.")
    if len(repeated := treatments.is_duplicated().arg_true()):
        cause = f"{treatments[repeated[0]]!r:.80} has several rows. Keep one."
        raise cells.error(repeated[0], column, cause)
    values = parse_numbers(cells, names)
    rows = np.stack([values[name] for name in names], 1).tolist()
    return dict(zip(treatments, map(tuple, rows), strict=True))
