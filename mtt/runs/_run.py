"""What `run.json` holds."""

from typing import NamedTuple

from mtt._util import Json
from mtt.runs._earlier import Recipe
from mtt.runs._question import Control, Descriptors, Question, Timing
from mtt.runs._request import FORMAT_1_DEFAULTS, Request
from mtt.saving import RUN
from mtt.sklearn import Condition, as_json
from mtt.tables import Columns, Key


class Run(NamedTuple):
    """A run's configuration."""

    question: Question
    request: Request
    data: str  # a checksum of the table's contents
    split: dict[str, list[Key]]  # the groups to "train" on, and those to "test" on
    folds: list[list[Key]]  # the training groups that each fold holds out
    relatives: list[str]  # the training groups' values in the related column
    notes: list[str]  # the choices, in words
    files: list[str]  # checksums of the tables' files, which `predict` must not replace
    format_version: int = RUN.version
    recipe: Recipe | None = None  # only the formats before 4 have one

    def as_json(self) -> Json:
        """Return it with named tuples as dicts."""
        fields = self._asdict() | {"request": self.request.as_json()}
        del fields["recipe"]
        return as_json(fields)

    @classmethod
    def from_json(cls, saved: Json) -> "Run":
        """Read a run of any format. Earlier ones lack some entries."""
        asked = {"given": [], "compensate": False} | saved["question"]
        control, descriptors = asked.get("control"), asked.get("descriptors")
        question = asked | {
            "columns": _columns(**asked["columns"]),
            "targets": tuple(asked["targets"]),
            "classes": _tuple(asked["classes"]),
            "given": tuple(Condition(c["name"], _tuple(c["classes"])) for c in asked["given"]),
            "control": control
            and Control(**control | {"treatments": tuple(control["treatments"])}),
            "timing": asked.get("timing") and Timing(**asked["timing"]),
            "descriptors": descriptors
            and Descriptors(tuple(descriptors["names"]), tuple(map(tuple, descriptors["values"]))),
        }
        return cls(
            Question(**question),
            Request.from_json(saved["request"]),
            saved["data"],
            {name: list(map(tuple, keys)) for name, keys in saved["split"].items()},
            [list(map(tuple, keys)) for keys in saved.get("folds", [])],
            saved.get("relatives", []),
            saved["notes"],
            saved["files"],
            saved["format_version"],
            Recipe.from_json(saved) if saved["format_version"] < 4 else None,
        )

    def difference_from(self, new: "Run") -> str | None:
        """Say what keeps the call that planned `new` from being this run's, if anything does."""
        if self.question.compensate != new.question.compensate:
            return f"compensate={self.question.compensate}, not {new.question.compensate}"
        if self.question.as_asked.control != new.question.as_asked.control:
            return "another control"
        if self.question.as_asked != new.question.as_asked:
            return "other columns"
        defaults = FORMAT_1_DEFAULTS if self.format_version == 1 else {}
        flags = self.request.as_json()
        for name, value in new.request.as_json().items():
            theirs = defaults.get(name) if value is None else value
            if flags[name] != theirs:
                return f"{name}={flags[name]}, not {theirs}"
        if (self.question, self.data) != (new.question, new.data):
            return "other data"
        return None


def _columns(
    group: list[str],
    points: list[str],
    weight: str | None,
    space: int | None = None,
    matrix: str | None = None,
) -> Columns:
    return Columns.of(group, points, weight)._replace(space=space, matrix=matrix)


def _tuple(names: list[str] | None) -> tuple[str, ...] | None:
    return None if names is None else tuple(names)
