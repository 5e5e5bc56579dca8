"""Recognises the data of such a run, whose checksum may depend on the processor that took it."""

import numpy as np

from mtt.runs._checksum import checksum_of
from mtt.runs._data import Data
from mtt.tables import Key


def may_be_its_data(
    data: Data, checksum: str, parts: list[list[Key]], checkpoint_checks_data: bool
) -> bool:
    """Return whether the run can go on with these data.

    Those formats took their checksum after `arcsinh` and compensation. On another processor it
    cannot be repeated, but a checkpoint still knows its training data, in float32.

    Args:
        data: The examples, after `arcsinh`.
        checksum: The run's.
        parts: The groups of each part of its split, and of each of its folds.
        checkpoint_checks_data: Whether resuming will refuse other training data.
    """
    repeated = checksum_of(data)
    if checksum == repeated:
        return True
    if repeated == data.checksum:  # no number was computed, so rounding explains no difference
        return False
    has_same_groups = {key for part in parts for key in part} == set(data.groups.names)
    return checkpoint_checks_data and has_same_groups and _keeps_families_whole(data, parts)


def _keeps_families_whole(data: Data, parts: list[list[Key]]) -> bool:
    families = data.families
    for part in map(data.places, parts):
        if np.isin(np.delete(families, part), families[part]).any():
            return False
    return True
