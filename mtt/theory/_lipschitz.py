"""The local Lipschitz constant: the spectral norm of M = D^½ J D^−½."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mtt._jax import unrounded
from mtt._util import (
    as_key,
    describe,
    float_array,
    is_traced,
    takes_queries,
    wants_times,
    written_in_jax,
)
from mtt.maps import InContextMap, as_context, as_pytree, parts_of
from mtt.measure import Measure, positive
from mtt.models import Reweighting
from mtt.search import point_estimate, safe_norm
from mtt.theory._lanczos import iterations_for, top_eigenvector

Predictor = Callable[..., PyTree]  # a map, a head, or a plain function of (mu, x) or of mu
Scalar = Float[Array, ""]
Vector = Float[Array, " size"]
Outputs = Callable[[Predictor, Measure], Vector]

_ACCURACY = 0.01


def lipschitz(model: Predictor, mu: Measure, *, seed: int | PRNGKeyArray = 0) -> Scalar:
    """The local Lipschitz constant at μ: how far a small move of the atoms can move the outputs.

    A move δ has the size (Σ wⱼ|δⱼ|²)^½, and so has that of the outputs. So the constant is the
    spectral norm of D^½ J D^−½, where J is the Jacobian of the outputs at all the atoms in all the
    points, and D holds the weights. With equal weights it is the norm of J.

    Lanczos's method finds it from about 40 products with J and Jᵀ, in memory linear in the atoms.
    The result is never too large, and is over 1% too small for at most one seed in 1,000. It works
    under `jit`, `vmap` and `grad`.

    Args:
        model: An in-context map, a head, or a function of (mu, x) or of mu. One that predicts
            numbers for the whole of μ moves by their Euclidean length.
        mu: The measure.
        seed: An integer or a key, which draws the first direction.

    >>> import jax.numpy as jnp
    >>> import numpy as np
    >>> import mtt
    >>> stretch = mtt.Pointwise(lambda x: x * jnp.array([2, -3]))
    >>> print(f"{mtt.theory.lipschitz(stretch, mtt.Measure(np.eye(2), [1, 9])):.3f}")
    3.000
    """
    outputs = outputs_of(model)
    mu = as_context(mu)
    with written_in_jax("The model runs", "Its derivatives are needed."):
        constant = spectral_norm(outputs, as_pytree(model), mu, as_key(seed))
    if not is_traced(constant) and not jnp.isfinite(constant):
        raise ValueError(f"The model or its derivative is not finite at {mu}.")
    return constant


@jax.jit(static_argnames=("outputs", "iterations"))
@unrounded
def spectral_norm(
    outputs: Outputs,
    model: Predictor,
    mu: Measure,
    key: PRNGKeyArray,
    iterations: int | None = None,
) -> Scalar:
    """|Mu| for the top eigenvector u of MᵀM. It is stationary in u, so u needs no derivative."""
    dtype = jnp.promote_types(mu.points.dtype, jnp.float32)
    mu = mu.with_points(mu.points.astype(dtype))

    def moved(model: Predictor, mu: Measure, u: Vector) -> Vector:
        """The outputs after the move δ = D^−½ u, whose derivative at u = 0 is M."""
        live = (mu.weights != 0)[:, None]
        delta = u.reshape(mu.points.shape) / _root_weights(mu)
        return outputs(model, mu.with_points(mu.points + jnp.where(live, delta, 0).astype(dtype)))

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


def outputs_of(model: Predictor) -> Outputs:
    """A function that gives all the outputs, in the norm in which their movement counts."""
    if not callable(model) or isinstance(model, type):
        raise ValueError(f"model must be an in-context map or a head, got {describe(model)}.")
    if isinstance(model, Reweighting):
        raise ValueError(
            "Reweighting changes weights and moves no atom, so it has no such constant. "
            "Pass its .body."
        )
    if any(getattr(part, "vocabulary", None) for part in parts_of(model)):
        raise ValueError(
            "The atoms of this model are token ids, which cannot move a little. Build its "
            "embedding with features=, or pass the layers after it and the embedded measure."
        )
    if isinstance(model, InContextMap):
        return _of_a_map
    if not takes_queries(model):
        return _of_a_head
    return _of_a_causal_function if wants_times(model) else _of_a_function


def _of_a_map(model: Predictor, mu: Measure) -> Vector:
    assert isinstance(model, InContextMap)
    return _weighted(model.push(mu))


def _of_a_head(model: Predictor, mu: Measure) -> Vector:
    y = model(mu)
    if isinstance(y, Measure):
        return _weighted(y)
    return jnp.ravel(point_estimate(y))


def _of_a_function(model: Predictor, mu: Measure, times: Array | None = None) -> Vector:
    x = as_context(mu).points
    y = float_array(
        point_estimate(model(mu, x) if times is None else model(mu, x, times=times)), "model(mu, x)"
    )
    return _weighted(mu.with_points(y[:, None] if y.ndim == 1 else y))


def _of_a_causal_function(model: Predictor, mu: Measure) -> Vector:
    return _of_a_function(model, mu, mu.times)


def _weighted(nu: Measure) -> Vector:
    """D^½ times the points, over the live atoms."""
    return jnp.where((nu.weights != 0)[:, None], _root_weights(nu) * nu.points, 0).ravel()


def _root_weights(mu: Measure) -> Float[Array, "n 1"]:
    return jnp.sqrt(positive(mu.weights))[:, None]
