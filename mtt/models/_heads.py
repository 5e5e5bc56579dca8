"""Heads: models that wrap an in-context map and are called as `head(mu)`."""

from typing import Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mtt._jax import quick_jit
from mtt._util import first_rows
from mtt.kernels import softmax
from mtt.maps import InContextMap, Model, check_map, given_if_taken, unwanted
from mtt.measure import Measure, padded, sanitised, unchecked


class Head(Model):
    """A model on an in-context map."""

    def __init__(self, body: InContextMap) -> None:
        check_map(body, "body")
        self.body = body

    def given(self, c: PyTree) -> Self:
        """The same head, on the body under the condition c."""
        if not self.takes_condition():
            raise unwanted(self.body, c)
        return self._given(c)

    def trajectory(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> list[Measure]:
        """The body's trajectory."""
        return self.body.trajectory(mu, key=key)

    def _given(self, c: PyTree) -> Self:
        return type(self)(given_if_taken(self.body, c))

    def takes_condition(self) -> bool:
        return self.body.takes_condition()


@final
class Pushforward(Head):
    """μ ↦ Λ(μ, ·)♯μ: predicts a measure by moving the atoms. Their weights stay.

    Args:
        body: Λ, an in-context map.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> mtt.Pushforward(mtt.Pointwise(jnp.square))(mtt.Measure([[1], [3]]))
    Measure(2 atoms in ℝ¹, mean [5.])
    """

    def __call__(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Measure:
        """The measure that is predicted for μ. A key turns dropout on."""
        return self.body.push(mu, key=key)


@final
class Reweighting(Head):
    """μ ↦ ν ∝ exp(Λ(μ, ·)) μ: predicts a measure by changing the weights. The atoms stay.

    Args:
        body: Λ, an in-context map that returns one number for each atom.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> head = mtt.Reweighting(mtt.Pointwise(jnp.log))
    >>> print(head(mtt.Measure([[1], [3]])).weights.round(4))
    [0.25 0.75]
    """

    def __call__(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Measure:
        """The measure that is predicted for μ. A key turns dropout on."""
        scores = sanitised(self.body.push(mu, key=key))
        if scores.dim != 1:
            raise ValueError(
                f"Reweighting needs one number for each atom, but its body returns {scores.dim}. "
                "Build the body with out_dim=1."
            )
        weights = first_rows(_tilted(padded(scores)), mu.size)
        return unchecked(mu.points, weights, mu.times)


@quick_jit
def _tilted(scores: Measure) -> Float[Array, " n"]:
    return softmax(scores.points[:, 0], scores.weights)


@final
class Readout(Head):
    """F(μ) = ρ(∫ Λ(μ, y) dμ(y)): predicts numbers, or the logits of classes.

    Args:
        body: Λ.
        then: ρ, a context-free map such as `mtt.MLP`. The default is the identity.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> mtt.Readout(mtt.Pointwise(jnp.square), mtt.Pointwise(jnp.sqrt))(mtt.Measure([[1], [7]]))
    Array([5.], dtype=float32)
    """

    def __init__(self, body: InContextMap, then: InContextMap | None = None) -> None:
        super().__init__(body)
        if then is not None:
            check_map(then, "then")
        self.then = then

    def __call__(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Float[Array, " d_out"]:
        """F(μ). A key turns dropout on."""
        body_key, then_key = (None, None) if key is None else jax.random.split(key)
        pooled = self.body.push(mu, key=body_key).mean()
        if self.then is None:
            return pooled
        dirac = unchecked(pooled[None], jnp.ones(1), None)
        return self.then.push(dirac, key=then_key).points[0]

    def _given(self, c: PyTree) -> "Readout":
        then = None if self.then is None else given_if_taken(self.then, c)
        return Readout(given_if_taken(self.body, c), then)

    def takes_condition(self) -> bool:
        parts = (self.body, self.then)
        return any(part is not None and part.takes_condition() for part in parts)
