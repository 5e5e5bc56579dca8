"""Deals the groups into folds. Related groups always stay together."""

import warnings

import numpy as np
from jaxtyping import Int
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

from mtt.sklearn._data._examples import Examples

Folds = Int[np.ndarray, " examples"]  # the fold that holds each example out, counted from 0

_FOLDS = 5


def folds_of(examples: Examples, wanted: int | None, seed: int) -> Folds | None:
    """Deal the examples. Return `None` if they are too few to check anything."""
    families = examples.family_count
    if wanted is not None and wanted > families:
        raise ValueError(
            f"There are {families} groups, or sets of related groups, which cannot make {wanted} "
            "folds. Lower folds, or leave it out."
        )
    count = wanted or min(_FOLDS, families)
    is_label = examples.schema.kind == "label"
    # A label is one number, and the blend needs some beside those that score it.
    if families < (4 if is_label else 2):
        return None

    splitter, classes = GroupKFold(count), None
    if is_label and examples.schema.classes is not None:
        pairs = np.unique(np.c_[examples.y, examples.families], axis=0)
        if (np.bincount(pairs[:, 0]) > 1).sum() < 2:  # no fold could tell two classes apart
            return None
        if count <= np.bincount(examples.y).max():
            splitter, classes = StratifiedGroupKFold(count), examples.y
    # In scikit-learn 1.6, the splitter's own shuffle spoils the balance of the classes.
    shuffled = np.random.default_rng(seed).permutation(families)
    shuffled = shuffled[np.unique(examples.families, return_inverse=True)[1]]
    folds = np.zeros(examples.count, int)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        for fold, (_, held_out) in enumerate(splitter.split(folds, classes, shuffled)):
            folds[held_out] = fold
    return np.unique(folds, return_inverse=True)[1]  # a fold may have got no family
