"""What `run.json` says of the network in those formats."""

from typing import NamedTuple

from mtt._util import Json
from mtt.sklearn import Ranges, Scale

# Format 1 had no conditions and no folds, and one plain transformer under AdamW.
_FORMAT_1 = {"c": None, "model": "plain", "space": 0, "members": 1, "squash": False, "noise": 0.0}
_FORMAT_1 |= {"optimizer": "adamw", "learning_rate": None}


class Recipe(NamedTuple):
    """The choices that such a run recorded."""

    plan: dict[str, Json]  # with the scales "x", "y" and "c"
    ranges: Ranges | None  # of the training points, which mtt 0.1.0 did not record
    given_ranges: Ranges | None

    @classmethod
    def from_json(cls, saved: Json) -> "Recipe":
        """Read it from the whole of `run.json`."""
        plan = saved["plan"]
        if saved["format_version"] == 1:
            sizes = "width", "depth", "heads", "steps", "max_atoms"
            plan = plan | {name: saved["request"][name] for name in sizes} | _FORMAT_1
        scales = {name: plan[name] and Scale(**plan[name]) for name in "xyc"}
        ranges = (saved.get(name) and Ranges(**saved[name]) for name in ("ranges", "given_ranges"))
        return cls(plan | scales, *ranges)
