"""Whether an architecture, as data, tells all about a model."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx

from mtt._util import SETTINGS, AnyArray, Json, contents, entry_named, is_key, parameters_of
from mtt.maps import Model
from mtt.saving._building import NeedsSkeleton, build_model, holds_users_code
from mtt.saving._builtin import register_builtins
from mtt.saving._describing import node_of, parts_of, settings_of
from mtt.saving._kernels import warn_of_lost_kernels

CUSTOMISED = "customised "

register_builtins()


def named_arrays(model: nnx.Module) -> dict[str, AnyArray]:
    """The model's arrays by path, in the order of its state's leaves."""
    named = {}
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        leaves = jax.tree.leaves(variable)
        for i, leaf in enumerate(leaves):
            name = "/".join(map(str, [*path, i] if len(leaves) > 1 else path))
            if is_key(leaf):
                raise ValueError(
                    f"The model holds a random key at {name}. Pass keys as key= instead."
                )
            named[name] = leaf
    return named


def describe_model(model: nnx.Module) -> dict[str, Json]:
    """The architecture. A part that data cannot build again is {"foreign": its name, ...}."""
    warn_of_lost_kernels(model)
    architecture = node_of(model, {})
    try:
        if _builds(architecture, model):
            return architecture
    except NeedsSkeleton:
        return architecture
    except Exception:  # a user's constructor may fail in any way, which must not lose the arrays
        pass
    return {"foreign": CUSTOMISED + type(model).__name__, "parts": parts_of(model, {})}


def _builds(architecture: Json, model: nnx.Module) -> bool:
    """If the user has edited the model since it was built, its arguments do not tell all."""
    rebuilt = build_model(architecture)
    if _shapes(rebuilt) != _shapes(model):
        return False
    if holds_users_code(architecture):  # whose functions are new objects in each model
        return _settings(rebuilt) == _settings(model)
    return _structure(rebuilt) == _structure(model)


def _shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    return {name: jnp.shape(array) for name, array in named_arrays(model).items()}


def _structure(model: nnx.Module) -> object:
    if isinstance(model, Model):
        model = model.with_kernel(None)
    return jax.tree.structure(model)


def _settings(model: nnx.Module) -> list[tuple[object, ...]]:
    modules = list(nnx.iter_modules(model))
    numbers = {id(module): i for i, (_, module) in enumerate(modules)}
    return [
        (path, type(module).__qualname__, name, node_of(value, dict(numbers)), contents(value))
        for path, module in modules
        for name, value in settings_of(module).items()
    ]


def mismatch(saved: dict[str, Json], skeleton: nnx.Module) -> str | None:
    """The first place where a skeleton departs from the saved architecture, if there is one."""
    if "foreign" in saved:
        given = {"parts": parts_of(skeleton, {})}
    else:
        given = node_of(skeleton, {})
    return next(_differences(saved, given, "the top"), None)


def _differences(saved: Json, given: Json, where: str) -> Iterator[str]:
    match saved, given:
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
            return  # it was registered where it was saved, and here its arrays must speak for it
        case ({"list": ours}, {"list": theirs}) | ({"dict": ours}, {"dict": theirs}):
            yield from _differences(ours, theirs, where)
        case [*ours], [*theirs] if len(ours) == len(theirs):
            for pair in zip(ours, theirs, strict=True):
                yield from _differences(pair[0], pair[1], where)
        case _ if saved != given:
            yield f"at {where}, it has {given!s:.200} in place of {saved!s:.200}"


def _defaults(name: str, arguments: dict[str, Json]) -> dict[str, Json]:
    """An argument that is newer than the save had its default, unless the migration writes it."""
    entry = entry_named(name)
    assert entry is not None
    assert isinstance(entry.code, type)
    names = arguments.keys() - SETTINGS.get(name, {}).keys()
    newer = [p for p in parameters_of(entry.code) if p.name in names]
    return {p.name: node_of(p.default, {}) for p in newer}
