"""From what a user lists for each measure to the columns of a data set."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import PyTree

from mtt._util import describe, first, real_array
from mtt.measure import Measure, Ragged, alike
from mtt.tasks._example import as_queries, is_measure
from mtt.tasks._labelling import as_arrays
from mtt.tasks._storage import Column, Examples, in_jax_precision
from mtt.tasks._unpadded import labels_of

_AS_COLUMNS = "For a value at each atom, pass columns, as in y[:, None]."
_AS_MEASURES = "Give them one shape, or for a value at each atom, pass mu.with_points(values)."


def one_each(values: object, count: int, name: str) -> list[PyTree]:
    """An entry for each of `count` measures."""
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
    """From a pytree for each example, or from a dict of such sequences."""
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


def queries_of(values: object, mu: Ragged) -> tuple[Ragged, bool]:
    """The queries as measures, and whether they came as arrays of one size."""
    if isinstance(values, Measure) and values.batch_shape:
        return column_of(values, len(mu), "queries"), False
    entries = one_each(values, len(mu), "queries")
    queries = Ragged.of([as_queries(x, mu.dim) for x in entries])
    are_arrays = not any(isinstance(x, Measure) for x in entries)
    return queries, are_arrays and not np.ptp(queries.sizes)


def with_targets(examples: Examples, targets: object) -> Examples:
    """With a listed target for each example."""
    count = len(examples.mu)
    if isinstance(targets, Ragged | Measure | Mapping):
        return _with_y(examples, column_of(targets, count, "targets"), has_rows=False)
    entries = one_each(targets, count, "targets")
    if _is_tree(entries[0]):
        return _with_y(examples, column_of(entries, count, "targets"), has_rows=False)
    arrays = [np.asarray(real_array(y, f"targets[{i}]")) for i, y in enumerate(entries)]
    has_queries = examples.x is not None or examples.form.x_is_atoms
    if has_queries or arrays[0].ndim >= 2:
        return _with_y(examples, rows_of(arrays, examples.queries.sizes, "targets"), has_rows=True)
    return _with_y(examples, _stacked(tuple(arrays), "targets", _AS_COLUMNS), has_rows=False)


def _is_tree(entry: object) -> bool:
    """Whether a target is more than an array, which may come as nested lists and tuples."""
    leaves = jax.tree.leaves(entry, is_leaf=lambda part: isinstance(part, Measure | dict))
    return any(isinstance(leaf, Measure | dict) for leaf in leaves)


def rows_of(arrays: list[np.ndarray], sizes: Iterable[int], name: str) -> np.ndarray:
    """One array, from an array for each example with a row for each of its queries."""
    for i, (array, size) in enumerate(zip(arrays, map(int, sizes), strict=True)):
        shape = (size, *arrays[0].shape[1:])
        if array.shape != shape:
            raise ValueError(
                f"{name}[{i}] needs a row for each of its {size} queries, so the shape "
                f"{shape}, got {array.shape}."
            )
    return np.concatenate(arrays)


def _with_y(examples: Examples, y: Column, has_rows: bool) -> Examples:
    return replace(examples, y=y, form=examples.form._replace(y_has_rows=has_rows))


def labelled(examples: Examples, target: Callable[..., PyTree]) -> Examples:
    """With a function's targets, which come from the whole measures."""
    targets, has_rows = labels_of(examples, target)
    if has_rows:
        rows = rows_of(list(map(np.asarray, targets)), examples.queries.sizes, "targets")
        return _with_y(examples, rows, has_rows=True)
    return _with_y(examples, _stacked(tuple(targets), "targets", _AS_MEASURES), has_rows=False)


def check_pairing(examples: Examples) -> None:
    """Refuse an array that has a row for each atom, and would stay whole as they are subsampled."""
    cut = [
        (name, part)
        for name, part in (("atom", examples.mu), ("query", examples.queries))
        if part.sizes.max() > examples.size_of(part) and not np.ptp(part.sizes)
    ]
    # A vector is a form that belongs to the whole measure, except among the parts of a target.
    arrays = _arrays_in(examples.given, "given", least_axes=2)
    if not examples.form.y_has_rows:
        is_bare = isinstance(examples.y, np.ndarray)
        arrays += _arrays_in(examples.y, "targets", least_axes=2 if is_bare else 1)
    for (path, length), (name, part) in itertools.product(arrays, cut):
        if length == part.sizes[0]:
            owner = "mu" if name == "atom" else "queries"
            raise ValueError(
                f"{path} has {length} rows, one for each {name}, but max_atoms="
                f"{examples.max_atoms} would subsample those and leave these rows whole. "
                f"For rows that follow their {name}, pass {owner}.with_points(values). For an "
                "array that belongs to the whole measure, add a first axis, as in values[None]."
            )


def _arrays_in(column: Column, name: str, least_axes: int) -> list[tuple[str, int]]:
    """The path and the length of each array that an example has in this column."""
    return [
        (name + jax.tree_util.keystr(path), part.shape[1])
        for path, part in jax.tree.leaves_with_path(column)
        if isinstance(part, np.ndarray) and part.ndim - 1 >= least_axes
    ]


def check_values(examples: Examples) -> None:
    """Refuse what JAX would wrap, and what is not finite unless it is at a dead atom."""
    if examples.form.y_has_rows:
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
    rounded = in_jax_precision(values)
    is_whole = values.dtype.kind in "iu"
    bad = rounded != values if is_whole else ~np.isfinite(rounded)
    bad[~live] = False
    if not bad.any():
        return
    index = first(bad)
    example = np.searchsorted(starts, index[0], "right") - 1
    if is_whole:
        raise ValueError(
            f"{name}s[{example}] holds {values[index]}, which does not fit {rounded.dtype}. "
            f"Number classes from 0, and pass other {name}s as floats."
        )
    raise ValueError(
        f"Example {example} has the {name} {rounded[index]}. "
        "Make it finite, or leave that example out."
    )
