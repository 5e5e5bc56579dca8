"""Claim: with no training, `mtt.density` predicts real columns better than classical estimators.

Each trial takes random columns and random rows of a real table, and scores the mean log-density at
other rows. Tied values are jittered first, since a point mass has no density. The rivals are in
`classical.py`. `--data` names a folder with the tables that docs/density.md lists.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import classical
import numpy as np
import polars as pl
import protocol
from classical import Column, Rows
from matplotlib.figure import Figure
from scipy import special, stats
from sklearn import datasets

import mtt

HELD_OUT = 1000  # rows, at most
FEWEST_HELD_OUT = 70


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Settings):
    """Score held-out rows of real tables."""

    data: Path | None = None
    """The folder of the tables. Without it, only those of scikit-learn are used."""
    seeds: int = 20
    """The trials in each cell. With 1,000 points there are 3 in 5 of them, and with more 1 in 5."""
    sizes: tuple[int, ...] = (30, 100, 1000, 10_000)
    weighted_sizes: tuple[int, ...] = (200,)
    """The sizes of biased samples, which come with importance weights."""
    dims: tuple[int, ...] = (1, 2, 4, 8, 16)
    network: Path | None = None
    """A saved network, in place of the one that mtt ships."""


class Trial(NamedTuple):
    """A weighted sample, and the rows to score."""

    points: Rows
    weights: Column
    held_out: Rows


def tables(config: Config) -> list[Rows]:
    """Load the tables of the split. Settings are chosen on those of "validation" alone."""
    if config.split == "test":
        found = [datasets.load_breast_cancer()["data"], datasets.load_diabetes()["data"]]  # pyright: ignore[reportCallIssue, reportArgumentType]
        names = ["cells_control.parquet", "sachs.csv", "musk2.parquet"]
    else:
        found = [datasets.load_wine()["data"], _patches()]  # pyright: ignore[reportCallIssue, reportArgumentType]
        names = ["emt.csv", "elephant.parquet"]
    for name in names if config.data else []:
        assert config.data is not None
        read = pl.read_csv if name.endswith(".csv") else pl.read_parquet
        frame = read(config.data / name).drop("bag", "label", "samples", strict=False)
        found.append(frame.select(pl.selectors.numeric()).to_numpy().astype(float))
    rng = np.random.default_rng(0)
    return [np.column_stack([_jittered(rng, c) for c in x.T if np.ptp(c)]) for x in found]


def _patches() -> Rows:
    """Cut a photograph into patches of 3 × 3 pixels."""
    image = np.asarray(datasets.load_sample_image("china.jpg"), float)[:426, :639]
    return image.reshape(142, 3, 213, 3, 3).swapaxes(1, 2).reshape(-1, 27)


def _jittered(rng: np.random.Generator, column: Column) -> Column:
    """Spread each tied value evenly, out to half the distance to the nearest other value."""
    values, index, counts = np.unique(column, return_inverse=True, return_counts=True)
    gaps = np.pad(np.diff(values), 1, constant_values=np.inf)
    widths = np.minimum(gaps[:-1], gaps[1:]) * (counts > 1)
    return column + widths[index] * rng.uniform(-0.5, 0.5, len(column))


def trials(config: Config, found: list[Rows], n: int, d: int, is_biased: bool) -> Iterator[Trial]:
    """Draw the trials of one cell, from each table in turn that is large enough."""
    needed = 3 * n if is_biased else n
    large = [x for x in found if len(x) >= needed + FEWEST_HELD_OUT and x.shape[1] >= d]
    fifths = 5 if n < 1000 else 3 if n == 1000 else 1
    for seed in range(-(-config.seeds * fifths // 5) if large else 0):
        rng = np.random.default_rng([zlib.crc32(config.split.encode()), n, d, seed])
        table = large[seed % len(large)]
        x = rng.permutation(table[:, rng.permutation(table.shape[1])[:d]])
        x, held_out = x[:needed], x[needed:][:HELD_OUT]
        if not is_biased:
            yield Trial(x, np.ones(n), held_out)
            continue
        # Rows that lie low along a random direction are seen up to 20 times less often.
        ranks = stats.rankdata(stats.zscore(x) @ rng.normal(size=d)) / len(x)
        chance = 0.05 + 0.95 * special.expit(8 * (ranks - 0.7))
        is_seen = rng.random(len(x)) < chance
        yield Trial(x[is_seen], 1 / chance[is_seen], held_out)


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """Score every method in every cell, in nats above the cross-validated kernel."""
    network = mtt.load(config.network) if config.network else None
    found = tables(config)
    kinds = [(n, False) for n in config.sizes] + [(n, True) for n in config.weighted_sizes]
    table: protocol.Table = {}
    figure, (ax,) = protocol.panels(1)
    for n, is_biased in kinds:
        label = f"{n:,} {'weighted ' * is_biased}points"
        leads = {}
        for d in config.dims:
            row = f"{label}, d = {d}"
            for x, w, held_out in trials(config, found, n, d, is_biased):
                scores = {
                    name: classical.rival_log_density(name, x, w, held_out).mean()
                    for name in classical.RIVALS
                }
                p = mtt.density(mtt.Measure(x, w) if is_biased else x, network=network)
                scores["mtt"] = np.mean(p.log_prob(held_out))
                kernel = scores["Kernel"]
                protocol.record(table, row, {name: s - kernel for name, s in scores.items()})
            if row in table:
                best = max(classical.RIVALS, key=lambda name: np.mean(table[row][name]))
                table[row]["Lead"] = np.subtract(table[row]["mtt"], table[row][best]).tolist()
                leads[d] = np.mean(table[row]["Lead"])
        ax.plot(list(leads), list(leads.values()), marker=".", label=label)
    ax.axhline(0, color="black", lw=0.5)
    ax.set(xscale="log", xlabel="dimension", ylabel="nats ahead of the best rival")
    ax.legend()
    return table, figure


if __name__ == "__main__":
    protocol.run("density", Config, main)
