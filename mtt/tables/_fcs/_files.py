"""Finds, names and opens the FCS files at a path."""

import collections
import mmap
import re
from pathlib import Path

from mtt.tables._fcs._header import HEADER_SIZE, Contents, is_fcs
from mtt.tables._unpack import peek, unpack

SUFFIX = re.compile(r"(?i)\.(fcs|lmd)(\.(gz|bz2|xz|zst))?$")


def find_fcs_files(path: Path) -> list[Path]:
    """Return the path itself if it is an FCS file, or the visible FCS files in a folder."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    return list(filter(_is_sample, files))


def _is_sample(file: Path) -> bool:
    """Recognise an FCS file by its contents, or by its suffix so that a damaged one is reported."""
    if SUFFIX.search(file.name):
        return not file.is_dir()
    return is_fcs(peek(file, HEADER_SIZE))


def sample_names(files: list[Path]) -> list[str]:
    """Name each file without its suffix, unless files differ only there, as a.001 and a.002 do."""
    stems = [SUFFIX.sub("", file.name) if SUFFIX.search(file.name) else file.stem for file in files]
    counts = collections.Counter([*stems, *(file.name for file in files if file.suffix)])
    pairs = zip(files, stems, strict=True)
    return [stem if counts[stem] == 1 else file.name for file, stem in pairs]


def open_contents(file: Path) -> Contents:
    """Unpack a compressed file, or map a plain one, which then takes no memory until it is read."""
    if not is_fcs(peek(file, HEADER_SIZE)):
        return unpack(file)
    with file.open("rb") as opened:
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
