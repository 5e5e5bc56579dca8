"""Reads a file's bytes, and decompresses them within the limit on a table's size."""

import io
import zipfile
from pathlib import Path
from typing import IO

from xopen import xopen

from mtt._util import listed
from mtt.tables._raw_table import check_size

ZIP = b"PK\x03\x04"  # the first bytes of an archive, such as an .xlsx workbook

_CHUNK_BYTES = 2**22
_MAX_BUFFERED_BYTES = 2**26
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}  # in which .xlsx and .ods say what they are


def peek(path: Path, size: int) -> bytes:
    """Return a file's first bytes. A pipe gives none, because reading would consume them."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def unpack(path: Path) -> bytes:
    """Return a file's contents, decompressed if they are gzip, bzip2, xz, zstd or zip."""
    table = str(path)
    check_size(table, size=path.stat().st_size)
    with path.open("rb") as opened:
        # Without a name, xopen goes by the contents. A pipe can be read only once.
        file = io.FileIO(opened.fileno(), closefd=False)
        source = io.BufferedReader(file) if file.seekable() else io.BytesIO(opened.read())
        try:
            return _read_within_limit(source, table)
        except (ValueError, MemoryError):
            raise
        except Exception as error:  # each codec has an error of its own
            raise ValueError(
                f"{table} is a workbook or a compressed file that is damaged: {error}"
            ) from None


def check_archive_size(archive: zipfile.ZipFile, table: str) -> None:
    """Raise a `ValueError` if an archive would be too large once unpacked."""
    check_size(table, size=sum(member.file_size for member in archive.infolist()))


def _read_within_limit(source: IO[bytes], table: str) -> bytes:
    """Measure a large file in a first pass, so that refusing it takes little memory."""
    stream = _open_decompressed(source, table)
    chunks: list[bytes] = []
    size = lines = 0
    while chunk := stream.read(_CHUNK_BYTES):
        size += len(chunk)
        lines += chunk.count(b"\n")
        check_size(table, lines - 1, size)
        if size <= _MAX_BUFFERED_BYTES:
            chunks.append(chunk)
    if size <= _MAX_BUFFERED_BYTES:
        return b"".join(chunks)
    return _open_decompressed(source, table).read(size)


def _open_decompressed(source: IO[bytes], table: str) -> IO[bytes]:
    """Open the contents from their start. A workbook is a zip archive that stays packed."""
    source.seek(0)
    is_archive = source.read(len(ZIP)) == ZIP
    source.seek(0)
    if not is_archive:
        return xopen(source, "rb", threads=0)
    archive = zipfile.ZipFile(source)
    check_archive_size(archive, table)
    files = [member.filename for member in archive.infolist() if not member.is_dir()]
    names = [name for name in files if not Path(name).name.startswith(".")]  # macOS adds those
    if len(names) == 1:
        return archive.open(names[0])
    if _WORKBOOK_PARTS.isdisjoint(names):
        raise ValueError(f"{table} holds {len(names)} files: {listed(names, 5)}. Unpack the table.")
    source.seek(0)
    return source
