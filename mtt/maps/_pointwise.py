"""Maps that ignore their context, so that F(μ, x) = F(x)."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar, final

import jax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import check_counts, check_rngs, describe, float_array, initial
from mtt.maps._base import Conditioned, InContextMap, as_context, check_dimension
from mtt.maps._containers import jit_with_parts
from mtt.maps._function import Points, Times, query_function
from mtt.maps._fusion import affine
from mtt.maps._model import Model
from mtt.maps._norms import RowFunction, applied
from mtt.measure import Measure

F = TypeVar("F", bound=Callable[..., object])


def as_attribute(fn: F, name: str) -> F:
    """Prepare a function to be a module's attribute: as data if it holds arrays, or else static."""
    if not callable(fn) or isinstance(fn, Model):
        raise ValueError(f"{name} must be a function of one array, got {describe(fn)}.")
    if jax.tree_util.all_leaves([fn]):
        return fn
    return nnx.data(fn)


@final
class Pointwise(InContextMap):
    """Turn a function of one point into an in-context map that ignores its context.

    Use it to put any function or flax module into a chain. Its matrix products run in full
    precision on a GPU or a TPU too, because it may change the units of the data.

    Args:
        fn: A function from shape (d,) to shape (d′,). If it is a flax module, its parameters
            train with the rest of the model.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> mtt.Pointwise(jnp.cumsum).push(mtt.Measure([[1, 2], [3, 4]])).points.tolist()
    [[1.0, 3.0], [3.0, 7.0]]
    """

    def __init__(self, fn: Callable[[Float[Array, " d"]], Float[Array, " d_out"]]) -> None:
        self.fn = as_attribute(fn, "fn")

    @highest_precision
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return `fn` as a function of rows, and the pushforward of μ by it."""
        mu = as_context(mu, self, getattr(self.fn, "in_features", None))
        return query_function(Pointwise._answer, mu.dim, self), mu.push(self.fn)

    @highest_precision
    def _answer(self, x: Points, times: Times) -> Points:
        return jax.vmap(lambda point: float_array(self.fn(point), "fn(x)"))(x)


@final
class MLP(InContextMap):
    """A multilayer perceptron, as an in-context map that ignores its context.

    It is the layer F_ξ of the paper, which acts on each point alone and may change its dimension.

    Args:
        in_dim: The dimension of the points that it takes.
        out_dim: The dimension of those that it returns.
        hidden: The widths of the hidden layers. With none, the map is affine.
        activation: The function that follows each hidden layer.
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

    @jit_with_parts
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return F_ξ, and the pushforward of μ by it."""
        return self.condition_after(None, as_context(mu))

    @jit_with_parts
    def condition_after(
        self, norm: RowFunction, mu: Measure, key: PRNGKeyArray | None = None
    ) -> Conditioned:
        """Condition F_ξ ⋄ norm, with the norm fused into the first linear layer."""
        check_dimension(mu, self, self.in_dim)
        f = query_function(MLP._answer, mu.dim, self, norm)
        return f, mu.with_points(self._answer(norm, mu.points))

    def _answer(self, norm: RowFunction, x: Points, times: Times = None) -> Points:
        first, *others = self.layers
        y = affine(first, x, norm)
        for layer in others:
            y = affine(layer, y, self.activation)
        if self.skip:
            return y + applied(norm, x)
        return y
