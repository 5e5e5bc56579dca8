"""Checks whether a model is the one that a manifest describes, for skeletons and for resuming."""

from collections.abc import Iterator
from typing import TypeVar

import jax.numpy as jnp
from flax import nnx

from mtt._util import Json
from mtt.saving._architecture import named_arrays
from mtt.saving._calls import parameters_of
from mtt.saving._describing import node_of, parts_of
from mtt.saving._manifest import Manifest
from mtt.saving._migration import (
    MIGRATED_ARGUMENTS,
    MOVED_IN_BLOCK,
    added_arrays,
    apply_settings_of,
    current_paths,
)
from mtt.saving._registry import entry_named

M = TypeVar("M", bound=nnx.Module)


def migrated(model: M, manifest: Manifest) -> M:
    """Return a copy of the model, with the settings of the format in which the saved one began."""

    def as_in(version: int) -> M:
        copy = nnx.clone(model)
        apply_settings_of(version, copy)
        return copy

    # A model of an older format may have been saved again, as a resumed checkpoint is.
    latest = manifest["format_version"]
    candidates = map(as_in, range(latest, 0, -1))
    matches = (copy for copy in candidates if not architecture_mismatch(manifest, copy))
    return next(matches, None) or as_in(latest)


def mismatch(manifest: Manifest, model: nnx.Module) -> str | None:
    """Say where a model, as `migrated` returns it, differs from the saved one, if it does."""
    if shapes := shape_mismatch(manifest, model):
        name, saved, found = shapes
        return f"at {name}, it has {found} in place of {saved}"
    return architecture_mismatch(manifest, model)


def shape_mismatch(manifest: Manifest, model: nnx.Module) -> tuple[str, object, object] | None:
    """Find an array whose shape differs. Return its path, the saved shape and the model's."""
    paths = current_paths(manifest, model)
    saved = {new: tuple(manifest["arrays"][old]["shape"]) for old, new in paths.items()}
    saved |= {name: x.shape for name, x in added_arrays(manifest["format_version"], model).items()}
    found = {name: tuple(jnp.shape(x)) for name, x in named_arrays(model).items()}
    for name in sorted(saved.keys() | found.keys()):
        if saved.get(name) != found.get(name):
            return name, saved.get(name, "nothing"), found.get(name, "nothing")
    return None


def architecture_mismatch(manifest: Manifest, model: nnx.Module) -> str | None:
    """Name the first class or setting in which a model differs from the saved one, if any."""
    saved = manifest["architecture"]
    given = {"parts": parts_of(model, {})} if "foreign" in saved else node_of(model, {})
    return next(_differences(saved, given, "the top"), None)


def _differences(saved: Json, given: Json, where: str) -> Iterator[str]:
    """Yield a sentence for each place in which two nodes differ."""
    match saved, given:
        case {"foreign": "Block", "parts": ours}, {"module": "Block", "arguments": theirs}:
            # Before format 3 a block had no name, and its shared parts were not marked as such.
            for old_name, node in ours.items():
                name = MOVED_IN_BLOCK.get(old_name) or old_name
                if theirs.get(name) and "same_as" not in theirs[name]:
                    yield from _differences(node, theirs[name], name)
        case {"foreign": _}, _:
            # Foreign code is compared by its parts alone, so that users may rename it.
            ours = saved.get("parts", {})
            theirs = given.get("parts", {}) if isinstance(given, dict) else {}
            for name in sorted(ours.keys() & theirs.keys()):
                yield from _differences(ours[name], theirs[name], name)
        case {"module": name, "arguments": ours}, {"module": same, "arguments": theirs} if (
            name == same
        ):
            for argument, node in (_defaults(name, theirs) | ours).items():
                yield from _differences(node, theirs.get(argument), argument)
        case (({"module": name} | {"function": name}), {"foreign": _}) if not entry_named(name):
            return  # it was registered only where it was saved, so only its arrays can be compared
        case ({"list": ours}, {"list": theirs}) | ({"dict": ours}, {"dict": theirs}):
            yield from _differences(ours, theirs, where)
        case [*ours], [*theirs] if len(ours) == len(theirs):
            for pair in zip(ours, theirs, strict=True):
                yield from _differences(pair[0], pair[1], where)
        case _ if saved != given:
            yield f"at {where}, it has {given!s:.200} in place of {saved!s:.200}"


def _defaults(name: str, arguments: dict[str, Json]) -> dict[str, Json]:
    """Return the defaults of a class's arguments, which hold for any that is newer than a save."""
    entry = entry_named(name)
    assert entry is not None
    assert isinstance(entry.code, type)
    names = arguments.keys() - MIGRATED_ARGUMENTS.get(name, set())  # the migration sets those
    return {p.name: node_of(p.default, {}) for p in parameters_of(entry.code) if p.name in names}
