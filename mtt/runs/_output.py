"""Predictions as a frame, under the table's own names."""

import numpy as np
import polars as pl

from mtt.runs._question import Question
from mtt.tables import Groups, RawTable, column_names

Named = dict[str, pl.Series | np.ndarray]


def kept_columns(cells: RawTable, names: tuple[str, ...] | None) -> dict[str, pl.Series]:
    """The unused columns with these names, or all of them. The used ones are kept in any case."""
    kept = cells.others
    if names is not None:
        used = {column_names.normalize(name) for name in cells.columns} - {
            column_names.normalize(name) for name in kept
        }
        header = [*kept, *cells.columns]
        spare = [
            name
            for name in names
            if column_names.normalize(name) not in used and name not in cells.columns
        ]
        kept = {header[i]: kept[header[i]] for i in column_names.find(spare, header, cells.name)}
    return {
        name: cells.unescape(column) if column.dtype == pl.String else column
        for name, column in kept.items()
    }


def prediction_frame(
    question: Question,
    inputs: Groups,
    values: dict[str, np.ndarray],
    y: Groups | np.ndarray,
    conditions: dict[str, pl.Series],
    kept: dict[str, pl.Series] | None,
) -> pl.DataFrame:
    """With columns to keep, it has the table's rows in their order, whatever is predicted."""

    def of_groups(owners: np.ndarray) -> Named:
        given = {name: column.gather(owners) for name, column in conditions.items()}
        return {**inputs.key_columns(owners), **given}

    if isinstance(y, Groups):
        atoms = y.to_frame().to_dict()
        points = {name: atoms[name] for name in atoms if name not in question.columns.group}
        frame = pl.DataFrame(_beside(of_groups(inputs.owners), points))
        if kept is None:
            return frame
        return pl.DataFrame(_beside(frame[np.argsort(inputs.order)].to_dict(), kept))
    if question.kind == "label" and kept is None:
        known = of_groups(np.arange(len(inputs)))
    else:
        as_given = np.argsort(inputs.order)
        owners = inputs.owners[as_given]
        names = *question.columns.points, *question.columns.weights
        known = of_groups(owners) | {name: values[name] for name in names}
        known = _beside(known, kept or {})
        y = y[owners if question.kind == "label" else as_given]

    found = y.T
    if question.classes is not None:
        found = [np.array(question.classes, object)[y.argmax(1)].tolist()]
    taken = {column_names.normalize(name) for name in kept or {}}
    names = [
        f"predicted {x}" if x in known or column_names.normalize(x) in taken else x
        for x in question.targets
    ]
    return pl.DataFrame(_beside(known, dict(zip(names, map(pl.Series, found), strict=True))))


def _beside(first: Named | dict[str, pl.Series], second: dict[str, pl.Series]) -> Named:
    """Both, with no column lost to another of its name."""
    both: Named = {**first}
    for name, column in second.items():
        both[column_names.make_unique(name, both)] = column
    return both
