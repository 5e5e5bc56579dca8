"""Finds the files of a pretrained model, in a folder or on the Hugging Face hub."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mtt._util import describe, read_json, require

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Files:
    """Finds a model's files by name, and downloads each only when it is asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise ValueError(f"Expected a model's name or folder, got {describe(source)}.")
        self.source = os.fspath(source)
        self.revision = revision
        self.folder = Path(source).expanduser()
        self.local = bool(self.source) and self.folder.is_dir()
        if self.local and revision is not None:
            raise ValueError(f"revision= is for a name on the hub, but {source} is a folder.")
        named = isinstance(source, str) and _NAME.fullmatch(source) and not self.folder.exists()
        if not (self.local or named):
            raise FileNotFoundError(
                f"{self.source!r} is neither a folder nor a name such as 'distilbert/distilgpt2'."
            )

    def find(self, name: str) -> Path | None:
        """Return the path of a file, or `None` if the model has no such file."""
        if not self.local:
            return self._download(name)
        path = self.folder / name
        return path if path.is_file() else None

    def _download(self, name: str) -> Path | None:
        hub = require("huggingface_hub", "A download", "pretrained")
        errors = require("huggingface_hub.errors", "A download", "pretrained")
        try:
            return Path(hub.hf_hub_download(self.source, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub's, its HTTP client's and the disk's share no class
            cached = hub.try_to_load_from_cache(self.source, name, revision=self.revision)
            if cached is hub._CACHED_NO_EXIST:
                return None  # offline, and known to be absent
            raise ConnectionError(
                f"The download of {name} from {self.source} failed, and there is no folder of that "
                f"name. Check the name and the network, or pass a folder. "
                f"{type(error).__name__}: {error}"
            ) from error

    def need(self, name: str) -> Path:
        """Return the path of a file that the model cannot do without."""
        path = self.find(name)
        if path is None:
            raise FileNotFoundError(f"{self.source} has no {name}.")
        return path

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the value of every tensor, from one file or from all the shards."""
        safetensors = require("safetensors", "Reading a pretrained model", "pretrained")
        for path in self._shards():
            try:
                with safetensors.safe_open(path, framework="numpy") as file:
                    for name in file.offset_keys():
                        yield name, file.get_tensor(name)
            except (safetensors.SafetensorError, TypeError, AttributeError) as error:
                raise ValueError(
                    f"{path} is truncated, damaged, or of a type that NumPy lacks: {error}."
                ) from None

    def _shards(self) -> list[Path]:
        whole = self.find("model.safetensors")
        if whole is not None:
            return [whole]
        index = self.find("model.safetensors.index.json")
        if index is not None:
            return [self.need(name) for name in _shard_names(index)]
        raise FileNotFoundError(
            f"{self.source} has no model.safetensors, and mtt reads no other format. "
            "To convert a model, load it in transformers and call save_pretrained."
        )


def _shard_names(index: Path) -> list[str]:
    """List the files that an index names, and refuse any outside the model's folder."""

    def is_beside(name: object) -> bool:
        return isinstance(name, str) and Path(name).name == name

    shards = read_object(index).get("weight_map")
    if not isinstance(shards, dict) or not all(map(is_beside, shards.values())):
        raise ValueError(f"{index} needs a weight_map from tensors to files beside it.")
    return sorted(set(shards.values()))


def read_object(path: Path) -> dict[str, object]:
    """Read a JSON file that must hold an object."""
    data = read_json(path)
    if not isinstance(data, dict):
        raise ValueError(f"{path} must hold a JSON object, got {describe(data)}.")
    return data
