"""The cytometrist's transform, which is linear near zero and logarithmic far from it."""

from dataclasses import replace

import numpy as np

from mtt._util import check_positive
from mtt.tables._groups import Groups


def checked_cofactor(arcsinh: float | None) -> float | None:
    """From a user's argument."""
    if arcsinh is None:
        return None
    if isinstance(arcsinh, bool):
        raise ValueError(f"arcsinh is the cofactor, such as 5 or 150, got {arcsinh}.")
    check_positive(arcsinh=arcsinh)
    return float(arcsinh)


def compressed(groups: Groups, cofactor: float | None) -> Groups:
    """x ↦ arcsinh(x / cofactor), if there is one."""
    if cofactor is None:
        return groups
    return replace(groups, points=np.arcsinh(groups.points / cofactor))


def expanded(groups: Groups, cofactor: float | None) -> Groups:
    """The inverse."""
    if cofactor is None:
        return groups
    return replace(groups, points=cofactor * np.sinh(groups.points))
