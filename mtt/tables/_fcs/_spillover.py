"""Fluorescence compensation, which removes the light that each dye spills into other detectors."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtt.tables._cytometry import COMPENSATE_OPTION
from mtt.tables._fcs._channels import Channel
from mtt.tables._fcs._header import FCSError
from mtt.tables._fcs._keywords import Keywords, as_number

_KEYWORDS = "$SPILLOVER", "$SPILL", "SPILLOVER", "SPILL", "$COMP"


class Spillover(NamedTuple):
    """`matrix[i, j]` is the share of dye i that detector j sees, so measured = true @ matrix."""

    positions: list[int]  # of its channels in the file
    matrix: Float[np.ndarray, "k k"]

    def compensate(self, measured: Float[np.ndarray, "k n"]) -> Float[np.ndarray, "k n"]:
        """Return the true values of the matrix's channels, from the measured ones."""
        return np.linalg.inv(self.matrix).T @ measured


def parse_spillover(keywords: Keywords, channels: list[Channel]) -> Spillover | None:
    """Return the file's matrix, which is written as k, k names of channels and k × k numbers."""
    keyword = next((name for name in _KEYWORDS if keywords.text(name).strip("0,")), None)
    if keyword is None:
        return None

    def unusable(cause: str) -> FCSError:
        return FCSError(
            f"has a spillover matrix, {keyword}, that cannot be applied: {cause}. Export "
            "compensated values instead."
        )

    first, *words = (word.strip() for word in keywords.text(keyword).rstrip(",").split(","))
    size = int(first) if first.isdecimal() and len(first) < 10 else 0
    if len(words) == size > 1:  # some instruments write the names even if they have no numbers
        return None
    if not size or len(words) not in (size**2, size + size**2):
        raise unusable(f"it has {len(words):,} entries for {first:.20} channels")
    names, entries = words[: -(size**2)], words[-(size**2) :]
    matrix = np.reshape(list(map(as_number, entries)), (size, size))
    if not np.isfinite(matrix).all():
        raise unusable("some of its entries are not numbers")

    if names:
        positions = [_find_channel(name, channels) for name in names]
    elif not matrix.diagonal().any():
        # So FCS 3.0 records what the instrument has subtracted already.
        return Spillover([], np.eye(0))
    elif size == len(channels) and (matrix >= 0).all():  # the inverse would have negative entries
        positions = list(range(size))
    else:
        raise unusable("it names no channels, and is no matrix of shares for all of them")
    if -1 in positions:
        raise unusable(f"the file has no single channel {names[positions.index(-1)]!r:.80}")
    if len(set(positions)) < size or np.linalg.matrix_rank(matrix) < size:
        raise unusable("it has no inverse")
    return Spillover(positions, matrix)


def _find_channel(name: str, channels: list[Channel]) -> int:
    """Return the position of the one channel with this detector, marker or number, or else -1."""
    detectors = [channel.detector for channel in channels]
    markers = [channel.marker for channel in channels]
    numbers = [str(position + 1) for position in range(len(channels))]
    for names in (detectors, markers, numbers):
        if name in names:
            return names.index(name) if names.count(name) == 1 else -1
    return -1


def uncompensated_notes(keywords: Keywords, channels: list[Channel]) -> list[str]:
    """Return a warning for a file that is read without its matrix, if that would change values."""
    try:
        spillover = parse_spillover(keywords, channels)
    except FCSError as cause:
        return [str(cause)]
    if spillover is None or np.array_equal(spillover.matrix, np.eye(len(spillover.matrix))):
        return []
    remedy = f"To apply it, read or fit with {COMPENSATE_OPTION}."
    return [f"has a spillover matrix, which was not applied. {remedy}"]
