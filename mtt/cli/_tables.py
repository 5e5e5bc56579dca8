"""`mtt fit`, `mtt predict` and `mtt evaluate`."""

import inspect
from pathlib import Path
from typing import Literal

from mtt.distributed import _processes as processes
from mtt.distributed import initialize
from mtt.distributed._layout import all_devices
from mtt.runs import evaluate_table, fit_table, predict_table

_DEFAULT = {name: p.default for name, p in inspect.signature(fit_table).parameters.items()}


def fit(
    table: Path,
    /,
    group: list[str],
    points: list[str],
    out: Path,
    weight: str | None = None,
    target: tuple[str, ...] = (),
    label: str | None = None,
    target_table: Path | None = None,
    head: Literal["reweighting", "pushforward"] | None = None,
    loss: Literal["squared", "absolute", "cross-entropy", "w1", "w2", "sinkhorn"] | None = None,
    steps: int = _DEFAULT["steps"],
    seed: int = _DEFAULT["seed"],
    holdout: float = _DEFAULT["holdout"],
    max_atoms: int = _DEFAULT["max_atoms"],
    width: int = _DEFAULT["width"],
    depth: int = _DEFAULT["depth"],
    heads: int = _DEFAULT["heads"],
    overwrite: bool = False,
    distributed: bool = False,
) -> int:
    """Train on a table that has a row for each atom. The same command resumes a broken run.

    Args:
        table: A text file, compressed or not, or an .xlsx, Parquet or .npz file.
        group: The columns that say which measure a row belongs to.
        points: The columns of the coordinates.
        out: The run's folder.
        weight: The column of the weights. By default a group's rows weigh the same.
        target: Predict these columns, for each row. Give this, --label or --target-table.
        label: Predict this column's number or class, for each group.
        target_table: Predict this table's measure, for each group.
        head: For --target-table. By default reweighting if the tables share their points.
        loss: By default squared, cross-entropy, w1 or sinkhorn, as suits the target.
        steps: The number of updates.
        seed: Decides the split, the initial parameters and the batches.
        holdout: The share of the groups to test on. As many again choose the best checkpoint.
        max_atoms: The most rows of a group in one step.
        width: The dimension of the tokens.
        depth: The number of blocks.
        heads: The attention heads in each block.
        overwrite: Replace a finished, different or damaged run in --out.
        distributed: Share the work between all the processes of a cluster that run this command.
    """
    arguments = dict(locals())
    if arguments.pop("distributed"):
        initialize()
    scores = fit_table(**arguments, mesh=all_devices())
    if processes.leads():
        print(scores)
    return 0


def predict(
    run: Path, table: Path, /, out: Path, keep: tuple[str, ...] = (), keep_all: bool = False
) -> int:
    """Write a run's predictions for a table.

    Args:
        run: The folder that mtt fit wrote.
        table: A table with the run's group, point and weight columns.
        out: A .csv, .tsv, .parquet or .npz file.
        keep: Copy these unused columns too, and write a row for each of the table's, in its order.
        keep_all: The same for all the unused columns.
    """
    frame = predict_table(run, table, out=out, keep=keep_all or keep, mesh=all_devices())
    print(f"Wrote {len(frame):,} rows to {out}.")
    return 0


def evaluate(run: Path, table: Path, /, target_table: Path | None = None) -> int:
    """Print a run's figures on a table, beside those of its baselines.

    Args:
        run: The folder that mtt fit wrote.
        table: A table with the run's columns, its target or label included.
        target_table: The true measures, if the run predicts measures.
    """
    print(evaluate_table(run, table, target_table=target_table, mesh=all_devices()))
    return 0
