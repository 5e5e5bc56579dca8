"""From a table with a column of times to each population's snapshots."""

from typing import NamedTuple

import numpy as np

from mtt._util import dense
from mtt.measure import Indices
from mtt.runs._assembling import relatives_of
from mtt.runs._data import Relatives, samples_of
from mtt.runs._question import Question, Table, Timing
from mtt.saving import digest
from mtt.sklearn import Atoms, Courses, check_width
from mtt.tables import Groups, RawTable, parse_numbers, read_columns
from mtt.tasks import TimeCourse


class TimeTable(NamedTuple):
    """A table's populations, each with all its times, and their snapshots."""

    question: Question
    groups: Groups
    relatives: Relatives | None
    courses: Courses
    checksum: str


def read_courses(question: Question, table: Table, trained: bool = False) -> TimeTable:
    """Read the snapshots. A `trained` run does without the masses and the related column."""
    timing = question.timing
    assert timing is not None
    extras = [name for name in (timing.mass, question.related) if name]
    wanted = [*question.columns.names, timing.column, *([] if trained else extras)]
    cells = read_columns(
        table,
        list(dict.fromkeys(wanted)),
        optional=extras,
        compensate=question.compensation(trained),
        roles=question.columns,
    )
    if not trained:
        question = question._replace(columns=question.columns.found_in(cells))
    columns = question.columns
    check_width(len(columns.points))
    if timing.mass not in cells.columns:
        timing = timing._replace(mass=None)
    of_any_size = [timing.column, *columns.weights, *filter(None, [timing.mass])]
    values = parse_numbers(cells, columns.unparsed(cells), of_any_size)
    groups = Groups.from_table(cells, columns, values)
    names = samples_of(groups).titles
    _check_has_snapshots(cells, timing, groups, values[timing.column])

    each = [_course(cells, timing, groups, values, i, name) for i, name in enumerate(names)]
    relatives = relatives_of(question, cells, groups)
    families = np.arange(len(each)) if relatives is None else relatives
    families = np.unique(families, return_inverse=True)[1]
    courses = Courses(each, names, families, columns.points).checked()
    numbers = [groups.starts, dense(groups.points), families, *map(values.get, of_any_size)]
    return TimeTable(question, groups, relatives, courses, digest(numbers))


def _check_has_snapshots(
    cells: RawTable, timing: Timing, groups: Groups, times: np.ndarray
) -> None:
    """Refuse times that differ from row to row, as a clock's or a pseudotime's do."""
    count = len(np.unique(np.c_[groups.owners, times[groups.order]], axis=0))
    if 2 * count > cells.height:
        raise ValueError(
            f"In {cells.name}, {cells.height:,} rows make {count:,} snapshots, as most have a "
            f"value of {timing.column!r} or a group of their own. A snapshot is a sample of many "
            "rows. Round the times, and let the group columns name whole populations."
        )


def _course(
    cells: RawTable,
    timing: Timing,
    groups: Groups,
    values: dict[str, np.ndarray],
    group: int,
    name: str,
) -> TimeCourse:
    """Divide one population's rows by their times."""
    span, weight = groups.span(group), groups.columns.weight
    rows, points, shares = groups.order[span], dense(groups.points[span]), groups.shares[span]
    times, owners = np.unique(values[timing.column][rows], return_inverse=True)
    parts = np.split(np.argsort(owners, kind="stable"), np.bincount(owners).cumsum()[:-1])
    samples, masses = [], []
    for time, part in zip(times, parts, strict=True):
        total = shares[part].sum()
        if not total:
            assert weight is not None
            cause = f"all weights at the time {time:g} are zero. Remove these rows."
            raise cells.error(int(rows[part[0]]), weight, cause)
        samples.append(Atoms(points[part], shares[part] / total))
        masses.append(total if timing.mass is None else _mass(cells, timing, values, rows[part]))
    has_masses = timing.mass is not None or timing.from_counts
    population = f"the population {name}" if name else "the population"
    return TimeCourse.of(population, samples, times, masses if has_masses else None)


def _mass(cells: RawTable, timing: Timing, values: dict[str, np.ndarray], rows: Indices) -> float:
    """Return the one value that the rows of a snapshot have in the column of the masses."""
    assert timing.mass is not None
    masses = values[timing.mass][rows]
    if (masses != masses[0]).any():
        other = (masses != masses[0]).argmax()
        raise cells.error(
            int(rows[other]),
            timing.mass,
            f"the mass is {masses[other]:g} here, and {masses[0]:g} in "
            f"{cells.location(int(rows[0]), timing.mass)}. It is the total of a population at one "
            "time. For each row's own mass, use --weight with --mass-from-counts.",
        )
    if masses[0] <= 0:
        cause = (
            f"a mass must be positive, got {masses[0]:g}. If it has died out, remove these rows."
        )
        raise cells.error(int(rows[0]), timing.mass, cause)
    return float(masses[0])
