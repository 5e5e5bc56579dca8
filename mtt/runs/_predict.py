"""`predict_table`: a finished run's predictions for another table."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from jax.sharding import Mesh

from mtt._util import fingerprint, processes
from mtt.distributed import Layout, without_set_mesh
from mtt.runs._control import untreated
from mtt.runs._data import samples_of
from mtt.runs._descriptors import with_more_descriptors
from mtt.runs._folder import Folder, finished_run
from mtt.runs._given import chosen_values
from mtt.runs._output import influence_columns, kept_columns, measures_frame, values_frame
from mtt.runs._populations import Populations, as_cells, check_fits_a_frame
from mtt.runs._question import Question, Table
from mtt.runs._run import Run
from mtt.runs._scenarios import scenarios
from mtt.runs._time import predicted_in_time
from mtt.sklearn import influences
from mtt.tables import (
    Groups,
    Names,
    RawTable,
    check_output_path,
    column_names,
    is_anndata,
    parse_numbers,
    read_columns,
    source_files,
    write_frame,
)


@without_set_mesh
def predict_table(
    run: str | os.PathLike[str],
    table: Table,
    *,
    out: str | os.PathLike[str] | None = None,
    at: float | Sequence[float] | None = None,
    given: Mapping[str, object] | None = None,
    descriptors: Table | None = None,
    keep: bool | Names = False,
    influence: bool = False,
    method: str | None = None,
    mesh: Mesh | None = None,
) -> Any:
    """A run's predictions, as `mtt predict` writes them, under the table's own names and units.

    Args:
        run: The folder that `fit_table` wrote. It knows the columns.
        table: A file, a frame or an AnnData with the group, point and weight columns. It needs no
            target. If the run has a `control`, only the untreated rows are moved.
        out: A .csv, .tsv, .parquet, .npz or .h5ad file to write them to as well.
        at: The times to predict, for a run on snapshots. Each population starts from its earliest
            rows in the table, or from the first time of training if the table has no times.
        given: For any of the run's conditions, a value, several, or `None` for all its classes.
            Each group gets a prediction for every combination. Any other condition comes from the
            table's column, and without such a column has all its classes.
        descriptors: A table like that of `fit_table`, with further treatments to predict for.
        keep: Columns that the run does not use, such as an id, to copy into the result. `True`
            copies all. The result then always has the table's rows, in their order.
        influence: For a label, whether to return the table's rows, each with its influence on the
            blend's prediction for its group. Unless `keep` names some, all unused columns are kept.
        method: A name in the run's figures, such as "transformer", to use in place of the blend.
        mesh: The devices, as for `mtt.fit`.

    Returns:
        A polars frame. For a target, it has the table's rows in their order, with the predicted
        columns. For a label, it has a row for each group. For a measure, it has the group, point
        and weight columns of the atoms. The conditions have their columns too, and one
        combination's rows follow another's.

        With `at`, the starting rows come once for each time, in their order, with that time and
        their new points and weights. If the run knows masses, "relative mass" is the population's
        total as a multiple of that at its start.

        If any other run predicts measures and `table` is an AnnData, the result is an AnnData. If
        `table` is the path of one and `out` ends in .h5ad, 500 columns or more go to that file in
        blocks, and the frame has the other columns alone.

    >>> import mtt
    >>> mtt.predict_table("runs/cells", "cells.csv", out="predicted.csv")  # doctest: +SKIP
    """
    layout = Layout.of(mesh)
    folder, saved = finished_run(run)
    file = None if out is None else _checked_output(out, folder, saved, [table, descriptors])
    question = with_more_descriptors(saved.question, descriptors)
    _check_influence(influence, question, method)
    chosen = chosen_values(given, question)
    _check_times(at, question)
    if question.timing is not None:
        paths = predicted_in_time(folder, question, table, at, keep, method)
        if file is not None:
            processes.on_leader(lambda: write_frame(paths, file, question.columns.points))
        return paths
    cells, kept = _read(question, table, chosen, keep or bool(influence))
    values = parse_numbers(cells, question.columns.unparsed(cells), question.columns.weights)
    as_read = Groups.from_table(cells, question.columns, values)
    predictor, samples = folder.predictor(saved), samples_of(as_read.arcsinh(question.arcsinh))
    all_scenarios = scenarios(question, predictor, cells, as_read, chosen)
    predictor.check(samples, np.vstack([covariates for covariates, _ in all_scenarios]))

    is_h5ad = file is not None and file.suffix.lower() == ".h5ad"
    writes_cells = question.kind == "measure" and cells.annotations is not None and is_h5ad
    returns_cells = question.kind == "measure" and is_anndata(table)
    if question.kind == "measure" and not (writes_cells or (returns_cells and file is None)):
        check_fits_a_frame(as_read, len(all_scenarios))

    frames, parts = [], []
    for covariates, conditions in all_scenarios:
        predicted = predictor.predict(samples, covariates, method, layout)
        if not isinstance(predicted, np.ndarray):
            reweights = predictor.coding.head == "reweighting"
            parts.append(Populations.of(question, as_read, predicted, reweights, conditions))
            continue
        of_rows = {}
        if influence:
            of_rows = influence_columns(
                question, as_read, influences(predictor, samples, covariates)
            )
        frames.append(values_frame(question, as_read, values, predicted, conditions, kept, of_rows))

    def frame() -> pl.DataFrame:
        for_frame = (
            Populations.without_points if writes_cells and parts[0].moved else Populations.whole
        )
        measures = [measures_frame(for_frame(part), part.conditions, kept) for part in parts]
        return pl.concat(frames or measures)

    result = as_cells(parts, cells).in_memory() if returns_cells else frame()
    if file is not None and writes_cells:
        stored = as_cells(parts, cells)
        if is_anndata(result):  # whose values are computed already
            stored = stored._replace(blocks=lambda: [result.X])  # pyright: ignore
        processes.on_leader(lambda: stored.write(file))
    elif file is not None:
        written = result if isinstance(result, pl.DataFrame) else frame()
        processes.on_leader(lambda: write_frame(written, file, question.columns.points))
    return result


def _read(
    question: Question, table: Table, chosen: Mapping[str, object], keep: bool | Names
) -> tuple[RawTable, dict[str, pl.Series] | None]:
    """Return the rows to predict for, and any columns to copy."""
    names = None if isinstance(keep, bool) else column_names.as_tuple(keep, "keep")
    keeps, control = keep is True or bool(names), question.control
    treatments = () if control is None else control.treatments
    cells = read_columns(
        table,
        question.columns.names,
        others=keeps,
        optional=[x for x in question.given_names if x not in chosen or x in treatments],
        compensate=question.compensation(trained=True),
        roles=question.columns,
    )
    if control is not None and not (is_control := untreated(question, cells)).all():
        cells = cells.take(np.flatnonzero(is_control))
    return cells, kept_columns(cells, names) if keeps else None


def _checked_output(out: object, folder: Folder, run: Run, tables: list[Table]) -> Path:
    file = check_output_path(out)
    sources = [source.resolve() for table in tables for source in source_files(table)]
    if folder.holds(file) or file.resolve() in sources:
        raise ValueError(
            f"The predictions would replace {file}, which they need. Choose another name."
        )
    if fingerprint(file) in run.files:
        raise ValueError(
            f"The predictions would replace {file}, which trained the run. Choose another name."
        )
    return file


def _check_times(at: object, question: Question) -> None:
    if at is None and question.timing is not None:
        raise ValueError(
            "This run follows populations in time. Give the times to predict with --at."
        )
    if at is not None and question.timing is None:
        raise ValueError("--at is for a run that was fitted with --time, and this one was not.")


def _check_influence(influence: bool, question: Question, method: str | None) -> None:
    if influence and question.kind != "label":
        raise ValueError("The influence of each row is for a run with a label for each group.")
    if influence and method not in (None, "blend"):
        raise ValueError(f"The influence is that on the blend, so leave the method {method!r} out.")
