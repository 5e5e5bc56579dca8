"""The proof of Theorem 1, as a compiler from an expression to a transformer of fixed width."""

import collections
import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtt._util import check_finite, check_positive, describe, is_traced
from mtt.maps import MLP, Chain, InContextMap
from mtt.theory._algebra import Expression, table_of
from mtt.theory._circuit import Circuit, Forms
from mtt.theory._compiled import Compiled, Registers, scalar_heads

_Factor = tuple[float, ...]  # a, then b, c and v
_Polynomial = dict[tuple[_Factor, ...], float]


class _Step(NamedTuple):
    """The factor that one layer computes, for one output or for each. Its γ is about 1 in size."""

    a: Float[np.ndarray, "*d_out d"]
    b: Float[np.ndarray, "*d_out"] | float = 0.0
    c: Float[np.ndarray, "*d_out"] | float = 0.0
    v: Float[np.ndarray, "*d_out"] | float = 0.0
    ends: Float[np.ndarray, "*d_out"] | float = 1.0  # 1 on the last factor of a product
    share: Float[np.ndarray, "*d_out"] | float = 0.0  # the product's coefficient, on that factor


class _Program(NamedTuple):
    """The steps of one output, and the unit in which they accumulate its sum."""

    steps: list[_Step]
    unit: float


def compile_expression(
    expression: Expression, *, scale: float = 1.0, causal: bool = False
) -> Chain:
    """Write an `Expression` as a transformer with the width of the universality theorem.

    This is the construction in the proof of Theorem 1 of Furuya, de Hoop and Peyré (2025). Each
    token has four registers: the point, the present factor, the product so far and the sum so far.
    An attention layer computes one factor, and the next MLP multiplies it in. So there is a layer
    for each factor of each term, once like terms are merged.

    Args:
        expression: A sum of products of elementary maps.
        scale: The typical size of a point's coordinates. It affects only the rounding error, which
            grows as the points' size departs from it.
        causal: Whether to build `mtt.tasks.Causal(expression)` instead. The model then equals that
            at every query that sees some mass.

    Returns:
        A `Chain` of `Attention` layers and `MLP`s that equals the expression, up to rounding.

    >>> import mtt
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
    d = expression.in_dim
    d_out = expression.out_dim
    polynomials = _polynomials(expression)
    constants = np.array([polynomial.pop((), 0.0) for polynomial in polynomials])
    programs = [_program(polynomial, scale) for polynomial in polynomials]
    steps = _side_by_side(programs, d)
    units = np.array([program.unit for program in programs])

    layers: list[InContextMap] = [_load(steps[0], scale)]
    u = Registers.of(np.eye(d + 3 * d_out), d_out).u
    for step, following in itertools.pairwise(steps):
        write = np.c_[step.v] * u  # u ← γ(μ, x)
        layers.append(scalar_heads(read=u, write=write, c=step.c, causal=causal))
        layers.append(_multiply(step, following))
    layers.append(_read_out(d, units, constants))
    return Compiled(layers)


def _feature(step: _Step, x: Forms, one: Forms) -> Forms:
    """Return the forms for ℓ(x) = ⟨a, x⟩ + b."""
    return step.a @ x + np.outer(step.b, one)


def _load(first: _Step, scale: float) -> MLP:
    """Build the MLP x ↦ (x, ℓ(x), 1, 0), which also puts x in units of `scale`."""
    d_out, d = first.a.shape
    circuit = Circuit(d)
    x = circuit.inputs / scale
    ones = np.tile(circuit.one, (d_out, 1))
    return circuit.mlp(x, _feature(first, x, circuit.one), ones, 0 * ones)


def _multiply(step: _Step, following: _Step) -> MLP:
    """Build the MLP that follows a step's attention layer.

    It sets p ← p ⊙ u. Where a product ends, it sets s ← s + p and p ← 1. Then it loads the next
    factor's ℓ(x) into u.
    """
    d_out, d = step.a.shape
    circuit = Circuit(d + 3 * d_out)
    x, u, p, s = Registers.of(circuit.inputs, d_out)
    x, p, s = circuit.layer(circuit.keep(x), (p, u), circuit.keep(s))
    s = s + np.c_[step.share] * p
    p = np.where(np.c_[step.ends] == 1, circuit.one, p)
    u = _feature(following, x, circuit.one)
    return circuit.mlp(x, u, p, s)


def _read_out(
    d: int, units: Float[np.ndarray, " d_out"], constants: Float[np.ndarray, " d_out"]
) -> MLP:
    """Build the MLP (x, u, p, s) ↦ units ⊙ s + constants."""
    d_out = len(units)
    circuit = Circuit(d + 3 * d_out)
    s = Registers.of(circuit.inputs, d_out).s
    return circuit.mlp(units[:, None] * s + np.outer(constants, circuit.one))


def _polynomials(expression: Expression) -> list[_Polynomial]:
    """Write each output as a polynomial in elementary maps."""
    coefficients, factors = (np.asarray(array, float) for array in table_of(expression))
    check_finite(coefficients=coefficients, factors=factors)
    return [_simplified(s, products) for s, products in zip(coefficients, factors, strict=True)]


def _simplified(
    coefficients: Float[np.ndarray, " terms"], products: Float[np.ndarray, "terms factors d+3"]
) -> _Polynomial:
    """Multiply constant factors into one output's coefficients, and merge its like terms."""
    terms: _Polynomial = collections.defaultdict(float)
    for coefficient, factors in zip(coefficients, products, strict=True):
        varies = factors[:, :-3].any(-1)
        b, _, v = factors[~varies, -3:].T
        constant = np.prod(b * (1 + v))  # with a = 0, γ = b + vb
        product = tuple(sorted(map(tuple, factors[varies])))
        terms[product] += coefficient * constant
    return {product: s for product, s in terms.items() if s}


def _program(polynomial: _Polynomial, scale: float) -> _Program:
    """List a step for each factor of each term.

    A difference of squares multiplies two numbers accurately only if they are alike in size. So the
    steps are scaled to keep every register near 1.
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
    steps = [step._replace(share=step.share / unit) for step in steps]
    return _Program(steps, unit)


def _side_by_side(programs: list[_Program], d: int) -> list[_Step]:
    """Run the outputs' programs in parallel, and end them with a step that does nothing."""
    idle = _Step(np.zeros(d))
    rows = list(itertools.zip_longest(*(program.steps for program in programs), fillvalue=idle))
    rows.append((idle,) * len(programs))
    return [_stacked(row) for row in rows]


def _stacked(steps: tuple[_Step, ...]) -> _Step:
    return _Step._make(np.array(field) for field in zip(*steps, strict=True))
