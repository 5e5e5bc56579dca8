"""Claim: the time and the memory that a table takes grow linearly with its rows.

Each table has two group columns, two coordinates and a weight, in groups of 1,000 shuffled rows.
"""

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


def table(rows: int) -> pl.DataFrame:
    """Random rows."""
    rng = np.random.default_rng(0)
    groups = pl.Series(rng.integers(max(rows // 1000, 1), size=rows))
    keys = {"site": "site " + (groups // 10).cast(pl.String), "year": 2000 + groups % 10}
    return pl.DataFrame(keys | {name: rng.uniform(0, 100, rows).round(4) for name in "xyw"})


def reader(path: Path) -> Callable[[], int]:
    """The call to measure."""
    return lambda: len(mtt.read_table(path, group=["site", "year"], points=["x", "y"], weight="w"))


def main(config: Config) -> None:
    """Print the table."""
    writers = {
        "CSV": lambda frame, path: frame.write_csv(path),
        "CSV with decimal commas": lambda frame, path: frame.write_csv(
            path, separator=";", decimal_comma=True
        ),
        "Parquet": lambda frame, path: frame.write_parquet(path),
    }
    row("File", "Rows", "File MB", "Seconds", "Peak MB", heading=True)
    for name, write in writers.items():
        for rows in config.sizes:
            with tempfile.TemporaryDirectory() as folder:
                write(table(rows), path := Path(folder, "table"))
                size, (_, seconds, peak) = path.stat().st_size / 1e6, footprint(reader, path)
            row(name, f"{rows:,}", f"{size:.0f}", f"{seconds:.1f}", f"{peak:.0f}")


if __name__ == "__main__":
    main(tyro.cli(Config))
