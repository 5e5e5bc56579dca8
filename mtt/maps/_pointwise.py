"""Context-free maps: F(μ, x) = F(x)."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar, final

import jax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import check_counts, check_rngs, describe, float_array, initial
from mtt.maps._base import Conditioned, InContextMap, as_context, check_dimension
from mtt.maps._function import Points, Times, query_function
from mtt.maps._fusion import Step, affine, applied
from mtt.maps._model import Model
from mtt.measure import Measure, jit

F = TypeVar("F", bound=Callable[..., object])


def as_attribute(fn: F, name: str) -> F:
    """A function as a module's attribute: data if it carries arrays, and otherwise static."""
    if not callable(fn) or isinstance(fn, Model):
        raise ValueError(f"{name} must be a function of one array, got {describe(fn)}.")
    if jax.tree_util.all_leaves([fn]):
        return fn
    return nnx.data(fn)


@final
class Pointwise(InContextMap):
    """A function of one point, (d,) to (d′,), as a map that ignores its context.

    If `fn` is a flax module, its parameters train with the rest. Its matrix products run in full
    precision on a GPU or a TPU too, as it may change the units of the data.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> mtt.Pointwise(jnp.cumsum).push(mtt.Measure([[1, 2], [3, 4]])).points.tolist()
    [[1.0, 3.0], [3.0, 7.0]]
    """

    def __init__(self, fn: Callable[[Float[Array, " d"]], Float[Array, " d_out"]]) -> None:
        self.fn = as_attribute(fn, "fn")

    @highest_precision
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return `fn`, and μ pushed by it."""
        mu = as_context(mu, self, getattr(self.fn, "in_features", None))
        return query_function(Pointwise._answer, mu.dim, self), mu.push(self.fn)

    @highest_precision
    def _answer(self, x: Points, times: Times) -> Points:
        return jax.vmap(lambda point: float_array(self.fn(point), "fn(x)"))(x)


@final
class MLP(InContextMap):
    """F_ξ: a multilayer perceptron, as a map that ignores its context.

    Args:
        in_dim: The dimension of the points that it takes.
        out_dim: The dimension of those that it returns.
        hidden: The widths of the hidden layers. With none, the map is affine.
        activation: What follows each hidden layer.
        skip: Whether to add x.
        rngs: The source of the initial parameters.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> mtt.MLP(2, 3, hidden=(8, 8), rngs=nnx.Rngs(0)).push(mtt.Measure(np.eye(2))).points.shape
    (2, 3)
    """

    def __init__(
        self,
        in_dim: int,
        out_dim: int,
        hidden: int | Sequence[int] = (64,),
        *,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        skip: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        hidden = tuple(hidden) if isinstance(hidden, Sequence) else (hidden,)
        check_counts(in_dim=in_dim, out_dim=out_dim)
        check_counts(**{f"hidden[{i}]": width for i, width in enumerate(hidden)})
        check_rngs(rngs)
        if skip and in_dim != out_dim:
            raise ValueError(
                f"skip=True adds x to the output, so in_dim and out_dim must be equal, "
                f"got {in_dim} and {out_dim}."
            )
        self.in_dim = in_dim
        self.out_dim = out_dim
        self.hidden = hidden
        self.skip = skip
        self.activation = as_attribute(activation, "activation")
        sizes = itertools.pairwise((in_dim, *hidden, out_dim))
        self.layers = nnx.List([initial.linear(a, b, rngs) for a, b in sizes])

    @jit
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return F_ξ, and μ pushed by it."""
        return self.condition_after(None, as_context(mu))

    def condition_after(
        self, norm: Step, mu: Measure, key: PRNGKeyArray | None = None
    ) -> Conditioned:
        """Condition F_ξ ⋄ norm, with the norm fused into the first linear layer."""
        check_dimension(mu, self, self.in_dim)
        f = query_function(MLP._answer, mu.dim, self, norm)
        return f, mu.with_points(self._answer(norm, mu.points))

    def _answer(self, norm: Step, x: Points, times: Times = None) -> Points:
        first, *others = self.layers
        y = affine(first, x, norm)
        for layer in others:
            y = affine(layer, y, self.activation)
        if self.skip:
            return y + applied(norm, x)
        return y
