"""`predict_table` and `evaluate_table`: a finished run, on another table."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from jax.sharding import Mesh

from mtt._util import fingerprint, processes
from mtt.distributed import Layout, without_set_mesh
from mtt.runs._comparison import Comparison
from mtt.runs._folder import Folder
from mtt.runs._given import chosen_values
from mtt.runs._model import body_of
from mtt.runs._output import kept_columns, prediction_frame
from mtt.runs._pipeline import all_predictions
from mtt.runs._predict import decided, predictions
from mtt.runs._question import Table
from mtt.runs._ranges import warn_of_strays
from mtt.runs._reading import read_data
from mtt.runs._run import Run
from mtt.runs._scenarios import check_trained, scenarios
from mtt.runs._scoring import compare
from mtt.saving import load
from mtt.tables import (
    Groups,
    Names,
    check_output_path,
    column_names,
    fuzzy_keys,
    parse_numbers,
    read_columns,
    source_files,
    write_frame,
)

if TYPE_CHECKING:
    import polars as pl


@without_set_mesh
def predict_table(
    run: str | os.PathLike[str],
    table: Table,
    *,
    out: str | os.PathLike[str] | None = None,
    given: Mapping[str, object] | None = None,
    keep: bool | Names = False,
    mesh: Mesh | None = None,
) -> "pl.DataFrame":
    """A run's predictions, as `mtt predict` writes them, under the table's own names and units.

    Args:
        run: The folder that `fit_table` wrote. It knows the columns.
        table: A file or a frame with the group, point and weight columns. It needs no target.
        out: A .csv, .tsv, .parquet, .npz or .h5ad file to write them to as well.
        given: For any of the run's conditions, a value, several, or `None` for all its classes.
            Each group gets a prediction for every combination. Any other condition comes from the
            table's column, and without such a column has all its classes.
        keep: Columns that the run does not use, such as an id, to copy into the result. `True`
            copies all. The result then always has the table's rows, in their order.
        mesh: The devices, as for `mtt.fit`.

    Returns:
        For a target, the table's rows in their order, with the predicted columns. For a label, a
        row for each group. For a measure, the group, point and weight columns of its atoms. The
        conditions have their columns too, and one combination's rows follow another's.

    >>> import mtt
    >>> mtt.predict_table("runs/cells", "cells.csv", out="predicted.csv")  # doctest: +SKIP
    """
    import polars as pl

    layout = Layout.of(mesh)
    folder, saved = _finished(run)
    file = None if out is None else check_output_path(out)
    if file is not None and (folder.holds(file) or _is_same(file, table)):
        raise ValueError(
            f"The predictions would replace {file}, which they need. Choose another name."
        )
    if file is not None and fingerprint(file) in saved.files:
        raise ValueError(
            f"The predictions would replace {file}, which trained the run. Choose another name."
        )
    question, columns = saved.question, saved.question.columns
    names = None if isinstance(keep, bool) else column_names.as_tuple(keep, "keep")
    keeps = keep is True or bool(names)
    chosen = chosen_values(given, question.given)
    optional = [name for name in question.given_names if name not in chosen]
    compensate = question.compensation(trained=True)
    cells = read_columns(
        table, columns.names, others=keeps, optional=optional, compensate=compensate
    )
    kept = kept_columns(cells, names) if keeps else None
    values = parse_numbers(cells, columns.points, columns.weights)
    as_read = Groups.from_table(cells, columns, values)
    inputs = as_read.arcsinh(question.arcsinh)
    all_scenarios = scenarios(saved, cells, inputs, chosen)
    del cells
    warn_of_strays(inputs, saved.ranges, saved.plan.x)
    body = body_of(load(folder.path))

    frames = []
    for covariates, conditions in all_scenarios:
        predicted = predictions(body, question, saved.plan, inputs, covariates, layout)
        if saved.plan.head == "reweighting":  # whose points must not be rounded there and back
            predicted = replace(as_read, shares=predicted.shares)
        elif question.kind == "measure":
            predicted = predicted.undo_arcsinh(question.arcsinh)
        predicted = decided(question, predicted)
        frames.append(prediction_frame(question, inputs, values, predicted, conditions, kept))
    frame = pl.concat(frames)
    if file is not None:
        processes.on_leader(lambda: write_frame(frame, file, columns.points))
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

    >>> import mtt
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
    classify = question.classes is not None
    data = read_data(question, table, target_table, classify, notes, trained=True)
    check_trained(saved, data.given)
    warn_of_strays(data.inputs, saved.ranges, plan.x)
    seen = _count_trained_on(data.inputs, saved)
    if seen:
        notes.append(
            f"Training used the keys of {seen:,} of these groups. If they are the same groups, the "
            "figures are not held out."
        )
    body = body_of(load(folder.path))
    predicted = all_predictions(body, folder.baselines(), plan, data, layout)
    return compare(data, plan, predicted, notes)


def _count_trained_on(inputs: Groups, run: Run) -> int:
    used = set(fuzzy_keys(run.split["train"] + run.split["validation"]))
    held_out = set(run.split["test"])  # which may only look like one that was used
    names = list(dict.fromkeys(inputs.names))
    keys = zip(names, fuzzy_keys(names), strict=True)
    return sum(likeness in used and key not in held_out for key, likeness in keys)


def _finished(path: str | os.PathLike[str]) -> tuple[Folder, Run]:
    folder = Folder(path)
    run = folder.read()
    if not folder.finished:
        raise ValueError(
            f"The run in {folder.path} is not finished. Repeat its command to resume it."
        )
    return folder, run


def _is_same(file: Path, table: Table) -> bool:
    return any(file.resolve() == source.resolve() for source in source_files(table))
