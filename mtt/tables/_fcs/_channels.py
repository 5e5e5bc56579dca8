"""Decodes an FCS file's channels, from their stored bytes to values on a linear scale."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from mtt.tables._fcs._header import damaged, unsupported
from mtt.tables._fcs._keywords import Keywords

_FLOAT_BITS = {"F": 32, "D": 64}


class Channel(NamedTuple):
    """One measurement of each event, which the standard calls a parameter."""

    prefix: str  # of its keywords, such as $P3
    detector: str  # its $PnN
    marker: str  # its $PnS, which may be empty
    is_integer: bool
    places: list[int]  # of its bytes in an event, from the least significant one


def parse_channels(keywords: Keywords) -> list[Channel]:
    """Return the channels in the order in which an event stores them."""
    mode = keywords.text("$MODE").upper()
    if mode not in ("", "L"):
        raise unsupported(f"the $MODE {mode!r:.40}, of histograms and not of events")
    channels = []
    offset = 0
    for number in range(1, keywords.count("$PAR") + 1):
        prefix = f"$P{number}"
        kind = (keywords.text(f"{prefix}DATATYPE") or keywords.required("$DATATYPE")).upper()
        width = _byte_width(keywords, prefix, kind)
        places = [offset + place for place in _byte_order(keywords, width)]
        detector = keywords.text(f"{prefix}N") or f"P{number}"  # FCS 2.0 requires no name
        channels.append(Channel(prefix, detector, keywords.text(f"{prefix}S"), kind == "I", places))
        offset += width
    if not channels:
        raise damaged("its $PAR says that it has no channels")
    return channels


def _byte_width(keywords: Keywords, prefix: str, kind: str) -> int:
    """Return the number of bytes in which a channel stores each value."""
    if kind == "A":
        raise unsupported("events as ASCII text ($DATATYPE A)")
    if kind != "I" and kind not in _FLOAT_BITS:
        raise damaged(f"its data type is {kind!r:.40}, and not I, F, D or A")
    bits = keywords.count(f"{prefix}B")
    if bits != _FLOAT_BITS.get(kind, bits):
        raise damaged(f"its {prefix}B is {bits}, but the type {kind} has {_FLOAT_BITS[kind]} bits")
    if bits % 8 or not 0 < bits <= 64:
        raise unsupported(f"integers of {bits} bits ({prefix}B)")
    return bits // 8


def _byte_order(keywords: Keywords, width: int) -> list[int]:
    """Return the offsets of a value's bytes, least significant first, as $BYTEORD gives them."""
    written = keywords.required("$BYTEORD")
    ranks = [rank.strip() for rank in written.split(",")]
    ascending = [str(rank + 1) for rank in range(len(ranks))]
    if ranks == ascending:
        return list(range(width))
    if ranks == ascending[::-1]:
        return list(reversed(range(width)))
    if sorted(ranks) != ascending or len(ranks) != width:
        raise unsupported(f"the byte order {written!r:.40} for numbers of {width} bytes")
    return [ranks.index(rank) for rank in ascending]


def scale_values(
    events: UInt8[np.ndarray, "n bytes"], channel: Channel, keywords: Keywords
) -> Float[np.ndarray, " n"]:
    """Return a channel's values on a linear scale, with the amplifier's gain or decades undone."""
    prefix = channel.prefix
    stored = _stored_values(events, channel)
    if channel.is_integer:  # floats are linear, whatever their $PnE and $PnR say
        (span,) = keywords.numbers(f"{prefix}R", 1)
        if span:  # the bits above the range may hold the instrument's flags
            bits = min((math.ceil(span) - 1).bit_length(), 64)
            stored = stored & np.uint64(2**bits - 1)
        decades, least = keywords.numbers(f"{prefix}E", 2)
        if decades and not span:
            raise damaged(f"its logarithmic channel {channel.detector!r} has no range, {prefix}R")
        if decades:
            return 10 ** (decades * stored / span) * (least or 1)
    if channel.detector.casefold() == "time":  # whose gain, where there is one, repeats the step
        (step,) = keywords.numbers("$TIMESTEP", 1)
        return stored.astype(float) * (step or 1)
    (gain,) = keywords.numbers(f"{prefix}G", 1)
    return stored.astype(float) / (gain or 1)


def _stored_values(events: UInt8[np.ndarray, "n bytes"], channel: Channel) -> np.ndarray:
    """Return a channel's numbers as the file stores them."""
    places, kind = channel.places, "u" if channel.is_integer else "f"
    width = len(places)
    if width in (1, 2, 4, 8) and sorted(places) in (places, places[::-1]):  # NumPy has such a type
        order = "<" if places[0] < places[-1] else ">"
        return events[:, min(places) : max(places) + 1].view(f"{order}{kind}{width}")[:, 0]
    size = 8 if channel.is_integer else width
    little_endian = np.zeros((len(events), size), np.uint8)
    little_endian[:, :width] = events[:, places]
    return little_endian.view(f"<{kind}{size}")[:, 0]
