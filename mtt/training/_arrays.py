"""Named arrays in an Orbax checkpoint, with a checksum of each of its files."""

import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from mtt._files import fingerprint

Contents = dict[str, dict[str, Any]]  # "arrays": their shapes and dtypes; "files": their checksums


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> Contents:
    """Write a checkpoint, see that it is on the disk and reads back, and list its contents."""
    if arrays:
        # Orbax takes its own path for a glob pattern, and loses the arrays if that holds a "[".
        with tempfile.TemporaryDirectory() as scratch, _orbax() as orbax:
            draft = Path(scratch, "arrays")
            orbax.save(draft, _numbered(arrays))
            (draft / "commit_success.txt").write_text("")  # it holds a path of this machine
            shutil.move(draft, path)
    files = _files(path)
    for file in files.values():
        flush(file)
    contents = {
        "arrays": {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in arrays.items()},
        "files": {name: fingerprint(file) for name, file in files.items()},
    }
    for name, array in read_arrays(path, contents).items():
        if array.tobytes() != arrays[name].tobytes():
            raise OSError(f"{name} did not read back from {path} as it was written.")
    return contents


def read_arrays(path: Path, contents: Contents) -> dict[str, np.ndarray]:
    """The arrays, exactly as they were written, or else a `ValueError`."""
    files = _files(path)
    for name, checksum in contents["files"].items():
        if name not in files or fingerprint(files[name]) != checksum:
            state = "truncated or damaged" if name in files else "missing"
            raise ValueError(f"{path / name} is {state}, so the model cannot be loaded.")
    listed = contents["arrays"]
    if not listed:
        return {}
    blanks = {name: np.empty(x["shape"], jnp.dtype(x["dtype"])) for name, x in listed.items()}
    with _orbax() as orbax:
        loaded = orbax.load(path, _numbered(blanks))
    return {name: loaded[str(i)] for i, name in enumerate(sorted(listed))}


def flush(file: Path) -> None:
    """Wait until a file is on the disk."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


def _numbered(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Orbax makes file names of its keys, so it gets numbers, in the order of the sorted names."""
    return {str(i): arrays[name] for i, name in enumerate(sorted(arrays))}


def _files(path: Path) -> dict[str, Path]:
    return {x.relative_to(path).as_posix(): x for x in sorted(path.rglob("*")) if x.is_file()}


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jax.sharding.SingleDeviceSharding is deprecated")
        import orbax.checkpoint.experimental.v1 as orbax  # here, because it is slow to import

        yield orbax
