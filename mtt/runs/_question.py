"""What a run is to predict, and from which columns."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mtt.tables import Columns, Compensation, Names, check_cytometry_options, column_names, listed

Kind = Literal["rows", "label", "measure"]
Table = object  # the path of a file, or a frame of any library
Given = Float[np.ndarray, "groups covariates"]  # a number as it is, or a class as zeros and a one


def one_hot(places: Int[np.ndarray, " n"], classes: tuple[str, ...]) -> Float[np.ndarray, "n k"]:
    """Each class as zeros and a one."""
    return (places[:, None] == np.arange(len(classes))).astype(float)


class Condition(NamedTuple):
    """A column that the model is given."""

    name: str
    classes: tuple[str, ...] | None = None  # or else it holds numbers

    @property
    def width(self) -> int:
        """How many of the model's covariates it takes."""
        return len(self.classes or [None])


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

    def compensation(self, trained: bool) -> Compensation:
        """A trained run also takes a table without a matrix, which may be compensated already."""
        return "where possible" if self.compensate and trained else self.compensate

    @property
    def given_names(self) -> tuple[str, ...]:
        """The columns of the conditions."""
        return tuple(condition.name for condition in self.given)

    @property
    def number_columns(self) -> Bool[np.ndarray, " covariates"]:
        """Which covariates are numbers, and not part of a class."""
        return np.array([c.classes is None for c in self.given for _ in range(c.width)], bool)

    @property
    def as_asked(self) -> "Question":
        """Without what only the table could tell."""
        return self._replace(classes=None, given=tuple(map(Condition, self.given_names)))


def question_of(
    columns: Columns,
    target: Names | None,
    label: str | None,
    target_table: Table | None,
    given: Names | None,
    related: str | None,
    arcsinh: float | None,
    compensate: bool = False,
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
    if bool(targets) + len(labels) + (target_table is not None) != 1:
        raise ValueError(
            "Give exactly one of a target (a value for each row), a label (one for each group) "
            "and a target table (a measure for each group)."
        )
    if not columns.group:
        raise ValueError("Name at least one group column, which tells the measures apart.")
    of_rows = {"points": columns.points, "weight": columns.weights, "target": targets}
    column_names.check_distinct(**of_rows, label=labels, given=conditions)
    column_names.check_distinct(**of_rows, related=relations)
    column_names.check_distinct(group=columns.group, target=targets)

    kind: Kind = "measure"
    if targets:
        kind = "rows"
    elif labels:
        kind = "label"
    arcsinh, compensate = check_cytometry_options(arcsinh, compensate)
    return Question(
        columns,
        kind,
        targets or labels,
        given=tuple(map(Condition, conditions)),
        related=next(iter(relations), None),
        arcsinh=arcsinh,
        compensate=compensate,
    )


def several_labels(labels: Sequence[str]) -> str:
    """What to tell a user who names more than one."""
    return (
        f"A label is one column, got {len(labels)}: {listed(labels, 5)}. Fit a run for each, or "
        "join classes into one column. Several numbers can be targets, repeated on a group's rows."
    )
