"""Compiles an integral ∫ κ(x, y) dμ(y) to a transformer of fixed width.

With κ ≈ Σᵣ aᵣ(x) bᵣ(y), layer r averages bᵣ over μ, and the next MLP adds aᵣ(x) times that to a
sum. The error is linear in μ, so it is largest at a Dirac mass, and a check on Ω × Ω bounds it.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mtt._jax import highest_precision
from mtt._util import check_positive
from mtt.maps import MLP, InContextMap
from mtt.measure import Measure
from mtt.search import Box
from mtt.theory._circuit import Circuit, Forms, perceptron
from mtt.theory._compiled import Compiled, Registers, scalar_heads
from mtt.theory._expansion import Expansion, Nodes, WorstPairs, expansions
from mtt.theory._sampling import IntegralKernel, Points, SampledKernel, norms, scattered

Polynomials = Float[np.ndarray, "d_out degrees"]

_MOST_TERMS = 256
_MOST_PARAMETERS = 50_000_000
_MARGIN = 2.0**-20  # of the box's side; on its very faces a ReLU would have no derivative


@highest_precision
def compile_integral(
    kernel: IntegralKernel,
    low: ArrayLike,
    high: ArrayLike,
    tolerance: float = 1e-4,
    *,
    causal: bool = False,
) -> Compiled:
    """Build a transformer that computes an integral against the context, without training.

        Λ(μ, x) ≈ ∫ κ(x, y) dμ(y)

    The model has the width of the universality theorem, and its Euclidean error is below
    `tolerance` for every x and every μ on the box Ω, whatever the number of atoms. That rests on a
    check of κ on a fine grid, which is not a proof. It suits smooth kernels in up to three
    dimensions. A point outside the box counts as the nearest one inside.

    Args:
        kernel: κ, written in JAX. It takes two points, (d,), and returns a number or a vector.
        low: The lower corner of Ω, (d,). Two numbers give an interval.
        high: The upper corner.
        tolerance: The largest error allowed.
        causal: Whether to integrate only over the atoms with time ≤ t, renormalised. The tolerance
            then holds for every timed measure, at any time at which there is mass.

    Returns:
        A `Chain` of `Attention` layers and `MLP`s, in JAX's default float type. Its attribute
        `grid_error` is the largest error that the check found.

    Raises:
        ValueError: If the tolerance is out of reach. The message gives the cause and the best
            error that was reached.

    >>> import jax.numpy as jnp
    >>> import numpy as np
    >>> import mtt
    >>> model = mtt.theory.compile_integral(lambda x, y: jnp.exp(x @ y), -1, 1, tolerance=1e-4)
    >>> print(f"{model(mtt.Measure([[-1], [1]]), [1]).item():.3f} {np.cosh(1):.3f}")
    1.543 1.543
    >>> model.grid_error < 1e-4
    True
    """
    box = Box.between(low, high)
    check_positive(tolerance=tolerance)
    sampled = SampledKernel(kernel, box)

    def most_terms(nodes: Nodes) -> int:
        return min(_MOST_TERMS, _MOST_PARAMETERS // _block_parameters(nodes, sampled.out_dim) - 1)

    if most_terms((1,) * sampled.dim) < 1:
        raise ValueError(
            f"With dimension {sampled.dim} and {sampled.out_dim} outputs, even a constant kernel "
            f"needs more than {_MOST_PARAMETERS:,} parameters. Compile fewer outputs at a time, or "
            "lower the dimension."
        )
    precision = max(4 * float(jnp.finfo(jnp.result_type(float)).eps), 1e-13)
    best_error = math.inf
    cause = ""
    for expansion, found in expansions(sampled, float(tolerance), precision, most_terms):
        error = float(found.errors[0])
        rounding = 0.0
        floor = precision * _units(expansion).max() ** 2
        if error <= max(tolerance, 100 * floor):
            model = _model(expansion, box, causal)
            rounding = _rounding(model, expansion, box, found)
            # The rounding is measured on few pairs, so it counts twice.
            if error + 2 * rounding <= tolerance:
                model.grid_error = error + rounding
                return model
        if error + 2 * rounding <= best_error:
            best_error = error + 2 * rounding
            if error < max(2 * rounding, 4 * floor):
                cause = _blame_rounding()
            else:
                cause = _blame_kernel(expansion)
        if 2 * rounding > tolerance:
            break
    raise ValueError(
        f"The tolerance {tolerance:g} is out of reach. The best error was {best_error:.2g}, {cause}"
    )


def _blame_rounding() -> str:
    """Explain a failure that rounding caused."""
    dtype = jnp.result_type(float)
    advice = "Raise the tolerance"
    if dtype != jnp.float64:
        advice += ", or set jax_enable_x64"
    return f"most of it from rounding in {dtype}. {advice}."


def _blame_kernel(expansion: Expansion) -> str:
    """Explain a failure that the limits on the model's size caused."""
    d_out = len(expansion.a)
    outputs = f", or its {d_out} outputs too many" if d_out > 1 else ""
    return (
        f"with rank {expansion.terms} and degree {max(expansion.nodes) - 1}. The kernel is too "
        f"rough, or the dimension {len(expansion.nodes)} too high{outputs}. Raise the tolerance, "
        "or shrink the box."
    )


def _rounding(model: Compiled, expansion: Expansion, box: Box, found: WorstPairs) -> float:
    """Measure how far the model is from its expansion, at the worst pairs and at random ones."""
    rng = np.random.default_rng(0)

    def with_random(worst: Points, count: int) -> Points:
        points = np.concatenate([worst, scattered(rng, count, len(box.low))])
        return box.from_cube(points).astype(jnp.result_type(float))

    xs = with_random(found.xs, 120)
    ys = with_random(found.ys, 24)

    def on_dirac(y: Float[Array, " d"]) -> Float[Array, "xs d_out"]:
        return model(Measure(y[None], times=[0]), xs, times=0)

    values = jax.vmap(on_dirac)(jnp.asarray(ys, float))
    expected = expansion.left(box.to_cube(xs)) @ expansion.right(box.to_cube(ys))
    misses = np.asarray(values, float).T - expected
    if not np.isfinite(misses).all():
        return math.inf
    return float(norms(misses).max())


def _units(expansion: Expansion) -> Float[np.ndarray, " d_out"]:
    """Return the size of each output's aᵣ and bᵣ. In these units no register is far above 1."""
    units = np.linalg.norm(expansion.a, axis=(1, 2))
    return np.where(units == 0, 1, units)


def _model(expansion: Expansion, box: Box, causal: bool) -> Compiled:
    """Build Σᵣ aᵣ(x) ∫ bᵣ dμ. For each integral, a head with Q = 0 averages register p into u."""
    d = len(box.low)
    d_out = len(expansion.a)
    units = _units(expansion)[:, None]
    a = list(expansion.a.swapaxes(0, 1) / units)
    b = list(expansion.b.swapaxes(0, 1) / units)
    # Each block finishes one term and begins the next.
    pairs = zip([0 * a[0], *a], [*b, 0 * b[0]], strict=True)
    first, *blocks = (_block(a_r, b_next, expansion.nodes) for a_r, b_next in pairs)

    token = Registers.of(np.eye(d + 3 * d_out), d_out)
    layers: list[InContextMap] = [_load(box, d_out), first]
    for block in blocks:
        average = scalar_heads(read=token.p, write=token.u, c=np.zeros(d_out), causal=causal)
        layers += [average, block]
    end = Circuit(d + 3 * d_out)
    s = Registers.of(end.inputs, d_out).s
    return Compiled([*layers, end.mlp(units**2 * s)])


def _load(box: Box, d_out: int) -> MLP:
    """Build x ↦ (x in the cube, 0, 0, 0). Two ReLUs clip x, as polynomials explode outside."""
    sides = box.high - box.low
    dtype = jnp.result_type(float)
    # A bias that the dtype holds exactly is subtracted without error, far from the origin too.
    start = np.nextafter((box.low - _MARGIN * sides).astype(dtype), -np.inf).astype(float)
    end = (box.high - start) / sides + _MARGIN
    from_start = np.c_[np.eye(len(sides)), -start]
    to_end = np.c_[np.diag(-1 / sides), end]
    x = np.c_[-2 * np.eye(len(sides)), np.full_like(end, 1 + 2 * _MARGIN)]
    token = np.pad(x, ((0, 3 * d_out), (0, 0)))
    return perceptron([from_start, to_end, token], jax.nn.relu)


def _block(a: Polynomials, b: Polynomials, nodes: Nodes) -> MLP:
    """Build (x, u, p, s) ↦ (x, 0, b(x), s + a(x) ⊙ u), for the polynomials a and b."""
    d_out = len(a)
    circuit = Circuit(len(nodes) + 3 * d_out)
    x, u, _, s = Registers.of(circuit.inputs, d_out)
    carried = np.concatenate([x, u, s])
    T, carried = _chebyshev(circuit, x, nodes, carried)
    values, carried = _evaluate(circuit, np.concatenate([a, b]), T, carried)
    a_x, b_x = np.split(values, 2)

    x, u, s = np.split(carried, [-2 * d_out, -d_out])
    term, x, p, s = circuit.layer((a_x, u), circuit.keep(x), circuit.keep(b_x), circuit.keep(s))
    return circuit.mlp(x, 0 * p, p, s + term)


def _chebyshev(
    circuit: Circuit, x: Forms, nodes: Nodes, carried: Forms
) -> tuple[list[Forms], Forms]:
    """Add layers that each double the degree. Return T₀, T₁, … of each xₖ, and `carried`."""
    T = [np.stack([circuit.one, z])[:n] for z, n in zip(x, nodes, strict=True)]
    while any(len(t) < n for t, n in zip(T, nodes, strict=True)):
        roots = [_roots(t, n) for t, n in zip(T, nodes, strict=True)]
        carried, *squares = circuit.layer(circuit.keep(carried), *roots)
        T = [_doubled(z, circuit.one)[:n] for z, n in zip(squares, nodes, strict=True)]
    return T, carried


def _evaluate(
    circuit: Circuit, coefficients: Polynomials, T: list[Forms], carried: Forms
) -> tuple[Forms, Forms]:
    """Add a layer for each coordinate but the last. Return Σₙ cₙ Πₖ Tₙₖ(xₖ), and `carried`."""
    # Sum over the last coordinate's degrees, multiply by the one before it, and so on.
    *T, last = T
    sums = coefficients.reshape(-1, len(last)) @ last
    while T:
        *T, last = T
        product = (sums.reshape(-1, *last.shape), last)
        kept = [circuit.keep(z) for z in (carried, *T)]
        products, carried, *T = circuit.layer(product, *kept)
        sums = products.sum(-2)
    return sums, carried


def _roots(T: Forms, count: int) -> Forms:
    """Return T₀, T₀ + T₁, T₁, T₁ + T₂, …, whose squares give `count` Chebyshev polynomials."""
    T = T[: count // 2 + 1]
    k = np.arange(2 * len(T) - 1)
    odd = (k % 2)[:, None]
    return T[k // 2] + odd * T[(k + 1) // 2]


def _doubled(squares: Forms, one: Forms) -> Forms:
    """Recover T₂ₖ = 2Tₖ² − 1 and T₂ₖ₊₁ = 2TₖTₖ₊₁ − T₁ from the squares of `_roots`."""
    T = 2 * squares - one
    products = squares[1::2] - squares[:-1:2] - squares[2::2]  # 2TₖTₖ₊₁, so the first is 2T₁
    T[1::2] = products - products[:1] / 2
    return T


def _block_parameters(nodes: Nodes, d_out: int) -> int:
    """Estimate the number of parameters in one `_block`."""
    products = [8 * d_out * math.prod(nodes[:i]) for i in reversed(range(len(nodes)))]
    widths = [sum(nodes), sum(nodes), 2 * sum(nodes), *products]
    carried = 4 * (len(nodes) + 2 * d_out)
    return sum((m + carried) * (n + carried) for m, n in itertools.pairwise(widths))
