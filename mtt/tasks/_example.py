"""One input with its target, in the form that tasks, objectives and evaluation share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from mtt._util import describe, float_array
from mtt.measure import Measure, check_measure, sanitised, unchecked

_FIELDS = "mu", "x", "y", "given"


class Form(NamedTuple):
    """What the maker of an example knows, and its shapes cannot tell."""

    x_is_atoms: bool = False  # x has the points of μ
    y_has_rows: bool | None = None  # y has a row for each query
    y_is_exact: bool = False  # a measure y is the true law, and no random sample of it


@final
@dataclass(frozen=True, eq=False)
class Example:
    """A measure, with any queries, target and condition. It is a pytree.

    A sampler may return one, and an objective of `fit` receives one.

    Attributes:
        mu: The context.
        x: The queries, (m, d), or a `Measure` to give them weights or times. With none, the
            queries are the weighted atoms of μ.
        y: The target: a row for each query, or numbers, a class or a `Measure` for the whole of μ.
            Under an objective of your own it can be any pytree, or `None`.
        given: The condition c under which the model runs, as `model.given(c)`. It can be any
            pytree, a `Measure` too.

    >>> import jax
    >>> import mtt
    >>> def sample(key):
    ...     mu, dose = mtt.Measure([[0], [2]]), jax.random.uniform(key, (1,))
    ...     return mtt.Example(mu, y=mu.points + dose, given=dose)
    >>> sample(jax.random.key(0)).queries
    Measure(2 atoms in ℝ¹, mean [1.])
    """

    mu: Measure
    x: Float[Array, "m d"] | Measure | None = None
    y: PyTree = None
    given: PyTree = None
    _form: Form = field(default=Form(), init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.mu, Measure):
            raise ValueError(
                f"An example's mu must be a Measure, got {describe(self.mu)}. "
                "Make one with mtt.Measure(points)."
            )
        vars(self)["_form"] = Form(x_is_atoms=self.x is self.mu or self.x is self.mu.points)

    @property
    def queries(self) -> Measure:
        """The queries as a measure, whatever x is. Its weights say how much each one counts."""
        if self.x is None:
            return self.mu
        if self._form.x_is_atoms and not isinstance(self.x, Measure):
            live = jnp.sign(self.mu.weights)
            return unchecked(self.x, live / live.sum(), self.mu.times)
        return as_queries(self.x, self.mu.dim)


def formed(form: Form, mu: Measure, x: PyTree, y: PyTree, given: PyTree) -> Example:
    """An example of a known form, from parts that are taken as they are."""
    example = object.__new__(Example)
    vars(example).update(mu=mu, x=x, y=y, given=given, _form=form)
    return example


jax.tree_util.register_pytree_with_keys(
    Example,
    lambda example: (
        [(jax.tree_util.GetAttrKey(name), getattr(example, name)) for name in _FIELDS],
        example._form,
    ),
    lambda form, parts: formed(form, *parts),
)


def asks_at_atoms(example: Example) -> bool:
    """Whether the queries are the points of μ, so that 𝒯(μ) answers them."""
    return example.x is None or example._form.x_is_atoms


def has_rows(example: Example) -> bool:
    """Whether the target is an array with a row for each query."""
    if not hasattr(example.y, "shape"):
        return False
    if example._form.y_has_rows is not None:
        return example._form.y_has_rows
    return example.x is not None or example.y.shape[:1] == (example.mu.size,)


def is_measure(value: object) -> bool:
    """For `is_leaf`, to walk a pytree without opening its measures."""
    return isinstance(value, Measure)


def by_atoms(
    example: Example,
    f: Callable[[PyTree], PyTree],
    otherwise: Callable[[PyTree], PyTree] = lambda part: part,
) -> Example:
    """With f applied to each part that has a row for each atom or query."""

    def on_measures(part: PyTree) -> PyTree:
        if isinstance(part, Measure) and part.batch_shape == example.mu.batch_shape:
            return f(part)
        return otherwise(part)

    if has_rows(example):
        y = f(example.y)
    else:
        y = jax.tree.map(on_measures, example.y, is_leaf=is_measure)
    given = jax.tree.map(on_measures, example.given, is_leaf=is_measure)
    return formed(example._form, f(example.mu), f(example.x), y, given)


def with_harmless_padding(example: Example) -> Example:
    """The same example, with nothing at a dead atom that could turn a weighted sum into NaN."""

    def harmless(part: PyTree) -> PyTree:
        return sanitised(part) if isinstance(part, Measure) else part

    parts = [getattr(example, name) for name in _FIELDS]
    mu, x, y, given = jax.tree.map(harmless, parts, is_leaf=is_measure)
    weights = example.queries.weights
    if has_rows(example) and y.shape[:1] == weights.shape:
        dead = jnp.expand_dims(weights == 0, range(1, y.ndim))
        y = jnp.where(dead & ~jnp.isfinite(y), jnp.zeros_like(y), y)
    return with_shared_atoms(formed(example._form, mu, x, y, given))


def with_shared_atoms(example: Example) -> Example:
    """If x has the points of μ, as the very same object, so that a rebuilt example knows it too."""
    if not example._form.x_is_atoms:
        return example
    x = example.mu if isinstance(example.x, Measure) else example.mu.points
    return formed(example._form, example.mu, x, example.y, example.given)


def as_queries(x: ArrayLike | Measure, dim: int) -> Measure:
    """Queries as a measure: as they are if they are one, and otherwise with equal weights.

    A measure may lie in a space of its own, as a decoder's tokens do beside an encoder's features.
    """
    if isinstance(x, Measure):
        check_measure(x, "x")
        return x
    points = float_array(x, "x")
    if points.ndim != 2 or points.shape[1] != dim or not len(points):
        raise ValueError(
            f"The queries for a measure of dimension {dim} must have shape (m, {dim}), "
            f"got {points.shape}."
        )
    return unchecked(points, jnp.full(len(points), 1 / len(points), float), None)
