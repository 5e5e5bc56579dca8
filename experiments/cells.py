"""Claim: with its defaults, `mtt fit` predicts how a new cell type responds to a stimulus.

`--data` names a folder with cells_control.parquet, cells_stimulated.parquet and kang.h5ad, which
docs/results.md describes.
"""

import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import genes
import polars as pl
import tyro

import mtt

TEST_TYPES = ["cd8+", "igm-"]


@dataclass(frozen=True)
class Config:
    """Predict stimulated cells from unstimulated ones."""

    data: Path
    """The folder of the tables."""
    parts: tuple[Literal["test", "each", "genes", "rivals"], ...] = (
        "test",
        "each",
        "genes",
        "rivals",
    )
    """For the markers, hold out the two test types, and each type in turn. For the genes, hold out
    each type in turn, and do the same with CellOT and scGen."""
    steps: int | None = None
    seed: int = 0


def main(config: Config) -> None:
    """Print a comparison for each part."""
    try:
        if {"test", "each"} & {*config.parts}:
            compare_on_markers(config)
        if {"genes", "rivals"} & {*config.parts}:
            path, with_rivals = config.data / "kang.h5ad", "rivals" in config.parts
            genes.compare(path, with_rivals, config.steps, config.seed)
    except FileNotFoundError as error:
        sys.exit(f"cells: {error}")


def compare_on_markers(config: Config) -> None:
    """Print the figures for the mass cytometry."""
    control = pl.read_parquet(config.data / "cells_control.parquet")
    stimulated = pl.read_parquet(config.data / "cells_stimulated.parquet")

    def fit(types: pl.Expr, out: Path, folds: int | None = None) -> mtt.Comparison:
        return mtt.fit_table(
            control.filter(types),
            group="celltype",
            points=stimulated.drop("celltype", "stimulus").columns,
            target_table=stimulated.filter(types),
            given="stimulus",
            out=out,
            folds=folds,
            steps=config.steps,
            seed=config.seed,
            progress=False,
        )

    is_test = pl.col("celltype").is_in(TEST_TYPES)
    with tempfile.TemporaryDirectory() as scratch:
        if "test" in config.parts:
            start, run = time.perf_counter(), Path(scratch, "test")
            print(f"The run's own folds\n{fit(~is_test, run)}")
            mtt.predict_table(run, control.filter(is_test))
            print(f"\nTo fit and to predict took {time.perf_counter() - start:.0f} s.")
            truth = stimulated.filter(is_test)
            scores = mtt.evaluate_table(run, control.filter(is_test), target_table=truth)
            print(f"\nThe test types, {' and '.join(TEST_TYPES)}\n{scores}\n", flush=True)
        if "each" in config.parts:
            folds = control["celltype"].n_unique()
            print(f"Each type in turn\n{fit(pl.lit(True), Path(scratch, 'each'), folds)}")


if __name__ == "__main__":
    main(tyro.cli(Config))
