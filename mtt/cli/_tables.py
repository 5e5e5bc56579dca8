"""`mtt fit`, `mtt predict` and `mtt evaluate`."""

from pathlib import Path
from typing import Literal

from mtt._util import processes
from mtt.distributed import all_devices, initialize

Loss = Literal["squared", "absolute", "cross-entropy", "w1", "w2", "sinkhorn", "energy"]


def fit(
    table: Path,
    /,
    points: list[str],
    out: Path,
    group: tuple[str, ...] = (),
    features: tuple[str, ...] = (),
    weight: str | None = None,
    target: tuple[str, ...] = (),
    label: str | None = None,
    target_table: Path | None = None,
    given: tuple[str, ...] = (),
    control: str = "",
    descriptors: Path | None = None,
    time: str | None = None,
    mass: str | None = None,
    mass_from_counts: bool = False,
    related: str | None = None,
    arcsinh: float | None = None,
    compensate: bool = False,
    components: int | None = None,
    head: Literal["reweighting", "pushforward", "flow"] | None = None,
    loss: Loss | None = None,
    steps: int | None = None,
    seed: int = 0,
    holdout: float | None = None,
    folds: int | None = None,
    max_atoms: int | None = None,
    scale: Literal["column", "common"] | None = None,
    noise: float | None = None,
    model: Literal["geometric", "plain"] | None = None,
    members: int | None = None,
    width: int | None = None,
    depth: int | None = None,
    heads: int = 4,
    overwrite: bool = False,
    quiet: bool = False,
    distributed: bool = False,
) -> int:
    """Train on a table that has a row for each atom. The same command resumes a broken run.

    A setting that is left out is chosen from the table, and printed.

    Args:
        table: A text, .xlsx, Parquet, .npz, .h5ad, .zarr or FCS file, or a folder of FCS files.
        points: The columns of the coordinates, or patterns such as 'CD*'. For AnnData, X or the
            name of a layer or of an entry of obsm takes that whole matrix.
        out: The run's folder.
        group: The columns that say which measure a row belongs to. With --time they name its
            population, and may be left out if there is one.
        features: Columns of further numbers for each row, such as a charge. Distance is measured
            in the points alone, and a predicted measure keeps its features.
        weight: The column of the weights. By default a group's rows weigh the same.
        target: Predict these columns, for each row. Give this, --label, --target-table,
            --control or --time.
        label: Predict this column's number or class, for each group.
        target_table: Predict this table's measure, for each group.
        given: Columns of numbers or classes that the model takes, such as a treatment. They may
            stand in --target-table alone.
        control: The value of a --given column that marks the untreated rows. Predict each group's
            treated rows from those.
        descriptors: A table of numbers for each value of the first --given column, such as an
            embedding of each drug. The run can then predict for new ones.
        time: The column of the times, if the table holds snapshots. Learn how a population moves,
            spreads and grows between them.
        mass: With --time, a column with each snapshot's total mass, from which growth is learnt.
        mass_from_counts: Take that mass to be the snapshot's number of rows, or their total weight.
        related: A column, such as the donor, whose groups are only ever held out together. Name
            the treatment to hold out treatments, as --descriptors does by default.
        arcsinh: Take each point x as arcsinh(x / this), such as 5 for mass cytometry.
        compensate: Apply each FCS file's own spillover matrix, in predict and evaluate too.
        components: How many principal components to work on: by default 50 for 500 columns or
            more, and otherwise 0, which means the columns themselves.
        head: For --target-table. By default reweighting if the tables share their points, and
            otherwise flow, or on a line pushforward.
        loss: By default squared, cross-entropy, w1 or sinkhorn, as suits the target.
        steps: The number of updates of each network.
        seed: Decides the split, the initial parameters and the batches.
        holdout: A share of the groups to keep out of all training, for the figures alone.
        folds: The number of folds that decide the blend, by default 5. Each trains a network.
        max_atoms: The most rows of a group in one step.
        scale: A scale for each point column, or a common one, which keeps distances.
        noise: How much training disturbs the points.
        model: The geometric transformer, or the paper's plain one.
        members: How many networks to train and average in each fold.
        width: The dimension of the tokens.
        depth: The number of blocks.
        heads: The attention heads in each block.
        overwrite: Replace a finished, different or damaged run in --out.
        quiet: Print only warnings and errors. The figures are in the report.
        distributed: Share the work between all the processes of a cluster that run this command.
    """
    arguments = dict(locals())
    del arguments["quiet"]
    arguments["control"] = control or None  # the parser would take the word None for no control
    if arguments.pop("distributed"):
        initialize()
    from mtt.runs import fit_table  # the commands that read no table must run without polars

    scores = fit_table(**arguments, progress=not quiet, mesh=all_devices())
    if processes.leads() and not quiet:
        print(scores)
    return 0


def predict(
    run: Path,
    table: Path,
    /,
    out: Path,
    at: tuple[float, ...] = (),
    given: tuple[str, ...] = (),
    descriptors: Path | None = None,
    keep: tuple[str, ...] = (),
    keep_all: bool = False,
    influence: bool = False,
    method: str | None = None,
    quiet: bool = False,
) -> int:
    """Write a run's predictions for a table.

    Args:
        run: The folder that mtt fit wrote.
        table: A table with the run's group, point and weight columns.
        out: A .csv, .tsv, .parquet, .npz or .h5ad file.
        at: The times to predict, for a run with --time. Each population starts from its earliest
            rows in the table.
        given: Conditions, as COLUMN=VALUE. Repeat a column for more values, or name it alone for
            all its classes. By default they come from the table, or else all classes are used.
        descriptors: A table like that of mtt fit, with further treatments to predict for.
        keep: Copy these unused columns too, and write a row for each of the table's, in its order.
        keep_all: The same for all the unused columns.
        influence: For a label, write each row with its influence on its group's prediction.
        method: A row of the run's figures, such as transformer, to use in place of the blend.
        quiet: Print only warnings and errors.
    """
    from mtt.runs import predict_table

    frame = predict_table(
        run,
        table,
        out=out,
        at=at or None,
        given=_by_column(given),
        descriptors=descriptors,
        keep=keep_all or keep,
        influence=influence,
        method=method,
        mesh=all_devices(),
    )
    if not quiet:
        print(f"Wrote {len(frame):,} rows to {out}.")
    return 0


def _by_column(words: tuple[str, ...]) -> dict[str, list[str] | None]:
    values: dict[str, list[str]] = {}
    for word in words:
        column, equals, value = word.partition("=")
        values.setdefault(column, []).extend([value] if equals else [])
    return {column: own or None for column, own in values.items()}


def evaluate(
    run: Path, table: Path, /, target_table: Path | None = None, descriptors: Path | None = None
) -> int:
    """Print the figures of a run's blend on a table, and those of each of its methods.

    Args:
        run: The folder that mtt fit wrote.
        table: A table with the run's columns, its target or label included.
        target_table: The true measures, if the run predicts measures and has no --control.
        descriptors: A table like that of mtt fit, with further treatments.
    """
    from mtt.runs import evaluate_table

    tables = {"target_table": target_table, "descriptors": descriptors}
    print(evaluate_table(run, table, **tables, mesh=all_devices()))
    return 0
