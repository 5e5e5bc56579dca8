"""`jit`, which pads measures to a few sizes and compiles."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from flax import nnx
from jaxtyping import PyTree

from mtt._jax import (
    Packed,
    for_several_cpus,
    is_outermost,
    pack,
    quick_jit,
    unpack,
)
from mtt._util import describe, first_rows, is_eager, padded_rows, padded_sizes
from mtt.measure._measure import Measure, padded
from mtt.measure._queries import (
    Function,
    Queries,
    QueryFunction,
    Times,
    as_query_function,
    columns_of,
    holds_closure,
    query_function,
)

F = TypeVar("F", bound=Callable[..., object])

# For each leaf of a result, the axes that run over atoms, and the index of the measure they follow.
AtomAxes = list[dict[int, int]]

_HUGE = 2**18  # atoms


def jit(f: F, *, optimize_above: int | None = None) -> F:
    """Compile a function of measures, so that measures of new sizes rarely compile it again.

    `jax.jit` compiles once for every number of atoms. This wrapper first pads each measure among
    the arguments with atoms of weight zero, to 64, 128, 256, 384, 512, 768, … atoms. It then runs
    the compiled function, and cuts the results back to your own sizes.

    So f must depend on the measure alone, and ignore atoms of weight zero: write `mu.mean()`, and
    not `mu.points.mean(0)`. An array in the result must have a row for each atom, in the atoms'
    order, or a shape that does not depend on their number. Return reordered atoms as a measure.

    Arrays are not padded, so pass values that belong to the atoms as a
    measure, `mu.with_points(values)`. On batches, on a mesh, and under `jax.jit`, `jax.grad` or
    `jax.vmap`, f is compiled without padding.

    Args:
        f: A function, a model, or a method of a model, whose parameters are read in each call.
            Arrays among its arguments are traced. All other arguments are static, so they must be
            hashable, and a new value compiles again. As with `jax.jit`, whatever f closes over is
            read only when it is traced.
        optimize_above: On a CPU, programs are compiled at a low level of optimisation, which
            halves the wait and does not slow models down. If f spends its time in elementwise
            loops, give the number of entries in an argument above which to optimise fully.

    Returns:
        A function with the arguments and the results of f. As a decorator of a map's `condition`,
        it also compiles the function Γ(μ, ·) that is returned, and pads its queries.

    >>> import mtt
    >>> centre = mtt.jit(lambda mu: mu.points - mu.mean())
    >>> centre(mtt.Measure([[1], [3]])).tolist()
    [[-1.0], [1.0]]
    >>> centre(mtt.Measure([[0], [0], [3], [5]])).shape  # the same program
    (4, 1)
    """
    return cast(F, Jitted(f, optimize_above))


class Jitted:
    """A function that `jit` has wrapped. In a class, it binds like any other method."""

    def __init__(self, f: Callable[..., object], optimize_above: int | None = None) -> None:
        if not callable(f):
            raise ValueError(f"mtt.jit takes a function or a model, got {describe(f)}.")
        functools.update_wrapper(self, f, updated=())
        self.__wrapped__ = f
        self._optimize_above = optimize_above
        function, self._bound = _unbound(f)
        self._program = _program_of(function, optimize_above)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[type, tuple[object, ...]]:
        """Pickle a decorated function by its name, and any other by what was wrapped."""
        name = getattr(self, "__name__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return type(self), (self.__wrapped__, self._optimize_above)

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return self.__wrapped__(*arguments, **keywords)
        result = self._program(_Call((*self._bound, *arguments), keywords))
        return jax.tree.map(_with_padded_queries, result, is_leaf=_is_function)


def _unbound(f: Callable[..., object]) -> tuple[Callable[..., object], tuple[PyTree, ...]]:
    """Split a model or its method into a plain function and the model, which is an argument."""
    if inspect.ismethod(f) and not jax.tree_util.all_leaves([f.__self__]):
        return f.__func__, (f.__self__,)
    if not jax.tree_util.all_leaves([f]):
        return type(f).__call__, (f,)
    return f, ()


class _Call(NamedTuple):
    """The arguments of one call."""

    arguments: tuple[object, ...]
    keywords: dict[str, object]

    def measures(self) -> list[Measure]:
        """List the measures to pad, which are all but batches and those that a model holds."""
        return list(filter(_is_one_measure, jax.tree.leaves(self, is_leaf=_is_whole)))

    def padded_to(self, sizes: Sequence[int]) -> "_Call":
        """Return the same call, with its measures padded to these sizes."""
        remaining = iter(sizes)

        def pad(x: Any) -> object:
            return padded(x, next(remaining)) if _is_one_measure(x) else x

        return jax.tree.map(pad, self, is_leaf=_is_whole)


def _is_whole(x: object) -> bool:
    """Tell whether the search for measures stops at this part of the arguments."""
    return isinstance(x, Measure | nnx.Module | QueryFunction)


def _is_one_measure(x: object) -> bool:
    """Tell whether this is a measure that can be padded."""
    return isinstance(x, Measure) and not x.batch_shape and x.size > 0


def _is_function(x: object) -> bool:
    """Tell whether this is the function Γ(μ, ·) of an in-context map."""
    return isinstance(x, QueryFunction)


class _Program:
    """A function's compiled programs, and what is known of the axes of its results."""

    def __init__(self, function: Callable[..., object], optimize_above: int | None) -> None:
        def run(call: Packed) -> Packed:
            return pack(_result_of(function, call))

        run.__name__ = getattr(function, "__name__", "function")
        self._run = quick_jit(run, most=optimize_above)
        self._shapes = jax.jit(run).eval_shape  # JAX keeps the trace for `_run`
        self._atom_axes: dict[Hashable, AtomAxes | None] = {}

    def __call__(self, call: _Call) -> PyTree:
        if not is_outermost():
            return unpack(self._run(pack(call)))
        measures = call.measures()
        sizes = [mu.size for mu in measures]
        padded_call = pack(call.padded_to(padded_sizes(sizes)))
        if not is_eager(padded_call):  # on a mesh
            run = for_several_cpus(self._run) if jax.default_backend() == "cpu" else self._run
            return unpack(run(pack(call)))
        if padded_sizes(sizes) == sizes:
            return unpack(self._run(padded_call))

        kind = _kind_of_call(padded_call, measures)
        if kind not in self._atom_axes:
            self._atom_axes[kind] = self._find_atom_axes(pack(call), padded_call, sizes)
        atom_axes = self._atom_axes[kind]
        if atom_axes is None:
            return unpack(self._run(pack(call)))
        padded_result = unpack(self._run(padded_call))
        result = _without_padding(padded_result, atom_axes, sizes)
        if _live_atoms(result) != _live_atoms(padded_result):  # f has sorted or resampled them
            return unpack(self._run(pack(call)))
        return result

    def _find_atom_axes(self, call: Packed, padded: Packed, sizes: list[int]) -> AtomAxes | None:
        """Trace the call with and without padding, and see which axes of the result grow.

        Return `None` if padding changes the result in a way that no cut undoes, as in a
        concatenation of two measures. The plain call comes first, so that errors name its sizes.
        """
        before, structure = jax.tree.flatten(unpack(self._shapes(call)), _is_function)
        try:
            after, other = jax.tree.flatten(unpack(self._shapes(padded)), _is_function)
        except (TypeError, ValueError) as error:
            error.add_note(
                f"mtt.jit padded the measures from {sizes} to {padded_sizes(sizes)} atoms. It pads "
                "no other array, so pass values at the atoms as mu.with_points(values)."
            )
            raise
        if structure != other:
            return None
        growths = list(zip(sizes, padded_sizes(sizes), strict=True))
        axes = [_grown_axes(x, y, growths) for x, y in zip(before, after, strict=True)]
        return None if None in axes else cast(AtomAxes, axes)


# Wrapping the same function again, as `mtt.jit(model.push)(mu)` does in a loop, compiles nothing.
_program_of = functools.lru_cache(maxsize=256)(_Program)


def _kind_of_call(call: Packed, measures: list[Measure]) -> Hashable:
    """Describe a call apart from its sizes. Calls of one kind have the same axes of atoms."""
    sizes = [mu.size for mu in measures]
    first_of_same_size = tuple(map(sizes.index, sizes))
    is_padded = tuple(size != full for size, full in zip(sizes, padded_sizes(sizes), strict=True))
    ranks = tuple(array.ndim for array in jax.tree.leaves(call))
    dims = tuple(mu.dim for mu in measures)
    # A call this large is traced at each new size, so that a warning of its time names that size.
    huge_sizes = tuple(size for size in sizes if size > _HUGE)
    return call.static, ranks, dims, first_of_same_size, is_padded, huge_sizes


def _grown_axes(before: object, after: object, growths: list[tuple[int, int]]) -> dict | None:
    """Match each axis that padding changes to the measure that grows alike, or return `None`."""
    if _is_function(before):  # it keeps the padded measure, which gives the same answers
        return {}
    if not (isinstance(before, jax.ShapeDtypeStruct) and isinstance(after, jax.ShapeDtypeStruct)):
        return {} if pack(before).static == pack(after).static else None
    if before.ndim != after.ndim:
        return None
    lengths = enumerate(zip(before.shape, after.shape, strict=True))
    grown = {axis: (old, new) for axis, (old, new) in lengths if old != new}
    if not set(grown.values()) <= set(growths):
        return None
    return {axis: growths.index(growth) for axis, growth in grown.items()}


def _without_padding(result: PyTree, atom_axes: AtomAxes, sizes: list[int]) -> PyTree:
    """Cut each axis of atoms back to the size of the measure that it follows."""
    leaves, structure = jax.tree.flatten(result, _is_function)
    for index, axes in enumerate(atom_axes):
        for axis, measure in axes.items():
            leaves[index] = first_rows(leaves[index], sizes[measure], axis)
    return jax.tree.unflatten(structure, leaves)


def _live_atoms(result: PyTree) -> list[int]:
    """Count the atoms that have mass, in each measure of a result."""
    parts = jax.tree.leaves(result, is_leaf=_is_whole)
    return [np.count_nonzero(np.asarray(x.weights)) for x in parts if isinstance(x, Measure)]


def _result_of(function: Callable[..., object], packed: Packed) -> PyTree:
    """Call the function. If it returns what `condition` does, make its f fit to leave `jit`."""
    call: _Call = unpack(packed)
    result = function(*call.arguments, **call.keywords)
    match result, call.measures():
        case (f, Measure() as nu), [mu, *_] if callable(f) and not isinstance(f, nnx.Module):
            f = as_query_function(cast(Function, f), mu.dim)
            if holds_closure(f):  # its arrays end with this trace, so each call makes them again
                f = query_function(_condition_again, columns_of(f), pack(function), packed)
            return f, nu
    return result


def _condition_again(condition: Packed, packed: Packed, x: Queries, times: Times) -> Queries:
    """Answer queries by calling `condition` again. XLA drops the part that pushes μ."""
    call: _Call = unpack(packed)
    f, _ = unpack(condition)(*call.arguments, **call.keywords)
    return as_query_function(f, x.shape[-1])(x, times)


def _with_padded_queries(x: object) -> object:
    """If this part of a result is a function Γ(μ, ·), make it pad its queries and compile."""
    if not isinstance(x, QueryFunction):
        return x
    return query_function(_answer_padded, x.columns, x)


def _answer_padded(f: Function, x: Queries, times: Times) -> Queries:
    """Answer queries with a compiled program. Each row is answered alone, so rows can be added."""
    if not is_eager(f, x, times) or not len(x):
        return _answer(f, x, times)
    return first_rows(_answer(f, padded_rows(x), padded_rows(times)), len(x))


@jit
def _answer(f: Function, x: Queries, times: Times) -> Queries:
    return f(x, times)
