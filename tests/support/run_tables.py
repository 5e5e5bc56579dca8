"""Small tables for the tests of runs. Their units are far from the network's."""

from pathlib import Path

import numpy as np
import polars as pl

SAVED_RUN = Path(__file__).parents[1] / "runs" / "saved" / "format-1"
SAVED_FLOW = SAVED_RUN.with_name("format-2")
SMALL = {"width": 8, "depth": 1, "heads": 2, "folds": 2, "progress": False}
# Those of the saved runs. A new run adds FOLDS, to train fewer networks.
FLAGS = ["--width", "8", "--depth", "1", "--heads", "2", "--holdout", "0.1"]
FOLDS = ["--folds", "2"]


def clouds(count=40, seed=0):
    """Groups in shuffled rows. `centred` needs the context, and `side` and `mean` are labels."""
    rng = np.random.default_rng(seed)
    owners = rng.permutation(np.repeat(np.arange(count), rng.integers(4, 9, count)))
    centres = rng.choice([-1, 1], count) * rng.uniform(0.5, 2, count)
    x = 5000 + 100 * (centres[owners] + 0.3 * rng.normal(size=len(owners)))
    frame = pl.DataFrame({"site": [f"{i:03}" for i in owners], "x": x, "w": 1 + rng.random(len(x))})
    mean = ((pl.col("x") * pl.col("w")).sum() / pl.col("w").sum()).over("site")
    side = pl.when(mean > 5000).then(pl.lit("=<b>$high$")).otherwise(pl.lit("low 字"))
    return frame.with_columns(mean=mean, centred=pl.col("x") - mean, side=side)


def histograms(count=30):
    """Weights on five ages, and the same after a tilt, which every CPU rounds alike."""
    weights, ages = np.random.default_rng(0).random(5 * count), np.tile([0, 10, 20, 30, 40], count)
    before = pl.DataFrame({"land": np.repeat(np.arange(count), 5), "age": ages, "people": weights})
    return before, before.with_columns(people=weights * (1 + ages / 16)).reverse()


def treated(count=7, size=60):
    """Cells of some types, and other cells of each type after a drug that shifts or widens them."""
    rng = np.random.default_rng(0)
    control, after = [], []

    def cells(centre, deviation, **names):
        a, b = (100 + 10 * (centre + deviation * rng.normal(size=(size, 2)))).T
        return pl.DataFrame({**names, "a": a, "b": b})

    for i, centre in enumerate(np.linspace([-1, 1], [1, -1], count)):
        control.append(cells(centre, 1, kind=f"t{i}"))
        after.append(cells(centre + np.array([4, 0]), 1, kind=f"t{i}", drug="<i>shift"))
        after.append(cells(centre, 2, kind=f"t{i}", drug="=widen"))
    return pl.concat(control), pl.concat(after)
