"""From cells to rows that are sorted by their group."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from mtt.measure import Indices
from mtt.tables._cells import Cells
from mtt.tables._groups import Columns, Groups
from mtt.tables._keys import keys_of
from mtt.tables._numbers import Column, numbers

_SLICE = 2**19  # rows


def grouped(cells: Cells, columns: Columns, values: dict[str, Column] | None = None) -> Groups:
    """The groups in the order of their first rows. `values` are the numbers, if already read."""
    values = values or numbers(cells, columns.points, columns.weights)
    count = len(cells.columns[columns.points[0]])
    spelled, sizes, order = _rows_by_group(cells, columns.group, count)
    keys, spellings = keys_of(spelled, columns.group, cells.table)
    starts = np.concatenate([[0], sizes.cumsum()])
    points = np.stack([values[name] for name in columns.points], 1).take(order, 0)

    if columns.weight is None:
        shares = np.ones(count)
    else:
        _check_signs(cells, columns.weight, values[columns.weight])
        shares = values[columns.weight].take(order)
    tops = np.maximum.reduceat(shares, starts[:-1])
    if not tops.all():
        group = int(tops.argmin())
        cause = f"all weights of the group {keys[group]} are zero. Make one positive, or remove it."
        raise cells.fault(int(order[starts[group]]), columns.weights[0], cause)
    shares /= np.repeat(tops, sizes)  # so that no sum overflows
    shares /= np.repeat(np.add.reduceat(shares, starts[:-1]), sizes)
    return Groups(starts, points, shares, columns, keys, order, spellings)


def _check_signs(cells: Cells, name: str, weights: Column) -> None:
    if weights.min() < 0:
        index = int((weights < 0).argmax())
        cause = f"the weight {weights[index]:g} is negative. To leave a row out, give it weight 0."
        raise cells.fault(index, name, cause)


def _rows_by_group(
    cells: Cells, names: Sequence[str], count: int
) -> tuple[pl.DataFrame, Indices, Indices]:
    """The distinct keys as they are spelled, each one's number of rows, and all those rows."""
    if not names:
        return pl.DataFrame(), np.array([count]), np.arange(count)
    frame = pl.DataFrame([cells.text(name).alias(str(i)) for i, name in enumerate(names)])
    # In slices first, which stay in the cache. Then the slices' groups are put in order.
    slices = frame.with_row_index().iter_slices(_SLICE)
    pieces = pl.concat([_by_key(rows) for rows in slices])
    groups = _by_key(pieces.drop("index").with_row_index())
    rows = pieces["index"].gather(groups["index"].reshape((-1,)))
    firsts = groups["index"].list.len().to_numpy().astype(int).cumsum()
    sizes = np.add.reduceat(rows.list.len().to_numpy(), np.r_[0, firsts[:-1]], dtype=int)
    return groups.drop("index"), sizes, rows.reshape((-1,)).to_numpy().astype(int)


def _by_key(frame: pl.DataFrame) -> pl.DataFrame:
    """Each distinct key, in the order of its first row, with the list of its rows' indices."""
    return frame.group_by(pl.exclude("index"), maintain_order=True).agg("index")
