"""The part of the report that shows which cells, and which of their markers, decide a label."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from scipy import sparse

from mtt._util import Matrix, dense, is_sparse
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


def sections(learnt: Learnt) -> Iterator[str]:
    """Yield the section, unless the prediction depends on no cell."""
    schema, inputs = learnt.held_out.schema, learnt.held_out.inputs
    points, influence = _some_influences(learnt)
    if not np.isfinite(influence).all() or not influence.std(0).any():
        return
    names = schema.targets
    if schema.classes is not None:
        influence = decision(influence).reshape(len(influence), -1)
        names = schema.classes[-influence.shape[1] :]
    explained = _explained(points, influence)
    markers = effects.most_changed(explained, _MARKERS)
    values = dense(points[:, markers])
    drawn = int(influence.std(0).argmax())
    figure = _draw(
        inputs.names_of(markers), explained[markers], values, influence[:, drawn], names[drawn]
    )
    yield section(
        "The cells and the markers that decide",
        "A cell's influence is how fast the prediction for its group changes as the group gets "
        "more cells like it. The bars show how much of the influence each marker explains on its "
        "own, so markers that go together share the credit. This describes the final model, on a "
        "sample of the cells. For all of them, run mtt predict with --influence.",
        image(figure, "The markers that decide, and the influence of some cells"),
    )


def _some_influences(learnt: Learnt) -> tuple[Matrix, Float[np.ndarray, "cells k"]]:
    """Return some cells of some groups, and their influences."""
    rng = np.random.default_rng(0)
    examples = learnt.held_out.take(rng.permutation(learnt.held_out.count)[:_GROUPS])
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
    return points, np.concatenate(slopes)[is_live]


def _explained(points: Matrix, influence: Float[np.ndarray, "cells k"]) -> Float[np.ndarray, " d"]:
    """Return the share of the influence's variance that lies between the bins of each marker.

    Unlike a correlation, this also finds a marker that counts by its spread.
    """
    centred = influence - influence.mean(0)

    def of_columns(x: np.ndarray) -> np.ndarray:
        widths = np.ptp(x, axis=0)
        bins = np.minimum((x - x.min(0)) / np.where(widths > 0, widths, 1) * _BINS, _BINS - 1)
        members = (1.0 * (bins.astype(np.int8) == i) for i in range(_BINS))
        between = sum(((x.T @ centred) ** 2).sum(1) / x.sum(0).clip(1) for x in members)
        return between / (centred**2).sum()

    cells, columns = points.shape
    return np.concatenate([of_columns(dense(points[:, x])) for x in row_blocks(columns, cells)])


def _draw(
    markers: list[str], explained: np.ndarray, values: np.ndarray, influence: np.ndarray, of: str
) -> "Figure":
    figure, (bars, cells) = panels(2, (5.2, 4))
    bars.barh(range(len(markers)), explained, color=drawing.TRUE)
    bars.set_yticks(range(len(markers)), list(map(label, markers)))
    bars.invert_yaxis()
    bars.set(xlabel="share of the influence's variance")

    # The most influential cells are always drawn, and on top.
    by_size = np.argsort(np.abs(influence))
    rows = by_size[
        np.union1d(drawing.spaced(len(by_size), _MOST_DOTS), np.arange(len(by_size))[-200:])
    ]
    name, reach = label(f"influence on {of}"), float(np.quantile(np.abs(influence), 0.99))
    y = values[rows, 1] if len(markers) > 1 else influence[rows]
    dots = cells.scatter(
        values[rows, 0],
        y,
        12,
        influence[rows],
        cmap="coolwarm",
        vmin=-reach,
        vmax=reach,
        linewidths=0,
        rasterized=True,
    )
    cells.set(xlabel=label(markers[0]), ylabel=label(markers[1]) if markers[1:] else name)
    figure.colorbar(dots, label=name, extend="both")
    return figure
