"""Saves an object that holds a model, such as a fitted estimator, as that model and some JSON."""

from typing import Protocol, Self

from flax import nnx

from mtt._util import Json
from mtt.saving._manifest import Manifest
from mtt.saving._registry import look_up


class Holder(Protocol):
    """What `save` and `load` ask of such an object."""

    def as_model(self) -> tuple[nnx.Module, Json]: ...

    @classmethod
    def from_model(cls, model: nnx.Module, saved: Json) -> Self: ...


_BY_NAME: dict[str, type[Holder]] = {}


def add_holder(name: str, cls: type[Holder]) -> None:
    """Enter one of mtt's classes, under a name that must never change."""
    _BY_NAME[name] = cls


def taken_apart(value: nnx.Module | Holder) -> tuple[nnx.Module | Holder, Manifest]:
    """Return a holder's model and the entries for its manifest. Any other value stays as it is."""
    for name, cls in _BY_NAME.items():
        if type(value) is cls:
            model, fields = cls.as_model(value)  # pyright: ignore[reportArgumentType]
            return model, {"holder": {"name": name, "fields": fields}}
    return value, {}


def put_together(model: nnx.Module, manifest: Manifest) -> nnx.Module | Holder:
    """Return the holder that the manifest describes, or else the model itself."""
    if "holder" not in manifest:
        return model
    name = manifest["holder"]["name"]
    cls = look_up(_BY_NAME, name)
    if cls is None:
        raise ValueError(f"This folder holds a {name}, which is newer than this mtt. Upgrade mtt.")
    return cls.from_model(model, manifest["holder"]["fields"])
