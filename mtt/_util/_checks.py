"""Checks of users' input. Shapes are always checked, and values wherever they are concrete."""

import contextlib
import inspect
import math
import numbers
import re
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from mtt._jax import is_tracer

if TYPE_CHECKING:
    from scipy.sparse import csr_array

AnyArray = Array | np.ndarray
Numbers = ArrayLike | npt.ArrayLike  # what a user may pass for an array, nested lists included


def is_traced(*trees: PyTree) -> bool:
    """Tell whether any leaf cannot be read: a tracer, or an array that is partly on other hosts."""
    return any(is_tracer(leaf) or _is_remote(leaf) for leaf in jax.tree.leaves(trees))


def _is_remote(x: object) -> bool:
    """Tell whether this is an array of which other hosts hold a part."""
    return isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)


def numpy_for(*trees: PyTree) -> ModuleType:
    """Return `jax.numpy` if any leaf is traced, and otherwise NumPy, which compiles nothing."""
    return jnp if is_traced(trees) else np


def describe(value: object) -> str:
    """Describe a value in a few words, for an error message."""
    shape = getattr(value, "shape", None) if hasattr(value, "dtype") else None
    if is_key(value) and not shape:
        return "a random key"
    if shape is not None:
        return f"an array of shape {tuple(shape)}"
    text = repr(value)
    if len(text) > 60:
        return f"a {type(value).__name__}"
    return text


def accepts(f: Callable[..., object], name: str) -> bool:
    """Tell whether f has a parameter of this name."""
    try:
        return name in inspect.signature(f).parameters
    except (TypeError, ValueError):
        return False


@contextlib.contextmanager
def written_in_jax(what: str, otherwise: str) -> Iterator[None]:
    """Turn the errors that come from tracing a user's NumPy code into one that gives the cure."""
    try:
        yield
    except (TypeError, IndexError) as error:
        from_jax = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        key_in_numpy = re.search("SeedSequence.*Trace", str(error))
        if not (from_jax or key_in_numpy):
            raise
        raise ValueError(
            f"{what} under jax.jit, and so must use jax.numpy, with fixed shapes. {otherwise} "
            f"The error was: {str(error).splitlines()[0]}"
        ) from error


def listed(values: Sequence[object], most: int = 60) -> str:
    """Format up to `most` values for a message, and count the rest."""
    text = ", ".join(f"{value!r:.80}" for value in values[:most])
    if len(values) > most:
        text += f" and {len(values) - most:,} more"
    return text


def real_array(value: object, name: str) -> AnyArray:
    """Convert to an array of real numbers. Input from the host stays there, at its precision."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Fill them, and give those atoms weight 0.")
    try:
        if isinstance(value, jax.Array):
            array = value
        elif is_traced(value):
            array = jnp.asarray(value)
        elif hasattr(value, "toarray"):  # SciPy's sparse matrices
            array = cast("csr_array", value).toarray()
        else:
            array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of numbers, got {describe(value)}: {error}"
        ) from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must be real numbers, got {describe(value)} ({array.dtype}).")
    return array


def to_jax(array: AnyArray, dtype: DTypeLike | None = None) -> Array:
    """Convert to a JAX array. A constant stays concrete inside `jit`, so it can be checked."""
    if not isinstance(array, np.ndarray):
        return jnp.asarray(array, dtype)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=") if dtype is None else dtype)
    with np.errstate(over="ignore"), jax.ensure_compile_time_eval():
        return jax.device_put(np.array(array, dtype))  # `jnp.asarray` compiles for each shape


def float_array(value: object, name: str) -> Array:
    """Convert to a JAX array of floats, or raise a `ValueError` that uses this name."""
    array = real_array(value, name)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return to_jax(array)
    return to_jax(array, float)


def first(bad: np.ndarray) -> tuple[int, ...]:
    """Return the index of the first true entry."""
    return tuple(int(i) for i in np.argwhere(bad)[0])


def check_weights(weights: AnyArray, name: str = "weights") -> None:
    """Refuse negative and non-finite weights."""
    if is_traced(weights):
        return
    values = np.asarray(weights, np.float64)
    bad = ~np.isfinite(values) | (values < 0)
    if bad.any():
        index = first(bad)
        raise ValueError(
            f"{name} must be finite and non-negative, but {name}{list(index)} is "
            f"{values[index]:g}. To leave an atom out, give it weight 0."
        )


def check_finite(**arrays: AnyArray) -> None:
    """Refuse NaN and infinity."""
    for name, array in arrays.items():
        if is_traced(array):
            continue
        bad = ~np.isfinite(np.asarray(array, np.float64))
        if bad.any():
            index = first(bad)
            raise ValueError(
                f"{name} must be finite, but {name}{list(index) or ''} is {array[index]}."
            )


def check_counts(least: int = 1, **values: object) -> None:
    """Refuse a size that is not a whole number of at least `least`."""
    for name, value in values.items():
        if not _is_count(value, least):
            raise ValueError(
                f"{name} must be a whole number of at least {least}, got {describe(value)}."
            )


def _is_count(value: object, least: int) -> bool:
    """Tell whether this is an integer, other than a bool, of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        return False
    return int(value) >= least


def check_positive(**values: object) -> None:
    """Refuse a setting that is not a positive, finite number."""
    for name, value in values.items():
        if is_traced(value):
            continue
        array = real_array(value, name)
        if not array.ndim and float(array) == math.inf:
            raise ValueError(f"{name} must be a positive number that is finite, got inf.")
        if array.ndim or not float(array) > 0:
            raise ValueError(f"{name} must be a positive number, got {describe(value)}.")


def check_motion(speed: object, start_mass: object) -> None:
    """Refuse a speed C or a starting mass σ that no context of the causal theorem can have."""
    if not (isinstance(speed, numbers.Real) and float(speed) >= 0):
        raise ValueError(f"speed must be a number of at least 0, got {describe(speed)}.")
    if not (isinstance(start_mass, numbers.Real) and 0 < float(start_mass) <= 1):
        raise ValueError(f"start_mass must be above 0 and at most 1, got {describe(start_mass)}.")


def check_rngs(rngs: object) -> None:
    """Refuse a source of initial parameters that flax could not use."""
    if not hasattr(rngs, "params"):
        raise ValueError(f"rngs must be flax's nnx.Rngs(seed), got {describe(rngs)}.")


def check_mesh(mesh: object, axis: str | None = None) -> None:
    """Refuse anything but a mesh, which must have this axis if one is named."""
    if not isinstance(mesh, Mesh) or mesh.empty:
        example = f"jax.make_mesh((jax.device_count(),), ({axis or 'batch'!r},))"
        raise ValueError(f"mesh must be one such as {example}, got {describe(mesh)}.")
    if axis is not None and axis not in mesh.axis_names:
        raise ValueError(
            f"The mesh has the axes {dict(mesh.shape)}, and none named {axis!r}. Pass axis="
            f"{mesh.axis_names[-1]!r}, or build it as jax.make_mesh(({mesh.size},), ({axis!r},))."
        )


def is_key(value: object) -> bool:
    """Tell whether this is a random key, or stands for one in what `eval_shape` returns."""
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return False
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_key(seed: object, name: str = "seed") -> PRNGKeyArray:
    """Convert an integer seed, a raw key or a typed key to a typed key."""
    if is_key(seed):
        return cast(PRNGKeyArray, seed)
    if _is_raw_key(seed):
        return jax.random.wrap_key_data(jnp.asarray(seed))
    if not _is_count(seed, least=0):
        raise ValueError(
            f"{name} must be a key or a whole number of at least 0, got {describe(seed)}."
        )
    return jax.random.key(int(cast(int, seed)))


def _is_raw_key(value: object) -> bool:
    """Tell whether this could come from `jax.random.PRNGKey`."""
    if not isinstance(value, AnyArray) or value.dtype != np.uint32:
        return False
    return value.shape == jax.random.PRNGKey(0).shape
