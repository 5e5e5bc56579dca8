"""The folder of a model, a checkpoint or a run: `model.json`, and the arrays that it names.

A write puts its arrays under a new name, and then replaces `model.json` in one step. So the folder
holds a whole model at every moment, and other files in it are left alone.
"""

import contextlib
import hashlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mtt._util import AnyArray, Json, __version__, others, processes, writing_to
from mtt.saving._arrays import check_files, read_arrays, write_arrays
from mtt.saving._manifest import MODEL, RUN, Manifest

_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}")


def write_model(
    folder: Path, architecture: Json, arrays: dict[str, AnyArray], **entries: Json
) -> None:
    """Write a model to a folder that is known to be ours, with any more entries in its manifest."""
    replaced = processes.on_leader(lambda: _current_arrays(folder))
    name = processes.on_leader(lambda: f"arrays-{secrets.token_hex(8)}")
    is_new = not folder.exists()
    try:
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            contents = write_arrays(folder / name, {k: np.asarray(x) for k, x in arrays.items()})
        manifest = {
            "mtt_version": __version__,
            "architecture": architecture,
            "folder": name,
            **entries,
            **contents,
        }
        manifest["sha256"] = _checksum(MODEL.headed(manifest))
        processes.on_leader(lambda: MODEL.write(folder, manifest))
    finally:
        if processes.leads():  # it alone can know whether the manifest was replaced
            _keep_current(folder, [replaced, name], is_new)


def _keep_current(folder: Path, names: list[str | None], is_new: bool) -> None:
    """Remove the old arrays after a write, or the new ones after a failure."""
    current = _current_arrays(folder)
    for name in names:
        if name not in (None, current):
            shutil.rmtree(folder / str(name), ignore_errors=True)
    if is_new and current is None:
        with contextlib.suppress(OSError):
            folder.rmdir()


def read_manifest(folder: Path) -> Manifest:
    """Read a model's manifest, and refuse one that has changed since it was written."""
    manifest = MODEL.read(folder)
    checksum = manifest.pop("sha256", None)
    if checksum != _checksum(manifest) or not _ARRAYS.fullmatch(manifest["folder"]):
        raise ValueError(
            f"{folder / MODEL.file} is damaged or was edited: its checksum does not match."
        )
    return manifest


def arrays_in(folder: Path, manifest: Manifest) -> dict[str, np.ndarray]:
    """Read the arrays that a manifest names, under the paths with which they were saved."""
    return read_arrays(folder / manifest["folder"], manifest)


def check_whole(folder: Path) -> None:
    """Refuse a model with a file that is missing or changed, without loading it."""
    manifest = read_manifest(folder)
    check_files(folder / manifest["folder"], manifest)


def holds_arrays(folder: Path) -> bool:
    """Return whether mtt has written a model's arrays to the folder."""
    return folder.is_dir() and any(_ARRAYS.fullmatch(entry.name) for entry in folder.iterdir())


def check_destination(folder: Path) -> None:
    """Refuse a path that is neither free nor the folder of a model."""
    if not folder.exists():
        return
    if folder.is_dir() and all(_ARRAYS.match(entry.name) for entry in others(folder)):
        return  # empty, or left by a first write that was killed
    try:
        if RUN.is_in(folder) and f'"{RUN.name}"'.encode() in (folder / RUN.file).read_bytes():
            raise ValueError(f"{folder} holds {RUN.kind}.")
        read_manifest(folder)
    except ValueError as error:
        raise ValueError(
            f"{error} Nothing was saved, and nothing changed. Choose another path."
        ) from None


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Lock the folder against other writers, and remove what killed writes have left in it."""
    with processes.locked(folder):
        processes.on_leader(lambda: _sweep(folder))
        yield


def remove_model(folder: Path) -> None:
    """Remove the model from a folder that is held, the manifest first."""
    (folder / MODEL.file).unlink(missing_ok=True)
    _sweep(folder)


def _sweep(folder: Path) -> None:
    """Remove all arrays that the manifest does not name."""
    try:
        current = _current_arrays(folder)
    except ValueError:  # without the manifest, litter cannot be told from the model
        return
    for entry in others(folder):
        stem = re.sub(r"\.(json|orbax-.*)$", "", entry.name)
        if not _ARRAYS.fullmatch(stem) or entry.name == current:
            continue
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _current_arrays(folder: Path) -> str | None:
    """Return the name of the arrays' folder that the manifest gives, if there is a manifest."""
    if not MODEL.is_in(folder):
        return None
    return read_manifest(folder)["folder"]


def _checksum(manifest: Manifest) -> str:
    """Return the SHA-256 of a manifest, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
