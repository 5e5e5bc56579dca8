"""Reads what a user passes as a sample, as queries and as bounds."""

import contextlib
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from mtt._util import AnyArray, Numbers, describe, first, is_traced, listed, numpy_for, real_array
from mtt.measure import Measure

Limit = float | None
Bounds = tuple[Limit, Limit] | Sequence[tuple[Limit, Limit]] | Mapping[Any, tuple[Limit, Limit]]


class Columns(NamedTuple):
    """How a sample was laid out."""

    dim: int
    names: tuple[str, ...] | None  # those of a frame
    is_flat: bool  # whether it had the shape (n,)

    def called(self, index: int) -> str:
        """Name a column in a message."""
        return f"column {index if self.names is None else repr(self.names[index])}"

    def queries(self, x: Any) -> tuple[Float[AnyArray, "m d"], tuple[int, ...]]:
        """Return the queries as rows, and the shape of an answer with one number for each."""
        if self.names is not None and (names := _names_of(x)) is not None:
            if missing := [name for name in self.names if name not in names]:
                raise ValueError(f"x lacks {listed(missing)}, which the sample has as columns.")
            x = x[[x.columns[names.index(name)] for name in self.names]]
        elif self.names is not None and self.dim > 1 and hasattr(x, "loc"):  # a row of pandas
            return self.queries(x.to_frame().T)[0], ()
        points = _numbers(x, "x")
        if self.dim == 1 and (points.ndim < 2 or points.shape[-1] != 1):
            points = points[..., None]
        if points.shape[-1:] != (self.dim,):
            raise ValueError(
                f"The sample has {self.dim} columns, so x must have shape (m, {self.dim}), with a "
                f"row for each point, got {points.shape}."
            )
        rows = points.reshape(-1, self.dim)
        if not is_traced(rows) and np.isnan(rows).any():
            row, column = first(np.isnan(rows))
            raise ValueError(f"x holds NaN in row {row}, {self.called(column)}.")
        return rows, points.shape[:-1]

    def box(self, bounds: Bounds) -> Float[AnyArray, "2 d"]:
        """Return the lower and the upper bound of each column."""
        if isinstance(bounds, Mapping):
            names = self.names or tuple(map(str, range(self.dim)))
            named = {str(name): pair for name, pair in bounds.items()}
            if unknown := [name for name in named if name not in names]:
                raise ValueError(
                    f"bounds names {listed(unknown)}, but the columns are {listed(names)}."
                )
            bounds = [named.get(name, (None, None)) for name in names]
        try:
            pairs: Any = [bounds] * self.dim if _is_limit(bounds[0]) else bounds
            lows, highs = zip(*pairs, strict=True)
            lows = [-np.inf if low is None else low for low in lows]
            highs = [np.inf if high is None else high for high in highs]
            box = numpy_for(lows, highs).asarray([lows, highs], float)
        except (TypeError, ValueError, IndexError):
            box = None
        if box is None or box.shape != (2, self.dim):
            raise ValueError(
                f"bounds must be one pair (low, high), or one for each of the {self.dim} columns, "
                f"with None for no bound. Got {describe(bounds)}."
            )
        if not is_traced(box) and not (box[0] < box[1]).all():
            (column,) = first(~(box[0] < box[1]))
            low, high = box[:, column]
            raise ValueError(
                f"The bounds of {self.called(column)} need low < high, got {low} and {high}."
            )
        return box


def read_sample(sample: Any, name: str = "sample") -> tuple[Float[AnyArray, "n d"], Columns]:
    """Convert an array or a frame to rows. Numbers from the host stay there, at their precision."""
    points = _numbers(sample, name)
    if points.ndim not in (1, 2) or 0 in points.shape[1:]:
        raise ValueError(
            f"{name} must have shape (n, d), with a row for each point, or (n,). "
            f"Got {points.shape}."
        )
    rows = points[:, None] if points.ndim == 1 else points
    title = getattr(sample, "name", None)  # of a series
    names = (title,) if title and isinstance(title, str) else _names_of(sample)
    return rows, Columns(rows.shape[1], names, points.ndim == 1)


def read_weights(weights: Numbers | None, n: int) -> Float[Array, " n"]:
    """Check a weight for each of n rows, and scale them to sum to 1. `None` gives equal ones."""
    if weights is not None and (shape := real_array(weights, "weights").shape) != (n,):
        raise ValueError(f"There are {n} rows, so weights must have shape ({n},), got {shape}.")
    return Measure(np.zeros((n, 1)), weights).weights


def effective_count(weights: Float[Array, " n"]) -> AnyArray:
    """Return Kish's effective sample size, (Σ w)² / Σ w². On the host, it is in float64."""
    w = numpy_for(weights).asarray(weights, float)
    return w.sum() ** 2 / (w * w).sum()


def _names_of(table: Any) -> tuple[str, ...] | None:
    """Return the names of the columns of a frame of pandas or polars."""
    return tuple(map(str, table.columns)) if hasattr(table, "columns") else None


def _numbers(value: Any, name: str) -> Float[Array | np.ndarray, "..."]:
    """Convert to floats. A frame goes column by column, so that an error can name one."""
    names = _names_of(value)
    if names is None:
        array = _real(value, name)
        return numpy_for(array).asarray(array, float)
    if len(set(names)) < len(names):
        repeated = sorted({entry for entry in names if names.count(entry) > 1})
        raise ValueError(f"{name} has several columns named {listed(repeated)}. Keep one of each.")
    columns = [_real(value[key], f"Column {str(key)!r} of {name}") for key in value.columns]
    return np.array(columns, float).T


def _real(value: Any, name: str) -> AnyArray:
    """Convert to real numbers. Objects such as decimals count, and a missing one becomes NaN."""
    if re.search("date|time|duration", str(getattr(value, "dtype", "")), re.IGNORECASE):
        raise ValueError(f"{name} holds dates or times. Convert them to numbers, such as seconds.")
    if hasattr(value, "dtype") and not is_traced(value) and np.asarray(value).dtype == object:
        with contextlib.suppress(TypeError, ValueError):  # `real_array` has the message
            value = np.asarray(value, float)
    return real_array(value, name)


def _is_limit(value: object) -> bool:
    return value is None or isinstance(value, numbers.Real) or getattr(value, "ndim", 1) == 0
