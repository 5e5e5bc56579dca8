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
    """Evaluate the Laplace-like transform of a measure.

        L(μ)(a, c) = ∫ exp(c⟨a, y⟩) ⟨a, y⟩ dμ(y) / ∫ exp(c⟨a, y⟩) dμ(y)

    This is what one scalar attention head can read from μ, and by Lemma 2 of Furuya, de Hoop and
    Peyré (2025) it determines μ. It is the derivative in c of the cumulant generating function of
    ⟨a, y⟩. So at c = 0 it is the mean, its slope there is the variance, and as c grows it tends to
    the maximum. A pair (a, c) is called a probe.

    Args:
        mu: The measure.
        a: A direction, (d,), or several, (*probes, d).
        c: A sharpness, or an array of them, which broadcasts against the directions.

    Returns:
        The value at each probe.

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
    """Evaluate `laplace` on plain arrays, without checks."""
    # Rounding is multiplied by c, so z is measured from the atom that c favours.
    favoured = jnp.argmax(jnp.where(weights == 0, -jnp.inf, c * (points * a).sum(-1)))
    anchor = jax.lax.stop_gradient(points[favoured])
    z = ((points - anchor) * a).sum(-1)
    return (anchor * a).sum() + (softmax(c * z, weights) * z).sum()


def random_probes(
    key: int | PRNGKeyArray, dim: int, count: int = 256, sharpness: float = 8.0
) -> tuple[Float[Array, "count d"], Float[Array, " count"]]:
    """Draw random probes (a, c), at which to evaluate `laplace`.

    Args:
        key: An integer or a key.
        dim: The dimension d of the points.
        count: The number of probes.
        sharpness: The largest |c|. The default suits atoms that are spread over about [−1, 1]ᵈ.

    Returns:
        Directions a, (count, d), which are uniform on the unit sphere, and numbers c, (count,),
        which are uniform on [−sharpness, sharpness].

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
