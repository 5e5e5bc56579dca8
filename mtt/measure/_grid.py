"""The nodes and the weights of a regular grid on a box."""

import functools
import typing
from typing import Literal

import numpy as np
from jaxtyping import Array, Float

from mtt._util import AnyArray, Numbers, describe, is_traced, numpy_for, real_array

Nodes = Literal["ends", "centres", "periodic"]
Box = Float[np.ndarray, "d 2"]  # the least and the greatest value of each coordinate


def checked_bounds(bounds: Numbers) -> Box:
    """Convert a pair (low, high) for each coordinate, or a single such pair, to an array."""
    if is_traced(bounds):
        raise ValueError("bounds must be known outside jit. Pass them as Python numbers.")
    box = np.atleast_2d(np.asarray(real_array(bounds, "bounds"), float))
    if box.ndim != 2 or box.shape[1] != 2 or not len(box):
        raise ValueError(
            "bounds must hold a pair (low, high) for each coordinate, as [(0, 1), (0, 1)] does "
            f"for the unit square, got {describe(bounds)}."
        )
    for axis, (low, high) in enumerate(box):
        if not -np.inf < low < high < np.inf:
            raise ValueError(
                f"bounds[{axis}] is ({low:g}, {high:g}). Each pair must be finite, and is the "
                "least and then the greatest value of one coordinate."
            )
    return box


def graph_on_grid(
    values: Numbers, bounds: Numbers, nodes: Nodes
) -> tuple[Float[np.ndarray | Array, "n d"], Float[np.ndarray, " n"]]:
    """Return each node's place followed by its values, in C order, and the nodes' weights."""
    box = checked_bounds(bounds)
    table = real_array(values, "values")
    if nodes not in typing.get_args(Nodes):
        raise ValueError(f'nodes is "ends", "centres" or "periodic", got {describe(nodes)}.')
    _check_shape(table, len(box))
    axes = [_axis(n, low, high, nodes) for n, (low, high) in zip(table.shape, box, strict=False)]
    coordinates, weights = zip(*axes, strict=True)
    places = np.stack(np.meshgrid(*coordinates, indexing="ij"), -1).reshape(-1, len(box))
    points = numpy_for(table).hstack([places, table.reshape(len(places), -1)])
    return points, functools.reduce(np.multiply.outer, weights).ravel()


def _check_shape(table: AnyArray, dim: int) -> None:
    if table.ndim not in (dim, dim + 1) or 0 in table.shape[:dim]:
        raise ValueError(
            f"bounds describe a grid of {dim} dimensions, so values needs {dim} axes for the "
            f"nodes, and may have a last one for several features. Got the shape {table.shape}. "
            "For many functions, make a measure of each."
        )


def _axis(count: int, low: float, high: float, nodes: Nodes) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes of one axis, and the length that each stands for, up to a factor."""
    weights = np.ones(count)
    if nodes == "ends" and count > 1:
        weights[[0, -1]] = 0.5  # the trapezoidal rule
        return np.linspace(low, high, count), weights
    starts, width = np.linspace(low, high, count, endpoint=False, retstep=True)
    return starts + (0 if nodes == "periodic" else width / 2), weights
