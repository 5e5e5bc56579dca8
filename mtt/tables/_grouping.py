"""From cells to rows that are sorted by their group."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from jaxtyping import Int

from mtt.tables._cells import Cells
from mtt.tables._groups import Columns, Groups
from mtt.tables._keys import keys_of
from mtt.tables._numbers import Column, numbers


def grouped(cells: Cells, columns: Columns, values: dict[str, Column] | None = None) -> Groups:
    """The groups in the order of their first rows. `values` are the numbers, if already read."""
    values = values or numbers(cells, columns.points, columns.weights)
    count = len(cells.columns[columns.points[0]])
    spelled, owners = _number_groups(cells, columns.group, count)
    sizes = np.bincount(owners)
    keys, spellings = keys_of(spelled, sizes, columns.group, cells.table)
    # NumPy sorts the smallest integers in linear time.
    order = np.argsort(owners.astype(np.min_scalar_type(len(keys))), kind="stable")
    starts = np.concatenate([[0], sizes.cumsum()])
    points = np.stack([values[name][order] for name in columns.points], 1)

    weights = np.ones(count) if columns.weight is None else values[columns.weight]
    if (weights < 0).any():
        index = int((weights < 0).argmax())
        cause = f"the weight {weights[index]:g} is negative. To leave a row out, give it weight 0."
        raise cells.fault(index, columns.weights[0], cause)
    tops = np.maximum.reduceat(weights[order], starts[:-1])
    if not tops.all():
        group = int(tops.argmin())
        cause = f"all weights of the group {keys[group]} are zero. Make one positive, or remove it."
        raise cells.fault(int(order[starts[group]]), columns.weights[0], cause)
    weights = weights[order] / np.repeat(tops, np.diff(starts))  # so that no sum overflows
    shares = weights / np.repeat(np.add.reduceat(weights, starts[:-1]), np.diff(starts))
    return Groups(starts, points, shares, columns, keys, order, spellings)


def _number_groups(
    cells: Cells, names: Sequence[str], count: int
) -> tuple[pl.DataFrame, Int[np.ndarray, " n"]]:
    """The distinct keys as they are spelled, and the number of each row's key among them."""
    if not names:
        return pl.DataFrame(), np.zeros(count, int)
    frame = pl.DataFrame([cells.text(name).alias(str(i)) for i, name in enumerate(names)])
    distinct = frame.unique(maintain_order=True)
    numbered = frame.join(distinct.with_row_index(), frame.columns, maintain_order="left")
    return distinct, numbered["index"].to_numpy()
