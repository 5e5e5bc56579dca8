"""The Laplace-like transform of Lemma 2."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._util import as_key, check_counts, check_finite, check_positive, float_array
from mtt.kernels import softmax
from mtt.maps import as_context
from mtt.measure import Measure


def laplace(mu: Measure, a: ArrayLike, c: ArrayLike) -> Float[Array, "*probes"]:
    """L(μ)(a, c) = ∫ exp(c⟨a, y⟩) ⟨a, y⟩ dμ(y) / ∫ exp(c⟨a, y⟩) dμ(y).

    It is the mean of ⟨a, y⟩ at c = 0, its slope there is the variance, and it tends to the
    maximum as c grows.

    Args:
        mu: The measure.
        a: A direction, (d,), or several, (*probes, d).
        c: A number, or several. The probes' axes broadcast.

    >>> import mtt
    >>> print(mtt.theory.laplace(mtt.Measure([[1], [3]]), [1], [-1e4, 0, 1e4]))
    [1. 2. 3.]
    """
    mu = as_context(mu)
    a = float_array(a, "a")
    c = float_array(c, "c")
    if a.shape[-1:] != (mu.dim,):
        raise ValueError(f"For {mu}, a must have shape (*probes, {mu.dim}), got {a.shape}.")
    try:
        np.broadcast_shapes(a.shape[:-1], c.shape)
    except ValueError:
        raise ValueError(
            f"c must be a number, or one for each row of a, got shapes {c.shape} and {a.shape}."
        ) from None
    check_finite(a=a, c=c)
    return transform(mu.points, mu.weights, a, c)


@jax.jit
@functools.partial(jnp.vectorize, signature="(n,d),(n),(d),()->()")
def transform(
    points: Float[Array, "n d"],
    weights: Float[Array, " n"],
    a: Float[Array, "*probes d"],
    c: Float[Array, "*probes"],
) -> Float[Array, "*probes"]:
    """L, on bare arrays."""
    # Rounding is multiplied by c, so z is measured from the atom that c favours.
    favoured = jnp.argmax(jnp.where(weights == 0, -jnp.inf, c * (points * a).sum(-1)))
    anchor = jax.lax.stop_gradient(points[favoured])
    z = ((points - anchor) * a).sum(-1)
    return (anchor * a).sum() + (softmax(c * z, weights) * z).sum()


def random_probes(
    key: int | PRNGKeyArray, dim: int, count: int = 256, sharpness: float = 8.0
) -> tuple[Float[Array, "count d"], Float[Array, " count"]]:
    """Probes (a, c), with a uniform on the unit sphere and c uniform on [−sharpness, sharpness].

    Args:
        key: An integer or a key.
        dim: d.
        count: The number of probes.
        sharpness: The largest |c|. The default suits atoms that are spread over about [−1, 1]ᵈ.

    >>> import mtt
    >>> a, c = mtt.theory.random_probes(0, dim=2, count=5)
    >>> a.shape, c.shape
    ((5, 2), (5,))
    """
    check_counts(dim=dim, count=count)
    check_positive(sharpness=sharpness)
    a_key, c_key = jax.random.split(as_key(key, "key"))
    a = jax.random.normal(a_key, (count, dim))
    c = jax.random.uniform(c_key, (count,), minval=-sharpness, maxval=sharpness)
    return a / jnp.linalg.norm(a, axis=1, keepdims=True), c
