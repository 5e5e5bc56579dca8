"""Brings a model of an older format up to date, whether it comes from a folder or a pickle.

Format 2 changed some defaults. Format 3 has one class of block, and gives each network units. In
format 4, a residual network and a flow move the places alone.

An architecture does not list what a constructor builds, least of all a user's constructor. So each
rule is applied to a model that was built today, wherever that holds a class of the rule's name.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from flax import nnx

from mtt.saving._architecture import named_arrays
from mtt.saving._manifest import TRAINING, Manifest
from mtt.saving._registry import entry_named, is_instance

# For each class: the arguments with a new default, and how to find the value that format 1 implied.
FORMAT_1_SETTINGS: dict[str, dict[str, Callable[[Any], object]]] = {
    "Flow": {
        "steps": lambda flow: flow.steps or 16,
        "method": lambda flow: flow.method or "rk4",
    },
    "GeometricTransformer": {
        "standardize_features": lambda model: model.standardize and model.space < model.in_dim,
    },
    "Transformer": {
        "condition_mixers": lambda model: not model.blocks.takes_condition(),
    },
    "Encoder": {"fine_tuning_rate": lambda model: None},
    "Decoder": {"fine_tuning_rate": lambda model: None},
    "Embedding": {
        "padding": lambda embedding: None,
        "exact_angles": lambda embedding: embedding.positions != "sinusoidal",
    },
}

# The arguments, of each class, that a migration sets.
MIGRATED_ARGUMENTS = {name: set(settings) for name, settings in FORMAT_1_SETTINGS.items()}
MIGRATED_ARGUMENTS["GeometricTransformer"].add("move_features")

# Where the parts of a block lay before format 3, and where they lie now.
MOVED_IN_BLOCK = {
    "attention": "mixer",
    "attention_norm": "mixer_norm",
    "up": "mlp/up",
    "gate": "mlp/gate",
    "down": "mlp/down",
}

_NETWORKS = "Transformer", "GeometricTransformer", "DeepSets", "ContextFree"
# These units change nothing. They count as set, so that `fit` leaves a trained network alone.
_NEUTRAL_UNITS = {"shift": 0, "scale": 1, "has_far_values": 0, "is_set": 1}


def current_arrays(
    arrays: dict[str, np.ndarray], manifest: Manifest, model: nnx.Module
) -> dict[str, np.ndarray]:
    """Put a manifest's arrays under today's paths, and add those that its format lacked."""
    paths = current_paths(manifest, model)
    moved = {paths.get(name, name): array for name, array in arrays.items()}
    return moved | added_arrays(manifest["format_version"], model)


def current_paths(manifest: Manifest, model: nnx.Module) -> dict[str, str]:
    """Map the path of each of the saved model's arrays to today's, in the order of saving."""
    paths = [name for name in manifest["arrays"] if not name.startswith(TRAINING)]
    if manifest["format_version"] >= 3:
        return {path: path for path in paths}
    blocks = {prefix for prefix, _ in _modules(model, "Block")}
    return {path: _path_in_format_3(path, blocks) for path in paths}


def _path_in_format_3(path: str, blocks: set[str]) -> str:
    """Rename each step of a path that leads from a block to one of its parts."""
    prefix = ""
    for step in path.split("/"):
        prefix += (MOVED_IN_BLOCK.get(step, step) if prefix in blocks else step) + "/"
    return prefix.removesuffix("/")


def added_arrays(version: int, model: nnx.Module) -> dict[str, np.ndarray]:
    """Return the arrays that the model has today and lacked in this version of the format."""
    if version >= 3:
        return {}
    return {
        f"{prefix}units/{name}": np.full(like.shape, _NEUTRAL_UNITS[name.split("/")[-1]], "float32")
        for prefix, network in _modules(model, *_NETWORKS)
        for name, like in named_arrays(network.units).items()
    }


def apply_settings_of(version: int, model: nnx.Module) -> None:
    """Change a model in place, so that it computes what it would have computed in this format."""
    if version == 1:
        _apply_format_1_settings(model)
    if version <= 3:
        _move_features(model)


def _move_features(model: nnx.Module) -> None:
    """Let each network that may move points move their features too."""
    fields = [flow.field for _, flow in _modules(model, "Flow")]
    in_fields = {id(part) for field in fields for _, part in nnx.iter_modules(field)}
    for _, network in _modules(model, "GeometricTransformer"):
        may_move = network.out_dim == network.in_dim or id(network) in in_fields
        if may_move and 0 < network.space < network.in_dim:
            network.move_features = True


def _apply_format_1_settings(model: nnx.Module) -> None:
    # A chain held no chain, not even one with methods of its own.
    for _, chain in list(_modules(model, "Chain")):
        if any(is_instance(layer, "Chain") for layer in chain.layers):
            entry = entry_named("Chain")
            assert entry is not None
            plain_chain: Any = entry.code
            plain_chain.__init__(chain, *_innermost_layers(chain))
    for name, settings in FORMAT_1_SETTINGS.items():
        for _, module in _modules(model, name):
            for setting, value_in in settings.items():
                setattr(module, setting, value_in(module))
    for _, network in _modules(model, "GeometricTransformer"):
        if network.standardize_features:
            network.units.standardized = network.in_dim


def _innermost_layers(gamma: Any) -> list[nnx.Module]:
    """List the layers of a chain, and open each chain among them."""
    if not is_instance(gamma, "Chain"):
        return [gamma]
    return [inner for layer in gamma.layers for inner in _innermost_layers(layer)]


def _modules(model: nnx.Module, *names: str) -> Iterator[tuple[str, Any]]:
    """Yield each module of one of these saved classes, after the prefix of its arrays' paths."""
    for path, module in nnx.iter_modules(model):
        if is_instance(module, *names):
            yield "".join(f"{step}/" for step in path), module
