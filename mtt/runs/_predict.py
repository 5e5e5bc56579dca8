"""Runs a trained network on every row of a table."""

import dataclasses
import functools
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from mtt.distributed import _processes as processes
from mtt.distributed._layout import Layout
from mtt.measure import Measure
from mtt.runs._batches import atoms_of
from mtt.runs._data import Question, Targets
from mtt.runs._plan import Plan
from mtt.saving._arrays import digest
from mtt.tables._groups import Groups

_LEAST_CONTEXT = 2048  # atoms; a group of up to this many is never subsampled for a prediction
_ROWS_PER_CALL = 8192


def predictions(
    network: Any, question: Question, plan: Plan, groups: Groups, layout: Layout
) -> Targets:
    """The same as the model's head gives, in float64 and in the user's units."""
    if layout.spans_hosts:
        rows = groups.starts, groups.points, groups.shares
        processes.agree({"model": digest(network), "table": digest(rows)})
    out = _outputs(layout.fitted(network), plan, groups, layout)
    if not (finite := np.isfinite(out).all(1)).all():
        raise ValueError(
            f"The model has no finite prediction for the group "
            f"{groups.names[groups.owners[finite.argmin()]]}. Are its points in the units of the "
            "training table?"
        )
    if plan.head == "reweighting":
        scores = np.where(groups.shares > 0, out[:, 0], -np.inf)
        tops = np.maximum.reduceat(scores, groups.starts[:-1])
        tilt = np.exp(scores - tops[groups.owners])[:, None]
        shares = groups.shares * (tilt / groups.mean(tilt)[groups.owners])[:, 0]
        return dataclasses.replace(groups, shares=shares)
    out = groups.mean(out) if question.kind == "label" else out
    if plan.y is None:
        return out.argmax(1)
    out = plan.y.undo(out)
    return dataclasses.replace(groups, points=out) if plan.head else out


def _outputs(
    network: Any, plan: Plan, groups: Groups, layout: Layout
) -> Float[np.ndarray, "rows d_out"]:
    """Λ(μ, x) at each row x. The sizes grow fourfold, so a few programs serve all groups."""
    out = np.empty((len(groups.points), network.out_dim))
    context = max(_LEAST_CONTEXT, plan.atoms)
    sizes = np.array([32, 128, 512, 2048, _ROWS_PER_CALL])
    buckets = sizes[np.searchsorted(sizes[:-1], groups.sizes)]
    for m in np.unique(buckets):
        # A piece is a group, and the first of up to m of its rows.
        members = np.flatnonzero(buckets == m)
        counts = -(-groups.sizes[members] // m)
        owners = np.repeat(members, counts)
        firsts = groups.starts[owners] + m * (
            np.arange(len(owners)) - np.searchsorted(owners, owners)
        )
        batch = min(_ROWS_PER_CALL // m, 1 << (len(owners) - 1).bit_length())
        for start in range(0, len(owners), batch):
            pieces = np.minimum(start + np.arange(batch), len(owners) - 1)
            rows = np.minimum(
                firsts[pieces, None] + np.arange(m), groups.starts[owners[pieces] + 1, None] - 1
            )
            # The same draws for each group, so that no prediction depends on the table's others.
            size = context if m == _ROWS_PER_CALL else m
            sample = groups.sample(owners[pieces], size, np.random.default_rng(0))
            x = atoms_of(groups, rows, np.ones(1), plan.x).points
            out[rows] = _answers(layout)(network, atoms_of(groups, *sample, plan.x), x)
    return out


@functools.cache
def _answers(layout: Layout) -> Any:
    def answers(network: Any, mu: Measure, x: Float[Array, "batch m d"]) -> Array:
        return layout.map(lambda f, pair: f(*layout.split(pair)), network, (mu, x))

    return layout.jit(answers)
