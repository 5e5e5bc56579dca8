"""The settings that a user gives a run."""

import numbers
from typing import NamedTuple

from mtt._util import Json, describe
from mtt.runs._question import Question
from mtt.sklearn import MeasureDynamics, Settings

# What a run of format 1 recorded for a setting that was left out.
FORMAT_1_DEFAULTS = {"steps": 4000, "holdout": 0.1, "max_atoms": 256, "width": 64, "depth": 3}


class Request(NamedTuple):
    """An estimator's settings, and the share of the groups that it must never see."""

    settings: Settings
    holdout: float | None

    def checked(self, question: Question, dim: int | None) -> "Request":
        """Return it in Python's own types, if it suits the question and any number of columns."""
        if question.timing is not None:
            self._check_suits_snapshots(question)
        settings = self.settings.checked(question.schema, dim)
        if self.holdout is None:
            return Request(settings, None)
        if not (isinstance(self.holdout, numbers.Real) and 0 <= self.holdout < 1):
            raise ValueError(f"holdout must lie in [0, 1), got {describe(self.holdout)}.")
        return Request(settings, float(self.holdout))

    def for_columns(self, question: Question) -> "Request":
        """Check it against the columns that the table has turned out to have."""
        columns = question.columns
        request = self._replace(settings=self.settings._replace(space=columns.space))
        return request.checked(question, len(columns.points))

    def _check_suits_snapshots(self, question: Question) -> None:
        """Refuse what a run on snapshots would ignore."""
        taken = {"seed", *MeasureDynamics().get_params()}
        others = {name: x for name, x in self.as_json().items() if name not in taken}
        others |= {
            "features": question.columns.features or None,
            "given": question.given or None,
            "arcsinh": question.arcsinh,
        }
        if names := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"A run with --time does not take --{', --'.join(names)}.")

    def as_json(self) -> dict[str, Json]:
        """Return each flag's value by its name."""
        return self.settings._asdict() | {"holdout": self.holdout}

    @classmethod
    def from_json(cls, saved: dict[str, Json]) -> "Request":
        """Read what `as_json` returned."""
        settings = {name: value for name, value in saved.items() if name != "holdout"}
        return cls(Settings(**settings), saved["holdout"])
