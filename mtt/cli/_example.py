"""`mtt example`."""

from pathlib import Path

import numpy as np

from mtt._util import check_counts

_SAMPLES = 300
_KINDS = {"resting": (0, 0), "growing": (2, 0), "active": (1, 1.5)}  # their centres


def example(out: Path = Path("cells.csv"), seed: int = 0) -> int:
    """Write a small made-up table to try mtt fit on: cells of three kinds, in many samples.

    Each sample has its own offset and gain, as a drifting instrument would give. So a cell's kind
    shows only beside the other cells of its sample.

    Args:
        out: A new .csv, .tsv, .parquet, .npz or .h5ad file.
        seed: Decides the cells.
    """
    import polars as pl  # the commands that read no table must run without it

    from mtt.tables import check_output_path, write_frame

    file = check_output_path(out)
    if file.exists():
        raise FileExistsError(f"{file} exists. Remove it, or choose another name with --out.")
    check_counts(least=0, seed=seed)
    rng = np.random.default_rng(seed)
    owners = np.repeat(np.arange(_SAMPLES), rng.integers(15, 33, _SAMPLES))
    kinds = rng.integers(len(_KINDS), size=len(owners))
    true = np.array([*_KINDS.values()])[kinds] + 0.3 * rng.normal(size=(len(owners), 2))
    offset, gain = rng.uniform(10, 20, (_SAMPLES, 2)), rng.uniform(0.5, 2, (_SAMPLES, 1))
    size, glow = (offset[owners] + gain[owners] * true).round(2).T
    samples, names = [f"S{i:03}" for i in owners], np.array([*_KINDS])[kinds].tolist()
    frame = pl.DataFrame({"sample": samples, "size": size, "glow": glow, "kind": names})
    write_frame(frame, file, ["size", "glow"])
    print(f"Wrote {len(owners):,} cells in {_SAMPLES} samples to {file}.")
    return 0
