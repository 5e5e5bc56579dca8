"""`predict_table` and `evaluate_table`: a finished run, on another table."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jax.sharding import Mesh

from mtt._util import fingerprint, processes
from mtt.distributed import Layout, without_set_mesh
from mtt.measure import Ragged
from mtt.runs._data import Data, samples_of
from mtt.runs._folder import Folder
from mtt.runs._given import chosen_values
from mtt.runs._output import kept_columns, prediction_frame
from mtt.runs._question import Table
from mtt.runs._reading import read_data
from mtt.runs._run import Run
from mtt.runs._scenarios import scenarios
from mtt.sklearn import Comparison, compare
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
    method: str | None = None,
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
        method: A name in the run's figures, such as "transformer", to use in place of the blend.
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
    predictor, samples = folder.predictor(saved), samples_of(inputs)
    all_scenarios = scenarios(predictor, cells, inputs, chosen)
    del cells
    predictor.check(samples, np.vstack([covariates for covariates, _ in all_scenarios]))

    frames = []
    for covariates, conditions in all_scenarios:
        predicted = predictor.predict(samples, covariates, method, layout)
        if isinstance(predicted, Ragged) and predictor.coding.head == "reweighting":
            predicted = replace(as_read, shares=predicted.shares)  # whose points were never rounded
        elif isinstance(predicted, Ragged):
            predicted = replace(inputs, points=predicted.points).undo_arcsinh(question.arcsinh)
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
    """Score each of a run's methods and their blend on a table, as `mtt evaluate` does.

    Args:
        run: The folder that `fit_table` wrote. It knows the columns.
        table: A file or a frame, with the target's or the label's column if the run has one.
        target_table: The true measures, if the run predicts measures.
        mesh: The devices, as for `mtt.fit`.

    >>> import mtt
    >>> mtt.evaluate_table("runs/cells", "other_cells.csv").verdict  # doctest: +SKIP
    """
    layout = Layout.of(mesh)
    folder, saved = _finished(run)
    question = saved.question
    notes: list[str] = []
    if question.kind == "measure" and target_table is None:
        raise ValueError(f"{folder.path} predicts measures. Give a target table of the true ones.")
    if question.kind != "measure" and target_table is not None:
        raise ValueError(f"{folder.path} predicts columns of the table, and takes no target table.")
    classify = question.classes is not None
    data = read_data(question, table, target_table, classify, notes, trained=True)
    examples, predictor = data.examples(), folder.predictor(saved)
    predictor.check(examples.inputs, examples.given)
    predicted = predictor.predict_all(examples, layout)
    if (others := folder.other_baselines(saved)) is not None:
        predicted |= others.predict_all(examples, layout)
        predicted.pop("blend", None)  # of those alone, which does not predict
    notes += _on_overlap(data, saved)
    return compare(examples, predictor.loss, predicted, notes, predictor.named_shares)


def _on_overlap(data: Data, run: Run) -> list[str]:
    """Say how many of the groups, or of their relatives, took part in training."""
    notes = []
    if seen := _count_trained_on(data.inputs, run):
        notes.append(
            f"Training used the keys of {seen:,} of these groups. If they are the same groups, the "
            "figures are not held out."
        )
    if data.relatives is not None and (is_seen := np.isin(data.relatives, run.relatives)).any():
        notes.append(
            f"Training used groups with the same {run.question.related} as "
            f"{len(data.keys(np.flatnonzero(is_seen))):,} of these groups. So the figures are not "
            f"held out, and may be far better than on a new {run.question.related}."
        )
    return notes


def _count_trained_on(inputs: Groups, run: Run) -> int:
    used = set(fuzzy_keys(run.split["train"] + run.split.get("validation", [])))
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
