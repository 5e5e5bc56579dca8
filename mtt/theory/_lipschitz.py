"""The local Lipschitz constant of a model, which is the spectral norm of M = D^½ J D^−½."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mtt._jax import highest_precision
from mtt._util import (
    as_key,
    describe,
    float_array,
    is_traced,
    written_in_jax,
)
from mtt.maps import InContextMap, Reweighting, as_context, as_pytree, parts_of
from mtt.measure import Measure, positive, safe_norm
from mtt.search import Signature
from mtt.theory._lanczos import iterations_for, top_eigenvector

Predictor = Callable[..., PyTree]  # a map, a head, or a plain function of (mu, x) or of mu
Scalar = Float[Array, ""]
Vector = Float[Array, " size"]

_ACCURACY = 0.01


def lipschitz(model: Predictor, mu: Measure, *, seed: int | PRNGKeyArray = 0) -> Scalar:
    """Compute the local Lipschitz constant of a model at the measure μ.

    It is the most by which the model can amplify a small move of the atoms, so it measures how
    robust the model is there. A move δ, of the atoms or of their outputs, has the size
    (Σⱼ wⱼ|δⱼ|²)^½. The constant is therefore

        ‖D^½ J D^−½‖₂

    where J is the Jacobian of all the outputs in all the points, and the diagonal of D holds the
    weights. With equal weights it is ‖J‖₂. See Castin, Ablin and Peyré, "How Smooth Is Attention?"
    (2024).

    Lanczos's method finds it from about 40 products with J and Jᵀ, in memory linear in the atoms.
    It works under `jit`, `vmap` and `grad`.

    Args:
        model: An in-context map, a head, or a function of (mu, x) or of mu. If it returns one
            vector for the whole measure, the move of that vector has its Euclidean length.
        mu: The measure.
        seed: An integer or a key, which draws the first direction.

    Returns:
        The constant. It is never too large, and over 1% too small for at most one seed in 1,000.

    >>> import jax.numpy as jnp
    >>> import numpy as np
    >>> import mtt
    >>> stretch = mtt.Pointwise(lambda x: x * jnp.array([2, -3]))
    >>> print(f"{mtt.theory.lipschitz(stretch, mtt.Measure(np.eye(2), [1, 9])):.3f}")
    3.000
    """
    check_differentiable(model)
    mu = as_context(mu)
    with written_in_jax("The model runs", "Its derivatives are needed."):
        constant = spectral_norm(Signature.of(model), as_pytree(model), mu, as_key(seed))
    if not is_traced(constant) and not jnp.isfinite(constant):
        raise ValueError(f"The model or its derivative is not finite at {mu}.")
    return constant


@jax.jit(static_argnames=("signature", "iterations"))
@highest_precision
def spectral_norm(
    signature: Signature,
    model: Predictor,
    mu: Measure,
    key: PRNGKeyArray,
    iterations: int | None = None,
) -> Scalar:
    """Return |Mu| for the top eigenvector u of MᵀM, or NaN if the outputs are not finite.

    That value is stationary in u, so its gradient need not pass through Lanczos's method.
    """
    dtype = jnp.promote_types(mu.points.dtype, jnp.float32)
    mu = mu.with_points(mu.points.astype(dtype))

    def moved(model: Predictor, mu: Measure, u: Vector) -> Vector:
        """Return the outputs after the move δ = D^−½ u. Their derivative at u = 0 is M."""
        live = (mu.weights != 0)[:, None]
        delta = u.reshape(mu.points.shape) / _root_weights(mu)
        points = mu.points + jnp.where(live, delta, 0).astype(dtype)
        return _outputs(signature, model, mu.with_points(points))

    zero = jnp.zeros(mu.points.size, dtype)
    value, M = jax.linearize(functools.partial(moved, *jax.lax.stop_gradient((model, mu))), zero)
    transposed = jax.linear_transpose(M, zero)
    start = jax.random.normal(key, zero.shape, dtype)
    if iterations is None:
        iterations = iterations_for(len(zero), accuracy=1 - (1 - _ACCURACY) ** 2)
    size = positive(safe_norm(M(start)))  # so that MᵀM stays within the floats
    u = top_eigenvector(lambda u: transposed(M(u) / size)[0] / size, start, iterations)
    _, change = jax.jvp(functools.partial(moved, model, mu), (zero,), (u,))
    return jnp.where(jnp.isfinite(value).all(), safe_norm(change), jnp.nan)


def check_differentiable(model: Predictor) -> None:
    """Raise a `ValueError` unless the model's outputs can move when its atoms move a little."""
    if not callable(model) or isinstance(model, type):
        raise ValueError(f"model must be an in-context map or a head, got {describe(model)}.")
    if isinstance(model, Reweighting):
        raise ValueError(
            "Reweighting changes weights and moves no atom, so it has no such constant. "
            "Pass its .body."
        )
    if isinstance(model, InContextMap) and not model.is_pushforward():
        raise ValueError(
            "This map changes weights, divides atoms or has noise, so its atoms do not just move "
            "with those of μ, and it has no such constant. Pass a part of it that only moves them."
        )
    if any(getattr(part, "vocabulary", None) for part in parts_of(model)):
        raise ValueError(
            "The atoms of this model are token ids, which cannot move a little. Build its "
            "embedding with features=, or pass the layers after it and the embedded measure."
        )


def _outputs(signature: Signature, model: Predictor, mu: Measure) -> Vector:
    """Return all of a model's outputs on μ, scaled so that their norm is the Euclidean one."""
    if isinstance(model, InContextMap):
        return _weighted(model.push(mu))
    y = signature.call(model, mu, as_context(mu))
    if signature.takes_queries:
        y = float_array(y, "model(mu, x)")
        return _weighted(mu.with_points(y[:, None] if y.ndim == 1 else y))
    return _weighted(y) if isinstance(y, Measure) else jnp.ravel(y)


def _weighted(nu: Measure) -> Vector:
    """Return D^½ times the points, with zeros for the dead atoms."""
    return jnp.where((nu.weights != 0)[:, None], _root_weights(nu) * nu.points, 0).ravel()


def _root_weights(mu: Measure) -> Float[Array, "n 1"]:
    return jnp.sqrt(positive(mu.weights))[:, None]
