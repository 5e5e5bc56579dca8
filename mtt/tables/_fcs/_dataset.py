"""Locates the events of an FCS file, and checks them against its keywords before any is read."""

import re
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from mtt.tables._fcs._channels import Channel, parse_channels
from mtt.tables._fcs._header import (
    HEADER,
    HEADER_SIZE,
    Contents,
    FCSError,
    Segment,
    damaged,
    parse_header,
)
from mtt.tables._fcs._keywords import Keywords

_PADDING = re.compile(rb"[\0 0]*+")  # with the eight zeros that stand for no checksum
_NO_EVENTS = "holds no events. Remove it."


class Dataset(NamedTuple):
    """The layout of the first data set of a file."""

    keywords: Keywords
    channels: list[Channel]
    start: int  # the first byte of the first event
    total: int  # the number of events
    notes: list[str]  # for the user, in words that follow the file's name

    def events(self, contents: Contents) -> UInt8[np.ndarray, "n bytes"]:
        """Return a view of the contents with a row of bytes for each event."""
        size = _event_size(self.channels)
        return np.frombuffer(contents, np.uint8, self.total * size, self.start).reshape(-1, size)


def parse_dataset(contents: Contents) -> Dataset:
    """Parse a file's first data set, or raise `FCSError` if its keywords and bytes disagree."""
    text, in_header = parse_header(contents)
    keywords = Keywords(contents[text.first : text.last + 1])
    notes = _read_supplement(keywords, contents, delimiter=contents[text.first])
    channels = parse_channels(keywords)
    size = _event_size(channels)
    claimed = keywords.count("$TOT") if keywords.text("$TOT") else None  # FCS 2.0 may lack it
    if claimed == 0:
        raise FCSError(_NO_EVENTS)
    in_text = Segment.of(keywords.text("$BEGINDATA"), keywords.text("$ENDDATA"))
    data = _data_segment(in_header, in_text, text, size, claimed)
    total = _count_events(contents, data, size, claimed)

    if keywords.text("$NEXTDATA").strip("0"):
        notes.append("has more than one data set, and only the first is read.")
    elif HEADER.search(contents, max(data.first + total * size, text.last)):
        raise FCSError(
            "holds a second FCS file after the first, as if two files were joined. Copy or export "
            "each of them on its own."
        )
    return Dataset(keywords, channels, data.first, total, notes)


def _event_size(channels: list[Channel]) -> int:
    """Return the number of bytes in one event."""
    return sum(len(channel.places) for channel in channels)


def _read_supplement(keywords: Keywords, contents: Contents, delimiter: int) -> list[str]:
    """Add the supplemental keywords, and return a warning if they are cut off."""
    first, last = Segment.of(keywords.text("$BEGINSTEXT"), keywords.text("$ENDSTEXT"))
    if not 0 < first < last:
        return []
    if last > len(contents):
        return ["ends before its supplemental keywords do, and is read without them."]
    if contents[first] == delimiter:  # or else it is an instrument's own data, such as a zip file
        keywords.supplement(contents[first : last + 1])
    return []


def _data_segment(
    in_header: Segment, in_text: Segment, text: Segment, size: int, claimed: int | None
) -> Segment:
    """Locate DATA. If HEADER and TEXT disagree, the offsets that fit the events are used."""

    def is_free(data: Segment) -> bool:
        is_apart = data.first > text.last or data.last <= text.first
        return HEADER_SIZE <= data.first <= data.last and is_apart

    def fits(data: Segment) -> bool:
        length = data.last + 1 - data.first
        spare = length % size if claimed is None else length - claimed * size
        return spare in (0, 1)  # many writers give the byte after the last

    # The HEADER has no room for an offset above 99,999,999.
    in_header = in_header._replace(last=in_header.last or in_text.last)
    possible = list(filter(is_free, [in_header, in_text]))
    best = list(filter(fits, possible)) or possible
    if len({data.first for data in best}) != 1:
        raise damaged(
            f"it does not settle where its events lie. The HEADER has bytes {in_header.first:,} "
            f"to {in_header.last:,}, and the keywords have {in_text.first:,} to {in_text.last:,}"
        )
    return max(best)


def _count_events(contents: Contents, data: Segment, size: int, claimed: int | None) -> int:
    """Return the number of events, and check that the rest of DATA is padding."""
    end = min(data.last + 1, len(contents))
    held = max(end - data.first, 0) // size
    total = (data.last + 1 - data.first) // size if claimed is None else claimed
    if total > held:
        raise damaged(f"it claims {total:,} events, but holds only {held:,}")
    if not total:
        raise FCSError(_NO_EVENTS)
    spare = data.first + total * size
    if end - spare > 1 and not _PADDING.fullmatch(contents, spare, end):
        raise damaged(
            f"it claims {total:,} events of {size:,} bytes, but holds {end - data.first:,} bytes "
            "of data"
        )
    return total
