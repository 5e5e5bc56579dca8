"""Attention on a Gaussian, as an affine function of the query.

A head tilts the law of the keys by exp(⟨u, k⟩ + g(k)), where u is affine in the query and the
potential g is a concave quadratic. The result is a Gaussian whose mean is affine in u.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtt._util import check_finite, describe
from mtt.maps import Attention
from mtt.mixers import L2, Sinkhorn

Vector = Float[np.ndarray, " _"]
Matrix = Float[np.ndarray, "_ _"]
Field = Callable[[Vector, Matrix], tuple[Vector, Matrix]]  # (m, Σ) ↦ v(m) and the Jacobian B


class _Law(NamedTuple):
    """The Gaussian law of a head's queries or keys."""

    mean: Vector
    covariance: Matrix


class _Potential(NamedTuple):
    """The quadratic g(k) = ⟨slope, k − k̄⟩ − ½ ⟨k − k̄, curvature (k − k̄)⟩, for the mean key k̄."""

    slope: Vector
    curvature: Matrix

    def damping(self, keys: _Law) -> Matrix:
        """Return the matrix with which the tilted mean is k̄ + Cov(k) · damping · (u + slope)."""
        return np.linalg.inv(np.eye(len(self.slope)) + self.curvature @ keys.covariance)


def affine_field(gamma: Attention | L2 | Sinkhorn) -> Field:
    """Return the function that gives a layer's velocity field on the Gaussian N(m, Σ)."""
    if not isinstance(gamma, Attention | L2 | Sinkhorn) or gamma.causal:
        raise ValueError(
            "A Gaussian stays one under a single layer of Attention, mixers.L2 or mixers.Sinkhorn "
            f"that is not causal, got {describe(gamma)}. For any other field, run mtt.Flow on "
            "samples."
        )
    theta = {name: np.asarray(getattr(gamma, name)[...], float) for name in "QKVW"}
    check_finite(**theta)
    Q_bias, V_bias, W_bias = _biases(gamma)
    scale = gamma.key_dim**-0.5

    def field(m: Vector, sigma: Matrix) -> tuple[Vector, Matrix]:
        velocity = gamma.skip * m + W_bias
        B = gamma.skip * np.eye(len(m))
        for Q, K, V, W, q_bias, v_bias in zip(*theta.values(), Q_bias, V_bias, strict=True):
            queries = _Law(Q @ m + q_bias, Q @ sigma @ Q.T)
            keys = _Law(K @ m, K @ sigma @ K.T)
            sharpness, g = _score(gamma, queries, keys, scale)
            gain = sigma @ K.T @ g.damping(keys)  # of the mean of y, in u
            attended = m + gain @ (sharpness * queries.mean + g.slope)
            velocity = velocity + W @ (V @ attended + v_bias)
            B = B + sharpness * W @ V @ gain @ Q
        return velocity, B

    return field


def _score(
    gamma: Attention | L2 | Sinkhorn, queries: _Law, keys: _Law, scale: float
) -> tuple[float, _Potential]:
    """Return c and g such that the score is c⟨q, k⟩ + g(k), up to a constant for each query."""
    identity = np.eye(len(keys.mean))
    if isinstance(gamma, L2):
        return 2 * scale, _Potential(-2 * scale * keys.mean, 2 * scale * identity)
    g = _Potential(0 * keys.mean, 0 * identity)
    if isinstance(gamma, Sinkhorn):
        for _ in range(gamma.iterations - 1):
            f = _balancing(queries, keys, g, scale)
            g = _balancing(keys, queries, f, scale)
    return scale, g


def _balancing(rows: _Law, columns: _Law, potential: _Potential, scale: float) -> _Potential:
    """Take one Sinkhorn update, −log ∫ exp(scale ⟨row, column⟩ + potential), in closed form."""
    tilted_covariance = columns.covariance @ potential.damping(columns)
    tilted_mean = columns.mean + tilted_covariance @ (scale * rows.mean + potential.slope)
    return _Potential(-scale * tilted_mean, scale**2 * tilted_covariance)


def _biases(gamma: Attention | L2 | Sinkhorn) -> tuple[Matrix, Matrix, Vector]:
    """Return the biases of the queries, the values and the output, or zeros if there are none."""
    if not gamma.bias:
        return np.zeros((gamma.heads, 1)), np.zeros((gamma.heads, 1)), np.zeros(1)
    Q_bias, V_bias, W_bias = gamma.Q_bias[...], gamma.V_bias[...], gamma.W_bias[...]
    return np.asarray(Q_bias, float), np.asarray(V_bias, float), np.asarray(W_bias, float)
