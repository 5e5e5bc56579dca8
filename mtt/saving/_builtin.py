"""Enters mtt's own classes for saving and pickling, and those of flax, JAX and the lower packages.

Each package above this one enters its classes in its own `_saved.py`. All these names are part of
the format, so none may be removed or changed.
"""

import copyreg

import jax
import jax.numpy as jnp
from flax import nnx

from mtt.kernels import Dense, Flash, Fused, Ring, Scalar, Tiled
from mtt.measure import Measure, Ragged
from mtt.saving._calls import Call, Submodule
from mtt.saving._pickling import reduce_model
from mtt.saving._records import add_pickled
from mtt.saving._registry import Code, Entry, add


def add_saved(name: str, code: Code, attributes: str = "") -> None:
    """Enter one of mtt's own modules or functions, so that it is saved and pickled by name.

    Args:
        name: The name in the saved description. It must never change.
        code: The class or the function.
        attributes: The constructor's arguments, separated by spaces, but for `kernel` and `rngs`.
            The class must keep each as an attribute of the same name. A later version may add
            arguments that have defaults, at the end.
    """
    add(Entry(name, code, tuple(attributes.split())))
    if isinstance(code, type) and issubclass(code, nnx.Module):
        copyreg.pickle(code, reduce_model)


def _add_other_libraries() -> None:
    """Enter the layers of flax and the functions of JAX that need no skeleton."""
    add(Entry("nnx.Linear", nnx.Linear, ("in_features", "out_features", "use_bias")))
    settings = "num_features", "epsilon", "use_bias", "use_scale", "use_fast_variance"
    add(Entry("nnx.LayerNorm", nnx.LayerNorm, settings))
    add(Entry("nnx.RMSNorm", nnx.RMSNorm, ("num_features", "epsilon", "use_scale")))
    activations = "celu elu gelu identity leaky_relu mish relu selu sigmoid silu softmax softplus"
    for name in [*activations.split(), "tanh"]:
        add_saved(f"jax.nn.{name}", getattr(jax.nn, name))
    for name in ("abs", "arcsinh", "cos", "exp", "log", "sin", "sinh", "sqrt", "square"):
        add_saved(f"jax.numpy.{name}", getattr(jnp, name))


_add_other_libraries()

add_pickled("Measure", Measure, "points weights times")
add_pickled("Ragged", Ragged)

add_pickled("Dense", Dense)
add_pickled("Flash", Flash)
add_pickled("Fused", Fused)
add_pickled("Ring", Ring)
add_pickled("Scalar", Scalar)
add_pickled("Tiled", Tiled)

add_pickled("Call", Call)
add_pickled("Submodule", Submodule)
