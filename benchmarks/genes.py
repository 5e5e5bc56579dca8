"""The time and the memory of `mtt fit` and `mtt predict` on a large sparse AnnData.

The cells are made up. Each group has its own rates of expression, and the treatment multiplies
those of 200 genes. Each command runs in a process of its own, with its default settings.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import anndata
import numpy as np
import tyro
from scipy import sparse

ROLES = "--group", "type", "--points", "X", "--given", "condition", "--control", "ctrl"


@dataclass(frozen=True)
class Config:
    """Fit and predict for each number of cells."""

    cells: tuple[int, ...] = (25_000, 50_000, 100_000)
    genes: int = 20_000
    groups: int = 50
    steps: int | None = None


def made_up(cells: int, genes: int, groups: int) -> anndata.AnnData:
    """Return logarithms of counts, of which about 5% are not zero, in shuffled rows."""
    rng = np.random.default_rng(0)
    base, programmes = 0.0228 * rng.lognormal(0, 1.2, genes), rng.normal(0, 0.2, (4, genes))
    base[:200], folds = rng.uniform(0.1, 1, 200), np.ones(genes)
    folds[:200] = rng.lognormal(0.5, 1, 200)
    size, parts = cells // (2 * groups), []
    for _ in range(groups):
        rates = base * np.exp(rng.normal(size=4) @ programmes)
        for own in (rates, rates * folds):
            parts.append(sparse.csr_matrix(np.log1p(rng.poisson(own, (size, genes)), dtype="f")))
    order = rng.permutation(2 * groups * size)
    obs = {
        "type": [f"type {i // (2 * size)}" for i in order],
        "condition": [("ctrl", "stim")[i // size % 2] for i in order],
    }
    return anndata.AnnData(sparse.csr_matrix(sparse.vstack(parts))[order], obs)


def measured(*arguments: object) -> str:
    """Run a command of mtt, and return its minutes and its peak memory in GB as two cells."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "mtt", *map(str, arguments), "--quiet"])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"mtt {arguments[0]} failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{(time.perf_counter() - start) / 60:.1f} | {usage.ru_maxrss * unit / 1e9:.1f}"


def write(path: Path, *sizes: int) -> None:
    """Write the cells, and print the start of their row."""
    data = made_up(*sizes)
    filled = data.X.nnz / np.prod(data.shape)  # pyright: ignore
    print(f"| {data.n_obs:,} | {filled:.1%} | ", end="", flush=True)
    data.write_h5ad(path)


def main(config: Config) -> None:
    """Print a row for each size."""
    print("| Cells | Filled | Fit, minutes | GB | Predict, minutes | GB |\n" + "|---" * 6 + "|")
    steps = [] if config.steps is None else ["--steps", config.steps]
    for cells in config.cells:
        with tempfile.TemporaryDirectory() as scratch:
            table, run, out = (Path(scratch, x) for x in ("cells.h5ad", "run", "predicted.h5ad"))
            # A child starts with its parent's peak, so the parent must never hold the cells.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write, table, cells, config.genes, config.groups).result()
            fit = measured("fit", table, *ROLES, *steps, "--out", run)
            print(f"{fit} | {measured('predict', run, table, '--out', out)} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Config))
