"""Claim: a table's time and memory grow linearly with its rows and its columns.

Each table has two group columns, two coordinates and a weight, in groups of 1,000 shuffled rows.
"""

import gzip
import itertools
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import tyro
from gauges import footprint
from racing import row

import mtt


@dataclass(frozen=True)
class Config:
    """Time `read_table` on CSV and Parquet files."""

    sizes: tuple[int, ...] = (10**6, 10**7)
    columns: tuple[int, ...] = (1_000, 10_000)
    repeats: int = 3


def table(rows: int) -> pl.DataFrame:
    """Random rows."""
    rng = np.random.default_rng(0)
    groups = pl.Series(rng.integers(max(rows // 1000, 1), size=rows))
    keys = {"site": "site " + (groups // 10).cast(pl.String), "year": 2000 + groups % 10}
    return pl.DataFrame(keys | {name: rng.uniform(0, 100, rows).round(4) for name in "xyw"})


def reader(path: Path) -> Callable[[], int]:
    """The call to measure."""
    _warm_up()
    return lambda: len(mtt.read_table(path, group=["site", "year"], points=["x", "y"], weight="w"))


def wide_reader(path: Path, columns: int) -> Callable[[], int]:
    """The call to measure, on all the columns."""
    _warm_up()
    return lambda: len(mtt.read_table(path, points=[f"x{i}" for i in range(columns)]))


def _warm_up() -> None:
    """The first call imports the reader, which would flatter the larger table."""
    mtt.read_table(pl.DataFrame({"g": [1], "x": [1]}), group="g", points="x")


WRITERS: dict[str, Callable[[pl.DataFrame, Path], object]] = {
    "Parquet": lambda frame, path: frame.write_parquet(path),
    "CSV": lambda frame, path: frame.write_csv(path),
    "CSV, text in quotes": lambda frame, path: frame.write_csv(path, quote_style="non_numeric"),
    "CSV, decimal commas": lambda frame, path: frame.write_csv(
        path, separator=";", decimal_comma=True
    ),
    "CSV, gzip": lambda frame, path: path.write_bytes(gzip.compress(frame.write_csv().encode(), 1)),
}


def by_rows(config: Config, folder: Path) -> None:
    """Print the time of each kind of file, beside Parquet's and beside that of its first size."""
    paths = {}
    for number, (name, rows) in enumerate(itertools.product(WRITERS, config.sizes)):
        paths[name, rows] = folder / str(number)
        WRITERS[name](table(rows), paths[name, rows])
    # The files take turns, so that a drift in the machine's speed reaches them all.
    rounds = [
        {key: footprint(reader, path) for key, path in paths.items()} for _ in range(config.repeats)
    ]
    times = {key: statistics.median(calls[key].seconds for calls in rounds) for key in paths}
    row("File", "Rows", "Seconds", "/ Parquet", "/ fewest rows", "Peak MB", heading=True)
    for (name, rows), seconds in times.items():
        ratios = seconds / times["Parquet", rows], seconds / times[name, config.sizes[0]]
        peak = max(calls[name, rows].megabytes for calls in rounds)
        row(name, f"{rows:,}", f"{seconds:.2f}", *(f"{x:.1f}" for x in ratios), f"{peak:.0f}")


def by_columns(config: Config, path: Path) -> None:
    """Print the times of tables with two rows."""
    row("File", "Columns", "Seconds", heading=True)
    for name in ("Parquet", "CSV"):
        for columns in config.columns:
            WRITERS[name](pl.DataFrame({f"x{i}": [0.5, 1] for i in range(columns)}), path)
            calls = (footprint(wide_reader, path, columns) for _ in range(config.repeats))
            seconds = statistics.median(call.seconds for call in calls)
            row(name, f"{columns:,}", f"{seconds:.2f}")


def main(config: Config) -> None:
    """Print the tables."""
    with tempfile.TemporaryDirectory() as folder:
        by_rows(config, Path(folder))
        by_columns(config, Path(folder, "table"))


if __name__ == "__main__":
    main(tyro.cli(Config))
