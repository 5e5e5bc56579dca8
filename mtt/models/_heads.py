"""Heads: models that turn the output of an in-context map into one kind of prediction."""

from typing import Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mtt.maps import InContextMap, Model, given_if_taken, require_map, unwanted
from mtt.measure import Geometry, Measure, unchecked


class Head(Model):
    """The base class of models that make a prediction from the output of an in-context map.

    A subclass defines how `mtt.fit` and `mtt.evaluate` get its prediction, in one of two ways:

    - `__call__(mu, *, key=None)` predicts once for the whole measure.
    - `__call__(mu, x)` predicts a row for each query in the rows of x. If you need the queries'
      weights, define `predict_at(mu, queries, *, key=None)` instead. It gets them as a `Measure`,
      or `None` for the atoms of μ.

    The prediction is an array, an `mtt.Prediction`, or for the whole measure a `Measure`. The base
    class passes a condition on to the body, and to any other map that the head holds.

    Args:
        body: The in-context map Λ.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> class Spread(mtt.Head):
    ...     def __call__(self, mu, *, key=None):
    ...         return jnp.diag(self.body.push(mu, key=key).covariance())
    >>> Spread(mtt.Pointwise(lambda x: 3 * x))(mtt.Measure([[0], [2]])).tolist()
    [9.0]
    """

    def __init__(self, body: InContextMap) -> None:
        require_map(body, "body")
        self.body = body

    def given(self, c: PyTree) -> Self:
        """Return the same head, with the condition c given to each of its maps that takes one."""
        if not any(gamma.takes_condition() for gamma in _maps_of(self)):
            raise unwanted(self.body, c)
        return jax.tree.map(
            lambda part: given_if_taken(part, c) if _is_map(part) else part, self, is_leaf=_is_map
        )

    def takes_condition(self) -> bool:
        """Tell whether `given` accepts a condition."""
        is_overridden = type(self).given is not Head.given
        return is_overridden or any(gamma.takes_condition() for gamma in _maps_of(self))

    def trajectory(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> list[Measure]:
        """Return the measure after each step of the body."""
        return self.body.trajectory(mu, key=key)


def _is_map(part: object) -> bool:
    return isinstance(part, InContextMap)


def _maps_of(head: Head) -> list[InContextMap]:
    return list(filter(_is_map, jax.tree.leaves(head, is_leaf=_is_map)))


@final
class Pushforward(Head):
    """A head that predicts a measure by moving the atoms: μ ↦ Λ(μ, ·)♯μ.

    The atoms keep their weights. To predict new weights, as for a histogram, use `Reweighting`.

    Args:
        body: The in-context map Λ.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> mtt.Pushforward(mtt.Pointwise(jnp.square))(mtt.Measure([[1], [3]]))
    Measure(2 atoms in ℝ¹, mean [5.])
    """

    def __call__(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Measure:
        """Return the predicted measure. A key turns dropout on."""
        return self.body.push(mu, key=key)

    def output_geometry(self) -> Geometry:
        """Return that of the body's outputs."""
        return self.body.output_geometry()


@final
class Readout(Head):
    """A head that predicts numbers, or the logits of classes, for the whole measure.

    It pools the body's outputs by their weighted mean: F(μ) = ρ(∫ Λ(μ, y) dμ(y)).

    Args:
        body: The in-context map Λ.
        then: The context-free map ρ, such as an `mtt.ContextFree` network. The default is the
            identity.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> mtt.Readout(mtt.Pointwise(jnp.square), mtt.Pointwise(jnp.sqrt))(mtt.Measure([[1], [7]]))
    Array([5.], dtype=float32)
    """

    def __init__(self, body: InContextMap, then: InContextMap | None = None) -> None:
        super().__init__(body)
        if then is not None:
            require_map(then, "then")
        self.then = then

    def __call__(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Float[Array, " d_out"]:
        """Return F(μ). A key turns dropout on."""
        body_key, then_key = (None, None) if key is None else jax.random.split(key)
        pooled = self.body.push(mu, key=body_key).mean()
        if self.then is None:
            return pooled
        dirac = unchecked(pooled[None], jnp.ones(1), None)
        return self.then.push(dirac, key=then_key).points[0]
