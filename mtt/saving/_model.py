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
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._util.checks import describe
from mtt._util.files import others, read_json
from mtt._util.warn import warn
from mtt.distributed import _processes as processes
from mtt.saving._architecture import (
    CUSTOMISED,
    NeedsSkeleton,
    build_model,
    describe_model,
    mismatch,
    named_arrays,
)
from mtt.saving._arrays import check_sharable, digest, flush, read_arrays, write_arrays

FORMAT_VERSION = 1
TRAINING = "<training>/"  # the prefix of the arrays that only resuming needs
RUN = "run.json"
_MANIFEST = "model.json"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}")


def save(model: nnx.Module, path: str | os.PathLike[str]) -> None:
    """Save a model to a folder that is new, empty, or holds a saved model, which is replaced.

    The save is atomic. It keeps neither the model's kernel nor any code. Under
    `jax.distributed` every process must call it, with the same model and folder.

    Args:
        model: Any flax module. If it holds code of your own, `load` will need a skeleton.
        path: The folder. It is made if need be.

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
    check_sharable(folder)
    processes.on_each(lambda: check_destination(folder))
    arrays, architecture = named_arrays(model), describe_model(model)
    if architecture.get("foreign", "").startswith(CUSTOMISED):
        warn(
            f"This {type(model).__name__} has parts or attributes that its constructor does not "
            "give it. To load it, you will have to build it again and pass it as skeleton=."
        )
    if not processes.alone():
        processes.agree({"model": digest(arrays)})
        processes.check_shared(folder)
    commit(folder, architecture, arrays)


def commit(folder: Path, architecture: Any, arrays: dict[str, Any], **entries: Any) -> None:
    """Write a model to a folder that is known to be ours, with any more entries in its manifest."""
    replaced, name = processes.on_leader(
        lambda: (_saved_arrays(folder), f"arrays-{secrets.token_hex(8)}")
    )
    is_new, draft = not folder.exists(), folder / f"{name}.json"

    def write_draft(manifest: dict[str, Any]) -> None:
        manifest["sha256"] = _digest(manifest)
        draft.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        flush(draft)

    def publish() -> None:
        draft.replace(folder / _MANIFEST)
        if replaced:
            shutil.rmtree(folder / replaced, ignore_errors=True)

    try:
        folder.mkdir(parents=True, exist_ok=True)
        manifest = {
            "format": "mtt",
            "format_version": FORMAT_VERSION,
            "mtt_version": importlib.metadata.version("mtt"),
            "architecture": architecture,
            "folder": name,
            **entries,
            **write_arrays(folder / name, {key: np.asarray(x) for key, x in arrays.items()}),
        }
        processes.on_leader(lambda: write_draft(manifest))
    except BaseException:
        if processes.leads():  # it alone can know that it will not publish
            shutil.rmtree(folder / name, ignore_errors=True)
            with contextlib.suppress(OSError):
                draft.unlink(missing_ok=True)
                if is_new:
                    folder.rmdir()
        raise
    processes.on_leader(publish)


def load(path: str | os.PathLike[str], skeleton: nnx.Module | None = None) -> Any:
    """Load a saved model. No code from the folder is run.

    Args:
        path: The folder that `save` wrote, a run's folder, or one of `fit`'s checkpoints.
        skeleton: Needed only if the model holds a function or a map of your own. Build the model
            as you did before, with any parameters. A copy of it gets the saved ones.
    """
    folder = Path(path).expanduser().absolute()
    manifest = processes.on_each(lambda: _read_manifest(folder))
    saved = {name: x for name, x in manifest["arrays"].items() if not name.startswith(TRAINING)}
    if skeleton is None:
        model = _build(folder, manifest["architecture"])
    elif isinstance(skeleton, nnx.Module):
        model = skeleton
    else:
        raise ValueError(f"skeleton must be a model, got {describe(skeleton)}.")

    targets = named_arrays(model)
    for name in sorted(saved.keys() | targets.keys()):
        has = tuple(saved[name]["shape"]) if name in saved else "nothing"
        needs = tuple(jnp.shape(targets[name])) if name in targets else "nothing"
        if has != needs:
            raise ValueError(f"At {name}, {folder} holds {has}, but the model has {needs}.")
    if skeleton is not None and (change := mismatch(manifest["architecture"], skeleton)):
        raise ValueError(f"The skeleton is not the model that {folder} holds: {change}.")

    rounded = {name: x["dtype"] for name, x in saved.items() if _would_round(x["dtype"])}
    for name, dtype in rounded.items():
        if not isinstance(targets[name], np.ndarray):  # a skeleton's NumPy array can stay one
            raise ValueError(
                f"{folder} holds {name} in {dtype}, which JAX would round. "
                "First call jax.config.update('jax_enable_x64', True)."
            )
    arrays = read_arrays(folder / manifest["folder"], manifest)
    graph, state = nnx.split(model)
    leaves = [arrays[name] if name in rounded else jnp.asarray(arrays[name]) for name in targets]
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), leaves))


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


def read_training(folder: Path, arrays: bool = True) -> tuple[Any, dict[str, np.ndarray]]:
    """What a checkpoint of training holds besides its model."""
    manifest = _read_manifest(folder)
    if "training" not in manifest:
        raise ValueError(
            f"{folder} holds a saved model, and no checkpoint of training. Nothing changed. "
            "Choose another folder."
        )
    named = read_arrays(folder / manifest["folder"], manifest) if arrays else {}
    own = {k.removeprefix(TRAINING): x for k, x in named.items() if k.startswith(TRAINING)}
    return manifest["training"], own


def check_destination(folder: Path) -> str | None:
    """Refuse a path that is not ours. Return the name of the arrays that a save will replace."""
    if not folder.exists():
        return None
    if folder.is_dir() and all(_ARRAYS.match(entry.name) for entry in others(folder)):
        return None  # empty, or left by a first save that was killed
    try:
        if (folder / RUN).is_file() and b'"mtt-run"' in (folder / RUN).read_bytes():
            raise ValueError(f"{folder} holds a run of mtt fit.")
        return _read_manifest(folder)["folder"]
    except ValueError as error:
        raise ValueError(
            f"{error} Nothing was saved, and nothing changed. Choose another path."
        ) from None


def sweep(folder: Path, model_too: bool = False) -> None:
    """Remove what killed saves have left. Only the holder of the folder's lock may do so."""
    if model_too:
        (folder / _MANIFEST).unlink(missing_ok=True)
    kept = _saved_arrays(folder)
    for entry in others(folder):
        if _ARRAYS.fullmatch(re.sub(r"\.(json|orbax-.*)$", "", entry.name)) and entry.name != kept:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _saved_arrays(folder: Path) -> str | None:
    return _read_manifest(folder)["folder"] if (folder / _MANIFEST).exists() else None


def _read_manifest(folder: Path) -> dict[str, Any]:
    file = folder / _MANIFEST
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist. Pass the folder that mtt.save wrote.")
    if not file.is_file():
        cause = f"it has no {_MANIFEST}" if folder.is_dir() else "it is not a folder"
        raise ValueError(f"{folder} is not a saved mtt model: {cause}.")
    manifest = read_json(file)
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
    checksum = manifest.pop("sha256", None)
    if checksum != _digest(manifest) or not _ARRAYS.fullmatch(manifest["folder"]):
        raise ValueError(f"{file} is damaged or was edited: its checksum does not match.")
    return manifest


def _would_round(dtype: str) -> bool:
    return jax.dtypes.canonicalize_dtype(dtype) != jnp.dtype(dtype)


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
