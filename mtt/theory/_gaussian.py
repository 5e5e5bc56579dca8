"""Solves the flow of attention on a Gaussian, which stays Gaussian, on the host in float64.

On N(m, Σ) the field is affine, v(x) = v(m) + B (x − m). So ṁ = v(m) and Σ̇ = BΣ + ΣBᵀ.
"""

from collections.abc import Callable
from typing import NamedTuple, final

import numpy as np
from jaxtyping import ArrayLike, Float

from mtt._util import check_finite, describe, is_traced, real_array
from mtt.maps import Attention
from mtt.mixers import L2, Sinkhorn
from mtt.theory._affine_field import Matrix, Vector, affine_field

_ACCURACY = 1e-11
_LARGEST = 1e100  # beyond this, the products in the field would overflow
_MOST_STEPS = 20_000
_ROUNDING = 1e-5  # of a covariance, as one that was computed in float32 has
_LEAST_VARIANCE = 1e-9  # of the largest: a smaller one may be the rounding of a zero


class Gaussian(NamedTuple):
    """The law N(`mean`, `covariance`). For several times, both arrays have leading axes.

    >>> import numpy as np
    >>> import mtt
    >>> one = np.ones((1, 1, 1))
    >>> gamma = mtt.Attention.from_weights(one, one, one, one, skip=False)
    >>> mtt.theory.gaussian_flow(gamma, [0], [[1]], duration=[0, 0.1, 0.2]).covariance.shape
    (3, 1, 1)
    """

    mean: Float[np.ndarray, "*times d"]
    covariance: Float[np.ndarray, "*times d d"]


@final
class BlowUpError(ValueError, ArithmeticError):
    """Raised by `gaussian_flow` when the mean or the covariance grows without bound.

    Attributes:
        time: The time at which that happens.

    >>> import numpy as np
    >>> import mtt
    >>> one = np.ones((1, 1, 1))
    >>> gamma = mtt.Attention.from_weights(one, one, one, one, skip=False)  # Σ̇ = 2Σ²
    >>> mtt.theory.gaussian_flow(gamma, [0], [[1]], duration=1)
    Traceback (most recent call last):
    mtt.theory._gaussian.BlowUpError: The covariance blows up at t = 0.5...
    """

    time: float


def gaussian_flow(
    gamma: Attention | L2 | Sinkhorn, mean: ArrayLike, covariance: ArrayLike, duration: ArrayLike
) -> Gaussian:
    """Compute the law into which `mtt.Flow(gamma, duration)` carries a Gaussian.

    Attention is an affine function of the query if the context is Gaussian. So the flow keeps it
    Gaussian, and its mean m and covariance Σ follow an ordinary differential equation. For softmax
    attention without its skip, with Aₕ = KʰᵀQʰ/√k, that is

        B = Σₕ WʰVʰ Σ Aₕ        ṁ = Σₕ WʰVʰ m + Bm        Σ̇ = BΣ + ΣBᵀ

    Use it as the limit of a flow of infinitely many particles. See Castin, Ablin, Carrillo and
    Peyré, "A Unified Perspective on the Dynamics of Deep Transformers" (2025).

    Args:
        gamma: `Attention`, `mixers.L2` or `mixers.Sinkhorn`, and not causal. As in a flow, its
            whole output is the velocity, with any skip and biases.
        mean: The first mean, (d,).
        covariance: The first covariance, (d, d), which must be positive semidefinite.
        duration: The time, or an array of times, whose axes then lead those of the result.

    Returns:
        A named tuple `(mean, covariance)` of NumPy arrays in float64.

    Raises:
        BlowUpError: If the solution ends before that time.

    >>> import numpy as np
    >>> import mtt
    >>> one = np.ones((1, 1, 1))
    >>> gamma = mtt.Attention.from_weights(-one, one, one, one, skip=False)  # Σ̇ = −2Σ²
    >>> mean, covariance = mtt.theory.gaussian_flow(gamma, [0], [[1]], duration=2)
    >>> print(covariance.round(6))
    [[0.2]]
    """
    if is_traced(gamma, mean, covariance, duration):
        raise ValueError("gaussian_flow runs on the host, so call it outside jit, vmap and grad.")
    field = affine_field(gamma)
    start = _checked_start(mean, covariance, gamma.token_dim)
    times = np.asarray(real_array(duration, "duration"), float)
    check_finite(duration=times)

    def slope(state: Matrix) -> Matrix:
        """Return (ṁ, Ṙ), where Σ = RRᵀ. Then no error of a step can make Σ indefinite."""
        m, R = state[:, 0], state[:, 1:]
        velocity, B = field(m, R @ R.T)
        return np.c_[velocity, B @ R]

    states = np.broadcast_to(start, (*times.shape, *start.shape)).copy()
    for side in (times > 0, times < 0):
        if side.any():
            states[side] = _solve(slope, start, times[side])
    roots = states[..., 1:]
    return Gaussian(states[..., 0], roots @ roots.swapaxes(-1, -2))


def _checked_start(mean: ArrayLike, covariance: ArrayLike, dim: int) -> Matrix:
    """Check the first law, and return the matrix with the columns (m, R), where Σ = RRᵀ."""
    m = np.atleast_1d(np.asarray(real_array(mean, "mean"), float))
    sigma = np.atleast_2d(np.asarray(real_array(covariance, "covariance"), float))
    if m.shape != (dim,) or sigma.shape != (dim, dim):
        raise ValueError(
            f"gamma takes points of dimension {dim}, so mean must have shape ({dim},) and "
            f"covariance ({dim}, {dim}), got {describe(m)} and {describe(sigma)}."
        )
    check_finite(mean=m, covariance=sigma)
    # Each coordinate is judged in its own unit, or a large variance would hide a fault in a small.
    sizes = np.abs(np.diag(sigma))
    units = np.sqrt(np.maximum(sizes, _LEAST_VARIANCE * sizes.max() or 1))
    correlation = sigma / np.outer(units, units)
    if np.abs(correlation - correlation.T).max() > _ROUNDING:
        raise ValueError(
            "covariance must be symmetric and positive semidefinite, but it differs from its "
            f"transpose by up to {np.abs(sigma - sigma.T).max():.3g}."
        )
    variances, axes = np.linalg.eigh((correlation + correlation.T) / 2)
    if variances[0] < -_ROUNDING:
        least = np.linalg.eigvalsh(sigma)[0]
        raise ValueError(
            f"covariance must be positive semidefinite, but has the eigenvalue {least:.3g}."
        )
    return np.c_[m, units[:, None] * axes * np.sqrt(variances.clip(0))]


def _solve(
    slope: Callable[[Matrix], Matrix], start: Matrix, times: Vector
) -> Float[np.ndarray, "times d d+1"]:
    """Integrate with SciPy, and return the state at each of the times, which all have one sign."""
    from scipy.integrate import DOP853, OdeSolution

    def flat_slope(t: float, state: Vector) -> Vector:
        try:
            return slope(state.reshape(start.shape)).ravel()
        except np.linalg.LinAlgError:  # in a trial step that has overflowed, and will be shortened
            return np.full_like(state, np.nan)

    sizes = np.abs(start).max(0)
    floor = 1e-3 * _ACCURACY * np.r_[sizes.max(), np.full(len(start), sizes[1:].max())]
    atol = np.tile(np.where(floor > 0, floor, 1e-3 * _ACCURACY), len(start))
    end = times[np.abs(times).argmax()]
    knots, pieces = [0.0], []
    with np.errstate(all="ignore"):
        if not np.isfinite(flat_slope(0, start.ravel())).all():
            raise _blow_up(0, start, "overflows float64 at")
        solver = DOP853(flat_slope, 0, start.ravel(), end, rtol=_ACCURACY, atol=atol)  # pyright: ignore[reportArgumentType]
        while solver.status == "running":
            solver.step()
            state = solver.y.reshape(start.shape)
            if solver.status == "failed":  # no step is short enough
                raise _blow_up(solver.t, state, "blows up at")
            if max(_sizes(state)) > _LARGEST:
                raise _blow_up(solver.t, state, f"passes {_LARGEST:g} by")
            if len(pieces) == _MOST_STEPS:
                raise ValueError(
                    f"The equations are too stiff, or turn too fast, to follow past t = "
                    f"{solver.t:.6g} in {_MOST_STEPS:,} steps. Shorten the duration."
                )
            knots.append(solver.t)
            pieces.append(solver.dense_output())
    return OdeSolution(knots, pieces)(times).T.reshape(len(times), *start.shape)


def _sizes(state: Matrix) -> tuple[float, float]:
    """Return the largest entries of the mean and of the covariance."""
    return np.abs(state[:, 0]).max(), np.square(state[:, 1:]).sum(1).max()


def _blow_up(time: float, state: Matrix, verb: str) -> BlowUpError:
    """Build the error that says what grew, and when."""
    mean, covariance = _sizes(state)
    what = "mean" if mean > _LARGEST >= covariance else "covariance"
    error = BlowUpError(f"The {what} {verb} t = {time:.6g}. Choose a shorter duration.")
    error.time = float(time)
    return error
