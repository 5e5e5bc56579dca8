"""Names the channels of several FCS files, so that they become the columns of one table."""

import collections
from collections.abc import Sequence
from pathlib import Path

from mtt._util import warn
from mtt.tables._column_names import normalize
from mtt.tables._fcs._channels import Channel


def fill_blank_markers(panels: list[list[Channel]]) -> list[list[Channel]]:
    """Fill each blank marker, as of an unstained control, if the other files agree on it."""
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


def channel_names(panel: list[Channel], asked: Sequence[str]) -> list[str]:
    """Name each channel by its marker, unless that is blank or shared, or its detector is asked."""
    asked_for = set(map(normalize, asked))
    uses = collections.Counter(name for c in panel for name in {c.detector, c.marker})

    def name(channel: Channel) -> str:
        is_clear = channel.marker and uses[channel.marker] == 1
        if is_clear and normalize(channel.detector) not in asked_for:
            return channel.marker
        return channel.detector

    return list(map(name, panel))


def warn_of_panel_mismatch(name: str, channels: dict[Path, Channel]) -> None:
    """Warn if a column stands for different detectors or markers in different files."""
    (first, ours), *rest = channels.items()
    for file, theirs in rest:
        markers = {normalize(ours.marker), normalize(theirs.marker)} - {""}
        if normalize(ours.detector) != normalize(theirs.detector) or len(markers) > 1:
            warn(
                f"{first.parent}: the column {name!r} is {_describe(ours)} in {first.name}, but "
                f"{_describe(theirs)} in {file.name}. They are read as one column, though their "
                "values may not be comparable."
            )
            return


def _describe(channel: Channel) -> str:
    """Name a channel's detector and marker for a message."""
    return f"{channel.detector} ({channel.marker})" if channel.marker else channel.detector
