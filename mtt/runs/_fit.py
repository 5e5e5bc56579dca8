"""`fit_table`: trains on a table, in a folder from which it can resume."""

import functools
import os
from pathlib import Path

from jax.sharding import Mesh

from mtt._util import fingerprint, processes
from mtt.distributed import Layout, without_set_mesh
from mtt.runs._data import Data
from mtt.runs._earlier import may_be_its_data
from mtt.runs._folder import Folder
from mtt.runs._pipeline import carry_out
from mtt.runs._question import Table, Timing, question_of
from mtt.runs._reading import read_data
from mtt.runs._request import Request
from mtt.runs._run import Run
from mtt.runs._setup import planned
from mtt.runs._time import carry_out_in_time, planned_in_time, read_courses
from mtt.saving import MODEL, check_sharable, held
from mtt.sklearn import Comparison, Settings, Workspace
from mtt.tables import Columns, Names, source_files
from mtt.training import ForeignCheckpoint

_OVERWRITE = "replace that run with --overwrite (in Python, overwrite=True)."


@without_set_mesh
def fit_table(
    table: Table,
    *,
    group: Names = (),
    points: Names,
    features: Names = (),
    weight: str | None = None,
    target: Names | None = None,
    label: str | None = None,
    target_table: Table | None = None,
    given: Names | None = None,
    control: str | float | None = None,
    descriptors: Table | None = None,
    time: str | None = None,
    mass: str | None = None,
    mass_from_counts: bool = False,
    related: str | None = None,
    arcsinh: float | None = None,
    compensate: bool = False,
    out: str | os.PathLike[str],
    components: int | None = None,
    head: str | None = None,
    loss: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    holdout: float | None = None,
    folds: int | None = None,
    max_atoms: int | None = None,
    scale: str | None = None,
    noise: float | None = None,
    model: str | None = None,
    members: int | None = None,
    width: int | None = None,
    depth: int | None = None,
    heads: int = 4,
    overwrite: bool = False,
    progress: bool = True,
    mesh: Mesh | None = None,
) -> Comparison:
    """Learn from a table, as `mtt fit` does, and return the held-out figures of each method.

    It trains a transformer and simpler methods, and blends them as the estimators of `mtt.sklearn`
    do. Give one of `target`, `label`, `target_table`, `control` and `time`. The same call resumes
    an unfinished run, and leaves a finished one as it is. `mtt.load(out)` is the blend, in the
    table's units, or with `time` a `MeasureDynamics`. A setting that is `None` is chosen from the
    table, and printed.

    Args:
        table: A file, a frame or an AnnData, as for `read_table`.
        group: The columns that say which measure a row belongs to. With `time` they name its
            population, and may be left out if there is one.
        points: The columns of the coordinates, as names or as patterns such as "CD*". For an
            AnnData, "X" or the name of a layer or of an entry of `obsm` takes that whole matrix.
        features: Columns of further numbers for each row, such as a charge or a function's value.
            The transformer measures distance in the points alone, and no method moves a feature.
        weight: The column of the weights, if there is one.
        target: Columns with a value for each row: numbers, or one column of classes.
        label: A column with one number or class for each group.
        target_table: A table of the same columns, with a measure for each group.
        given: Columns of numbers or classes, with one value for each group, that the model takes
            as its condition. In a target table they may part a group into several targets.
        control: The value of a `given` column that marks the untreated rows. The run learns to move
            each group's untreated rows to its treated ones.
        descriptors: A table with the first `given` column and any columns of numbers, such as an
            embedding of each drug. The methods take those numbers, so they can predict for a
            treatment that they never saw.
        time: The column of the times, if the table holds snapshots. The run learns how a
            population changes, as `mtt.sklearn.MeasureDynamics` does, and takes the same settings.
        mass: With `time`, a column with each snapshot's total mass, from which growth is learnt.
        mass_from_counts: Whether that mass is the snapshot's number of rows, or their total weight.
        related: A column, such as the donor, whose groups are only ever held out together. If it
            names the treatment, the folds hold out treatments. With `descriptors` it does so by
            default.
        arcsinh: A cofactor, as for `read_table`. Predictions come back in the table's units.
        compensate: Whether to apply each FCS file's own spillover matrix, in `predict_table` and
            `evaluate_table` too.
        out: The run's folder.
        components: How many principal components the methods work on. The default is 50 for 500
            columns or more, and otherwise 0, which means the columns themselves.
        head: For a target table, "reweighting", "pushforward" or "flow".
        loss: "squared" or "absolute" for numbers, and "cross-entropy" for classes. For measures,
            "sinkhorn" or "energy", or on a line the exact "w1" or "w2". A flow takes none.
        steps: The number of updates of each network.
        seed: Decides the split, the initial parameters and the batches.
        holdout: A share of the groups to keep out of all training, for the figures alone.
        folds: The number of folds that decide the blend, by default 5. Each trains a network.
        max_atoms: The most rows of a group in one step. A larger group is subsampled afresh.
        scale: "column" gives each point column its own scale, and "common" keeps distances.
        noise: How much training disturbs the points, in the network's units.
        model: "geometric", or the paper's "plain" transformer.
        members: How many networks to train and average in each fold.
        width: The dimension of the tokens.
        depth: The number of blocks.
        heads: The heads in each block.
        overwrite: Whether to replace a finished, different or damaged run in `out`.
        progress: Whether to print the choices and, in a terminal or a notebook, progress bars.
        mesh: The devices, as for `mtt.fit`. Any number of them can split the batch.

    >>> import numpy as np
    >>> import mtt
    >>> table = {"well": np.arange(40) // 4, "size": np.arange(40), "age": np.arange(40) // 4}
    >>> import polars as pl
    >>> scores = mtt.fit_table(pl.DataFrame(table), group="well", points="size", label="age",
    ...                        out="runs/ages", folds=2, steps=5, width=4, depth=1, progress=False)
    >>> scores.shares["ridge regression"], round(scores.figures["blend"]["RMSE"], 2)
    (1.0, 0.0)
    """
    columns = Columns.of(group, points, weight, features)
    question = question_of(
        columns,
        target,
        label,
        target_table,
        given,
        related,
        arcsinh,
        compensate,
        control,
        descriptors is not None,
        Timing.of(time, mass, mass_from_counts),
    )
    settings = Settings(
        head=head,
        loss=loss,
        steps=steps,
        seed=seed,
        max_atoms=max_atoms,
        width=width,
        depth=depth,
        heads=heads,
        folds=folds,
        model=model,
        scale=scale,
        noise=noise,
        members=members,
        components=components,
    )
    request = Request(settings, holdout)
    request.checked(question, dim=None)  # as far as it can be before a large table is read
    Layout.of(mesh)  # which refuses a bad mesh before anything is written
    folder = Folder(out)
    check_sharable(folder.path.absolute())
    processes.on_each(folder.check_is_ours)

    def say(text: str) -> None:
        if progress and processes.leads():
            print(text, flush=True)

    sources = [file for one in (table, target_table, descriptors) for file in source_files(one)]
    if question.timing is None:
        notes: list[str] = []
        classify = None if loss is None else loss == "cross-entropy"
        data = processes.on_each(
            lambda: read_data(question, table, target_table, classify, notes, False, descriptors)
        )
        request = request.for_columns(data.question)
        run, setup = planned(data, request, notes, _checksums(sources))
        work = functools.partial(carry_out, data=data, setup=setup)
    else:
        data, snapshots = None, processes.on_each(lambda: read_courses(question, table))
        request = request.for_columns(snapshots.question)
        run, setup = planned_in_time(snapshots, request, _checksums(sources))
        work = functools.partial(carry_out_in_time, setup=setup)
    processes.agree(request.as_json() | {"table": run.data, "overwrite": bool(overwrite)})

    def resumably(run: Run) -> Comparison:
        say("\n".join(run.notes))
        try:
            return work(run, folder=folder, workspace=Workspace(mesh, progress))
        except KeyboardInterrupt as interruption:
            message = f"{interruption} The same command resumes the run."
            raise KeyboardInterrupt(message.strip()) from None

    with held(folder.path):
        earlier = _earlier_run(folder, run, data, overwrite)
        if earlier is None:
            processes.on_leader(lambda: folder.start(run))
        elif processes.on_leader(lambda: folder.finished):
            say(f"{folder.path} already holds this run, finished. Nothing changed.\n")
            return folder.results()
        else:
            say(f"Resuming the run in {folder.path}.")
        try:
            scores = resumably(earlier or run)
        except ForeignCheckpoint as error:
            if not overwrite:
                raise ValueError(
                    f"{error.folder} does not continue this run. Nothing changed. Choose "
                    f"another folder, or {_OVERWRITE}"
                ) from None
            say("Its checkpoint does not continue this run, so it starts again.")
            processes.on_leader(lambda: folder.start(run))
            scores = resumably(run)
    say(f"Saved to {folder.path}. The report is {folder.report}.\n")
    return scores


def _checksums(files: list[Path]) -> list[str]:
    return [checksum for checksum in map(fingerprint, files) if checksum]


def _earlier_run(folder: Folder, run: Run, data: Data | None, overwrite: bool) -> Run | None:
    """The same run, if the folder holds it and it is to be kept. Any other must be overwritten."""
    damage = processes.on_leader(folder.damage)
    if damage and overwrite:
        return None
    if damage:
        raise ValueError(f"{damage} Nothing changed. Choose another folder, or {_OVERWRITE}")
    earlier = processes.on_each(lambda: folder.read() if folder.started else None)
    finished = processes.on_leader(lambda: folder.finished)
    if earlier is None:
        return None
    if earlier.recipe is not None and data is not None:
        has_checkpoint = processes.on_leader(lambda: MODEL.is_in(folder.checkpoint))
        checks_data = has_checkpoint and not finished and earlier.format_version > 1
        parts = [*earlier.split.values(), *earlier.folds]
        if may_be_its_data(data.dense(), earlier.data, parts, checks_data):
            earlier = earlier._replace(data=run.data)
    difference = earlier.difference_from(run)
    if difference is None:
        return None if overwrite and finished else earlier
    if overwrite:
        return None
    raise ValueError(
        f"{folder.path} holds {'a finished' if finished else 'an unfinished'} run "
        f"with {difference}. Nothing changed. Choose another folder, or " + _OVERWRITE
    )
