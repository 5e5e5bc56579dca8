"""What a run is to predict, and from which columns."""

from collections.abc import Sequence
from typing import NamedTuple

from mtt._util import listed
from mtt.sklearn import Condition, Kind, Schema
from mtt.tables import Columns, Compensation, Names, check_cytometry_options, column_names

Table = object  # the path of a file, or a frame of any library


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
    def schema(self) -> Schema:
        """What an estimator needs to know of it."""
        return Schema(self.kind, self.targets, self.classes, self.given)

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
    columns.check_arcsinh(arcsinh)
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
