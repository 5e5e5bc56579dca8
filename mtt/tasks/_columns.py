"""Converts what a user lists for each measure to the columns of a data set, and checks those."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import PyTree

from mtt._util import describe, first, real_array
from mtt.measure import Measure, Ragged, alike
from mtt.tasks._computed_targets import computed_targets
from mtt.tasks._example import as_arrays, as_queries, is_measure
from mtt.tasks._storage import Column, StoredExamples, in_jax_precision

_AS_COLUMNS = "For a value at each atom, pass columns, as in y[:, None]."
_AS_MEASURES = "Give them one shape, or for a value at each atom, pass mu.with_points(values)."


def one_each(values: object, count: int, name: str) -> list[PyTree]:
    """List the values, and check that there is one for each of `count` measures."""
    if isinstance(values, Measure):
        values = alike(values)
    if isinstance(values, jax.Array):
        values = np.asarray(values)
    if not np.iterable(values):
        raise ValueError(f"{name} must have one entry for each measure, got {describe(values)}.")
    entries = list(values)
    _check_count(len(entries), count, name)
    return entries


def _check_count(found: int, count: int, name: str) -> None:
    if found != count:
        what = "entries in given" if name == "given" else name
        raise ValueError(f"{count} measures need {count} {what}, got {found}.")


def column_of(values: object, count: int, name: str) -> Column:
    """Build a column from a pytree for each example, or from a dict of such sequences."""
    if isinstance(values, Ragged) or (isinstance(values, Measure) and values.batch_shape):
        measures = Ragged.of(values)
        _check_count(len(measures), count, name)
        return measures
    if isinstance(values, Mapping):
        return {key: column_of(part, count, name) for key, part in values.items()}
    entries = one_each(values, count, name)
    trees = [as_arrays(entry, f"{name}[{i}]") for i, entry in enumerate(entries)]
    structure = jax.tree.structure(trees[0], is_leaf=is_measure)
    for i, tree in enumerate(trees):
        if jax.tree.structure(tree, is_leaf=is_measure) != structure:
            raise ValueError(
                f"{name}[0] is {describe(entries[0])}, but {name}[{i}] is {describe(entries[i])}. "
                "Give every example the same parts."
            )
    return jax.tree.map(
        lambda *parts: _stacked(parts, name, _AS_MEASURES), *trees, is_leaf=is_measure
    )


def _stacked(
    parts: tuple[np.ndarray | Measure, ...], name: str, remedy: str
) -> np.ndarray | Ragged:
    """Join one leaf of every example: arrays of one shape, or measures of any sizes."""
    measures = [part for part in parts if isinstance(part, Measure)]
    if len(measures) == len(parts):
        return Ragged.of(measures)
    if measures:
        raise ValueError(f"Some of {name} are measures, and some are not. Make them all alike.")
    arrays = [np.asarray(part) for part in parts]
    for i, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"{name}[0] has shape {arrays[0].shape}, but {name}[{i}] has {array.shape}. "
                + remedy
            )
    return np.stack(arrays)


def with_queries(examples: StoredExamples, values: object) -> StoredExamples:
    """Add each example's queries, which come as an array or as a measure."""
    mu = examples.mu
    if isinstance(values, Measure) and values.batch_shape:
        return replace(examples, x=column_of(values, len(mu), "queries"), x_as="measure")
    entries = one_each(values, len(mu), "queries")
    queries = Ragged.of([as_queries(x, mu.dim) for x in entries])
    are_arrays = not any(isinstance(x, Measure) for x in entries)
    needs_weights = not are_arrays or np.ptp(queries.sizes) > 0  # padding needs weights of 0
    return replace(examples, x=queries, x_as="measure" if needs_weights else "array")


def with_listed_targets(examples: StoredExamples, targets: object) -> StoredExamples:
    """Add a listed target for each example.

    An array has a row for each query if it has two axes or more, or if queries were given.
    """
    count = len(examples.mu)
    if isinstance(targets, Ragged | Measure | Mapping):
        return replace(examples, y=column_of(targets, count, "targets"))
    entries = one_each(targets, count, "targets")
    if _is_tree(entries[0]):
        return replace(examples, y=column_of(entries, count, "targets"))
    arrays = [np.asarray(real_array(y, f"targets[{i}]")) for i, y in enumerate(entries)]
    if examples.x_as is not None or arrays[0].ndim >= 2:
        rows = rows_of(arrays, examples.queries.sizes, "targets")
        return replace(examples, y=rows, per_query=True)
    return replace(examples, y=_stacked(tuple(arrays), "targets", _AS_COLUMNS))


def _is_tree(entry: object) -> bool:
    """Tell whether a target holds a measure or a dict. Nested lists and tuples are one array."""
    leaves = jax.tree.leaves(entry, is_leaf=lambda part: isinstance(part, Measure | dict))
    return any(isinstance(leaf, Measure | dict) for leaf in leaves)


def rows_of(arrays: list[np.ndarray], sizes: Iterable[int], name: str) -> np.ndarray:
    """Concatenate an array for each example, which must have a row for each of its queries."""
    for i, (array, size) in enumerate(zip(arrays, map(int, sizes), strict=True)):
        shape = (size, *arrays[0].shape[1:])
        if array.shape != shape:
            raise ValueError(
                f"{name}[{i}] needs a row for each of its {size} queries, so the shape "
                f"{shape}, got {array.shape}."
            )
    return np.concatenate(arrays)


def with_computed_targets(
    examples: StoredExamples, target: Callable[..., PyTree]
) -> StoredExamples:
    """Add the value of a target function for each example."""
    targets, per_query = computed_targets(examples, target)
    if per_query:
        rows = rows_of(list(map(np.asarray, targets)), examples.queries.sizes, "targets")
        return replace(examples, y=rows, per_query=True)
    return replace(examples, y=_stacked(tuple(targets), "targets", _AS_MEASURES))


def check_pairing(examples: StoredExamples) -> None:
    """Refuse an array that has a row for each atom, and would stay whole as they are subsampled."""
    subsampled = [
        (name, part)
        for name, part in (("atom", examples.mu), ("query", examples.queries))
        if part.sizes.max() > examples.size_of(part) and not np.ptp(part.sizes)
    ]
    # A plain vector belongs to the whole measure, but one in a dict of targets might not.
    arrays = _arrays_in(examples.given, "given", least_axes=2)
    if not examples.per_query:
        is_bare = isinstance(examples.y, np.ndarray)
        arrays += _arrays_in(examples.y, "targets", least_axes=2 if is_bare else 1)
    for (path, length), (name, part) in itertools.product(arrays, subsampled):
        if length == part.sizes[0]:
            owner = "mu" if name == "atom" else "queries"
            raise ValueError(
                f"{path} has {length} rows, one for each {name}, but max_atoms="
                f"{examples.max_atoms} would subsample those and leave these rows whole. "
                f"For rows that follow their {name}, pass {owner}.with_points(values). For an "
                "array that belongs to the whole measure, add a first axis, as in values[None]."
            )


def _arrays_in(column: Column, name: str, least_axes: int) -> list[tuple[str, int]]:
    """List the path and the length of each array that an example has in this column."""
    return [
        (name + jax.tree_util.keystr(path), part.shape[1])
        for path, part in jax.tree.leaves_with_path(column)
        if isinstance(part, np.ndarray) and part.ndim - 1 >= least_axes
    ]


def check_values(examples: StoredExamples) -> None:
    """Refuse integers that JAX would wrap and numbers that are not finite, except at dead atoms."""
    if examples.per_query:
        _check_atoms(examples.queries, examples.queries.points, "query")
        _check_atoms(examples.queries, examples.y, "target")
    else:
        _check_column(examples.y, "target")
    _check_column(examples.given, "condition")


def _check_column(column: Column, name: str) -> None:
    for part in jax.tree.leaves(column):
        if isinstance(part, Ragged):
            _check_atoms(part, part.points, name)
        else:
            _check(part, np.arange(len(part) + 1), np.ones(len(part), bool), name)


def _check_atoms(measures: Ragged, values: np.ndarray, name: str) -> None:
    _check(values, measures.starts, measures.shares != 0, name)


def _check(values: np.ndarray, starts: np.ndarray, live: np.ndarray, name: str) -> None:
    """Check the live rows. Example i has those from `starts[i]` to `starts[i + 1]`."""
    rounded = in_jax_precision(values)
    are_integers = values.dtype.kind in "iu"
    bad = rounded != values if are_integers else ~np.isfinite(rounded)
    bad[~live] = False
    if not bad.any():
        return
    index = first(bad)
    example = np.searchsorted(starts, index[0], "right") - 1
    if are_integers:
        raise ValueError(
            f"{name}s[{example}] holds {values[index]}, which does not fit {rounded.dtype}. "
            f"Number classes from 0, and pass other {name}s as floats."
        )
    raise ValueError(
        f"Example {example} has the {name} {rounded[index]}. "
        "Make it finite, or leave that example out."
    )
