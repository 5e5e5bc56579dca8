"""Brings the fields of a pickled record, such as a result or an estimator, up to date.

Version 0 is what mtt 0.1 pickled. A class that has since been removed arrives as a dict.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from mtt.measure import Measure

Fields = dict[str, Any]
Make = Callable[[str, int, Fields], Any]  # makes another record from its name, version and fields


def _report(fields: Fields, make: Make) -> Fields:
    """Wrap a report's metrics as those that may be lazy, and keep what its plot shows."""

    def complete(metrics: dict[str, float]) -> object:
        return make("LazyMetrics", 1, {"ready": metrics, "for_ott": ()})

    predictions = fields.pop("_outcomes")
    if isinstance(predictions, dict):  # rows of numbers or classes, and not pairs of measures
        rows = {name: predictions[name] for name in ("target", "weights")}
        rows |= {"estimate": predictions["prediction"], "metrics": OrderedDict()}
        predictions = make("Scores", 1, rows)
    own = complete(fields.pop("metrics"))
    resized = {size: complete(metrics) for size, metrics in fields.pop("by_size").items()}
    return fields | {"_own": own, "_resized": resized, "_predictions": predictions}


def _comparison(fields: Fields, make: Make) -> Fields:
    """Drop the list of better baselines, which the figures and the verdict tell."""
    return {name: value for name, value in fields.items() if name != "beaten_by"} | {"shares": {}}


def _dataset(fields: Fields, make: Make) -> Fields:
    """Rename a data set's attributes."""
    return {
        "train": fields["train"],
        "test": fields["test"],
        "examples": fields["_examples"],
        "has_exact_targets": fields.get("_is_exact", False),
    }


def _without_fingerprint(fields: Fields, make: Make) -> Fields:
    """Let checkpoints go on recognising a data set by its bits."""
    return fields | {"fingerprint": None}


def _stored_examples(fields: Fields, make: Make) -> Fields:
    """Replace the form of a data set's examples by the fields that say the same."""
    form, x_is_array = fields.pop("form"), fields.pop("x_is_array")
    if fields["x"] is None:
        x_as = "mu" if form["x_is_atoms"] else None
    else:
        x_as = "array" if x_is_array else "measure"
    return fields | {"x_as": x_as, "per_query": form["y_has_rows"], "exact": False}


def _example(fields: Fields, make: Make) -> Fields:
    """Replace the form of one example by the fields that say the same."""
    form, mu, x, y = fields.pop("_form"), fields["mu"], fields["x"], fields["y"]
    alias = None
    if form["x_is_atoms"]:
        alias = "mu" if isinstance(x, Measure) else "points"
    per_query = form["y_has_rows"] if hasattr(y, "shape") else None
    if per_query is None and hasattr(y, "shape"):
        per_query = x is not None or y.shape[:1] == (mu.size,)
    return fields | {"per_query": per_query, "exact": False, "_alias": alias}


# For a record's name and version, the step to the next version. Without one, the fields stay.
MIGRATIONS: dict[tuple[str, int], Callable[[Fields, Make], Fields]] = {
    ("Comparison", 0): _comparison,
    ("Dataset", 0): _dataset,
    ("Dataset", 1): _without_fingerprint,
    ("Example", 0): _example,
    ("Report", 0): _report,
    ("StoredExamples", 0): _stored_examples,
}
