"""Parses the HEADER of an FCS file, which says where its other segments lie."""

import mmap
import re
from typing import NamedTuple

Contents = bytes | mmap.mmap

HEADER_SIZE = 58
HEADER = re.compile(rb"FCS(\d\.\d) {4}([ \d]{8})([ \d]{8})(.{8})(.{8})", re.DOTALL)
_VERSIONS = "2.0", "3.0", "3.1", "3.2"


class FCSError(ValueError):
    """An FCS file cannot be read. The message is to follow the file's name."""


def damaged(cause: str) -> FCSError:
    """Return the error for a file that is cut short, or that contradicts itself."""
    return FCSError(f"is not a whole FCS file: {cause}. Copy or export it again.")


def unsupported(layout: str) -> FCSError:
    """Return the error for a layout that the standard allows, but mtt does not read."""
    return FCSError(f"has {layout}, which mtt does not read. Export it as FCS 3.1, with floats.")


class Segment(NamedTuple):
    """The offsets of a segment's first and last bytes. Zero stands for one that is not given."""

    first: int
    last: int

    @classmethod
    def of(cls, first: str | bytes, last: str | bytes) -> "Segment":
        """Parse two offsets, which may be blank."""
        return cls(*(int(x) if _is_offset(x.strip()) else 0 for x in (first, last)))


def _is_offset(text: str | bytes) -> bool:
    """Return whether the text is a whole number of a sensible length."""
    return text.isascii() and text.isdigit() and len(text) < 100


def is_fcs(contents: Contents) -> bool:
    """Return whether these bytes begin with an FCS header."""
    return HEADER.match(contents) is not None


def parse_header(contents: Contents) -> tuple[Segment, Segment]:
    """Return where the HEADER places the TEXT and the DATA segments."""
    header = HEADER.match(contents)
    if header is None:
        raise damaged("it does not begin with an FCS header")
    version = header[1].decode()
    if version not in _VERSIONS:
        raise unsupported(f"the version FCS {version}")
    text, data = Segment.of(header[2], header[3]), Segment.of(header[4], header[5])
    if text.last in (data.first, len(contents)):  # many writers give the byte after the last
        text = text._replace(last=text.last - 1)
    if not HEADER_SIZE <= text.first < text.last < len(contents):
        raise damaged(
            f"its keywords should fill bytes {text.first:,} to {text.last:,}, but it has "
            f"{len(contents):,} bytes"
        )
    return text, data
