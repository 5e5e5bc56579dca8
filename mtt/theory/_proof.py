"""The proof of Theorem 1 as a compiler, from an expression to a transformer of fixed width."""

import collections
import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtt._util.checks import check_finite, check_positive, describe, is_traced
from mtt.maps import MLP, Chain, InContextMap
from mtt.theory._algebra import Expression
from mtt.theory._circuit import Circuit, Forms
from mtt.theory._compiled import Compiled, Registers, scalar_heads

_Factor = tuple[float, ...]  # a, then b, c and v
_Polynomial = dict[tuple[_Factor, ...], float]


class _Step(NamedTuple):
    """One factor, for one output or for a row of them. Its γ is scaled to a size of about 1."""

    a: Float[np.ndarray, "*d_out d"]
    b: Float[np.ndarray, "*d_out"] | float = 0.0
    c: Float[np.ndarray, "*d_out"] | float = 0.0
    v: Float[np.ndarray, "*d_out"] | float = 0.0
    ends: Float[np.ndarray, "*d_out"] | float = 1.0  # 1 on the last factor of a product
    share: Float[np.ndarray, "*d_out"] | float = 0.0  # of the product in the sum, once it ends


def compile_expression(expression: Expression, *, scale: float = 1.0) -> Chain:
    """A transformer within the bounds of Theorem 1 that equals `expression`, up to rounding.

    It has one attention layer for each factor of each term, once like terms are merged.

    Args:
        expression: A sum of products of elementary maps.
        scale: The typical size of a point's coordinates. It affects only the rounding, which
            grows as the points' size departs from it.

    >>> gamma = mtt.theory.elementary([1], c=0.5, v=1)
    >>> model = mtt.theory.compile_expression(gamma**2 - 1)
    >>> mu = mtt.Measure([[0], [1]])
    >>> print(f"{model(mu, [1]).item():.4f} {gamma(mu, [1]).item() ** 2 - 1:.4f}")
    1.6324 1.6324
    """
    if not isinstance(expression, Expression):
        raise ValueError(
            f"expression must come from mtt.theory.elementary or mtt.theory.Expression, got "
            f"{describe(expression)}. For d′ > 1, join a list with mtt.theory.concatenate."
        )
    if is_traced(expression):
        raise ValueError("compile_expression runs on the host, so call it outside jit and grad.")
    check_positive(scale=scale)
    d, d_out = expression.in_dim, expression.out_dim
    polynomials = _polynomials(expression)
    constants = np.array([polynomial.pop((), 0.0) for polynomial in polynomials])
    programs, units = zip(*(_program(p, scale) for p in polynomials), strict=True)
    idle = _Step(np.zeros(d))
    rows = [*itertools.zip_longest(*programs, fillvalue=idle), [idle] * d_out]
    steps = [_Step(*map(np.array, zip(*row, strict=True))) for row in rows]

    start = Circuit(d)
    x, ones = start.inputs / scale, np.tile(start.one, (d_out, 1))
    load = start.mlp(x, _feature(steps[0], x, start.one), ones, 0 * ones)
    layers: list[InContextMap] = [load]
    u = Registers.of(np.eye(d + 3 * d_out), d_out).u
    for step, following in itertools.pairwise(steps):
        layers += [scalar_heads(u, np.c_[step.v] * u, step.c), _multiply(step, following)]
    end = Circuit(d + 3 * d_out)
    total = np.c_[list(units)] * Registers.of(end.inputs, d_out).s + np.outer(constants, end.one)
    return Compiled([*layers, end.mlp(total)])


def _feature(step: _Step, x: Forms, one: Forms) -> Forms:
    return step.a @ x + np.outer(step.b, one)


def _multiply(step: _Step, following: _Step) -> MLP:
    """p ← p ⊙ u. Where a product ends, s ← s + p and p ← 1. Then u ← the next factor's ℓ(x)."""
    d_out, d = step.a.shape
    circuit = Circuit(d + 3 * d_out)
    x, u, p, s = Registers.of(circuit.inputs, d_out)
    x, p, s = circuit.layer((x, circuit.one), (p, u), (s, circuit.one))
    restarted = np.where(np.c_[step.ends] == 1, circuit.one, p)
    return circuit.mlp(x, _feature(following, x, circuit.one), restarted, s + np.c_[step.share] * p)


def _polynomials(e: Expression) -> list[_Polynomial]:
    """Each output's terms, with constant factors multiplied in and like terms merged."""
    arrays = {name: np.asarray(vars(e)[name][...], float) for name in ("coefficients", *"abcv")}
    check_finite(**arrays)
    coefficients, a, *numbers = arrays.values()
    table = np.concatenate([a, np.stack(numbers, -1)], -1)
    polynomials = []
    for row in zip(coefficients, table, strict=True):
        terms: _Polynomial = collections.defaultdict(float)
        for coefficient, factors in zip(*row, strict=True):
            varies = factors[:, :-3].any(-1)
            b, _, v = factors[~varies, -3:].T
            product = tuple(sorted(map(tuple, factors[varies])))
            terms[product] += coefficient * np.prod(b * (1 + v))
        polynomials.append({product: s for product, s in terms.items() if s})
    return polynomials


def _program(polynomial: _Polynomial, scale: float) -> tuple[list[_Step], float]:
    """One output's steps, and the unit in which they count its sum.

    Squares multiply two numbers accurately only if they are alike in size. So each register is
    kept near 1.
    """
    steps: list[_Step] = []
    for product, coefficient in polynomial.items():
        for *a, b, c, v in product:
            a = scale * np.array(a)
            size = np.hypot(np.linalg.norm(a), b) * np.hypot(1, v)
            steps.append(_Step(a / size, b / size, c * size**2, v, ends=0.0))
            coefficient *= size
        steps[-1] = steps[-1]._replace(ends=1.0, share=coefficient)
    unit = math.hypot(*(float(step.share) for step in steps)) or 1.0
    return [step._replace(share=step.share / unit) for step in steps], unit
