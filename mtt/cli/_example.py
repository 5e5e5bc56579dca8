"""`mtt example`."""

from pathlib import Path

import numpy as np

from mtt._util import check_counts

Table = dict[str, object]

_SAMPLES = 300
_KINDS = {"resting": (0, 0), "growing": (2, 0), "active": (1, 1.5)}  # their centres
_GENES = 600
_CELLS = 120  # of one type in one condition
_FAMILIES = "lymphoid", "myeloid"
_DAYS = 0, 1, 2, 4, 6
_SAMPLED = 400  # cells on each day


def example(out: Path | None = None, genes: bool = False, days: bool = False, seed: int = 0) -> int:
    """Write a small made-up table to try mtt fit on: cells of three kinds, in many samples.

    Each sample has its own offset and gain, as a drifting instrument would give. So a cell's kind
    shows only beside the other cells of its sample.

    Args:
        out: A new .csv, .tsv, .parquet, .npz or .h5ad file. The default is cells.csv, with
            --genes cells.h5ad, and with --days days.csv.
        genes: Write the genes of six cell types instead, before and after a stimulus.
        days: Write a time course instead, of cells that mature into two kinds and multiply.
        seed: Decides the cells.
    """
    import polars as pl  # the commands that read no table must run without it

    from mtt.tables import check_output_path, write_frame

    if genes and days:
        raise ValueError("--genes and --days are two examples. Choose one.")
    make, name, groups = _drifting, "cells.csv", f"in {_SAMPLES} samples"
    if genes:
        make, name, groups = _stimulated, "cells.h5ad", f"of {3 * len(_FAMILIES)} types"
    if days:
        make, name, groups = _maturing, "days.csv", f"on {len(_DAYS)} days"
    file = check_output_path(out or Path(name))
    if file.exists():
        raise FileExistsError(f"{file} exists. Remove it, or choose another name with --out.")
    check_counts(least=0, seed=seed)
    table, points = make(np.random.default_rng(seed))
    frame = pl.DataFrame(table)
    write_frame(frame, file, points)
    print(f"Wrote {len(frame):,} cells {groups} to {file}.")
    return 0


def _drifting(rng: np.random.Generator) -> tuple[Table, list[str]]:
    """Return the columns of the table, and the names of its points."""
    owners = np.repeat(np.arange(_SAMPLES), rng.integers(15, 33, _SAMPLES))
    kinds = rng.integers(len(_KINDS), size=len(owners))
    true = np.array([*_KINDS.values()])[kinds] + 0.3 * rng.normal(size=(len(owners), 2))
    offset, gain = rng.uniform(10, 20, (_SAMPLES, 2)), rng.uniform(0.5, 2, (_SAMPLES, 1))
    size, glow = (offset[owners] + gain[owners] * true).round(2).T
    samples, names = [f"S{i:03}" for i in owners], np.array([*_KINDS])[kinds].tolist()
    return {"sample": samples, "size": size, "glow": glow, "kind": names}, ["size", "glow"]


def _stimulated(rng: np.random.Generator) -> tuple[Table, list[str]]:
    """Return logarithms of counts. 30 genes respond in every type, and 30 more in each family."""
    base, folds = rng.gamma(1, 0.6, _GENES), rng.lognormal(1.2, 1, _GENES)
    base[:90] += 0.2
    counts, types, conditions = [], [], []
    for number, family in enumerate(_FAMILIES, 1):
        responds = np.isin(np.arange(_GENES) // 30, (0, number))
        of_family = base * rng.lognormal(0, 0.6, _GENES)
        for member in (1, 2, 3):
            rates = of_family * rng.lognormal(0, 0.3, _GENES)
            for condition, strength in {"ctrl": 0, "stim": rng.normal(1, 0.2, (_CELLS, 1))}.items():
                counts.append(rng.poisson(rates * folds ** (responds * strength), (_CELLS, _GENES)))
                types += [f"{family} {member}"] * _CELLS
                conditions += [condition] * _CELLS
    names = [f"G{j + 1}" for j in range(_GENES)]
    expression = dict(zip(names, np.log1p(np.vstack(counts), dtype="f").T, strict=True))
    return {"cell_type": types, "condition": conditions, **expression}, names


def _maturing(rng: np.random.Generator) -> tuple[Table, list[str]]:
    """Return fresh cells for each day. They part into two fates, and the upper one multiplies."""
    day = np.repeat(_DAYS, _SAMPLED)
    upper, lower = np.exp(day / 4), 1  # the mass of each fate
    fate = np.where(rng.random(len(day)) < upper / (upper + lower), 1, -1)
    path = np.c_[6 * np.sin(day / 5), fate * (1 + 3 * (1 - np.cos(day / 4)))]
    spread = np.sqrt(0.1 + 0.02 * day)[:, None]
    maturity, marker = (path + spread * rng.normal(size=path.shape)).round(2).T
    total = (5000 * (upper + lower)).round()
    table: Table = {"day": day, "maturity": maturity, "marker": marker, "total": total}
    return table, ["maturity", "marker"]
