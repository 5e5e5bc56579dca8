"""Checks the X and the `given` that a user passes to an estimator, and converts them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from scipy import sparse

from mtt._util import Matrix, describe, is_sparse, listed, real_array, stored_values
from mtt.measure import Measure, Ragged, alike
from mtt.sklearn._data._examples import Condition, Given, one_hot
from mtt.sklearn._data._samples import Atoms, Samples

Measures = Iterable[Measure | ArrayLike] | Measure
Conditions = Mapping[str, ArrayLike] | ArrayLike | None  # or a frame

_MISSING = "None", "nan", "NaT", "<NA>"
_WANTED = "must be a list with an array of shape (atoms, features), or a Measure, for each group"


def samples_of(measures: Measures, name: str = "X") -> Samples:
    """Check the groups. Frames are matched by the names of their columns."""
    if isinstance(measures, Ragged):
        columns = getattr(measures, "columns", None)  # which a table has
        samples = Samples.of(measures, getattr(measures, "names", None), columns and columns.points)
        return replace(samples, space=columns and columns.space)
    entries = _listed(measures, name)
    keys = list(measures) if isinstance(measures, Mapping) else range(len(entries))
    columns = _columns_of(entries[0])
    groups, known = [], {}  # an input may recur for each of its targets
    for i, entry in enumerate(entries):
        if id(entry) not in known:
            atoms, own = _atoms(entry, name, i), _columns_of(entry)
            known[id(entry)] = _in_order(atoms, own, columns, f"{name}[{i}]", f"{name}[0]")
        groups.append(known[id(entry)])
        dims = groups[0].dim, groups[i].dim
        if dims[0] != dims[1]:
            raise ValueError(f"{name}[0] has {dims[0]} features, but {name}[{i}] has {dims[1]}.")
    return Samples(groups, keys, columns)


def by_key(values: Any, samples: Samples) -> Any:
    """If X is a mapping, put a pandas object that its keys index in their order."""
    keys = samples.keys
    if isinstance(keys, range) or not hasattr(values, "loc") or set(values.index) != set(keys):
        return values
    return values.loc[list(keys)]


def with_columns(
    samples: Samples, dim: int, columns: tuple[str, ...] | None, name: str, other: str
) -> Samples:
    """Put the columns of `name` in the order that `other` has, and refuse any others."""
    groups = samples.of_each(lambda atoms: _in_order(atoms, samples.columns, columns, name, other))
    if samples.dim != dim:
        raise ValueError(f"{name} has {samples.dim} features, but {other} {dim}.")
    return Samples(groups, samples.keys, columns or samples.columns)


def _listed(measures: Measures, name: str) -> list[Any]:
    if isinstance(measures, Measure):
        measures = alike(measures)
    if isinstance(measures, Mapping):
        measures = measures.values()
    if isinstance(measures, str) or not isinstance(measures, Iterable) or _columns_of(measures):
        raise ValueError(f"{name} {_WANTED}, got {describe(measures)}.")
    entries = list(measures)
    if not entries:
        raise ValueError(f"{name} {_WANTED}, and is empty.")
    return entries


def _columns_of(frame: object) -> tuple[str, ...] | None:
    """Return the names of a frame's columns, or of an AnnData's variables, if they are text."""
    names = list(getattr(frame, "var_names", getattr(frame, "columns", [])))
    return tuple(names) if names and all(isinstance(name, str) for name in names) else None


def _in_order(
    atoms: Atoms, own: tuple[str, ...] | None, wanted: tuple[str, ...] | None, name: str, other: str
) -> Atoms:
    if own is None or wanted is None or own == wanted:
        return atoms
    places = {column: place for place, column in enumerate(own)}
    if sorted(own) != sorted(wanted) or len(places) < len(own):
        missing = [column for column in wanted if column not in places]
        lacks = f" It lacks {listed(missing, 5)}." if missing else ""
        raise ValueError(
            f"The feature names should match: {name} has {listed(own, 8)}, but {other} "
            f"{listed(wanted, 8)}.{lacks}"
        )
    return Atoms(atoms.points[:, [places[column] for column in wanted]], atoms.weights)


def _atoms(entry: object, argument: str, index: int) -> Atoms:
    """Check one group. An array is not copied, and a dead NaN gets a live atom's place."""
    name = f"{argument}[{index}]"
    if isinstance(entry, Measure):
        if entry.batch_shape or entry.times is not None:
            raise ValueError(f"{name} must be one measure without times, got {entry}.")
        points, weights = np.asarray(entry.points), np.asarray(entry.weights, float)
        is_usable = (weights > 0) | np.isfinite(points).all(1)
        points = np.where(is_usable[:, None], points, points[weights.argmax()])
        weights = weights / weights.sum()
    else:
        points = _matrix(entry, name)
        if points.ndim != 2 or 0 in points.shape:
            raise ValueError(f"{argument} {_WANTED}, but {name} has the shape {points.shape}.")
        weights = np.broadcast_to(1 / points.shape[0], points.shape[0])
    if not np.isfinite(stored_values(points)).all():
        with np.errstate(invalid="ignore"):
            row = int(np.isfinite(points.sum(1)).argmin())
        raise ValueError(f"Row {row} of {name} holds NaN or infinity. Fill it, or remove it.")
    return Atoms(points, weights)


def _matrix(entry: Any, name: str) -> Matrix:
    matrix = entry.X if hasattr(entry, "var_names") else entry  # an AnnData
    return sparse.csr_array(matrix) if is_sparse(matrix) else np.asarray(real_array(matrix, name))


def conditions_of(given: Conditions, count: int) -> tuple[Condition, ...]:
    """Tell the columns of `given` that hold numbers from those that hold classes."""
    return tuple(
        Condition(name, None if _holds_numbers(values) else _classes(values))
        for name, values in _given_columns(given, count).items()
    )


def covariates_of(given: Conditions, conditions: Sequence[Condition], count: int) -> Given:
    """Encode the conditions: each number as it is, and each class as a one-hot vector."""
    columns = _given_columns(given, count)
    names = [condition.name for condition in conditions]
    has_names = isinstance(given, Mapping) or _columns_of(given) is not None
    has_names &= not set(names) <= {"given", *(f"given[{j}]" for j in range(len(names)))}
    if len(columns) != len(names) or (has_names and set(columns) != set(names)):
        raise ValueError(
            f"The estimator was fitted with the conditions [{listed(names, 8)}], but given= has "
            f"[{listed(list(columns), 8)}]."
        )
    in_order = [columns[name] for name in names] if has_names else columns.values()
    return np.hstack([np.empty((count, 0)), *map(_encoded, conditions, in_order)])


def _given_columns(given: Any, count: int) -> dict[str, np.ndarray]:
    """Split `given` into columns with a value for each group. One value stands for all groups."""
    if given is None:
        return {}
    if names := _columns_of(given):
        given = {name: given[name] for name in names}
    if not isinstance(given, Mapping):
        table = np.asarray(given, object)  # which keeps numbers beside text
        if table.ndim < 2:
            given = {"given": table}
        else:
            given = {f"given[{j}]": column for j, column in enumerate(table.swapaxes(0, 1))}
    columns = {str(name): np.asarray(values, object) for name, values in given.items()}
    for name, values in columns.items():
        if values.shape not in ((), (count,)):
            raise ValueError(
                f"X has {count} groups, but the condition {name!r} has the shape {values.shape}."
            )
        if any(not isinstance(value, str) and str(value) in _MISSING for value in values.flat):
            raise ValueError(f"The condition {name!r} has a missing value. Fill it in.")
    return {name: np.broadcast_to(values, count) for name, values in columns.items()}


def _holds_numbers(values: np.ndarray) -> bool:
    return np.array(values.tolist()).dtype.kind in "biuf"


def _encoded(condition: Condition, values: np.ndarray) -> Given:
    name, classes = condition
    if classes is None:
        if not (_holds_numbers(values) and np.isfinite(values.astype(float)).all()):
            raise ValueError(
                f"The condition {name!r} must be finite numbers, got {listed(values.tolist(), 5)}."
            )
        return values.astype(float)[:, None]
    texts = values.astype(str).tolist()
    if new := sorted(set(texts) - set(classes)):
        raise ValueError(
            f"For {name!r}, training never saw the class {new[0]!r}, only {listed(classes, 10)}."
        )
    places = {text: place for place, text in enumerate(classes)}
    return one_hot(np.array([places[text] for text in texts]), len(classes))


def _classes(values: np.ndarray) -> tuple[str, ...]:
    return tuple(np.unique(values.astype(str)).tolist())
