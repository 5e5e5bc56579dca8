"""Predicted populations as a frame or as an AnnData. Very many columns are computed in blocks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Float

from mtt._util import is_sparse
from mtt.measure import Ragged
from mtt.runs._question import Question
from mtt.sklearn import Moved, Predictions, row_blocks
from mtt.tables import Cells, Groups, RawTable, column_names

_MOST_IN_A_FRAME = 2 * 10**8  # values


class Populations(NamedTuple):
    """The predictions for all the groups of a table, under one condition.

    Attributes:
        question: The run's.
        atoms: The groups with their predicted weights, and their points unless `moved` has those.
        moved: Each group's prediction, if it has very many columns.
        reweights: Whether it is the weights that are predicted.
        conditions: The columns that say which condition it is, with a value for each group.
    """

    question: Question
    atoms: Groups
    moved: list[Moved] | None
    reweights: bool
    conditions: dict[str, pl.Series]

    @classmethod
    def of(
        cls,
        question: Question,
        as_read: Groups,
        predicted: Predictions,
        reweights: bool,
        conditions: dict[str, pl.Series],
    ) -> "Populations":
        """Return a predictor's result in the table's own units."""
        if isinstance(predicted, list):
            return cls(question, as_read, predicted, reweights, conditions)
        assert isinstance(predicted, Ragged)
        if reweights:  # the points that were read have never been rounded
            atoms = replace(as_read.dense(), shares=predicted.shares)
        else:
            atoms = replace(as_read, points=predicted.points).undo_arcsinh(question.arcsinh)
        return cls(question, atoms, None, reweights, conditions)

    def blocks(self) -> Iterator[Float[np.ndarray, "rows d"]]:
        """Yield the points in the order of the table's rows."""
        atoms, in_order = self.atoms, np.argsort(self.atoms.order)
        for block in row_blocks(len(in_order), atoms.dim):
            yield self._points(in_order[block])

    def whole(self) -> Groups:
        """Return the groups with all their points."""
        if self.moved is None:
            return self.atoms
        return replace(self.atoms, points=self._points(np.arange(len(self.atoms.order))))

    def without_points(self) -> Groups:
        """Return the groups with their keys and their weights alone."""
        atoms = self.atoms
        points = np.empty((len(atoms.order), 0))
        return replace(atoms, points=points, columns=atoms.columns._replace(points=()))

    def _points(self, rows: np.ndarray) -> Float[np.ndarray, "rows d"]:
        atoms, cofactor = self.atoms, self.question.arcsinh
        if self.moved is None:
            return atoms.points[rows]
        points, owners = np.empty((len(rows), atoms.dim), atoms.points.dtype), atoms.owners[rows]
        for group in np.unique(owners):
            own = rows[owners == group] - atoms.starts[group]
            points[owners == group] = self.moved[group].points(own)
        return points if cofactor is None else cofactor * np.sinh(points)


def check_fits_a_frame(groups: Groups, conditions: int) -> None:
    """Refuse to hold more predicted values in memory than a frame should have."""
    values = conditions * len(groups.order) * groups.dim
    if values > _MOST_IN_A_FRAME and is_sparse(groups.points):
        raise ValueError(
            f"The predictions have {values:,} values, which are too many for a frame or a text "
            "file. Write an .h5ad file, which takes them in blocks."
        )


def as_cells(parts: list[Populations], table: RawTable) -> Cells:
    """Return the rows of an AnnData once for each condition, with that condition in `obs`."""
    assert table.annotations is not None
    columns, obs = parts[0].question.columns, table.annotations.obs
    taken = {column_names.normalize(str(name)) for name in obs.columns}
    weight = columns.weight or column_names.make_unique("weight", taken)

    def changed(part: Populations) -> pl.DataFrame:
        in_order = np.argsort(part.atoms.order)
        owners = part.atoms.owners[in_order]
        conditions = {name: column.gather(owners) for name, column in part.conditions.items()}
        if part.reweights or not columns.weight:  # otherwise the table's own weights still hold
            conditions[weight] = pl.Series(part.atoms.shares[in_order])
        return pl.DataFrame(conditions)

    rows = np.arange(table.height) if table.row_numbers is None else table.row_numbers - 1
    return Cells.like(
        table.annotations,
        np.tile(rows, len(parts)),
        pl.concat(map(changed, parts)).to_dict(),
        columns.points,
        lambda: (block for part in parts for block in part.blocks()),
    )
