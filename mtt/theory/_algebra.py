"""Sums of products of scalar attention heads, which the proof of Theorem 1 shows to be dense."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import (
    AnyArray,
    check_counts,
    check_finite,
    check_rngs,
    describe,
    float_array,
    numpy_for,
)
from mtt.kernels import Kernel, attend, check_kernel
from mtt.maps import Conditioned, InContextMap, Points, Times, as_context, query_function
from mtt.measure import Measure

_MOST_FACTORS = 2**16


class Table(NamedTuple):
    """An expression's parameters, in the form in which its arithmetic is done."""

    coefficients: Float[AnyArray, "d_out terms"]
    factors: Float[AnyArray, "d_out terms factors d+3"]  # a, then b, c and v


@final
class Expression(InContextMap):
    """An in-context map that is a polynomial in elementary maps.

    Each output coordinate is

        Σₙ sₙ Πₜ γₙₜ(μ, x)

    where each γ is one scalar attention head, as from `elementary`. By the Stone–Weierstrass
    theorem, these maps approximate any continuous one. `compile_expression` turns one into a
    transformer.

    Build one from `elementary` with `+`, `-`, `*` and `**`, or call this constructor to draw one
    for `fit` to train. Its parameters are `coefficients` (d′, terms), `a` (d′, terms, factors, d),
    and `b`, `c` and `v` (d′, terms, factors). Shorter products are padded with the factor 1.

    Args:
        in_dim: The dimension d of the points.
        out_dim: The dimension d′ of the outputs.
        terms: The number of products in each sum.
        factors: The number of elementary maps in each product.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    >>> from flax import nnx
    >>> import mtt
    >>> expression = mtt.theory.Expression(2, 1, terms=3, factors=2, rngs=nnx.Rngs(0))
    >>> expression(mtt.Measure([[0, 0], [1, 1]]), [1, 0]).shape
    (1,)
    """

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the arithmetic to this class

    def __init__(
        self,
        in_dim: int,
        out_dim: int,
        terms: int,
        factors: int,
        *,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(rngs)
        check_counts(in_dim=in_dim, out_dim=out_dim, terms=terms, factors=factors)
        check_kernel(kernel)
        self.in_dim = in_dim
        self.out_dim = out_dim
        self.terms = terms
        self.factors = factors
        self.kernel = kernel

        def draw(deviation: float, *shape: int) -> nnx.Param[Array]:
            normal = jax.random.normal(rngs.params(), (out_dim, terms, *shape), jnp.float32)
            return nnx.Param(deviation * normal)

        self.coefficients = draw(0.1 / math.sqrt(terms))
        self.a = draw(1 / math.sqrt(in_dim), factors, in_dim)
        self.b = draw(0.5, factors)
        self.c = draw(1, factors)
        self.v = draw(1, factors)

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return f = Γ(μ, ·) and ν = f♯μ. The features of the context are computed once."""
        mu = as_context(mu, self, self.in_dim)
        keys = self._features(mu.points)
        f = query_function(Expression._answer, mu.dim, self, keys, mu.weights)
        return f, mu.with_points(f(mu.points))

    @highest_precision
    def _features(self, x: Points) -> Float[Array, "m heads 1"]:
        """Return ℓ(x) = ⟨a, x⟩ + b for every factor, each as a head of its own."""
        a = self.a[...].reshape(-1, self.in_dim)
        return (x @ a.T + self.b[...].ravel())[..., None]

    @highest_precision
    def _answer(
        self, keys: Float[Array, "n heads 1"], weights: Float[Array, " n"], x: Points, times: Times
    ) -> Points:
        """Return Σₙ sₙ Πₜ γₙₜ(μ, x), where `keys` holds ℓ at the atoms of μ."""
        c = self.c[...].reshape(-1, 1)
        v = self.v[...].reshape(-1, 1)
        ell = self._features(x)
        gamma = ell + v * attend(c * ell, keys, keys, weights, kernel=self.kernel)
        products = gamma.reshape(len(x), *self.b.shape).prod(-1)
        return (self.coefficients[...] * products).sum(-1)

    def __add__(self, other: "Expression | ArrayLike") -> "Expression":
        tables = _operands(self, other)
        longest = max(table.factors.shape[2] for table in tables)
        tables = [_padded(table, factors=longest) for table in tables]
        return _expression(_joined(tables, axis=1))

    def __mul__(self, other: "Expression | ArrayLike") -> "Expression":
        left, right = _operands(self, other)
        d_out, m = left.coefficients.shape
        n = right.coefficients.shape[1]
        count = d_out * m * n * (left.factors.shape[2] + right.factors.shape[2])
        if count > _MOST_FACTORS:
            raise ValueError(
                f"Multiplied out, the product of {m} and {n} terms has {count:,} elementary maps, "
                f"and the most is {_MOST_FACTORS:,}."
            )
        return _expression(_multiplied_out(left, right))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Expression":
        return self * -1

    def __sub__(self, other: "Expression | ArrayLike") -> "Expression":
        if isinstance(other, Expression):
            return self + -other
        return self + -_numbers(other)

    def __rsub__(self, other: ArrayLike) -> "Expression":
        return -self + other

    def __truediv__(self, divisor: ArrayLike) -> "Expression":
        with np.errstate(divide="ignore"):  # the product refuses an infinite constant
            return self * (1 / _numbers(divisor))

    def __pow__(self, exponent: int) -> "Expression":
        check_counts(least=0, exponent=exponent)
        if exponent == 0:
            return elementary(np.zeros(self.in_dim), 1) * np.ones(self.out_dim)
        return functools.reduce(operator.mul, [self] * exponent)


def elementary(a: ArrayLike, b: ArrayLike = 0, c: ArrayLike = 0, v: ArrayLike = 0) -> Expression:
    """Build an elementary map, which is one scalar attention head with a skip connection.

    With the affine feature ℓ(x) = ⟨a, x⟩ + b, it is

        γ(μ, x) = ℓ(x) + v ∫ exp(c ℓ(x) ℓ(y)) ℓ(y) dμ(y) / ∫ exp(c ℓ(x) ℓ(y)) dμ(y)

    These are the building blocks of the proof of universality in Furuya, de Hoop and Peyré (2025).

    Args:
        a: The direction of the feature, of shape (d,).
        b: The offset of the feature.
        c: The sharpness of the attention. With 0, the head averages ℓ over μ.
        v: The weight of the head. With 0, the map is ℓ(x) alone.

    Returns:
        An `Expression`, which combines with others and with numbers by `+`, `-`, `*` and `**`.

    >>> import mtt
    >>> x = mtt.theory.elementary([1])
    >>> mean = mtt.theory.elementary([1], v=1) - x
    >>> (x * mean + 1)(mtt.Measure([[1], [3]]), [10]).tolist()
    [21.0]
    """
    arrays = {name: float_array(x, name) for name, x in zip("abcv", (a, b, c, v), strict=True)}
    shapes = [x.shape for x in arrays.values()]
    a_shape, *other_shapes = shapes
    if len(a_shape) != 1 or a_shape == (0,) or any(other_shapes):
        raise ValueError(f"a must have shape (d,), and b, c and v be numbers, got shapes {shapes}.")
    check_finite(**arrays)
    factor = numpy_for(arrays).hstack(list(arrays.values()))
    return _expression(Table(np.ones((1, 1), factor.dtype), factor[None, None, None]))


def concatenate(expressions: Iterable[Expression]) -> Expression:
    """Join expressions into one whose output is a vector.

    Args:
        expressions: Expressions on points of one dimension.

    Returns:
        An `Expression` with the output coordinates of each in turn.

    >>> import mtt
    >>> x = mtt.theory.elementary([1])
    >>> mtt.theory.concatenate([x, x**2])(mtt.Measure([[0]]), [3]).tolist()
    [3.0, 9.0]
    """
    parts = list(expressions) if isinstance(expressions, Iterable) else []
    if not parts:
        raise ValueError(f"concatenate takes a list of expressions, got {describe(expressions)}.")
    for part in parts:
        if not isinstance(part, Expression):
            raise ValueError(
                f"concatenate takes a list of expressions, got {describe(part)} among them."
            )
    _check_dims(parts)
    terms = max(part.terms for part in parts)
    factors = max(part.factors for part in parts)
    tables = [_padded(table_of(part), terms=terms, factors=factors) for part in parts]
    return _expression(_joined(tables, axis=0))


def _check_dims(parts: list[Expression]) -> None:
    dims = sorted({part.in_dim for part in parts})
    if len(dims) > 1:
        raise ValueError(f"The expressions must take points of one dimension, got {dims}.")


def table_of(expression: Expression) -> Table:
    """Read an expression's parameters, as NumPy arrays unless they are traced."""
    xp = numpy_for(expression)
    a = xp.asarray(expression.a[...])
    numbers = [xp.asarray(p[...]) for p in (expression.b, expression.c, expression.v)]
    return Table(
        coefficients=xp.asarray(expression.coefficients[...]),
        factors=xp.concatenate([a, xp.stack(numbers, -1)], -1),
    )


def _expression(table: Table) -> Expression:
    """Build the expression that has these parameters."""
    table = _padded(table, factors=1)
    d_out, terms, factors, width = table.factors.shape
    expression = nnx.eval_shape(
        lambda: Expression(width - 3, d_out, terms, factors, rngs=nnx.Rngs(0))
    )
    expression.coefficients = nnx.Param(jnp.asarray(table.coefficients))
    expression.a = nnx.Param(jnp.asarray(table.factors[..., :-3]))
    expression.b = nnx.Param(jnp.asarray(table.factors[..., -3]))
    expression.c = nnx.Param(jnp.asarray(table.factors[..., -2]))
    expression.v = nnx.Param(jnp.asarray(table.factors[..., -1]))
    return expression


def _numbers(value: object) -> Float[AnyArray, "*d_out"]:
    """Check a constant that is combined with an expression."""
    numbers = float_array(value, "What is combined with an expression, if not another one,")
    if numbers.ndim > 1:
        raise ValueError(f"A constant must be a number or a vector, got shape {numbers.shape}.")
    return numpy_for(numbers).asarray(numbers)


def _operands(first: Expression, second: object) -> list[Table]:
    """Return two tables with equal numbers of outputs. A constant is a term with no factors."""
    if isinstance(second, Expression):
        _check_dims([first, second])
        tables = [table_of(first), table_of(second)]
    else:
        constant = _numbers(second).reshape(-1, 1)
        check_finite(constant=constant[:, 0])
        nothing = np.zeros((*constant.shape, 0, first.in_dim + 3), constant.dtype)
        tables = [table_of(first), Table(constant, nothing)]
    sizes = [len(table.coefficients) for table in tables]
    if min(sizes) not in (1, max(sizes)):
        raise ValueError(f"The numbers of outputs must be equal, or one must be 1, got {sizes}.")

    def to_all_outputs(x: Float[AnyArray, "_ *rest"]) -> Float[AnyArray, "d_out *rest"]:
        return numpy_for(x).broadcast_to(x, (max(sizes), *x.shape[1:]))

    return jax.tree.map(to_all_outputs, tables)


def _multiplied_out(left: Table, right: Table) -> Table:
    """Expand (Σᵢ sᵢ Pᵢ)(Σⱼ tⱼ Qⱼ) into Σᵢⱼ sᵢtⱼ PᵢQⱼ."""
    xp = numpy_for(left.factors, right.factors)
    s = left.coefficients
    t = right.coefficients
    P = xp.repeat(left.factors, t.shape[1], 1)
    Q = xp.tile(right.factors, (1, s.shape[1], 1, 1))
    coefficients = (s[:, :, None] * t[:, None]).reshape(len(s), -1)
    return Table(coefficients, xp.concatenate([P, Q], axis=2))


def _padded(table: Table, *, terms: int = 0, factors: int = 0) -> Table:
    """Pad to at least so many terms and factors, by adding zeros and multiplying by ones."""
    xp = numpy_for(table)
    _, m, n, width = table.factors.shape
    more_terms = (0, max(terms - m, 0))
    more_factors = (0, max(factors - n, 0))
    padding = ((0, 0), more_terms, more_factors, (0, 0))
    added = np.pad(np.zeros((1, m, n, 1), bool), padding, constant_values=True)
    one = np.arange(width) == width - 3  # b = 1, and all else 0
    return Table(
        coefficients=xp.pad(table.coefficients, ((0, 0), more_terms)),
        factors=xp.pad(table.factors, padding) + (added & one),
    )


def _joined(tables: list[Table], axis: int) -> Table:
    return jax.tree.map(lambda *arrays: numpy_for(arrays).concatenate(arrays, axis), *tables)
