"""What `run.json` holds, and how a run of an earlier format becomes one of today's."""

from typing import NamedTuple

from mtt._util import Json
from mtt.runs._plan import Plan
from mtt.runs._question import Condition, Question
from mtt.runs._ranges import Ranges
from mtt.runs._request import Request
from mtt.runs._scale import Scale
from mtt.runs._split import Folds, Split
from mtt.saving import RUN
from mtt.tables import Columns


class Run(NamedTuple):
    """A run's configuration."""

    question: Question
    request: Request
    data: str  # a checksum of the table's contents
    plan: Plan
    split: Split
    folds: Folds
    notes: list[str]  # the choices, in words
    files: list[str]  # checksums of the tables' files, which `predict` must not replace
    ranges: Ranges | None  # of the training points, which mtt 0.1.0 did not record
    given_ranges: Ranges  # of the training covariates
    format_version: int = RUN.version

    def as_json(self) -> Json:
        """With named tuples as dictionaries."""
        return _plain(self)

    @classmethod
    def from_json(cls, saved: Json) -> "Run":
        """From any format."""
        if saved["format_version"] == 1:
            saved = _from_format_1(saved)
        if saved["format_version"] <= 2:
            saved = saved | {"question": saved["question"] | {"compensate": False}}
        asked = saved["question"]
        question = asked | {
            "columns": Columns.of(**asked["columns"]),
            "targets": tuple(asked["targets"]),
            "classes": _tuple(asked["classes"]),
            "given": tuple(Condition(c["name"], _tuple(c["classes"])) for c in asked["given"]),
        }
        plan = saved["plan"]
        scales = {name: plan[name] and Scale(**plan[name]) for name in ("x", "y", "c")}
        return cls(
            Question(**question),
            Request(**saved["request"]),
            saved["data"],
            Plan(**plan | scales),
            {name: list(map(tuple, keys)) for name, keys in saved["split"].items()},
            [list(map(tuple, keys)) for keys in saved["folds"]],
            saved["notes"],
            saved["files"],
            saved["ranges"] and Ranges(**saved["ranges"]),
            Ranges(**saved["given_ranges"]),
            saved["format_version"],
        )

    def difference_from(self, new: "Run") -> str | None:
        """What keeps the call that planned `new` from being this run's."""
        request = new.request.in_format_1() if self.format_version == 1 else new.request
        if self.question.compensate != new.question.compensate:
            return f"compensate={self.question.compensate}, not {new.question.compensate}"
        if self.question.as_asked != new.question.as_asked:
            return "other columns"
        for name, ours, theirs in zip(Request._fields, self.request, request, strict=True):
            if ours != theirs:
                return f"{name}={ours}, not {theirs}"
        if (self.question, self.data) != (new.question, new.data):
            return "other data"
        return None


def _plain(value: Json) -> Json:
    if hasattr(value, "_asdict"):
        return {name: _plain(part) for name, part in value._asdict().items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return value


def _tuple(names: list[str] | None) -> tuple[str, ...] | None:
    return None if names is None else tuple(names)


def _from_format_1(saved: Json) -> Json:
    """It had no conditions and no folds, and one plain transformer under AdamW."""
    sizes = "width", "depth", "heads", "steps", "max_atoms"
    plan = saved["plan"] | {name: saved["request"][name] for name in sizes}
    plan |= {"c": None, "scale": "column", "model": "plain", "space": 0, "members": 1}
    plan |= {"squash": False, "optimizer": "adamw", "learning_rate": None, "noise": 0.0}
    return saved | {
        "question": saved["question"] | {"given": []},
        "plan": plan,
        "folds": [],
        "ranges": saved.get("ranges"),
        "given_ranges": {"low": [], "high": []},
    }
