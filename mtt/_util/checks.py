"""Checks of users' input. Shapes are always checked, and values wherever they are concrete."""

import contextlib
import inspect
import math
import numbers
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

AnyArray = Array | np.ndarray


def is_traced(*trees: Any) -> bool:
    """Whether any leaf cannot be read: a tracer, or an array that is partly on other hosts."""
    return any(isinstance(x, Tracer) or _is_remote(x) for x in jax.tree.leaves(trees))


def _is_remote(x: Any) -> bool:
    return isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)


def numpy_for(*trees: Any) -> Any:
    """NumPy where it can serve, as JAX would compile anew for each shape. Otherwise `jax.numpy`."""
    return jnp if is_traced(trees) else np


def describe(value: Any) -> str:
    """What arrived, in a few words for an error message."""
    if is_key(value) and not value.shape:
        return "a random key"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of shape {tuple(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def accepts(f: Callable[..., Any], name: str) -> bool:
    """Whether f has a parameter of this name."""
    try:
        return name in inspect.signature(f).parameters
    except (TypeError, ValueError):
        return False


def takes_queries(f: Callable[..., Any]) -> bool:
    """Whether a target or a model is called as f(mu, x), and not as f(mu)."""
    try:
        signature = inspect.signature(f)
        keywords = [p.name for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
        signature.bind(None, **dict.fromkeys(keywords))
    except (TypeError, ValueError):
        return True
    return any(p.name == "x" or p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())


@contextlib.contextmanager
def written_in_jax(what: str, otherwise: str) -> Iterator[None]:
    """Explain the errors that come of tracing a user's NumPy code."""
    try:
        yield
    except (TypeError, IndexError) as error:
        from_jax = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        if not from_jax and not re.search("SeedSequence.*Trace", str(error)):  # a key, in NumPy
            raise
        raise ValueError(
            f"{what} under jax.jit, and so must use jax.numpy, with fixed shapes. {otherwise} "
            f"The error was: {str(error).splitlines()[0]}"
        ) from error


def real_array(value: Any, name: str) -> AnyArray:
    """An array of real numbers. Input from the host stays there, at its own precision."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Fill them, and give those atoms weight 0.")
    try:
        if isinstance(value, jax.Array):
            array = value
        else:
            array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of numbers, got {describe(value)}: {error}"
        ) from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must be real numbers, got {describe(value)} ({array.dtype}).")
    return array


def to_jax(array: AnyArray, dtype: DTypeLike | None = None) -> Array:
    """A JAX array. A constant stays concrete inside `jit`, so that it can still be checked."""
    if not isinstance(array, np.ndarray):
        return jnp.asarray(array, dtype)
    with np.errstate(over="ignore"), jax.ensure_compile_time_eval():
        return jnp.asarray(array, dtype)


def float_array(value: Any, name: str) -> Array:
    """A JAX array of floats."""
    array = real_array(value, name)
    return to_jax(array, None if jnp.issubdtype(array.dtype, jnp.floating) else float)


def first(bad: np.ndarray) -> tuple[int, ...]:
    """The index of the first true entry."""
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
        if not is_traced(array) and (bad := ~np.isfinite(np.asarray(array, np.float64))).any():
            index = first(bad)
            raise ValueError(
                f"{name} must be finite, but {name}{list(index) or ''} is {array[index]}."
            )


def check_counts(least: int = 1, **values: Any) -> None:
    """Refuse a size that is not a whole number of at least `least`."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
            raise ValueError(
                f"{name} must be a whole number of at least {least}, got {describe(value)}."
            )


def check_positive(**values: Any) -> None:
    """Refuse a setting that is not a positive, finite number."""
    for name, value in values.items():
        if is_traced(value):
            continue
        array = real_array(value, name)
        if not array.ndim and float(array) == math.inf:
            raise ValueError(f"{name} must be a positive number that is finite, got inf.")
        if array.ndim or not float(array) > 0:
            raise ValueError(f"{name} must be a positive number, got {describe(value)}.")


def check_rngs(rngs: Any) -> None:
    """Refuse a source of initial parameters that flax could not use."""
    if not hasattr(rngs, "params"):
        raise ValueError(f"rngs must be flax's nnx.Rngs(seed), got {describe(rngs)}.")


def check_mesh(mesh: Any, axis: str | None = None) -> None:
    """Refuse anything but a mesh, which must have this axis if one is named."""
    if not isinstance(mesh, Mesh) or mesh.empty:
        example = f"jax.make_mesh((jax.device_count(),), ({axis or 'batch'!r},))"
        raise ValueError(f"mesh must be one such as {example}, got {describe(mesh)}.")
    if axis is not None and axis not in mesh.axis_names:
        raise ValueError(
            f"The mesh has the axes {dict(mesh.shape)}, and none named {axis!r}. Pass axis="
            f"{mesh.axis_names[-1]!r}, or build it as jax.make_mesh(({mesh.size},), ({axis!r},))."
        )


def is_key(value: Any) -> bool:
    """Whether this is a random key, or stands for one in what `eval_shape` returns."""
    shaped = isinstance(value, jax.Array | jax.ShapeDtypeStruct)
    return shaped and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_key(seed: Any, name: str = "seed") -> PRNGKeyArray:
    """An integer or a key, as a key."""
    if is_key(seed):
        return seed
    raw = isinstance(seed, AnyArray) and seed.dtype == np.uint32
    if raw and seed.shape == jax.random.PRNGKey(0).shape:
        return jax.random.wrap_key_data(jnp.asarray(seed))
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or seed < 0:
        raise ValueError(
            f"{name} must be a key or a whole number of at least 0, got {describe(seed)}."
        )
    return jax.random.key(int(seed))
