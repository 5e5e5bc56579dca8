"""Predictions as a frame, under the table's own names."""

import numpy as np
import polars as pl
from jaxtyping import Float

from mtt.runs._question import Question
from mtt.sklearn import decision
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


def measures_frame(
    atoms: Groups, conditions: dict[str, pl.Series], kept: dict[str, pl.Series] | None
) -> pl.DataFrame:
    """With columns to keep, it has the table's rows in their order."""
    columns = atoms.to_frame().to_dict()
    points = {name: columns[name] for name in columns if name not in atoms.columns.group}
    frame = pl.DataFrame(beside(_of_groups(atoms, conditions, atoms.owners), points))
    if kept is None:
        return frame
    return pl.DataFrame(beside(frame[np.argsort(atoms.order)].to_dict(), kept))


def influence_columns(
    question: Question, inputs: Groups, slopes: list[Float[np.ndarray, "atoms k"]]
) -> dict[str, pl.Series]:
    """Return each row's influence on a number, or on the log-odds of each class."""
    rows = np.concatenate(slopes)[np.argsort(inputs.order)]
    if question.classes is None:
        return {f"influence on {question.targets[0]}": pl.Series(rows[:, 0])}
    names = question.classes[1:] if len(question.classes) == 2 else question.classes
    columns = decision(rows).reshape(len(rows), -1).T
    return {f"influence on {x}": pl.Series(c) for x, c in zip(names, columns, strict=True)}


def values_frame(
    question: Question,
    inputs: Groups,
    values: dict[str, np.ndarray],
    y: np.ndarray,
    conditions: dict[str, pl.Series],
    kept: dict[str, pl.Series] | None,
    of_rows: dict[str, pl.Series],
) -> pl.DataFrame:
    """Return predicted numbers or classes.

    Args:
        question: The run's.
        inputs: The groups.
        values: The columns of the points and the weights that were parsed, to be copied.
        y: A row of numbers or logits for each group, or for each atom.
        conditions: Their columns, with a value for each group.
        kept: Columns to copy. With these, a label too is given for each of the table's rows.
        of_rows: Columns to put last, which have the same effect.
    """
    if question.kind == "label" and kept is None and not of_rows:
        known = _of_groups(inputs, conditions, np.arange(len(inputs)))
    else:
        as_given = np.argsort(inputs.order)
        owners = inputs.owners[as_given]
        names = *question.columns.points, *question.columns.weights
        known = _of_groups(inputs, conditions, owners) | {
            x: values[x] for x in names if x in values
        }
        known = beside(known, kept or {})
        y = y[owners if question.kind == "label" else as_given]

    found = y.T
    if question.classes is not None:
        found = [np.array(question.classes, object)[y.argmax(1)].tolist()]
    taken = {column_names.normalize(name) for name in kept or {}}
    names = [
        f"predicted {x}" if x in known or column_names.normalize(x) in taken else x
        for x in question.targets
    ]
    predicted = dict(zip(names, map(pl.Series, found), strict=True))
    return pl.DataFrame(beside(beside(known, predicted), of_rows))


def _of_groups(groups: Groups, conditions: dict[str, pl.Series], owners: np.ndarray) -> Named:
    given = {name: column.gather(owners) for name, column in conditions.items()}
    return {**groups.key_columns(owners), **given}


def beside(first: Named | dict[str, pl.Series], second: dict[str, pl.Series]) -> Named:
    """Both, with no column lost to another of its name."""
    both: Named = {**first}
    for name, column in second.items():
        both[column_names.make_unique(name, both)] = column
    return both
