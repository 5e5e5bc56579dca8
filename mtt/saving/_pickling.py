"""Pickles mtt's models as the same versioned description that a folder holds.

A model becomes the call of its constructor, by name, and its parts by path. The parts are its
variables, and whatever else the constructor would not give it, such as a kernel or a user's edit.
Each part, and each argument that is a model or a user's code, is handed to `pickle` as an object of
its own. So `pickle` keeps all that is shared, also between models, and treats a user's classes and
functions as it always does.
"""

import collections
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mtt._util import Json, __version__
from mtt.saving._building import Unregistered, construct, is_builtin_only
from mtt.saving._calls import parameters_of
from mtt.saving._describing import attributes_of, node_of
from mtt.saving._manifest import MODEL
from mtt.saving._migration import added_arrays, apply_settings_of
from mtt.saving._registry import entry_named, entry_of, is_builtin

Description = dict[str, Any]
Reduced = tuple[Callable[..., Any], tuple[Any, ...]]


def reduce_model(model: nnx.Module) -> Reduced:
    """Tell `pickle` how to build one of mtt's own modules again."""
    entry = entry_of(type(model))
    assert entry is not None
    arguments = {name: getattr(model, name) for name in entry.attributes or ()}
    description = describe_call(MODEL.version, entry.name, arguments)
    try:
        built = _built(description)
    except (ValueError, TypeError):  # the constructor refuses an attribute that the user has set
        description = describe_call(MODEL.version, entry.name, None)
        built = _built(description)
    separate = _shared_modules(model) | set(map(id, description["objects"]))
    _record_differences(description, "", model, built, separate)
    return unpickle_model, (description,)


def describe_call(version: int, name: str, arguments: dict[str, object] | None) -> Description:
    """Begin the description of a model, with the call of its constructor and without parts."""
    objects: list[object] = []

    def node_for(value: object) -> Json:
        if type(value) is tuple or isinstance(value, nnx.List):
            return [node_for(entry) for entry in value]
        if not isinstance(value, nnx.Module) and is_builtin_only(node := node_of(value, {})):
            return node
        objects.append(value)
        return {"same_as": len(objects) - 1}

    nodes = None if arguments is None else {key: node_for(x) for key, x in arguments.items()}
    return {
        "format_version": version,
        "mtt_version": __version__,
        "architecture": {"module": name, "arguments": nodes},
        "objects": objects,  # to which the architecture refers by number
        "parts": {},  # by path
        "is_data": {},  # for a part that is new or has changed sides: is it a child in the pytree?
        "deleted": [],  # the paths of attributes that the user has removed
    }


def unpickle_model(description: Description) -> nnx.Module:
    """Build the model that a pickle describes. Pickles call this by name, so it must not move."""
    version = description["format_version"]
    if version > MODEL.version:
        raise ValueError(
            f"This pickle holds a model of format version {version}, which is newer than this "
            f"mtt's {MODEL.version}. Upgrade mtt."
        )
    try:
        model = _built(description)
    except Unregistered as error:
        raise ValueError(f"This pickle holds {error}, which is new. Upgrade mtt.") from None

    _fill_missing_arrays(model, description)
    for path, value in description["parts"].items():
        if path in description["is_data"]:
            value = nnx.data(value) if description["is_data"][path] else nnx.static(value)
        setattr(*_owner_and_name(model, path), value)
    for path in description["deleted"]:
        delattr(*_owner_and_name(model, path))
    apply_settings_of(version, model)
    return model


unpickle_model.__module__ = "mtt.saving"


def _built(description: Description) -> nnx.Module:
    """Call the constructor, without drawing initial parameters where that can be avoided."""
    architecture, objects = description["architecture"], description["objects"]
    entry = entry_named(architecture["module"])
    if entry is None or not isinstance(entry.code, type):
        raise Unregistered(architecture["module"])
    if architecture["arguments"] is None:
        blank = nnx.Module()
        object.__setattr__(blank, "__class__", entry.code)
        return blank
    draws = any(parameter.name == "rngs" for parameter in parameters_of(entry.code))
    if draws and not objects:
        return nnx.clone(_without_values(json.dumps(architecture)))
    if draws and all(is_builtin(type(x)) and isinstance(x, nnx.Module) for x in objects):
        return nnx.eval_shape(lambda *given: construct(architecture, given), *objects)
    return construct(architecture, objects)  # a user's code may need to read its arrays


@functools.lru_cache(maxsize=32)
def _without_values(architecture: str) -> nnx.Module:
    """Build a model with shapes for arrays. Tracing its constructor is most of a pickle's cost."""
    return nnx.eval_shape(lambda: construct(json.loads(architecture)))


def _fill_missing_arrays(model: nnx.Module, description: Description) -> None:
    """Set the arrays that an older format lacked, and refuse to leave any other a placeholder."""
    described = {*description["parts"], *description["deleted"]}
    added = added_arrays(description["format_version"], model)
    for steps, variable in nnx.to_flat_state(nnx.state(model)):
        paths = ["/".join(map(str, steps[: i + 1])) for i in range(len(steps))]
        if described.isdisjoint(paths):
            if paths[-1] not in added:
                raise ValueError(f"The pickled {type(model).__name__} lacks its {paths[-1]}.")
            value = variable.replace(jnp.asarray(added[paths[-1]]))
            setattr(*_owner_and_name(model, paths[-1]), value)


def _owner_and_name(model: nnx.Module, path: str) -> tuple[object, str]:
    """Return the module that holds the attribute at this path, and the attribute's name."""
    *steps, name = path.split("/")
    return functools.reduce(getattr, steps, model), name


def _record_differences(
    description: Description, prefix: str, module: nnx.Module, built: nnx.Module, separate: set[int]
) -> None:
    """Add to a description all in which a module differs from the one that its constructor gave.

    The objects whose ids are in `separate` become parts as a whole, and so keep their identity.
    """
    attributes, defaults = attributes_of(module), attributes_of(built)
    children, default_children = _children(module), _children(built)
    description["deleted"] += [prefix + name for name in defaults if name not in attributes]
    for name, value in attributes.items():
        path, default = prefix + name, defaults.get(name)
        if name not in defaults or (name in children) != (name in default_children):
            description["parts"][path] = value
            description["is_data"][path] = name in children
        elif id(value) in separate or type(value) is not type(default):
            description["parts"][path] = value
        elif isinstance(value, nnx.Module) and isinstance(default, nnx.Module):
            _record_differences(description, path + "/", value, default, separate)
        elif not _is_same_setting(value, default):
            description["parts"][path] = value


def _children(module: nnx.Module) -> set[str]:
    """Return the names of the attributes that are children in the pytree, rather than static."""
    children = jax.tree.leaves_with_path(module, is_leaf=lambda x: x is not module)
    return {jax.tree_util.keystr(path, simple=True) for path, _ in children}


def _is_same_setting(value: object, default: object) -> bool:
    """Return whether two attributes are known to be equal. Arrays and variables never are."""
    if value is None or isinstance(value, bool | int | float | str):
        return type(value) is type(default) and value == default
    if type(value) is tuple and type(default) is tuple:
        return len(value) == len(default) and all(map(_is_same_setting, value, default))
    if type(value) is functools.partial and type(default) is functools.partial:
        return _is_same_setting(_bound(value), _bound(default))
    if is_builtin(type(value)) and not isinstance(value, nnx.Module):  # a tokenizer
        return value == default
    return value is default and callable(value) and not isinstance(value, nnx.Module | nnx.Variable)


def _bound(partial: functools.partial[object]) -> tuple[object, ...]:
    """Return the function and the arguments of a `functools.partial`, as nested tuples."""
    return partial.func, partial.args, tuple(partial.keywords.items())


def _shared_modules(model: nnx.Module) -> set[int]:
    """Return the ids of the modules that the model holds in more than one attribute."""
    counts = collections.Counter(map(id, _submodules(model)))
    return {identity for identity, count in counts.items() if count > 1}


def _submodules(model: nnx.Module) -> Iterator[nnx.Module]:
    """Yield each module in the model, once for each attribute that holds it."""
    for _, module in nnx.iter_modules(model):
        yield from (x for x in attributes_of(module).values() if isinstance(x, nnx.Module))
