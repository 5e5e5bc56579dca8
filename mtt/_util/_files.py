"""Atomic writes of files, and locks that give a folder one writer."""

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

Json = Any  # what `json.loads` returns, whose shape only its reader knows

LOCK = ".lock"
DRAFT = ".mtt-draft-"  # how the name of a file that is still being written begins
_FAILED = "Nothing was lost, but mtt could not write"


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Name this path in any `OSError`, which would otherwise name a temporary file or none."""
    try:
        yield
    except OSError as error:
        if not error.strerror or error.strerror.startswith(_FAILED):  # it is in mtt's words already
            raise
        raise type(error)(error.errno, f"{_FAILED} {path}: {error.strerror}.") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which atomically replaces `path` once it is on the disk."""
    path = path.resolve()  # a link stays a link
    draft = path.with_name(DRAFT + secrets.token_hex(8))
    try:
        with writing_to(path), draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a text file atomically."""
    with replacing(path) as file:
        file.write(text.encode())


def read_json(path: Path) -> Json:
    """Read a JSON file, or raise a `ValueError` that says it is damaged."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}.") from None


def fingerprint(path: object) -> str | None:
    """Return the SHA-256 of a file's contents, or `None` if this is not the path of a file."""
    if not (isinstance(path, str | os.PathLike) and Path(path).expanduser().is_file()):
        return None
    with Path(path).expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def others(folder: Path) -> list[Path]:
    """List what a folder holds, apart from its lock and a killed process's temporary files."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Choose a folder.")
    entries = sorted(folder.iterdir()) if folder.exists() else []
    return [entry for entry in entries if entry.name != LOCK and not entry.name.startswith(DRAFT)]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the lock of a folder. The system frees it however the process ends."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(
            f"Another process is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    with held:
        for draft in folder.glob(DRAFT + "*"):
            draft.unlink()
        yield
