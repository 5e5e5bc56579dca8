"""Which groups give the figures. Related groups always stay together."""

import numpy as np

from mtt.measure import Indices
from mtt.runs._data import Data
from mtt.runs._request import Request
from mtt.tables import Key

MOST_VALIDATED = 256
FEW = 200  # families; a tenth of these would be too few to judge by
_MOST_TESTED = 2000
_SHARE = 0.1
_FOLDS = 5

Split = dict[str, list[Key]]  # the groups to train on, to validate on and to test on
Folds = list[list[Key]]


def split_of(data: Data, request: Request) -> tuple[Split, Folds]:
    """Held-out groups, or else folds. With folds, the model that is saved trains on all."""
    families = np.unique(data.families, return_inverse=True)[1]
    count = data.family_count
    order = np.random.default_rng(request.seed).permutation(count)

    def keys(chosen: Indices) -> list[Key]:
        examples = np.flatnonzero(np.isin(families, chosen))
        return list(dict.fromkeys(data.inputs.names[i] for i in examples))

    folds = request.folds
    if folds is None and request.holdout is None and 1 < count <= FEW:
        folds = min(_FOLDS, count)
    if folds is None:
        share = _SHARE if request.holdout is None else request.holdout
        return {name: keys(part) for name, part in _parts(order, share, data).items()}, []

    if folds > count:
        raise ValueError(f"{_counted(count, data)} cannot make {folds} folds. Lower folds.")
    if data.question.kind == "label" and data.question.classes is not None:
        firsts = np.unique(families, return_index=True)[1]
        order = order[np.argsort(data.y[firsts][order], kind="stable")]  # to deal each class evenly
    split = {"test": [], "validation": [], "train": data.keys}
    return split, [keys(order[fold::folds]) for fold in range(folds)]


def _parts(order: Indices, share: float, data: Data) -> dict[str, Indices]:
    """Those that choose the checkpoint are not those that the figures come from."""
    count = len(order)
    tested = min(max(round(share * count), share > 0), _MOST_TESTED)
    if tested >= count:
        raise ValueError(
            f"Holding out {tested} of the {_counted(count, data)} leaves none to train "
            "on. Check the group columns, or lower holdout, if need be to 0."
        )
    validated = min(tested, MOST_VALIDATED, (count - tested) // 3)
    test, validation, train = np.split(order, [tested, tested + validated])
    return {"test": test, "validation": validation, "train": train}


def _counted(count: int, data: Data) -> str:
    plural = "" if count == 1 else "s"
    if data.question.related is None:
        return f"{count} group{plural}"
    return f"{count} value{plural} of {data.question.related!r}"
