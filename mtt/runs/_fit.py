"""`fit_table`: trains on a table, in a folder from which it can resume."""

import numbers
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from mtt._util.checks import check_counts, describe
from mtt._util.files import fingerprint
from mtt.distributed import _processes as processes
from mtt.distributed._layout import Layout, without_set_mesh
from mtt.runs._baselines import baselines, fit_baselines
from mtt.runs._batches import source, validator
from mtt.runs._comparison import MODEL, Comparison, compare
from mtt.runs._data import Data, read_data
from mtt.runs._folder import Folder, Run
from mtt.runs._html import report
from mtt.runs._model import in_users_units, network, network_in, with_head
from mtt.runs._plan import LOSSES, Request, check_choices
from mtt.runs._predict import predictions
from mtt.runs._setup import MOST_VALIDATED, part, planned, question_of
from mtt.saving._architecture import describe_model, named_arrays
from mtt.saving._arrays import check_sharable
from mtt.saving._model import commit, sweep
from mtt.tables._groups import Columns
from mtt.tables._names import Names
from mtt.training._loop import INTERRUPTED, train
from mtt.training._resume import Checkpoints, Progress
from mtt.training._step import Trainer, optimizer_of


@without_set_mesh
def fit_table(
    table: Any,
    *,
    group: Names,
    points: Names,
    weight: str | None = None,
    target: Names | None = None,
    label: str | None = None,
    target_table: Any = None,
    out: str | os.PathLike[str],
    head: str | None = None,
    loss: str | None = None,
    steps: int = 4000,
    seed: int = 0,
    holdout: float = 0.1,
    max_atoms: int = 256,
    width: int = 64,
    depth: int = 3,
    heads: int = 4,
    overwrite: bool = False,
    progress: bool = True,
    mesh: Mesh | None = None,
) -> Comparison:
    """Train a transformer on a table, as `mtt fit` does, and return its held-out figures.

    Give one of `target`, `label` and `target_table`. The same call resumes an unfinished run, and
    leaves a finished one as it is. `mtt.load(out)` is the model, in the table's units.

    Args:
        table: A file or a frame, as for `read_table`.
        group: The columns that say which measure a row belongs to.
        points: The columns of the coordinates.
        weight: The column of the weights, if there is one.
        target: Columns with a value for each row: numbers, or one column of classes.
        label: A column with one number or class for each group.
        target_table: A table of the same columns, with a measure for each group.
        out: The run's folder.
        head: For a target table, "reweighting" or "pushforward".
        loss: "squared" or "absolute" for numbers, and "cross-entropy" for classes. For measures,
            "sinkhorn", or on a line the exact "w1" or "w2".
        steps: The number of updates.
        seed: Decides the split, the initial parameters and the batches.
        holdout: The share of the groups to test on. As many again choose the best checkpoint.
        max_atoms: The most rows of a group in one step. A larger group is subsampled afresh.
        width: The dimension of the tokens.
        depth: The number of blocks.
        heads: The heads in each block.
        overwrite: Whether to replace a finished run, or a different one, in `out`.
        progress: Whether to print the choices and show a progress bar.
        mesh: The devices, as for `mtt.fit`. Any number of them can split the batch.
    """
    question = question_of(Columns.of(group, points, weight), target, label, target_table)
    check_choices(question, head, loss)
    check_counts(steps=steps, max_atoms=max_atoms, width=width, depth=depth, heads=heads)
    check_counts(least=0, seed=seed)
    if seed >= 2**32 or not (isinstance(holdout, numbers.Real) and 0 <= holdout < 1):
        raise ValueError(
            f"holdout must lie in [0, 1), and seed below 2³², got {describe(holdout)} and {seed}."
        )
    sizes = map(int, (max_atoms, width, depth, heads))
    request = Request(head, loss, int(steps), int(seed), float(holdout), *sizes)
    folder, layout = Folder(out), Layout.of(mesh)
    notes: list[str] = []
    say = (lambda text: print(text, flush=True)) if progress and processes.leads() else str
    check_sharable(folder.path.absolute())
    processes.on_each(folder.check_is_ours)

    classify = None if loss is None else loss == "cross-entropy"
    data = processes.on_each(lambda: read_data(question, table, target_table, classify, notes))
    run = planned(data, request, notes, [x for x in map(fingerprint, (table, target_table)) if x])
    processes.agree(request._asdict() | {"table": run.data, "overwrite": bool(overwrite)})
    with processes.locked(folder.path):
        earlier = processes.on_each(lambda: folder.read() if folder.started else None)
        finished = processes.on_leader(lambda: folder.finished)
        if earlier and earlier[:3] == run[:3] and not (overwrite and finished):
            run = earlier
            if finished:
                say(f"{folder.path} already holds this run, finished. Nothing changed.\n")
                return folder.results()
            say(f"Resuming the run in {folder.path}.")
        elif earlier is None or overwrite:
            processes.on_leader(lambda: folder.start(run))
        else:
            raise ValueError(
                f"{folder.path} holds {'a finished' if finished else 'an unfinished'} run "
                f"with {_difference(earlier, run)}. Nothing changed. Choose another folder, or "
                "replace that run with --overwrite (in Python, overwrite=True)."
            )
        say("\n".join(run.notes))
        return _carry_out(run, data, folder, layout, progress, say)


def _difference(earlier: Run, run: Run) -> str:
    pairs = zip(Request._fields, earlier.request, run.request, strict=True)
    changed = [f"{name}={old}, not {new}" for name, old, new in pairs if old != new]
    if earlier.question[:3] != run.question[:3]:
        return "other columns"
    return changed[0] if changed else "other data"


def _carry_out(
    run: Run, data: Data, folder: Folder, layout: Layout, show: bool, say: Callable[[str], Any]
) -> Comparison:
    question, request, plan = run.question, run.request, run.plan
    parts = {name: part(data, keys) for name, keys in run.split.items() if keys}
    trainer = Trainer(
        with_head(question, plan, network(question, request, plan)),
        source(parts["train"], plan, request.seed),
        optimizer_of(None, None, request.steps),
        LOSSES[plan.loss],
        jax.random.key(request.seed),
        layout,
    )
    validate = validator(parts["validation"], plan, layout) if "validation" in parts else None
    store = Checkpoints(folder.checkpoint.absolute(), {"data set": run.data})

    def log(progress: Progress) -> None:
        processes.on_leader(lambda: folder.write_metrics(progress))

    end, stopped = train(trainer, request.steps, show, store, validate, log)
    if stopped == INTERRUPTED:
        raise KeyboardInterrupt(f"After {end.step} steps. The same command resumes the run.")
    if stopped and not end.best:
        raise ValueError(f"Training failed: {stopped}")
    log(end)

    notes = [f"Training stopped early: {stopped}"] if stopped else []
    if end.best:
        step = min(reversed(end.scores), key=lambda pair: np.nan_to_num(pair[1], nan=np.inf))[0]
        notes.append(f"The model is the best checkpoint, from step {step:,}.")
    model = in_users_units(question, plan, trainer.model(end.best or end.state))
    processes.on_leader(lambda: sweep(folder.path))
    commit(folder.path.absolute(), describe_model(model), named_arrays(model))

    fitted = fit_baselines(parts["train"], plan)
    shown = parts.get("test") or part(data, run.split["train"][:MOST_VALIDATED])
    predicted = predictions(network_in(model), question, plan, shown.inputs, layout)
    if "test" in parts:
        rivals = baselines(fitted, question, plan, shown.inputs)
        scores = compare(shown, plan, {MODEL: predicted} | rivals, notes)
    else:
        scores = Comparison({}, 0, [], [*notes, "No group was held out, so there are no figures."])
    processes.on_leader(
        lambda: folder.finish(fitted, report(run, end, scores, shown, predicted), scores)
    )
    say(f"Saved to {folder.path}. The report is {folder.report}.\n")
    return scores
