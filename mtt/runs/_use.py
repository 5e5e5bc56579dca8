"""`predict_table` and `evaluate_table`: a finished run, on another table."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from jax.sharding import Mesh

from mtt._util.files import fingerprint
from mtt.distributed import _processes as processes
from mtt.distributed._layout import Layout, without_set_mesh
from mtt.runs._baselines import baselines
from mtt.runs._comparison import MODEL, Comparison, compare
from mtt.runs._data import Table, Targets, read_data
from mtt.runs._folder import Folder, Run
from mtt.runs._model import network_in
from mtt.runs._predict import predictions
from mtt.runs._ranges import warn_of_strays
from mtt.saving import load
from mtt.tables._groups import Groups
from mtt.tables._names import Names, names_of

if TYPE_CHECKING:
    import polars as pl


@without_set_mesh
def predict_table(
    run: str | os.PathLike[str],
    table: Table,
    *,
    out: str | os.PathLike[str] | None = None,
    keep: bool | Names = False,
    mesh: Mesh | None = None,
) -> "pl.DataFrame":
    """A run's predictions, as `mtt predict` writes them, under the table's own names and units.

    Args:
        run: The folder that `fit_table` wrote. It knows the columns.
        table: A file or a frame with the group, point and weight columns. It needs no target.
        out: A .csv, .tsv, .parquet or .npz file to write them to as well.
        keep: Columns that the run does not use, such as an id, to copy into the result. `True`
            copies all. The result then always has the table's rows, in their order.
        mesh: The devices, as for `mtt.fit`.

    Returns:
        For a target, the table's rows in their order, with the predicted columns. For a label, a
        row for each group. For a measure, the group, point and weight columns of its atoms.

    >>> mtt.predict_table("runs/cells", "cells.csv", out="predicted.csv")  # doctest: +SKIP
    """
    from mtt.runs._output import kept_columns, prediction_frame
    from mtt.tables._grouping import grouped
    from mtt.tables._numbers import numbers
    from mtt.tables._output import check_path, write_frame
    from mtt.tables._sources import read_cells

    layout = Layout.of(mesh)
    folder, saved = _finished(run)
    file = None if out is None else check_path(out)
    if file is not None and (folder.holds(file) or _is_same(file, table)):
        raise ValueError(
            f"The predictions would replace {file}, which they need. Choose another name."
        )
    if file is not None and fingerprint(file) in saved.files:
        raise ValueError(
            f"The predictions would replace {file}, which trained the run. Choose another name."
        )
    question, columns = saved.question, saved.question.columns
    names = None if isinstance(keep, bool) else names_of(keep, "keep")
    keeps = keep is True or bool(names)
    cells = read_cells(table, columns.names, others=keeps)
    kept = kept_columns(cells, names) if keeps else None
    values = numbers(cells, columns.points, columns.weights)
    inputs = grouped(cells, columns, values)
    del cells
    predicted = _predictions(folder, saved, inputs, layout)
    frame = prediction_frame(question, inputs, values, predicted, kept)
    if file is not None:
        processes.on_leader(lambda: write_frame(frame, file))
    return frame


@without_set_mesh
def evaluate_table(
    run: str | os.PathLike[str],
    table: Table,
    *,
    target_table: Table | None = None,
    mesh: Mesh | None = None,
) -> Comparison:
    """A run's figures on all the groups of a table, beside its baselines, as `mtt evaluate` gives.

    Args:
        run: The folder that `fit_table` wrote. It knows the columns.
        table: A file or a frame, with the target's or the label's column if the run has one.
        target_table: The true measures, if the run predicts measures.
        mesh: The devices, as for `mtt.fit`.

    >>> mtt.evaluate_table("runs/cells", "other_cells.csv").beaten_by  # doctest: +SKIP
    """
    layout = Layout.of(mesh)
    folder, saved = _finished(run)
    question, plan = saved.question, saved.plan
    notes: list[str] = []
    if question.kind == "measure" and target_table is None:
        raise ValueError(f"{folder.path} predicts measures. Give a target table of the true ones.")
    if question.kind != "measure" and target_table is not None:
        raise ValueError(f"{folder.path} predicts columns of the table, and takes no target table.")
    data = read_data(question, table, target_table, question.classes is not None, notes)
    seen = _count_trained_on(data.inputs, saved)
    if seen:
        notes.append(
            f"Training used the keys of {seen:,} of these groups. If they are the same groups, the "
            "figures are not held out."
        )
    predicted = {MODEL: _predictions(folder, saved, data.inputs, layout)}
    predicted |= baselines(folder.baselines(), question, plan, data.inputs)
    return compare(data, plan, predicted, notes)


def _count_trained_on(inputs: Groups, run: Run) -> int:
    from mtt.tables._keys import likenesses

    used = set(likenesses(run.split["train"] + run.split["validation"]))
    held_out = set(run.split["test"])  # which may only look like one that was used
    keys = zip(inputs.names, likenesses(inputs.names), strict=True)
    return sum(likeness in used and key not in held_out for key, likeness in keys)


def _predictions(folder: Folder, run: Run, inputs: Groups, layout: Layout) -> Targets:
    warn_of_strays(inputs, run.ranges, run.plan.x)
    return predictions(network_in(load(folder.path)), run.question, run.plan, inputs, layout)


def _finished(path: str | os.PathLike[str]) -> tuple[Folder, Run]:
    folder = Folder(path)
    run = folder.read()
    if not folder.finished:
        raise ValueError(
            f"The run in {folder.path} is not finished. Repeat its command to resume it."
        )
    return folder, run


def _is_same(file: Path, table: Table) -> bool:
    return (
        isinstance(table, str | os.PathLike)
        and file.resolve() == Path(table).expanduser().resolve()
    )
