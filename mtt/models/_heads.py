"""Heads: models that wrap an in-context map and are called as `head(mu)`."""

from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mtt.kernels._softmax import softmax
from mtt.maps import InContextMap, Model
from mtt.maps._base import check_map
from mtt.measure import Measure
from mtt.measure._measure import sanitised, unchecked


@final
class Pushforward(Model):
    """μ ↦ Λ(μ, ·)♯μ: predicts a measure by moving the atoms. Their weights stay.

    Args:
        body: Λ, an in-context map.
    """

    def __init__(self, body: InContextMap) -> None:
        check_map(body, "body")
        self.body = body

    def __call__(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Measure:
        """The measure that is predicted for μ. A key turns dropout on."""
        return self.body.push(mu, key=key)


@final
class Reweighting(Model):
    """μ ↦ ν ∝ exp(Λ(μ, ·)) μ: predicts a measure by changing the weights. The atoms stay.

    Args:
        body: Λ, an in-context map that returns one number for each atom.

    >>> head = mtt.Reweighting(mtt.Pointwise(jnp.log))
    >>> print(head(mtt.Measure([[1], [3]])).weights.round(4))
    [0.25 0.75]
    """

    def __init__(self, body: InContextMap) -> None:
        check_map(body, "body")
        self.body = body

    def __call__(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Measure:
        """The measure that is predicted for μ. A key turns dropout on."""
        scores = sanitised(self.body.push(mu, key=key))
        if scores.dim != 1:
            raise ValueError(
                f"Reweighting needs one number for each atom, but its body returns {scores.dim}. "
                "Build the body with out_dim=1."
            )
        return unchecked(mu.points, softmax(scores.points[:, 0], scores.weights), mu.times)


@final
class Readout(Model):
    """F(μ) = ρ(∫ Λ(μ, y) dμ(y)): predicts numbers, or the logits of classes.

    Args:
        body: Λ.
        then: ρ, a context-free map such as `mtt.MLP`. The default is the identity.

    >>> mtt.Readout(mtt.Pointwise(jnp.square), mtt.Pointwise(jnp.sqrt))(mtt.Measure([[1], [7]]))
    Array([5.], dtype=float32)
    """

    def __init__(self, body: InContextMap, then: InContextMap | None = None) -> None:
        check_map(body, "body")
        if then is not None:
            check_map(then, "then")
        self.body, self.then = body, then

    def __call__(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Float[Array, " d_out"]:
        """F(μ). A key turns dropout on."""
        keys = (None, None) if key is None else jax.random.split(key)
        pooled = self.body.push(mu, key=keys[0]).mean()
        if self.then is None:
            return pooled
        return self.then.push(unchecked(pooled[None], jnp.ones(1), None), key=keys[1]).points[0]
