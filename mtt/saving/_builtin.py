"""The names of mtt's own classes and functions in a saved model.

These tables are part of the format. An entry may gain arguments that have defaults, at its end,
and may never be removed or renamed.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from mtt._util import Entry, add

# Each class, with the arguments of its constructor that it keeps as attributes of the same name.
_CLASSES: dict[str, tuple[type, str]] = {
    "nnx.Linear": (nnx.Linear, "in_features out_features use_bias"),
    "nnx.LayerNorm": (nnx.LayerNorm, "num_features epsilon use_bias use_scale use_fast_variance"),
}

_ACTIVATIONS = "celu elu gelu identity leaky_relu mish relu selu sigmoid silu softmax softplus tanh"
_ELEMENTARY = "abs arcsinh cos exp log sin sinh sqrt square"
_FUNCTIONS = {
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in _ACTIVATIONS.split()},
    **{f"jax.numpy.{name}": getattr(jnp, name) for name in _ELEMENTARY.split()},
}


def register_builtins() -> None:
    """Enter the tables in the registry."""
    for name, (cls, attributes) in _CLASSES.items():
        add(Entry(name, cls, tuple(attributes.split())))
    for name, function in _FUNCTIONS.items():
        add(Entry(name, function, ()))
