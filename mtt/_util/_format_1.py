"""The settings with which a model of format 1 keeps its function, where today's defaults differ.

`mtt.load`, a resumed `fit` and `pickle` all write them. The pickles of mtt 0.1 count as format 1.
"""

from collections.abc import Callable
from typing import Any

from mtt._util._registry import entry_of

# For each class, by its saved name: the arguments with a new default, and how to find their value.
SETTINGS: dict[str, dict[str, Callable[[Any], object]]] = {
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


def settings_in_format_1(module: object) -> dict[str, object]:
    """The values that these attributes of one module had, in effect, in format 1."""
    entry = entry_of(type(module))
    rules = {} if entry is None else SETTINGS.get(entry.name, {})
    return {name: rule(module) for name, rule in rules.items()}
