"""Parses the TEXT segment of an FCS file, which holds keywords and their values."""

import math
import re
from collections.abc import Iterator

from mtt.tables._fcs._header import damaged

_ABSENT = "", "NA", "N/A"  # as writers spell a number that they do not have
# The keywords that decide how events are read.
_DECISIVE = re.compile(
    rb"(?i)\$P\d+[A-Z]+|\$?SPILL(OVER)?|"
    rb"\$((BEGIN|END)(DATA|STEXT)|BYTEORD|COMP|DATATYPE|MODE|NEXTDATA|PAR|TIMESTEP|TOT)"
)


class Keywords:
    """A file's keywords, in upper case. A bad value is an error only when it is looked up."""

    def __init__(self, segment: bytes) -> None:
        self._values: dict[str, list[str]] = {}
        for keyword, value in _split_pairs(segment):
            self._values.setdefault(_decode(keyword).upper(), []).append(_decode(value))

    def supplement(self, segment: bytes) -> None:
        """Add the keywords of a supplemental TEXT segment, which never overrule the first."""
        self._values = Keywords(segment)._values | self._values

    def text(self, keyword: str) -> str:
        """Return a keyword's value, or "" if the file has none."""
        values = list(dict.fromkeys(filter(None, self._values.get(keyword, []))))
        if len(values) > 1:
            raise damaged(f"it gives {keyword} as both {values[0]!r:.40} and {values[1]!r:.40}")
        return next(iter(values), "")

    def required(self, keyword: str) -> str:
        """Return the value of a keyword without which the events cannot be read."""
        if not self.text(keyword):
            raise damaged(f"it lacks the keyword {keyword}")
        return self.text(keyword)

    def count(self, keyword: str) -> int:
        """Return the value of a required keyword as a whole number."""
        value = self.required(keyword)
        if not re.fullmatch(r"[0-9]{1,30}", value):
            raise damaged(f"its {keyword} is {value!r:.40}, and not a whole number")
        return int(value)

    def numbers(self, keyword: str, count: int) -> list[float]:
        """Return a value as `count` numbers that are not negative, or as zeros if it is absent."""
        value = self.text(keyword)
        if value.upper() in _ABSENT:
            return [0.0] * count
        numbers = list(map(as_number, value.split(",")))
        if len(numbers) != count or not all(0 <= number < math.inf for number in numbers):
            expected = "a number" if count == 1 else f"{count} numbers"
            raise damaged(f"its {keyword} is {value!r:.40}, and not {expected} from 0 up")
        return numbers


def as_number(text: str) -> float:
    """Parse a float, or return NaN."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def _split_pairs(segment: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keywords and values of a segment, whose first byte is its delimiter.

    In a value, a doubled delimiter stands for one. Straight after a keyword it encloses an empty
    value, which the standard forbids and many instruments write.
    """
    delimiter = segment[:1]
    segment = segment.rstrip(b" \0".replace(delimiter, b""))
    mark = re.escape(delimiter)
    pair = re.compile(rb"([^%b]++)%b?+((?:[^%b]|%b%b)*+)(%b|\Z)" % ((mark,) * 6))
    keyword, value = b"", b""
    place = 1
    while found := pair.search(segment, place):
        if _DECISIVE.fullmatch(found[2]) and not found[1].startswith(b"$"):
            # The last value held a single delimiter, as dates and names of dyes often do.
            # Taken for a keyword, its rest would swap all later keywords with their values.
            value += delimiter + found[1]
            place = found.start(2)
            continue
        yield keyword, value
        keyword, value = found[1], found[2].replace(2 * delimiter, delimiter)
        if not found[3]:
            value = value.rstrip(delimiter)
        place = found.end()
    yield keyword, value


def _decode(word: bytes) -> str:
    """Decode UTF-8, which FCS 3.1 prescribes, or else the Latin-1 of older instruments."""
    try:
        return word.decode().strip()
    except UnicodeDecodeError:
        return word.decode("latin-1").strip()
