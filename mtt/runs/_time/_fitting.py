"""Settles a run on snapshots, and carries it out."""

import numpy as np

from mtt._util import listed, processes
from mtt.runs._folder import Folder
from mtt.runs._models import write_dynamics
from mtt.runs._report import report_in_time
from mtt.runs._request import Request
from mtt.runs._run import Run
from mtt.runs._time._reading import TimeTable
from mtt.sklearn import Comparison, DynamicsSetup, MeasureDynamics, Workspace, learn_dynamics
from mtt.tables import column_names
from mtt.training import History


def planned_in_time(
    table: TimeTable, request: Request, files: list[str]
) -> tuple[Run, DynamicsSetup]:
    """Return the run that a request makes of the table. `files` are the table's checksums."""
    setup, names = DynamicsSetup.of(table.courses, request.settings), table.groups.names
    folds = [[names[i] for i in fold.populations] for fold in setup.folds]
    relatives = [] if table.relatives is None else np.unique(table.relatives).tolist()
    words = [*_in_words(table), *setup.doubts, *setup.words]
    split = {"train": names, "test": []}
    return Run(
        table.question, request, table.checksum, split, folds, relatives, words, files
    ), setup


def _in_words(table: TimeTable) -> list[str]:
    question, courses, timing = table.question, table.courses, table.question.timing
    assert timing is not None
    sizes = courses.samples.sizes
    times = np.unique(np.concatenate([course.times for course in courses.each]))
    count = "one population" if len(courses.each) == 1 else f"{len(courses.each):,} populations"
    growth = "none is learnt. For that, give --mass COLUMN or --mass-from-counts"
    if timing.mass is not None:
        growth = f"learnt from the masses in {timing.mass}"
    elif timing.from_counts:
        what = "total weight" if question.columns.weight else "number of rows"
        growth = f"learnt from each snapshot's {what}"
    return [
        f"Data: {sizes.sum():,} rows in {len(sizes):,} snapshots of {count}.",
        f"Points: {column_names.in_brief(question.columns.points)}.",
        f"Times: {timing.column}, at {listed(times.tolist(), 8)}.",
        f"Growth: {growth}.",
    ]


def carry_out_in_time(
    run: Run, setup: DynamicsSetup, folder: Folder, workspace: Workspace
) -> Comparison:
    """Go on from whatever checkpoints the folder holds."""
    history: History = {}

    def log(latest: History) -> None:
        history.update(latest)
        processes.on_leader(lambda: folder.write_metrics(history))

    workspace = workspace._replace(folder=folder.path, log=log, fingerprint=run.data)
    forecaster, scores = learn_dynamics(setup, workspace)
    settings = run.request.settings
    write_dynamics(folder.path, MeasureDynamics.of(settings, forecaster, scores, setup.courses))
    assert run.question.timing is not None
    time = run.question.timing.column
    processes.on_leader(
        lambda: folder.finish(
            report_in_time(run.notes, history, scores, forecaster, setup.courses, time), scores
        )
    )
    return scores
