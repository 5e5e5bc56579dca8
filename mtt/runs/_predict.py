"""What a run's model predicts for a table, in float64 and in the table's units."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from mtt.distributed import Layout
from mtt.evaluation import at_atoms
from mtt.maps import InContextMap
from mtt.runs._data import Targets
from mtt.runs._plan import Plan
from mtt.runs._question import Given, Question
from mtt.runs._tasks import scaled
from mtt.tables import Groups

_CONTEXT = 2048  # atoms; a group of up to this many is whole in a prediction, and else a coreset
_FLOW_CONTEXT = 512  # fewer, as a flow calls its network many times


def outputs_at_atoms(
    body: InContextMap, plan: Plan, groups: Groups, given: Given, layout: Layout
) -> Float[np.ndarray, "rows d_out"]:
    """Λ(μ, y) for each row y of each group μ, in the network's units."""
    context = max(_FLOW_CONTEXT if plan.head == "flow" else _CONTEXT, plan.atoms)
    covariates = None if plan.c is None else plan.c(given).astype(np.float32)
    outputs = at_atoms(body, scaled(groups, plan.inputs), context, layout, covariates)
    finite = np.isfinite(outputs).all(1)
    if not finite.all():
        raise ValueError(
            f"The model has no finite prediction for the group "
            f"{groups.names[groups.owners[finite.argmin()]]}. Are its points in the units of the "
            "training table?"
        )
    return outputs


def predictions(
    body: InContextMap, question: Question, plan: Plan, groups: Groups, given: Given, layout: Layout
) -> Targets:
    """The same as the model's head gives. A label's classes get their log-probabilities."""
    from scipy.special import log_softmax

    outputs = outputs_at_atoms(body, plan, groups, given, layout)
    if plan.head == "reweighting":
        return _reweighted(groups, outputs[:, 0])
    if question.kind == "label":
        outputs = groups.mean(outputs)
    if plan.y is None:
        return log_softmax(outputs, 1) if question.kind == "label" else outputs.argmax(1)
    outputs = plan.y.undo(outputs)
    if plan.head is not None:
        return replace(groups, points=outputs)
    return outputs


def decided(question: Question, predicted: Targets) -> Targets:
    """With the likeliest class, where there are scores."""
    if question.kind == "label" and question.classes is not None:
        return predicted.argmax(1)
    return predicted


def _reweighted(groups: Groups, scores: Float[np.ndarray, " rows"]) -> Groups:
    """ν ∝ exp(scores) μ in each group."""
    scores = np.where(groups.shares > 0, scores, -np.inf)
    peaks = np.maximum.reduceat(scores, groups.starts[:-1])
    tilt = np.exp(scores - peaks[groups.owners])[:, None]
    density = tilt / groups.mean(tilt)[groups.owners]
    return replace(groups, shares=groups.shares * density[:, 0])
