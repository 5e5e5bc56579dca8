"""Writes and reads named arrays as an Orbax checkpoint, with a checksum of each of its files."""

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
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PyTree

from mtt._util import AnyArray, Json, fingerprint, is_key, processes

Contents = dict[str, Json]  # "arrays": their shapes and dtypes; "files": their checksums

_BYTES_OF_METADATA = 2**11  # for each array, at most
_LARGEST_FILE = 2**31  # bytes, at which Orbax starts another


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> Contents:
    """Write a checkpoint, check that it is on the disk and reads back, and list its contents."""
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
            _flush(file)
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
    """Write a checkpoint from a single process, by way of a temporary folder."""
    # Orbax takes its own path for a glob pattern, and loses the arrays if that holds a "[".
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "arrays")
        _check_room(draft.parent, arrays)
        _save(draft, arrays)
        for name, file in _files_in(draft).items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, path / name)


def _check_room(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    """Raise before Orbax runs out of room, since each of its threads would print a traceback."""
    size = sum(array.nbytes + _BYTES_OF_METADATA for array in arrays.values())
    if shutil.disk_usage(folder).free < size:
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for a draft in {folder.parent}")
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(min(size, _LARGEST_FILE))  # which meets any cap on the size of a file


def _save(path: Path, arrays: Mapping[str, AnyArray]) -> None:
    """Call Orbax, and raise a failure of the file system as an `OSError`."""
    try:
        with _orbax() as orbax:
            orbax.save(path, arrays)
    except ValueError as error:  # which is how TensorStore passes on the system's errors
        code = re.search(r"os_error_code='(\d+)'", str(error))
        if code is None:
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from None


def _write_shares(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write from several processes. Each holds all the arrays, and writes a slice of each."""
    everywhere = NamedSharding(Mesh(np.array(jax.devices()), ("devices",)), jax.P())
    with jax.set_mesh(None):
        # An array that JAX would round stays in NumPy, and the leader writes it whole.
        replicated = {
            name: jax.make_array_from_callback(array.shape, everywhere, array.__getitem__)
            for name, array in arrays.items()
            if fits_jax(array)
        }
        _save(path, arrays | replicated)


def fits_jax(array: np.ndarray) -> bool:
    """Return whether JAX can hold the array as it is. By default it rounds float64 to float32."""
    return jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype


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
    """Read the arrays exactly as they were written, or raise a `ValueError`."""
    processes.on_each(lambda: check_files(path, contents))
    listed = contents["arrays"]
    arrays = {name: np.empty(x["shape"], jnp.dtype(x["dtype"])) for name, x in listed.items()}
    blanks = _numbered(arrays)
    if not blanks:
        return arrays
    with _orbax() as orbax:
        loaded = orbax.load(path, blanks)
    return {name: loaded.get(str(i), arrays[name]) for i, name in enumerate(sorted(arrays))}


def _flush(file: Path) -> None:
    """Wait until a file is on the disk."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


def digest(tree: PyTree) -> str:
    """Return a checksum of the arrays in a pytree, with their shapes and types."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = np.ascontiguousarray(bare(leaf))
        total.update(f"{array.dtype}{array.shape}".encode())
        total.update(array.reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def bare(leaf: AnyArray) -> np.ndarray:
    """Return an array, or the bits of a random key, as a NumPy array."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _numbered(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Number the arrays in the order of their sorted names, as Orbax makes file names of keys.

    Orbax refuses an empty array, so those are left out. Their shapes are in the manifest.
    """
    return {str(i): arrays[name] for i, name in enumerate(sorted(arrays)) if arrays[name].size}


def _files_in(path: Path) -> dict[str, Path]:
    """List all the files below a folder, by their relative paths."""
    return {x.relative_to(path).as_posix(): x for x in sorted(path.rglob("*")) if x.is_file()}


@contextlib.contextmanager
def _orbax() -> Iterator[ModuleType]:
    """Import Orbax. It numbers its saves and loads, so all processes must take part in each."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jax.sharding.SingleDeviceSharding is deprecated")
        import orbax.checkpoint.experimental.v1 as orbax  # here, because it is slow to import

        yield orbax
