"""`fit_table`: trains on a table, in a folder from which it can resume."""

import numbers
import os
import warnings

from jax.sharding import Mesh

from mtt._util.checks import check_counts, describe
from mtt._util.files import fingerprint
from mtt.distributed import _processes as processes
from mtt.distributed._layout import Layout, without_set_mesh
from mtt.maps import Model
from mtt.runs._baselines import baselines, fit_baselines
from mtt.runs._comparison import MODEL, Comparison, compare
from mtt.runs._data import Data, Table, read_data
from mtt.runs._folder import Folder, Run, validation_losses
from mtt.runs._html import report
from mtt.runs._model import in_users_units, network, network_in, with_head
from mtt.runs._plan import LOSSES, Request, check_choices
from mtt.runs._predict import predictions
from mtt.runs._setup import MOST_VALIDATED, part, planned, question_of
from mtt.runs._tasks import for_the_network
from mtt.saving._arrays import check_sharable
from mtt.saving._folder import held
from mtt.tables._groups import Columns
from mtt.tables._names import Names
from mtt.training import FitResult, fit
from mtt.training._history import History
from mtt.training._loop import checkpoint_period
from mtt.training._resume import ForeignCheckpoint

_OVERWRITE = "replace that run with --overwrite (in Python, overwrite=True)."


@without_set_mesh
def fit_table(
    table: Table,
    *,
    group: Names,
    points: Names,
    weight: str | None = None,
    target: Names | None = None,
    label: str | None = None,
    target_table: Table | None = None,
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
        overwrite: Whether to replace a finished, different or damaged run in `out`.
        progress: Whether to print the choices and show a progress bar.
        mesh: The devices, as for `mtt.fit`. Any number of them can split the batch.

    >>> table = {"well": np.arange(40) // 4, "size": np.arange(40), "age": np.arange(40) // 4}
    >>> import polars as pl
    >>> scores = mtt.fit_table(pl.DataFrame(table), group="well", points="size", label="age",
    ...                        out="runs/ages", steps=5, width=4, depth=1, progress=False)
    >>> list(scores.figures)
    ['transformer', 'ridge regression', 'mean target']
    """
    question = question_of(Columns.of(group, points, weight), target, label, target_table)
    check_choices(question, head, loss)
    check_counts(steps=steps, max_atoms=max_atoms, width=width, depth=depth, heads=heads)
    check_counts(least=0, seed=seed)
    if seed >= 2**32 or not (isinstance(holdout, numbers.Real) and 0 <= holdout < 1):
        raise ValueError(
            f"holdout must lie in [0, 1), and seed below 2³², got {describe(holdout)} and {seed}."
        )
    request = Request(
        head=head,
        loss=loss,
        steps=int(steps),
        seed=int(seed),
        holdout=float(holdout),
        max_atoms=int(max_atoms),
        width=int(width),
        depth=int(depth),
        heads=int(heads),
    )
    layout = Layout.of(mesh)
    folder = Folder(out)
    check_sharable(folder.path.absolute())
    processes.on_each(folder.check_is_ours)

    def say(text: str) -> None:
        if progress and processes.leads():
            print(text, flush=True)

    notes: list[str] = []
    classify = None if loss is None else loss == "cross-entropy"
    data = processes.on_each(lambda: read_data(question, table, target_table, classify, notes))
    files = [checksum for checksum in map(fingerprint, (table, target_table)) if checksum]
    run = planned(data, request, notes, files)
    processes.agree(request._asdict() | {"table": run.data, "overwrite": bool(overwrite)})

    with held(folder.path):
        earlier = _earlier_run(folder, run, overwrite)
        if earlier is None:
            processes.on_leader(lambda: folder.start(run))
        elif processes.on_leader(lambda: folder.finished):
            say(f"{folder.path} already holds this run, finished. Nothing changed.\n")
            return folder.results()
        else:
            say(f"Resuming the run in {folder.path}.")
            run = earlier
        say("\n".join(run.notes))
        parts = {name: part(data, keys) for name, keys in run.split.items() if keys}
        try:
            result = _train(run, parts, folder, mesh, progress)
        except ForeignCheckpoint:
            if not overwrite:
                raise ValueError(
                    f"{folder.checkpoint} does not continue this run. Nothing changed. Choose "
                    f"another folder, or {_OVERWRITE}"
                ) from None
            say("Its checkpoint does not continue this run, so it starts again.")
            processes.on_leader(lambda: folder.start(run))
            result = _train(run, parts, folder, mesh, progress)
        scores = _finish(run, parts, result, folder, layout)
    say(f"Saved to {folder.path}. The report is {folder.report}.\n")
    return scores


def _earlier_run(folder: Folder, run: Run, overwrite: bool) -> Run | None:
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
    if (earlier.question, earlier.request, earlier.data) == (run.question, run.request, run.data):
        return None if overwrite and finished else earlier
    if overwrite:
        return None
    raise ValueError(
        f"{folder.path} holds {'a finished' if finished else 'an unfinished'} run "
        f"with {_difference(earlier, run)}. Nothing changed. Choose another folder, or "
        + _OVERWRITE
    )


def _difference(earlier: Run, run: Run) -> str:
    pairs = zip(Request._fields, earlier.request, run.request, strict=True)
    changed = [f"{name}={old}, not {new}" for name, old, new in pairs if old != new]
    if earlier.question[:3] != run.question[:3]:
        return "other columns"
    return changed[0] if changed else "other data"


def _train(
    run: Run, parts: dict[str, Data], folder: Folder, mesh: Mesh | None, show: bool
) -> FitResult[Model]:
    question, request, plan = run.question, run.request, run.plan
    validation = None
    if "validation" in parts:
        validation = for_the_network(parts["validation"], plan, request.max_atoms)

    def log(history: History) -> None:
        processes.on_leader(lambda: folder.write_metrics(history))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Training stopped early")  # it is told below
        result = fit(
            with_head(question, plan, network(question, request, plan)),
            for_the_network(parts["train"], plan, request.max_atoms),
            request.steps,
            batch_size=plan.batch_size,
            loss=LOSSES[plan.loss],
            validation=validation,
            every=checkpoint_period(request.steps),
            callback=lambda progress: log(progress.history),
            seed=request.seed,
            progress=show,
            checkpoints=folder.checkpoint,
            mesh=mesh,
            pad_batch=True,
        )
    if result.interrupted:
        steps = len(result.history["loss"])
        raise KeyboardInterrupt(f"After {steps} steps. The same command resumes the run.")
    if result.stopped and not validation_losses(result.history):
        raise ValueError(f"Training failed: {_cause(result.stopped)}")
    log(result.history)
    return result


def _cause(stopped: str) -> str:
    """Without what `fit` says of the last model, as a run keeps the best."""
    return stopped.removeprefix("Training stopped early: ").partition(" The model after")[0]


def _finish(
    run: Run, parts: dict[str, Data], result: FitResult[Model], folder: Folder, layout: Layout
) -> Comparison:
    """Save the best model, score it beside the baselines, and write the report."""
    question, plan = run.question, run.plan
    notes = []
    if result.stopped:
        notes.append(f"Training stopped early: {_cause(result.stopped)}")
    losses = validation_losses(result.history)
    if losses:
        step = min(reversed(losses), key=losses.__getitem__)
        notes.append(f"The model is the best checkpoint, from step {step:,}.")
    model = in_users_units(question, plan, result.best)
    folder.write_model(model)

    train = parts["train"]
    fitted = fit_baselines(train, plan)
    shown = parts.get("test") or part(train, run.split["train"][:MOST_VALIDATED])
    predicted = predictions(network_in(model), question, plan, shown.inputs, layout)
    if "test" in parts:
        rivals = baselines(fitted, question, plan, shown.inputs)
        scores = compare(shown, plan, {MODEL: predicted} | rivals, notes)
    else:
        scores = Comparison({}, 0, [], [*notes, "No group was held out, so there are no figures."])

    def write() -> None:
        folder.finish(fitted, report(run, result.history, scores, shown, predicted), scores)

    processes.on_leader(write)
    return scores
