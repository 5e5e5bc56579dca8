"""The part of the report that shows which cells, and which of their markers, decide a label."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from scipy import sparse

from mtt._util import Matrix, dense, is_sparse
from mtt.measure import Indices
from mtt.runs._report import _drawing as drawing
from mtt.runs._report._drawing import image, label, panels, section
from mtt.sklearn import Atoms, Learnt, decision, effects, influences, row_blocks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GROUPS = 32
_ATOMS = 512  # of a group
_MARKERS = 12
_BINS = 8
_MOST_DOTS = 2000


def sections(learnt: Learnt, predicted: Float[np.ndarray, "groups k"]) -> Iterator[str]:
    """Yield the section, unless the prediction depends on no cell.

    A cell's score is its influence plus its group's prediction, which to first order is the
    prediction for a group of such cells. The influence alone has the mean 0 in each group, and so
    would miss a marker that sets whole groups apart.
    """
    schema, inputs = learnt.held_out.schema, learnt.held_out.inputs
    points, scores, owners = _some_influences(learnt)
    if not np.isfinite(scores).all() or not scores.std(0).any():
        return
    scores += predicted[owners]
    names = schema.targets
    if schema.classes is not None:
        scores = decision(scores).reshape(len(scores), -1)
        names = schema.classes[-scores.shape[1] :]
    explained = _explained(points, scores)
    markers = effects.most_changed(explained, _MARKERS)
    values = dense(points[:, markers])
    drawn = int(scores.std(0).argmax())
    figure = _draw(
        inputs.names_of(markers), explained[markers], values, scores[:, drawn], names[drawn]
    )
    yield section(
        "The cells and the markers that decide",
        "A cell's score is its group's prediction plus its own influence, which is how fast that "
        "prediction changes as the group gets more cells like it. The bars show how much of the "
        "scores each marker explains on its own, so markers that go together share the credit. "
        "For the influence of every cell, run mtt predict with --influence.",
        image(figure, "The markers that decide, and the scores of some cells"),
    )


def _some_influences(learnt: Learnt) -> tuple[Matrix, Float[np.ndarray, "cells k"], Indices]:
    """Return some cells, their influences and their groups."""
    rng = np.random.default_rng(0)
    chosen = rng.permutation(learnt.held_out.count)[:_GROUPS]
    examples = learnt.held_out.take(chosen)
    size = min(int(examples.inputs.sizes.max()), _ATOMS)

    def of_one_size(atoms: Atoms) -> Atoms:
        """Thin a group, or pad it with dead atoms, so that one program serves them all."""
        rows, weights = atoms.some(size, rng)
        missing = 0, size - len(rows)
        return Atoms(atoms.points[np.pad(rows, missing, "edge")], np.pad(weights, missing))

    groups = list(map(of_one_size, examples.inputs.groups))
    slopes = influences(learnt.predictor, replace(examples.inputs, groups=groups), examples.given)
    is_live = np.concatenate([atoms.weights > 0 for atoms in groups])
    parts = [atoms.live().points for atoms in groups]
    points = sparse.vstack(parts, "csc") if is_sparse(parts[0]) else np.vstack(parts)
    return points, np.concatenate(slopes)[is_live], chosen.repeat(size)[is_live]


def _explained(points: Matrix, scores: Float[np.ndarray, "cells k"]) -> Float[np.ndarray, " d"]:
    """Return the share of the scores' variance that lies between the bins of each marker.

    Unlike a correlation, this also finds a marker that counts by its spread.
    """
    centred = scores - scores.mean(0)

    def of_columns(x: np.ndarray) -> np.ndarray:
        widths = np.ptp(x, axis=0)
        bins = np.minimum((x - x.min(0)) / np.where(widths > 0, widths, 1) * _BINS, _BINS - 1)
        members = (1.0 * (bins.astype(np.int8) == i) for i in range(_BINS))
        between = sum(((x.T @ centred) ** 2).sum(1) / x.sum(0).clip(1) for x in members)
        return between / (centred**2).sum()

    cells, columns = points.shape
    return np.concatenate([of_columns(dense(points[:, x])) for x in row_blocks(columns, cells)])


def _draw(
    markers: list[str], explained: np.ndarray, values: np.ndarray, scores: np.ndarray, of: str
) -> "Figure":
    figure, (bars, cells) = panels(2, (5.2, 4))
    bars.barh(range(len(markers)), explained, color=drawing.TRUE)
    bars.set_yticks(range(len(markers)), list(map(label, markers)))
    bars.invert_yaxis()
    bars.set(xlabel="share of the scores' variance")

    # The cells with the most extreme scores are always drawn, and on top.
    centre = float(scores.mean())
    by_size = np.argsort(np.abs(scores - centre))
    rows = by_size[
        np.union1d(drawing.spaced(len(by_size), _MOST_DOTS), np.arange(len(by_size))[-200:])
    ]
    name, reach = label(f"score for {of}"), float(np.quantile(np.abs(scores - centre), 0.99))
    y = values[rows, 1] if len(markers) > 1 else scores[rows]
    dots = cells.scatter(
        values[rows, 0],
        y,
        12,
        scores[rows],
        cmap="coolwarm",
        vmin=centre - reach,
        vmax=centre + reach,
        linewidths=0,
        rasterized=True,
    )
    cells.set(xlabel=label(markers[0]), ylabel=label(markers[1]) if markers[1:] else name)
    figure.colorbar(dots, label=name, extend="both")
    return figure
