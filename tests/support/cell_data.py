"""Made-up single cells, whose true response is known."""

import base64
import re
import warnings
from xml.etree import ElementTree

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

GENES = 520
NAMES = ["<b>$IFIT$1", *(f"G{j}" for j in range(1, GENES))]
UP, DOWN = np.arange(0, 30), np.arange(30, 60)  # the genes that `stim` and `=off` change
TINY = {"steps": 3, "width": 8, "depth": 1, "heads": 2, "folds": 2}
ROLES = {"group": "type", "points": "X", "given": "condition", "control": "ctrl"}


def cells(types=5, size=60, conditions=("ctrl", "stim", "=off"), seed=0):
    """Return logarithms of Poisson counts in shuffled rows, with the counts as a layer."""
    rng = np.random.default_rng(seed)
    base, folds = rng.gamma(1, 0.6, GENES), rng.uniform(2, 12, GENES)
    base[UP], base[DOWN] = rng.uniform(0.3, 1, 30), rng.uniform(1, 6, 30)
    counts, obs = [], []
    for kind in range(types):
        rates = base * rng.lognormal(0, 0.3, GENES)
        for condition in conditions:
            own = rates.copy()
            own[UP] *= folds[UP] if condition == "stim" else 1
            own[DOWN] /= folds[DOWN] if condition == "=off" else 1
            counts.append(rng.poisson(own, (size, GENES)))
            obs += [(f"<i>T{kind}", condition)] * size
    order = rng.permutation(len(obs))
    counts = np.vstack(counts)[order]
    obs = pd.DataFrame(obs, columns=["type", "condition"]).iloc[order].astype("category")
    obs.index = [f"cell{i}" for i in range(len(obs))]
    var = pd.DataFrame({"chromosome": np.arange(GENES) % 22}, NAMES)
    data = anndata.AnnData(sparse.csr_matrix(np.log1p(counts).astype("f")), obs, var)
    data.obs["weight"] = 70  # of the donor, which no prediction may overwrite
    data.layers["counts"] = sparse.csr_matrix(counts.astype(np.int32))
    return data


def rows(data, **values):
    """Select cells by their annotations."""
    return data[np.all([data.obs[name] == value for name, value in values.items()], axis=0)]


def matrix(data):
    return data.to_df().to_numpy(float)


def as_zarr(data, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # anndata announces changes of its format
        data.write_zarr(path)
    return path


def texts_in_pictures(page):
    """Return every piece of text in a report's pictures."""
    pictures = map(base64.b64decode, re.findall('base64,(.*?)"', page))
    return {x.strip() for svg in pictures for x in ElementTree.fromstring(svg).itertext()}
