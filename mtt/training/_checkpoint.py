"""Saves a model as a folder: `model.json`, and the Orbax checkpoint that it names.

A save writes its arrays under a new name, and then replaces `model.json` in one step. So the
folder holds a whole model at every moment, and other files in it are left alone.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._checks import describe
from mtt.maps import Model
from mtt.training._architecture import NeedsSkeleton, build_model, describe_model

FORMAT_VERSION = 1
_MANIFEST = "model.json"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}")


def save(model: nnx.Module, path: str | os.PathLike[str]) -> None:
    """Save a model to a folder that is new, empty, or holds a saved model, which is replaced.

    The save is atomic. It keeps neither the model's kernel nor any code.

    >>> mtt.save(mtt.Transformer(2, 2, width=8, depth=1, rngs=nnx.Rngs(0)), "runs/a")
    >>> mtt.load("runs/a").width
    8
    """
    if not isinstance(model, nnx.Module):
        raise ValueError(
            f"save takes a model and then a path, got {describe(model)} as the model. "
            "After fit, pass result.model."
        )
    folder = Path(path).expanduser().absolute()
    replaced = check_destination(folder)
    arrays = {name: np.asarray(array) for name, array in _named_arrays(model).items()}
    name = f"arrays-{secrets.token_hex(8)}"
    manifest = {
        "format": "mtt",
        "format_version": FORMAT_VERSION,
        "mtt_version": importlib.metadata.version("mtt"),
        "architecture": _architecture(model),
        "folder": name,
        "arrays": {name: _fingerprint(array) for name, array in arrays.items()},
    }
    manifest["sha256"] = _digest(manifest)

    is_new, draft = not folder.exists(), folder / f"{name}.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if arrays:
            with _orbax() as orbax:
                orbax.save(folder / name, _numbered(arrays))
        draft.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        _flush(folder / name, draft)
    except BaseException:
        _remove(*folder.glob(f"{name}*"))
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
    draft.replace(folder / _MANIFEST)
    if replaced:
        _remove(folder / replaced)


def load(path: str | os.PathLike[str], skeleton: nnx.Module | None = None) -> Any:
    """Load a saved model. No code from the folder is run.

    Args:
        path: The folder that `save` wrote.
        skeleton: Needed only if the model holds a function or a map of your own. Build the model
            as you did before, with any parameters. A copy of it gets the saved ones.
    """
    folder = Path(path).expanduser().absolute()
    manifest = _read_manifest(folder)
    saved = manifest["arrays"]
    if skeleton is None:
        model = _build(folder, manifest["architecture"])
    elif isinstance(skeleton, nnx.Module):
        model = skeleton
    else:
        raise ValueError(f"skeleton must be a model, got {describe(skeleton)}.")

    targets = _named_arrays(model)
    for name in sorted(saved.keys() | targets.keys()):
        has = tuple(saved[name]["shape"]) if name in saved else "nothing"
        needs = tuple(jnp.shape(targets[name])) if name in targets else "nothing"
        if has != needs:
            raise ValueError(f"At {name}, {folder} holds {has}, but the model has {needs}.")
    if skeleton is not None and (
        change := _difference(manifest["architecture"], _architecture(skeleton))
    ):
        raise ValueError(f"The skeleton is not the model that {folder} holds: {change}.")

    arrays = _read_arrays(folder, manifest)
    graph, state = nnx.split(model)
    return nnx.merge(
        graph, jax.tree.unflatten(jax.tree.structure(state), [arrays[name] for name in targets])
    )


def _named_arrays(model: nnx.Module) -> dict[str, Any]:
    """The model's arrays by path, in the order of its state's leaves."""
    named = {}
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        leaves = jax.tree.leaves(variable)
        for i, leaf in enumerate(leaves):
            name = "/".join(map(str, [*path, i] if len(leaves) > 1 else path))
            if jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key):
                raise ValueError(
                    f"The model holds a random key at {name}. Pass keys as key= instead."
                )
            named[name] = leaf
    return named


def _architecture(model: nnx.Module) -> Any:
    """The model's description, unless edits since it was built make that description false."""

    def outline(model: Any) -> Any:
        plain = model.with_kernel(None) if isinstance(model, Model) else model
        return jax.tree.structure(plain), {
            name: jnp.shape(x) for name, x in _named_arrays(plain).items()
        }

    architecture = describe_model(model)
    try:
        faithful = outline(build_model(architecture)) == outline(model)
    except NeedsSkeleton:
        return architecture
    except ValueError:
        faithful = False
    return architecture if faithful else {"foreign": f"customised {type(model).__name__}"}


def _build(folder: Path, architecture: Any) -> nnx.Module:
    try:
        return build_model(architecture)
    except NeedsSkeleton as error:
        raise ValueError(
            f"The model in {folder} holds code of your own ({error}), which is never saved. "
            "Build the model again, and call mtt.load(path, skeleton=model)."
        ) from None
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"The model in {folder} cannot be built: {error}. Upgrade mtt.") from error


def _difference(saved: Any, given: Any, where: str = "the top") -> str | None:
    """The first place where two architectures differ. Users may rename their own code."""
    if isinstance(saved, dict) and isinstance(given, dict):
        if "foreign" in saved or "foreign" in given:
            return None
        if saved.keys() == given.keys() or where == "arguments":
            pairs = [(saved[key], given.get(key), key) for key in saved]
            return next(filter(None, (_difference(*pair) for pair in pairs)), None)
    if isinstance(saved, list) and isinstance(given, list) and len(saved) == len(given):
        return next(
            filter(None, (_difference(a, b, where) for a, b in zip(saved, given, strict=True))),
            None,
        )
    return None if saved == given else f"at {where}, it has {given} in place of {saved}"


def check_destination(folder: Path) -> str | None:
    """Refuse a path that is not ours. Return the name of the arrays that a save will replace."""
    if not folder.exists():
        return None
    if folder.is_dir() and all(_ARRAYS.match(entry.name) for entry in folder.iterdir()):
        return None  # empty, or left by a first save that was killed
    try:
        return _read_manifest(folder)["folder"]
    except ValueError as error:
        raise ValueError(
            f"{error} Nothing was saved, and nothing changed. Choose another path."
        ) from None


def _read_manifest(folder: Path) -> dict[str, Any]:
    file = folder / _MANIFEST
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist. Pass the folder that mtt.save wrote.")
    if not file.is_file():
        cause = f"it has no {_MANIFEST}" if folder.is_dir() else "it is not a folder"
        raise ValueError(f"{folder} is not a saved mtt model: {cause}.")
    try:
        manifest = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is truncated or damaged: {error}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != "mtt":
        raise ValueError(
            f"{folder} is not a saved mtt model: its {_MANIFEST} is another program's."
        )
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, which is newer than this mtt's "
            f"{FORMAT_VERSION}. Upgrade mtt."
        )
    if manifest.pop("sha256", None) != _digest(manifest) or not _ARRAYS.fullmatch(
        manifest["folder"]
    ):
        raise ValueError(f"{file} is damaged or was edited: its checksum does not match.")
    return manifest


def _read_arrays(folder: Path, manifest: dict[str, Any]) -> dict[str, jax.Array]:
    saved = manifest["arrays"]
    for name, entry in saved.items():
        if jax.dtypes.canonicalize_dtype(entry["dtype"]) != jnp.dtype(entry["dtype"]):
            raise ValueError(
                f"{folder} holds {name} in {entry['dtype']}, which JAX would round. "
                "First call jax.config.update('jax_enable_x64', True)."
            )
    if not saved:
        return {}
    blanks = {name: np.empty(x["shape"], jnp.dtype(x["dtype"])) for name, x in saved.items()}
    damaged = f"{folder} is truncated or damaged"
    with _orbax() as orbax:
        try:
            loaded = orbax.load(folder / manifest["folder"], _numbered(blanks))
        except Exception as error:  # Orbax and TensorStore raise many kinds, the bare one too
            raise ValueError(f"{damaged}: Orbax cannot read {manifest['folder']}.") from error
    arrays = {
        name: loaded[number] for number, name in _numbered({name: name for name in saved}).items()
    }
    for name, array in arrays.items():
        if _fingerprint(array) != saved[name]:
            raise ValueError(f"{damaged}: the checksum of {name} does not match.")
    return {name: jnp.asarray(array) for name, array in arrays.items()}


def _numbered(arrays: dict[str, Any]) -> dict[str, Any]:
    """Orbax makes file names of its keys, so it gets numbers, in the order of the sorted paths."""
    return {str(i): arrays[name] for i, name in enumerate(sorted(arrays))}


def _fingerprint(array: np.ndarray) -> dict[str, Any]:
    digest = hashlib.sha256(array.tobytes()).hexdigest()
    return {"shape": list(array.shape), "dtype": array.dtype.name, "sha256": digest}


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jax.sharding.SingleDeviceSharding is deprecated")
        import orbax.checkpoint.experimental.v1 as orbax  # here, because it is slow to import

        yield orbax


def _flush(arrays: Path, draft: Path) -> None:
    """Put the new files on the disk before the manifest points to them."""
    for file in [*arrays.rglob("*"), draft]:
        if file.is_file():
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
