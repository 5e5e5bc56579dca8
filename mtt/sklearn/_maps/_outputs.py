"""Computes a fitted map's outputs on groups of any sizes, in memory that does not grow with them.

The simple methods run in NumPy, which compiles nothing. The networks run in a few compiled shapes.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Float

from mtt.distributed import Layout
from mtt.evaluation import at_atoms
from mtt.maps import Flow, InContextMap, parts_of
from mtt.measure import Indices, Ragged
from mtt.sklearn._data._examples import Given
from mtt.sklearn._data._importance import reduced
from mtt.sklearn._data._samples import Atoms, Samples, concatenated, in_float32
from mtt.sklearn._maps._blend import Blend, Tempered, WithinRange, spread_out, tempered
from mtt.sklearn._maps._pooled import Pooled
from mtt.sklearn._maps._regression import Regression
from mtt.sklearn._maps._summaries import KernelMeans, PiecewiseSummary, Quantiles, Summary

T = TypeVar("T")
Outputs = Float[np.ndarray, "rows k"]

# A larger group is replaced by a coreset as the context of a network. For a label, it is reduced by
# importance sampling, but only for the transformer and these summaries.
_SLOW = KernelMeans, Quantiles
_CONTEXT = 2048  # atoms
_FLOW_CONTEXT = 512  # fewer, as a flow calls its network many times
_PIECE = 8192  # atoms
_PIECES_AT_ONCE = 64


class Evaluator:
    """Evaluates maps on some of a fixed set of groups, and keeps what several maps can share.

    Args:
        samples: The groups, with the scale in which the maps work.
        given: The covariates of each group, as the maps take them.
        per_group: Whether to return one row for each group, and not one for each atom.
        layout: The devices.
        least_context: A context of so many atoms is never replaced by a coreset.
    """

    def __init__(
        self,
        samples: Samples,
        given: Given,
        per_group: bool,
        layout: Layout,
        least_context: int = 0,
    ) -> None:
        self.samples = samples
        self.given = given
        self.per_group = per_group
        self.layout = layout
        self.least_context = least_context
        self.most_read = max(_CONTEXT, least_context)
        self._summaries: dict[Summary, np.ndarray] = {}

    def __call__(self, gamma: InContextMap, groups: Indices) -> Outputs:
        """Return the map's outputs on these groups, one group after another."""
        match gamma:
            case Blend():
                outputs = [self(gamma.members[j], groups) for j in gamma.used]
                return self.combined(gamma, outputs, groups)
            case Tempered():
                return np.asarray(tempered(self(gamma.body, groups), gamma.unit))
            case WithinRange():
                return self._within_range(gamma, groups)
            case Regression():
                return self._regression(gamma, groups)
            case Pooled():
                return self._pooled(gamma, groups)
        measures = self.samples.take(groups).ragged()
        outputs = self._at_atoms(gamma, measures, groups)
        return measures.mean(outputs) if self.per_group else outputs

    def combined(self, gamma: Blend, outputs: Sequence[Outputs], groups: Indices) -> Outputs:
        """Return a blend's outputs on these groups, from those of the members that it uses."""
        if not gamma.keeps_spread:
            return np.asarray(gamma.combine(outputs))
        return spread_out_each(np.asarray(gamma.shares), outputs, self.samples.take(groups))

    def features(self, summary: Summary | None) -> Float[np.ndarray, "groups features"]:
        """Return each group's summary, followed by its covariates."""
        if summary is None:
            return self.given
        if summary not in self._summaries:
            samples = self._reduced if isinstance(summary, _SLOW) else self.samples
            self._summaries[summary] = np.hstack([summaries(summary, samples), self.given])
        return self._summaries[summary]

    @functools.cached_property
    def _reduced(self) -> Samples:
        return reduced(self.samples, self.most_read)

    def _regression(self, gamma: Regression, groups: Indices) -> Outputs:
        features, samples = self.features(gamma.summary)[groups], self.samples.take(groups)
        gamma = on_host(gamma)
        if gamma.rule is None:
            estimates = np.asarray(gamma.estimates(features))
            return estimates if self.per_group else np.repeat(estimates, samples.sizes, axis=0)
        # One estimate may hold thousands of atoms, so only one exists at a time.
        estimates = (gamma.estimates(row[None])[0] for row in features)
        pairs = zip(estimates, samples, strict=True)
        return np.concatenate(
            [gamma.rule(one, atoms.points, *atoms.live()) for one, atoms in pairs]
        )

    def _within_range(self, gamma: WithinRange, groups: Indices) -> Outputs:
        measures = self.samples.take(groups).ragged()
        first, *others = gamma.steps
        images = self(first, groups)
        for step in others:
            images = self._at_atoms(step, replace(measures, points=images), groups)
        return np.asarray(gamma.clip(measures.points, images))

    def _pooled(self, gamma: Pooled, groups: Indices) -> Outputs:
        """A pointwise body reads a whole group in pieces, and any other reads it in one."""
        samples = self.samples if gamma.is_pointwise else self._reduced
        size = _PIECE if gamma.is_pointwise else self.most_read
        sharpness = np.asarray(gamma.sharpness)
        pooled = np.full((len(self.samples), len(sharpness)), -np.inf)
        for owners, pieces in _batches_of_pieces(samples, groups, size):
            masses = np.array([piece.weights.sum() for piece in pieces])
            measures = concatenated([Atoms(x, w / w.sum()) for x, w in pieces])
            if gamma.is_pointwise:
                values = _at_points(gamma.body, measures.points, self.layout)
            else:
                values = self._at_atoms(gamma.body, measures, owners, context=size)
            found = log_means(sharpness * values, measures)
            np.logaddexp.at(pooled, owners, found + np.log(masses)[:, None])
        features = np.hstack([pooled / sharpness, self.given])[groups]
        readout = gamma.readout
        assert readout.bias is not None
        return features @ np.asarray(readout.kernel[...]) + np.asarray(readout.bias[...])

    def _at_atoms(
        self, gamma: InContextMap, measures: Ragged, groups: Indices, context: int | None = None
    ) -> Outputs:
        if context is None:
            is_flow = any(isinstance(part, Flow) for part in parts_of(gamma))
            context = max(_FLOW_CONTEXT if is_flow else _CONTEXT, self.least_context)
        takes_given = self.given.size and gamma.takes_condition()
        given = self.given[groups].astype(np.float32) if takes_given else None
        return at_atoms(gamma, in_float32(measures), context, self.layout, given)


def spread_out_each(
    shares: Float[np.ndarray, " maps"], outputs: Sequence[Outputs], samples: Samples
) -> Outputs:
    """Apply `spread_out` within each group."""
    images = np.split(np.array(outputs), samples.sizes.cumsum()[:-1], axis=1)
    groups = zip(images, samples.groups, strict=True)
    return np.concatenate([spread_out(shares, y, y[:, w > 0], w[w > 0]) for y, (_, w) in groups])


def summaries(summary: Summary, samples: Samples) -> Float[np.ndarray, "groups k"]:
    """Summarise each whole group, if possible a piece at a time."""
    summary = on_host(summary)
    if not isinstance(summary, PiecewiseSummary):
        return np.array([summary(x.astype("f"), weights) for x, weights in samples], float)

    def pooled(group: int) -> np.ndarray:
        values, masses = [], []
        for x, weights in samples.pieces(group, _PIECE):
            masses.append(weights.sum())
            values.append(summary.pool(summary.of_atoms(x.astype("f")), weights / masses[-1]))
        return np.asarray(summary.pool(np.array(values), np.array(masses)))

    return np.array(
        [summary.finish(pooled(group).astype("f")) for group in range(len(samples))], float
    )


def log_means(values: Outputs, measures: Ragged) -> Float[np.ndarray, "measures k"]:
    """Return log ∫ exp(values) dμ for each measure, all of whose atoms are live."""
    tops = np.maximum.reduceat(values, measures.starts[:-1])
    return tops + np.log(measures.mean(np.exp(values - tops[measures.owners], dtype=np.float32)))


def _batches_of_pieces(
    samples: Samples, groups: Indices, size: int
) -> Iterator[tuple[Indices, list[Atoms]]]:
    """Yield pieces of at most `size` atoms with their groups, so many at once as fit in memory."""
    owners, pieces, rows = [], [], 0
    for group in groups:
        for piece in samples.pieces(group, size):
            owners.append(group)
            pieces.append(piece)
            rows += len(piece.weights)
            if rows >= _PIECES_AT_ONCE * _PIECE:
                yield np.array(owners), pieces
                owners, pieces, rows = [], [], 0
    if pieces:
        yield np.array(owners), pieces


def _at_points(gamma: InContextMap, points: Float[np.ndarray, "rows d"], layout: Layout) -> Outputs:
    """Evaluate a map that ignores its context, on pieces of one size, so that it compiles once."""
    padded = np.pad(points, [(0, -len(points) % _PIECE), (0, 0)], "edge")
    starts = np.arange(0, len(padded) + 1, _PIECE)
    pieces = Ragged(starts, padded, np.full(len(padded), 1 / _PIECE))
    return at_atoms(gamma, in_float32(pieces), _PIECE, layout)[: len(points)]


def on_host(module: T) -> T:
    """Return the module with its arrays in NumPy."""
    return jax.tree.map(np.asarray, module)


def influences(gamma: Pooled, measures: Ragged, layout: Layout) -> Float[np.ndarray, " rows"]:
    """Return each atom's share in the pooled values, weighed by how much the label uses each."""
    values = np.asarray(gamma.sharpness) * _at_points(gamma.body, measures.points, layout)
    densities = np.exp(values - log_means(values, measures)[measures.owners])
    uses = np.linalg.norm(gamma.readout.kernel[...], axis=1)[: values.shape[1]] + 1e-9
    return measures.shares * (densities @ (uses / uses.sum()))
