"""Takes a model apart into what a folder holds: its architecture, and its arrays by path."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._util import AnyArray, Json, is_key
from mtt.saving._building import NeedsSkeleton, build_model
from mtt.saving._contents import contents
from mtt.saving._describing import node_of, parts_of, settings_of
from mtt.saving._kernels import warn_of_lost_kernels

CUSTOMISED = "customised "  # begins the name of a model that its constructor would not give


def named_arrays(model: nnx.Module) -> dict[str, AnyArray]:
    """Return the model's arrays by path, in the order of its state's leaves."""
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
    """Return the architecture. A part that cannot be built again is {"foreign": its name, ...}."""
    warn_of_lost_kernels(model)
    architecture = node_of(model, {})
    customised = {"foreign": CUSTOMISED + type(model).__name__, "parts": parts_of(model, {})}
    try:
        rebuilt = build_model(architecture)
    except NeedsSkeleton:
        return architecture
    except Exception:  # a user's constructor may fail in any way, which must not lose the arrays
        return customised
    # If the user has edited the model since it was built, its arguments do not tell all.
    is_same = _variables(rebuilt) == _variables(model) and _settings(rebuilt) == _settings(model)
    return architecture if is_same else customised


def _variables(model: nnx.Module) -> list[tuple[object, ...]]:
    """List the path, the kind and the shapes of each variable."""
    return [
        (path, isinstance(x, nnx.Variable) and type(x), *map(jnp.shape, jax.tree.leaves(x)))
        for path, x in nnx.to_flat_state(nnx.state(model))
    ]


def _settings(model: nnx.Module) -> list[tuple[object, ...]]:
    """List all that the model holds besides its arrays and kernels, in a form that == compares."""
    modules = list(nnx.iter_modules(model))
    numbers = {id(module): i for i, (_, module) in enumerate(modules)}
    return [
        (path, type(module).__qualname__, name, node_of(value, dict(numbers)), _hidden(value))
        for path, module in modules
        for name, value in settings_of(module).items()
    ]


def _hidden(value: object) -> list[object]:
    """List what an attribute holds in closures and plain objects, where no save would reach it."""
    leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, nnx.Module))
    arrays = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    return [contents(leaf) for leaf in leaves if not isinstance(leaf, arrays)]
