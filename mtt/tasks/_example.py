"""`Example`: the one form in which tasks, data sets, objectives and `evaluate` exchange data."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from mtt._util import AnyArray, describe, float_array, real_array
from mtt.measure import Measure, check_measure, sanitised, unchecked

# Which part of μ the queries x are: μ itself, its points, or neither.
Alias = Literal["mu", "points"] | None

_PARTS = "mu", "x", "y", "given"


@final
@dataclass(frozen=True, eq=False)
class Example:
    """One training example: a measure, with optional queries, target and condition.

    A task's sampler may return one, and an objective of `mtt.fit` receives one. It is a pytree, and
    `dataclasses.replace` makes a copy with other parts.

    Attributes:
        mu: The context μ.
        x: The queries, as an array (m, d), or as a `Measure` to give them weights or times. With
            `None`, the queries are the weighted atoms of μ. With `mu.points`, they are its live
            atoms, weighted equally.
        y: The target: an array with a row for each query, or numbers, a class or a `Measure` for
            the whole of μ. With an objective of your own, it can be any pytree, or `None`.
        given: The condition c, under which the model runs as `model.given(c)`. It can be any
            pytree of arrays and measures.
        per_query: Whether an array y has a row for each query. By default it does if its length is
            the number of queries. It is `None` if y is no array.
        exact: Whether a measure y is the true law, and not a random sample of it. This chooses the
            default loss of `mtt.Supervised`.

    >>> import jax
    >>> import mtt
    >>> def sample(key):
    ...     mu, dose = mtt.Measure([[0], [2]]), jax.random.uniform(key, (1,))
    ...     return mtt.Example(mu, y=mu.points + dose, given=dose)
    >>> example = sample(jax.random.key(0))
    >>> example.queries, example.per_query
    (Measure(2 atoms in ℝ¹, mean [1.]), True)
    """

    mu: Measure
    x: Float[Array, "m d"] | Measure | None = None
    y: PyTree = None
    given: PyTree = None
    _: KW_ONLY
    per_query: bool | None = None
    exact: bool = False
    _alias: Alias = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.mu, Measure):
            raise ValueError(
                f"An example's mu must be a Measure, got {describe(self.mu)}. "
                "Make one with mtt.Measure(points)."
            )
        # The short forms are read here, once. The pytree's structure then carries the answers.
        fields = vars(self)
        if self.x is self.mu:
            fields["_alias"] = "mu"
        elif self.x is self.mu.points:
            fields["_alias"] = "points"
        if isinstance(self.y, list):
            fields["y"] = as_arrays(self.y, "An example's y")
        shape = getattr(self.y, "shape", None)
        if shape is None:
            fields["per_query"] = None
        elif self.per_query is None:
            fields["per_query"] = shape[:1] == (self.queries.size,)

    @property
    def queries(self) -> Measure:
        """The queries as a measure, whatever x is. Its weights say how much each query counts."""
        if self.x is None:
            return self.mu
        if self._alias == "points":
            live = jnp.sign(self.mu.weights)
            return unchecked(self.mu.points, live / live.sum(), self.mu.times)
        return as_queries(self.x, self.mu.dim)

    @property
    def queries_are_atoms(self) -> bool:
        """Whether the queries are the points of μ, so that one pushforward answers them all."""
        return self.x is None or self._alias is not None


_Static = tuple[Alias, bool | None, bool]


def _flatten(example: Example) -> tuple[list[PyTree], _Static]:
    """List the parts. Queries that are part of μ are left out, so that they cannot drift apart."""
    x = None if example._alias else example.x
    static = example._alias, example.per_query, example.exact
    return [example.mu, x, example.y, example.given], static


def _flatten_with_keys(example: Example) -> tuple[list[tuple[object, PyTree]], _Static]:
    parts, static = _flatten(example)
    return list(zip(map(jax.tree_util.GetAttrKey, _PARTS), parts, strict=True)), static


def _unflatten(static: _Static, parts: list[PyTree]) -> Example:
    """Rebuild an example without its constructor, since JAX may pass placeholders for arrays."""
    alias, per_query, exact = static
    mu, x, y, given = parts
    if alias == "mu":
        x = mu
    elif alias == "points":
        x = getattr(mu, "points", None)
    example = object.__new__(Example)
    vars(example).update(mu=mu, x=x, y=y, given=given)
    vars(example).update(per_query=per_query, exact=exact, _alias=alias)
    return example


jax.tree_util.register_pytree_with_keys(Example, _flatten_with_keys, _unflatten, _flatten)  # pyright: ignore[reportArgumentType]


def with_parts(example: Example, **changed: PyTree) -> Example:
    """Replace some parts by others of the same kind. Queries that are the atoms follow a new μ."""
    parts, static = _flatten(example)
    named = dict(zip(_PARTS, parts, strict=True)) | changed
    return _unflatten(static, list(named.values()))


def is_measure(value: object) -> bool:
    """Test for a `Measure`. As `is_leaf`, it lets `jax.tree` treat each measure as one leaf."""
    return isinstance(value, Measure)


def by_atoms(
    example: Example,
    f: Callable[[PyTree], PyTree],
    otherwise: Callable[[PyTree], PyTree] = lambda part: part,
) -> Example:
    """Apply f to each part that has a row for each atom or query, and `otherwise` to the rest."""

    def on_measures(part: PyTree) -> PyTree:
        if isinstance(part, Measure) and part.batch_shape == example.mu.batch_shape:
            return f(part)
        return otherwise(part)

    x = None if example.queries_are_atoms else f(example.x)
    if example.per_query:
        y = f(example.y)
    else:
        y = jax.tree.map(on_measures, example.y, is_leaf=is_measure)
    given = jax.tree.map(on_measures, example.given, is_leaf=is_measure)
    return with_parts(example, mu=f(example.mu), x=x, y=y, given=given)


def with_harmless_padding(example: Example) -> Example:
    """Replace any value at a dead atom or query that could turn a weighted sum into NaN."""

    def harmless(part: PyTree) -> PyTree:
        return sanitised(part) if isinstance(part, Measure) else part

    example = jax.tree.map(harmless, example, is_leaf=is_measure)
    y = example.y
    weights = example.queries.weights
    if not example.per_query or y.shape[:1] != weights.shape:
        return example
    is_dead = jnp.expand_dims(weights == 0, range(1, y.ndim))
    return with_parts(example, y=jnp.where(is_dead & ~jnp.isfinite(y), jnp.zeros_like(y), y))


def as_queries(x: ArrayLike | Measure, dim: int) -> Measure:
    """Check queries and return them as a measure. The rows of an array get equal weights.

    An array may have fewer columns than μ, if it holds places alone. A measure may have any other
    dimension, as a decoder's tokens do beside an encoder's input.
    """
    if isinstance(x, Measure):
        check_measure(x, "x")
        return x
    points = float_array(x, "x")
    if points.ndim != 2 or not 0 < points.shape[1] <= dim or not len(points):
        raise ValueError(
            f"The queries for a measure of dimension {dim} must have shape (m, {dim}), "
            f"got {points.shape}. They may leave out features, if the model takes places alone."
        )
    return unchecked(points, jnp.full(len(points), 1 / len(points), float), None)


def as_arrays(tree: PyTree, name: str) -> PyTree:
    """Convert a user's pytree to one of arrays and measures. A list of numbers becomes an array."""

    def is_leaf(part: object) -> bool:
        if not isinstance(part, list):
            return isinstance(part, Measure)
        return not any(isinstance(entry, Measure | dict | tuple) for entry in part)

    def checked(part: object) -> AnyArray | Measure:
        return part if isinstance(part, Measure) else real_array(part, name)

    return jax.tree.map(checked, tree, is_leaf=is_leaf)
