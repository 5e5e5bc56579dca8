"""Named arrays in an Orbax checkpoint, with a checksum of each of its files."""

import contextlib
import errno
import glob
import hashlib
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from mtt._util import AnyArray, Json, fingerprint, is_key, processes
from mtt.distributed import Layout, all_devices

Contents = dict[str, Json]  # "arrays": their shapes and dtypes; "files": their checksums

_BYTES_OF_METADATA = 2**11  # for each array, at most
_LARGEST_FILE = 2**31  # bytes, at which Orbax starts another


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> Contents:
    """Write a checkpoint, see that it is on the disk and reads back, and list its contents."""
    numbered = _numbered(arrays)
    if numbered and processes.alone():
        _write_alone(path, numbered)
    elif numbered:
        _write_shares(path, numbered)

    def flushed() -> dict[str, str | None]:
        if numbered:
            (path / "commit_success.txt").write_text("")  # it holds a path of this machine
        files = _files_in(path)
        for file in files.values():
            flush(file)
        return {name: fingerprint(file) for name, file in files.items()}

    contents = {
        "arrays": {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in arrays.items()},
        "files": processes.on_leader(flushed),
    }
    loaded = read_arrays(path, contents)

    def compare() -> None:
        for name, array in loaded.items():
            if array.tobytes() != arrays[name].tobytes():
                raise OSError(f"{name} did not read back from {path} as it was written.")

    processes.on_each(compare)
    return contents


def _write_alone(path: Path, arrays: dict[str, np.ndarray]) -> None:
    # Orbax takes its own path for a glob pattern, and loses the arrays if that holds a "[".
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "arrays")
        _check_room(draft.parent, arrays)
        _save(draft, arrays)
        for name, file in _files_in(draft).items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, path / name)


def _check_room(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    """If a write of Orbax's fails, each of its threads prints a traceback. So foresee that."""
    size = sum(array.nbytes + _BYTES_OF_METADATA for array in arrays.values())
    if shutil.disk_usage(folder).free < size:
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for a draft in {folder.parent}")
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(min(size, _LARGEST_FILE))  # which meets any cap on the size of a file


def _save(path: Path, arrays: Mapping[str, AnyArray]) -> None:
    try:
        with _orbax() as orbax:
            orbax.save(path, arrays)
    except ValueError as error:  # which is how TensorStore passes on the system's errors
        code = re.search(r"os_error_code='(\d+)'", str(error))
        if code is None:
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from None


def _write_shares(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Each process holds all the arrays, and writes a slice of each that divides evenly."""
    # JAX would round a float64. It stays in NumPy, and the leader writes it whole.
    kept = {k: x for k, x in arrays.items() if jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype}
    with jax.set_mesh(None):
        _save(path, arrays | Layout(all_devices()).place(kept))


def check_sharable(folder: Path) -> None:
    """Refuse a folder that the processes cannot write their shares to."""
    processes.agree({"folder": str(folder)})
    if not processes.alone() and glob.escape(str(folder)) != str(folder):
        raise ValueError(f"Orbax cannot write shards to {folder}. Choose a path without [, * or ?.")


def check_files(path: Path, contents: Contents) -> None:
    """Refuse a checkpoint whose files are not those that were written."""
    files = _files_in(path)
    for name, checksum in contents["files"].items():
        if name not in files or fingerprint(files[name]) != checksum:
            state = "truncated or damaged" if name in files else "missing"
            raise ValueError(f"{path / name} is {state}, so the model cannot be loaded.")


def read_arrays(path: Path, contents: Contents) -> dict[str, np.ndarray]:
    """The arrays, exactly as they were written, or else a `ValueError`."""
    processes.on_each(lambda: check_files(path, contents))
    listed = contents["arrays"]
    arrays = {name: np.empty(x["shape"], jnp.dtype(x["dtype"])) for name, x in listed.items()}
    blanks = _numbered(arrays)
    if not blanks:
        return arrays
    with _orbax() as orbax:
        loaded = orbax.load(path, blanks)
    return {name: loaded.get(str(i), arrays[name]) for i, name in enumerate(sorted(arrays))}


def flush(file: Path) -> None:
    """Wait until a file is on the disk."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


def digest(tree: PyTree) -> str:
    """A checksum of some arrays, with their shapes and types."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = np.ascontiguousarray(bare(leaf))
        total.update(f"{array.dtype}{array.shape}".encode())
        total.update(array.reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def bare(leaf: AnyArray) -> np.ndarray:
    """An array, or a key's bits, on the host."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _numbered(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Orbax makes file names of its keys, so it gets numbers, in the order of the sorted names.

    It refuses an array without entries, whose shape in the manifest tells all.
    """
    return {str(i): arrays[name] for i, name in enumerate(sorted(arrays)) if arrays[name].size}


def _files_in(path: Path) -> dict[str, Path]:
    return {x.relative_to(path).as_posix(): x for x in sorted(path.rglob("*")) if x.is_file()}


@contextlib.contextmanager
def _orbax() -> Iterator[ModuleType]:
    """Orbax numbers its saves and loads, so all processes must take part in each."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jax.sharding.SingleDeviceSharding is deprecated")
        import orbax.checkpoint.experimental.v1 as orbax  # here, because it is slow to import

        yield orbax
