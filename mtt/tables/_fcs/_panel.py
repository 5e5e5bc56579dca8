"""The names by which the channels of several FCS files become the columns of one table."""

import collections
from collections.abc import Sequence
from pathlib import Path

from mtt._util import warn
from mtt.tables._fcs._channels import Channel
from mtt.tables._names import folded


def with_markers(panels: list[list[Channel]]) -> list[list[Channel]]:
    """A blank marker, as an unstained control has, is the one on which the other files agree."""
    markers = collections.defaultdict(set)
    for panel in panels:
        for channel in panel:
            markers[channel.detector].update([channel.marker] if channel.marker else [])

    def filled(panel: list[Channel]) -> list[Channel]:
        taken = {channel.marker for channel in panel}
        channels = []
        for channel in panel:
            known = markers[channel.detector]
            if not channel.marker and len(known) == 1 and known.isdisjoint(taken):
                channel = channel._replace(marker=min(known))
            channels.append(channel)
        return channels

    return list(map(filled, panels))


def column_names(panel: list[Channel], asked: Sequence[str]) -> list[str]:
    """A channel goes by its marker, unless that is blank or shared, or its detector is named."""
    asked_for = set(map(folded, asked))
    uses = collections.Counter(name for c in panel for name in {c.detector, c.marker})

    def name(channel: Channel) -> str:
        is_clear = channel.marker and uses[channel.marker] == 1
        if is_clear and folded(channel.detector) not in asked_for:
            return channel.marker
        return channel.detector

    return list(map(name, panel))


def warn_of_two_meanings(name: str, channels: dict[Path, Channel]) -> None:
    """One name may be another detector in another file, or another marker."""
    (first, ours), *rest = channels.items()
    for file, theirs in rest:
        markers = {folded(ours.marker), folded(theirs.marker)} - {""}
        if folded(ours.detector) != folded(theirs.detector) or len(markers) > 1:
            warn(
                f"{first.parent}: the column {name!r} is {_in_words(ours)} in {first.name}, but "
                f"{_in_words(theirs)} in {file.name}. They are read as one column, though their "
                "values may not be comparable."
            )
            return


def _in_words(channel: Channel) -> str:
    return f"{channel.detector} ({channel.marker})" if channel.marker else channel.detector
