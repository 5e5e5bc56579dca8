"""`Measure`, and its integrals."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from types import EllipsisType
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Real

from mtt._jax import highest_precision, on_automatic_axes
from mtt._util import (
    AnyArray,
    Numbers,
    accepts,
    as_key,
    check_counts,
    check_weights,
    describe,
    first_rows,
    float_array,
    is_eager,
    is_traced,
    numpy_for,
    padded_size,
    placed_like,
    real_array,
    written_in_jax,
)
from mtt.measure import _dead, _display, _validation
from mtt.measure._grid import Nodes, graph_on_grid
from mtt.measure._rounding import accurate_sum, nearest_in_range

_AxisIndex = Numbers | slice | EllipsisType | None
PointFunction = Callable[[Float[Array, " d"]], Numbers]


@final
@dataclass(frozen=True, init=False, eq=False, repr=False)
class Measure:
    """A probability measure with finitely many atoms, μ = Σⱼ wⱼ δ(yⱼ).

    Use it for a sample, a point cloud, a histogram or a set of tokens. It is an immutable pytree of
    points, weights and optional times, so it passes through `jax.jit`, `jax.grad` and `jax.vmap`.

    An atom of weight zero is called *dead*. It affects no value, whatever its point holds, and so
    serves as padding. Leading axes make a batch of measures, such as `mtt.stack` builds.

    Args:
        points: The places yⱼ of the atoms, (*batch, n, d).
        weights: Their weights wⱼ, (*batch, n). They must not be negative, and are scaled to sum
            to 1. By default they are equal.
        times: An integer or real time for each atom, (*batch, n). Causal maps need them.

    Raises:
        ValueError: If the shapes disagree, if the weights are negative, not finite or all zero, or
            if a live point is not finite. Traced values cannot be checked.

    >>> import mtt
    >>> mu = mtt.Measure([[0, 0], [4, 8]], [3, 1])
    >>> mu
    Measure(2 atoms in ℝ², mean [1. 2.])
    >>> mu.weights.tolist()
    [0.75, 0.25]
    """

    points: Float[Array, "*batch n d"]
    weights: Float[Array, "*batch n"]
    times: Real[Array, "*batch n"] | None

    def __init__(
        self, points: Numbers, weights: Numbers | None = None, *, times: Numbers | None = None
    ) -> None:
        _fill(self, *_validation.checked(points, weights, times))

    @classmethod
    def from_image(cls, image: Numbers) -> "Measure":
        """Make a measure of an image, with an atom at each pixel and the intensities as weights.

        Args:
            image: Non-negative intensities, (*batch, rows, columns). It stands upright on [−1, 1]².

        >>> import mtt
        >>> mtt.Measure.from_image([[0, 5], [0, 0]]).mean().tolist()
        [1.0, 1.0]
        """
        pixels = real_array(image, "image")
        if pixels.ndim < 2:
            raise ValueError(f"image must have shape (rows, columns), got {pixels.shape}.")
        check_weights(pixels, "image")
        *batch, rows, columns = pixels.shape
        axes = np.meshgrid(np.linspace(-1, 1, columns), np.linspace(1, -1, rows))
        grid = np.stack(axes, -1).reshape(-1, 2)
        points = np.broadcast_to(grid, (*batch, rows * columns, 2))
        return cls(points, pixels.reshape(points.shape[:-1]))

    @classmethod
    def from_histogram(cls, counts: Numbers, edges: Sequence[Numbers] | AnyArray) -> "Measure":
        """Make a measure of a histogram, with an atom at the centre of each bin.

        Args:
            counts: The count in each bin, from `np.histogram` or `np.histogramdd`.
            edges: The edges of the bins, as the same call returns them.

        >>> import mtt
        >>> mtt.Measure.from_histogram([1, 3], [0, 2, 4]).mean().tolist()
        [2.5]
        """
        table = real_array(counts, "counts")
        if table.ndim == 1 and len(edges) != 1:  # from `np.histogram`
            axes = [real_array(edges, "edges")]
        else:
            axes = [real_array(axis, "edges") for axis in edges]
        expected = [(bins + 1,) for bins in table.shape]
        if [axis.shape for axis in axes] != expected:
            raise ValueError(
                f"counts of shape {table.shape} need edges of shapes {expected}, "
                f"got {[axis.shape for axis in axes]}."
            )
        check_weights(table, "counts")
        xp = numpy_for(axes)
        centres = [axis[:-1] / 2 + axis[1:] / 2 for axis in axes]
        grid = xp.stack(list(xp.meshgrid(*centres, indexing="ij")), -1)
        return cls(grid.reshape(-1, table.ndim), table.reshape(-1))

    @classmethod
    def from_grid(cls, values: Numbers, bounds: Numbers, *, nodes: Nodes = "ends") -> "Measure":
        """Make a measure of the graph of a function, from its values on a regular grid.

        Each atom is a node's place followed by the values there, and its weight is the share of
        the box that the node stands for. The atoms are in the order of `values.reshape(n, -1)`.
        For any other mesh, take the weights from `mtt.quadrature`.

        Args:
            values: The values, with an axis for each coordinate of the grid, in the order of
                `bounds`. A further, last axis holds several features at each node.
            bounds: The box, as a pair (low, high) for each coordinate.
            nodes: Where the nodes lie along each axis. With "ends" they include both ends, and the
                weights are those of the trapezoidal rule. With "centres" they are the centres of
                equal cells. With "periodic" they include the lower end, but not the upper one.

        >>> import mtt
        >>> mu = mtt.Measure.from_grid([5, 6, 7], bounds=[(0, 1)])
        >>> mu.points.tolist(), mu.weights.tolist()
        ([[0.0, 5.0], [0.5, 6.0], [1.0, 7.0]], [0.25, 0.5, 0.25])
        """
        return cls(*graph_on_grid(values, bounds, nodes))

    @classmethod
    def from_npz(cls, path: str | os.PathLike[str]) -> "Measure":
        """Read a measure or a batch from an `.npz` file.

        Args:
            path: A file that holds the array `points`, and may hold `weights` and `times`.

        >>> import numpy as np
        >>> import mtt
        >>> np.savez("mu.npz", points=[[0], [4]], weights=[3, 1])
        >>> mtt.Measure.from_npz("mu.npz")
        Measure(2 atoms in ℝ¹, mean [1.])
        """
        arrays = _validation.read_npz(path)
        if "points" not in arrays or arrays.keys() - {"points", "weights", "times"}:
            raise ValueError(
                f"{path} must hold points, and may hold weights and times, but it holds "
                f"{', '.join(arrays) or 'nothing'}. For named columns, use mtt.read_table."
            )
        return cls(**arrays)

    @property
    def dim(self) -> int:
        """The dimension d of the space."""
        return self.points.shape[-1]

    @property
    def size(self) -> int:
        """The number n of atoms, dead ones included."""
        return self.points.shape[-2]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the leading axes of a batch, or () for one measure."""
        return self.points.shape[:-2]

    def integrate(self, f: PointFunction) -> Array:
        """Compute the integral ∫ f dμ = Σⱼ wⱼ f(yⱼ).

        Args:
            f: A function of one point, (d,), that is written in `jax.numpy` and returns an array.
                If it has a parameter `times`, it gets the atom's time too.

        >>> import mtt
        >>> mtt.Measure([[1], [3]]).integrate(lambda y: y[0] ** 2).item()
        5.0
        """
        return _each(lambda mu: _weighted_mean(mu.weights, _images(mu, f)), padded(self))

    def mean(self) -> Float[Array, "*batch d"]:
        """Compute the mean ∫ y dμ(y)."""
        return _each(_mean, padded(self))

    def covariance(self) -> Float[Array, "*batch d d"]:
        """Compute the covariance matrix ∫ (y − m)(y − m)ᵀ dμ(y), where m is the mean."""
        return _each(_covariance, padded(self))

    def sample(self, key: PRNGKeyArray | int, n: int) -> Float[Array, "*batch n d"]:
        """Draw n independent points from μ, with replacement. The key may be an integer seed."""
        check_counts(least=0, n=n)

        def draw(mu: Measure, key: PRNGKeyArray) -> Array:
            # Rounding can land a draw on a dead atom, unless those come last and are cut off.
            order = jnp.argsort(jnp.where(mu.weights == 0, jnp.inf, mu.weights))
            index = jax.random.choice(key, mu.size, (n,), p=mu.weights[order])
            last_live = jnp.count_nonzero(mu.weights) - 1
            return mu.points[order[jnp.minimum(index, last_live)]]

        keys = jax.random.split(as_key(key, "key"), self.batch_shape)
        return _each(draw, self, keys)

    def push(self, f: PointFunction) -> "Measure":
        """Compute the pushforward f♯μ, in which each atom moves by f and keeps its weight and time.

        For a function of all the rows at once, `mu.with_points(f(mu.points))` is quicker.

        Args:
            f: A function from one point, (d,), to another, (d′,), that is written in `jax.numpy`.
                If it has a parameter `times`, it gets the atom's time too.
        """
        images = _each(lambda mu: _images(mu, f), padded(self))
        return self.with_points(first_rows(images, self.size, len(self.batch_shape)))

    def with_points(self, points: Numbers) -> "Measure":
        """Return a measure with the same weights and times on new points, (*batch, n, d′)."""
        moved = float_array(points, "points")
        if moved.shape[:-1] != self.weights.shape:
            raise ValueError(
                f"Each atom must move to one point, so the shape must be {self.weights.shape} "
                f"followed by a dimension, got {moved.shape}. Return a scalar y as y[..., None]."
            )
        return unchecked(moved, self.weights, self.times)

    def __getitem__(self, index: _AxisIndex | tuple[_AxisIndex, ...]) -> "Measure":
        """Select measures from a batch, as NumPy indexes the leading axes of an array."""
        if not self.batch_shape:
            raise ValueError("Only a batch can be indexed. For one measure's atoms, use mu.points.")
        # NumPy refuses an index that is out of range, where JAX would clamp it.
        positions = np.arange(np.prod(self.batch_shape)).reshape(self.batch_shape)
        if is_traced(index):
            positions = jnp.asarray(positions)
        chosen = positions[index]  # pyright: ignore[reportArgumentType, reportCallIssue]
        rank = len(self.batch_shape)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[rank:])[chosen], self)

    def __iter__(self) -> Iterator["Measure"]:
        batch = self[:]  # which refuses a single measure
        return (self[i] for i in range(batch.batch_shape[0]))

    def __repr__(self) -> str:
        return _display.text(self.points, self.weights, self.times)

    def _repr_html_(self) -> str | None:
        return _display.html(self.points, self.weights, self.times)


def _fill(mu: Measure, *arrays: object) -> Measure:
    """Set the fields of a frozen measure."""
    for field, array in zip(fields(Measure), arrays, strict=True):
        object.__setattr__(mu, field.name, array)
    return mu


def unchecked(points: object, weights: object, times: object) -> Measure:
    """Make a measure of these arrays as they are, with no check and no normalisation."""
    return _fill(object.__new__(Measure), points, weights, times)


def rows_as_atoms(x: Float[Array, "m d"], times: Real[Array, " m"] | None = None) -> Measure:
    """Wrap rows as the atoms of a measure, so that `jit` pads them. Their weights are all 1."""
    return unchecked(x, numpy_for(x).ones(x.shape[0], np.float32), times)


def _flatten(mu: Measure) -> tuple[list[tuple[object, PyTree]], None]:
    """List the arrays of a measure with their names, for JAX's pytrees."""
    names = [field.name for field in fields(mu)]
    return [(jax.tree_util.GetAttrKey(name), getattr(mu, name)) for name in names], None


# Unflattening bypasses the constructor, which would normalise a gradient as if it were a measure.
jax.tree_util.register_pytree_with_keys(Measure, _flatten, lambda _, arrays: unchecked(*arrays))
jax.export.register_pytree_node_serialization(
    Measure,
    serialized_name="mtt.Measure",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)


def check_measure(mu: object, name: str = "mu") -> None:
    """Refuse anything but one measure."""
    if not isinstance(mu, Measure):
        holds_one = isinstance(getattr(mu, "measure", None), Measure)
        remedy = "Pass its .measure" if holds_one else "Make one with mtt.Measure(points)"
        raise ValueError(f"{name} must be a Measure, got {describe(mu)}. {remedy}.")
    if mu.batch_shape:
        raise ValueError(
            f"{name} must be one measure, got {mu}. Map over a batch with jax.vmap, or index it."
        )


def sanitised(mu: Measure) -> Measure:
    """Return the same measure, with no dead atom that could turn a value or a gradient into NaN."""
    if is_eager(mu) and not mu.batch_shape:
        return _sanitised_at_once(mu)
    weights = _dead.finite_gradient(mu.weights, mu.weights == 0)
    points = _dead.sanitise_points(mu.points, weights)
    return unchecked(points, weights, mu.times)


def _sanitised_at_once(mu: Measure) -> Measure:
    """Sanitise a concrete measure, without compiling a program for its size."""
    points = mu.points
    if not (np.abs(np.asarray(mu.weights)) >= np.finfo(np.float32).tiny).all():
        wide = padded(mu)
        points = first_rows(_dead.sanitise_points(wide.points, wide.weights), mu.size)
    return unchecked(float_array(points, "points"), float_array(mu.weights, "weights"), mu.times)


def with_size(mu: Measure, size: int) -> Measure:
    """Pad a measure to this size with dead copies of its heaviest atom, on the host if it can."""
    xp = numpy_for(mu)
    mu = jax.tree.map(xp.asarray, mu)
    own = xp.arange(size) < mu.size
    index = xp.where(own, xp.arange(size), xp.argmax(mu.weights))
    mu = jax.tree.map(lambda array: array[index], mu)
    return unchecked(mu.points, xp.where(own, mu.weights, xp.zeros_like(mu.weights)), mu.times)


def padded(mu: Measure, size: int | None = None) -> Measure:
    """Outside `jit`, pad a measure to one of a few sizes, so that a new size compiles nothing."""
    if not is_eager(mu) or mu.batch_shape:
        return mu
    size = size or padded_size(mu.size)
    if size == mu.size:
        return mu
    return jax.tree.map(placed_like, mu, with_size(mu, size))


def _each(f: Callable[..., Array], mu: Measure, *arguments: Array) -> Array:
    """Apply a function of one measure to each measure of a batch."""
    for _ in mu.batch_shape:
        f = jax.vmap(f)
    return f(mu, *arguments)


def _images(mu: Measure, f: Callable[..., Numbers]) -> Array:
    """Apply f to each atom, and pass the atom's time too if f has a parameter `times`."""
    if not callable(f) or (hasattr(f, "condition") and accepts(f, "mu")):
        raise ValueError(
            f"f must be a function of one point, got {describe(f)}. "
            "For an in-context map, use its own push(mu)."
        )
    mu = sanitised(mu)
    timed = mu.times is not None and accepts(f, "times")

    def image(y: Array, time: Array | None) -> Array:
        value = f(y, times=time) if timed else f(y)
        return float_array(value, "f(y)")

    with written_in_jax("A function of one point runs as if", "Or apply it to mu.points yourself."):
        return _dead.map_atoms(image, mu.points, mu.weights, mu.times)


@highest_precision
def _weighted_mean(weights: Float[Array, " n"], values: Float[Array, "n *shape"]) -> Array:
    """Average values by weight, leaving out those of dead atoms that are not finite."""
    dead = weights == 0
    hidden = dead.reshape(-1, *[1] * (values.ndim - 1)) & ~jnp.isfinite(values)
    weights = _dead.finite_gradient(weights, dead)
    contract = functools.partial(jnp.einsum, "n,n...->...")
    return on_automatic_axes(contract, weights / weights.sum(), jnp.where(hidden, 0, values))


def centred(mu: Measure) -> tuple[Float[Array, "n d"], Float[Array, " d"], Float[Array, " d"]]:
    """Return the points less their mean, and the mean as the sum of an anchor and a correction.

    Points near the anchor lose no digit when it is subtracted, so this is accurate far from 0.
    """
    mu = sanitised(mu)
    # The clip makes a constant coordinate exactly 0.
    anchor = nearest_in_range(_weighted_mean(mu.weights, mu.points), mu.points, mu.weights)
    correction = _weighted_mean(mu.weights, mu.points - anchor)
    return mu.points - anchor - correction, anchor, correction


@jax.jit
def _mean(mu: Measure) -> Float[Array, " d"]:
    """Compute the mean of one measure."""
    mu = sanitised(mu)
    shares = mu.weights / accurate_sum(mu.weights)
    return accurate_sum(shares[:, None] * mu.points)


@jax.jit
@highest_precision
def _covariance(mu: Measure) -> Float[Array, "d d"]:
    """Compute the covariance matrix of one measure."""
    mu = sanitised(mu)
    y, _, _ = centred(mu)
    return on_automatic_axes(jnp.matmul, y.T * (mu.weights / mu.weights.sum()), y)
