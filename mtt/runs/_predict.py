"""What a run's model predicts for a table, in float64 and in the table's units."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from mtt.distributed._layout import Layout
from mtt.evaluation._at_atoms import at_atoms
from mtt.maps import InContextMap
from mtt.runs._data import Question, Targets
from mtt.runs._plan import Plan
from mtt.runs._tasks import scaled
from mtt.tables._groups import Groups

_LEAST_CONTEXT = 2048  # atoms; a group of up to this many is never subsampled for a prediction


def predictions(
    network: InContextMap, question: Question, plan: Plan, groups: Groups, layout: Layout
) -> Targets:
    """The same as the model's head gives."""
    outputs = at_atoms(network, scaled(groups, plan.x), max(_LEAST_CONTEXT, plan.atoms), layout)
    finite = np.isfinite(outputs).all(1)
    if not finite.all():
        raise ValueError(
            f"The model has no finite prediction for the group "
            f"{groups.names[groups.owners[finite.argmin()]]}. Are its points in the units of the "
            "training table?"
        )
    if plan.head == "reweighting":
        return _reweighted(groups, outputs[:, 0])
    if question.kind == "label":
        outputs = groups.mean(outputs)
    if plan.y is None:
        return outputs.argmax(1)
    outputs = plan.y.undo(outputs)
    if plan.head == "pushforward":
        return replace(groups, points=outputs)
    return outputs


def _reweighted(groups: Groups, scores: Float[np.ndarray, " rows"]) -> Groups:
    """ν ∝ exp(scores) μ in each group."""
    scores = np.where(groups.shares > 0, scores, -np.inf)
    peaks = np.maximum.reduceat(scores, groups.starts[:-1])
    tilt = np.exp(scores - peaks[groups.owners])[:, None]
    density = tilt / groups.mean(tilt)[groups.owners]
    return replace(groups, shares=groups.shares * density[:, 0])
