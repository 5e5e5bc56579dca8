"""A finished run on snapshots: its predictions for a table, and its figures on one."""

import numpy as np
import polars as pl

from mtt.runs._data import samples_of
from mtt.runs._folder import Folder
from mtt.runs._models import forecaster_in
from mtt.runs._output import beside, kept_columns
from mtt.runs._question import Question, Table
from mtt.runs._run import Run
from mtt.runs._time._reading import read_courses
from mtt.sklearn import Comparison, Samples, as_times, evaluate_dynamics
from mtt.tables import Groups, Names, RawTable, column_names, parse_numbers, read_columns

_MASS = "relative mass"


def predicted_in_time(
    folder: Folder,
    question: Question,
    table: Table,
    at: object,
    keep: bool | Names,
    method: str | None,
) -> pl.DataFrame:
    """Follow each population's earliest rows to these times."""
    assert question.timing is not None
    columns, time, times = question.columns, question.timing.column, as_times(at, "at")
    names = None if isinstance(keep, bool) else column_names.as_tuple(keep, "keep")
    keeps = keep is True or bool(names)
    cells = read_columns(
        table,
        [*columns.names, time],
        others=keeps,
        compensate=question.compensation(trained=True),
        roles=columns,
    )
    forecaster = forecaster_in(folder.path)
    cells, clock = _earliest(cells, question)
    groups = Groups.from_table(cells, columns)
    samples, starts = samples_of(groups).dense(), clock[groups.order[groups.starts[:-1]]]
    forecaster.check(samples, starts.tolist(), times)
    outlooks = [
        forecaster.sound_outlook(x, start, times, method)
        for x, start in zip(samples, starts, strict=True)
    ]

    as_given = np.argsort(groups.order)
    owners = groups.owners[as_given]
    kept = kept_columns(cells, names) if keeps else {}

    def frame(i: int) -> pl.DataFrame:
        points = np.concatenate([outlook.points[i] for outlook in outlooks])[as_given]
        weights = np.concatenate([outlook.weights[i] for outlook in outlooks])[as_given]
        known = {**groups.key_columns(owners), time: np.full(len(owners), times[i])}
        known |= dict(zip(columns.points, points.T, strict=True))
        added = {columns.weight or "weight": pl.Series(weights)}
        if forecaster.has_masses:
            added[_MASS] = pl.Series(np.exp([x.log_masses[i] for x in outlooks])[owners])
        return pl.DataFrame(beside(beside(known, added), kept))

    return pl.concat(map(frame, range(len(times))))


def _earliest(cells: RawTable, question: Question) -> tuple[RawTable, np.ndarray]:
    """Return the rows of each population's first snapshot, and their times."""
    assert question.timing is not None
    columns, time = question.columns, question.timing.column
    values = parse_numbers(cells, columns.unparsed(cells), [time, *columns.weights])
    groups = Groups.from_table(cells, columns, values)
    starts = np.minimum.reduceat(values[time][groups.order], groups.starts[:-1])
    rows = np.sort(groups.order[values[time][groups.order] == starts[groups.owners]])
    return cells.take(rows), values[time][rows]


def evaluated_in_time(folder: Folder, run: Run, table: Table) -> Comparison:
    """Predict each population's later snapshots from its first, and score that."""
    read, forecaster = read_courses(run.question, table, trained=True), forecaster_in(folder.path)
    each, names = read.courses.each, read.courses.names
    firsts = Samples([course.samples[0] for course in each], names, read.courses.columns)
    starts = [course.times[0] for course in each]
    forecaster.check(firsts, starts, np.array([max(course.times[-1] for course in each)]))
    notes = []
    if not set(read.groups.names).isdisjoint(run.split["train"]):
        notes.append("Training may have seen these snapshots. If so, the figures are not held out.")
    return evaluate_dynamics(forecaster, read.courses, notes)
