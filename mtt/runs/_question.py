"""What a run is to predict, and from which columns."""

import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtt._util import describe, listed
from mtt.sklearn import Condition, Given, Kind, Schema
from mtt.tables import Columns, Compensation, Names, check_cytometry_options, column_names

Table = object  # the path of a file, or a frame of any library


class Control(NamedTuple):
    """What marks the untreated rows of a table that has the treated ones too."""

    value: str
    column: str = ""  # the condition that has this value
    treatments: tuple[str, ...] = ()  # the conditions that vary within a group


class Descriptors(NamedTuple):
    """The numbers that stand for each class of the first condition."""

    names: tuple[str, ...]
    values: tuple[tuple[float, ...], ...]  # a row for each class


class Timing(NamedTuple):
    """The columns that make a table one of snapshots."""

    column: str
    mass: str | None = None
    from_counts: bool = False  # whether a snapshot's mass is the number, or the weight, of its rows

    @classmethod
    def of(cls, time: str | None, mass: str | None, from_counts: bool) -> "Timing | None":
        """Check a user's arguments."""
        times, masses = column_names.as_tuple(time, "time"), column_names.as_tuple(mass, "mass")
        if not times and (masses or from_counts):
            raise ValueError(
                "Masses are for snapshots in time. Name the times' column with --time."
            )
        if len(times) > 1 or len(masses) + bool(from_counts) > 1:
            raise ValueError("Give one column of times, and at most one source of the masses.")
        return cls(times[0], next(iter(masses), None), bool(from_counts)) if times else None


class Question(NamedTuple):
    """The roles of the columns."""

    columns: Columns
    kind: Kind
    targets: tuple[str, ...]  # their columns
    classes: tuple[str, ...] | None = None
    given: tuple[Condition, ...] = ()
    related: str | None = None  # groups that share its value stay on one side of every split
    arcsinh: float | None = None  # the cofactor of the points' transform
    compensate: bool = False  # whether FCS files get their own spillover matrices applied
    control: Control | None = None
    descriptors: Descriptors | None = None
    timing: Timing | None = None

    def compensation(self, trained: bool) -> Compensation:
        """A trained run also takes a table without a matrix, which may be compensated already."""
        return "where possible" if self.compensate and trained else self.compensate

    @property
    def given_names(self) -> tuple[str, ...]:
        """The columns of the conditions."""
        return tuple(condition.name for condition in self.given)

    @property
    def schema(self) -> Schema:
        """What an estimator needs to know of it."""
        given = self.given
        if self.descriptors is not None:
            numbers = (Condition(f"{given[0].name}: {name}") for name in self.descriptors.names)
            given = (*numbers, *given[1:])
        return Schema(self.kind, self.targets, self.classes, given)

    def described(self, given: Given) -> Given:
        """Return covariates as the `schema` has them, with descriptors in the place of a class."""
        if self.descriptors is None:
            return given
        classes, others = np.split(given, [self.given[0].width], axis=1)
        return np.hstack([classes @ np.array(self.descriptors.values), others])

    @property
    def as_asked(self) -> "Question":
        """Without what only the table could tell."""
        return self._replace(
            classes=None,
            given=tuple(map(Condition, self.given_names)),
            control=self.control and Control(self.control.value),
            descriptors=None,
        )


def question_of(
    columns: Columns,
    target: Names | None,
    label: str | None,
    target_table: Table | None,
    given: Names | None,
    related: str | None,
    arcsinh: float | None,
    compensate: bool = False,
    control: object = None,
    is_described: bool = False,
    timing: Timing | None = None,
) -> Question:
    """From a user's arguments."""
    targets, labels = column_names.as_tuple(target, "target"), column_names.as_tuple(label, "label")
    conditions, relations = (
        column_names.as_tuple(given, "given"),
        column_names.as_tuple(related, "related"),
    )
    if len(labels) > 1:
        raise ValueError(several_labels(labels))
    if len(relations) > 1:
        raise ValueError(f"related is one column, got {listed(relations, 5)}.")
    kinds = targets or None, labels or None, target_table, control, timing
    if sum(kind is not None for kind in kinds) != 1:
        raise ValueError(
            "Give exactly one of a target (a value for each row), a label (one for each group), "
            "a target table (a measure for each group), a control (the value of a given column "
            "that marks the untreated rows) and a time (the column that tells snapshots apart)."
        )
    if control is not None and not isinstance(control, str | numbers.Real | np.bool_):
        raise ValueError(f"control is one value of a given column, got {describe(control)}.")
    if not conditions and (control is not None or is_described):
        needs = "descriptors describe the" if control is None else "control is one of the"
        raise ValueError(f"The {needs} values of a column. Name that column with --given.")
    if is_described:  # they are for treatments that training never saw, so the folds test that
        relations = relations or conditions[:1]
    if not columns.group and timing is None:
        raise ValueError("Name at least one group column, which tells the measures apart.")
    of_rows = {"points": columns.points, "weight": columns.weights, "target": targets}
    column_names.check_distinct(**of_rows, label=labels, given=conditions)
    column_names.check_distinct(**of_rows, related=relations)
    column_names.check_distinct(group=columns.group, target=targets)

    if timing is not None:
        of_time = {"time": (timing.column,), "mass": tuple(filter(None, [timing.mass]))}
        column_names.check_distinct(**of_rows, **of_time, group=columns.group)
        column_names.check_distinct(**of_time, related=relations)

    kind: Kind = "measure"
    if targets:
        kind = "rows"
    elif labels:
        kind = "label"
    arcsinh, compensate = check_cytometry_options(arcsinh, compensate)
    columns.check_arcsinh(arcsinh)
    return Question(
        columns,
        kind,
        targets or labels,
        given=tuple(map(Condition, conditions)),
        related=next(iter(relations), None),
        arcsinh=arcsinh,
        compensate=compensate,
        control=None if control is None else Control(str(control).strip()),
        timing=timing,
    )


def several_labels(labels: Sequence[str]) -> str:
    """What to tell a user who names more than one."""
    return (
        f"A label is one column, got {len(labels)}: {listed(labels, 5)}. Fit a run for each, or "
        "join classes into one column. Several numbers can be targets, repeated on a group's rows."
    )
