"""`InContextMap`, the base class of all layers, and `Chain`, their composition."""

import abc
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from mtt._util import describe, is_traced, warn
from mtt.maps._containers import jit_with_parts
from mtt.maps._function import Function, Points, Times, query_function
from mtt.maps._model import Model, unwanted
from mtt.maps._norms import RowFunction, applied
from mtt.measure import Geometry, Measure, as_query_function, check_measure, columns_of, sanitised

Conditioned = tuple[Function, Measure]

_SPREAD_OUT, _COLLAPSED = 0.5, 0.99  # the share of the heaviest atom


class InContextMap(Model):
    """The base class for a map Γ(μ, x) of a measure μ, the context, and a query point x.

    Every layer and network in mtt is one. A subclass implements `condition` alone, and gains the
    call `gamma(mu, x)`, the pushforward `gamma.push(mu)` and the composition `second @ first`.
    Its parameters are `nnx.Param` attributes.

    Subclass `Mixer` instead, which is shorter, unless your map needs a random key or is made of
    other maps. `mtt.testing.check_map` tests that a map depends on the measure alone.

    References:
        Furuya, de Hoop and Peyré, Transformers are Universal In-context Learners, 2025.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> class Centre(mtt.InContextMap):
    ...     def condition(self, mu, key=None):
    ...         mean = mu.mean()
    ...         f = lambda x, times=None: x - mean
    ...         return f, mu.with_points(f(mu.points, mu.times))
    >>> (mtt.Pointwise(jnp.abs) @ Centre())(mtt.Measure([[1], [3]]), [-1]).tolist()
    [3.0]
    """

    @abc.abstractmethod
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Read the context once, and return the function f = Γ(μ, ·) and the measure ν = f♯μ.

        Args:
            mu: The context, which is one measure and not a batch.
            key: A random key, for maps such as `Dropout`.

        Returns:
            The pair (f, ν). `f(x, times=None)` answers the queries in the rows of x, (m, d), each
            on its own and without reading μ again. ν has the atoms f(yⱼ) and the weights of μ,
            unless `is_pushforward` says otherwise.
        """
        raise NotImplementedError(f"{type(self).__name__} must define condition(mu, key=None).")

    def condition_after(
        self, norm: RowFunction, mu: Measure, key: PRNGKeyArray | None = None
    ) -> Conditioned:
        """Condition Γ ⋄ norm: the map that first applies `norm` to each atom and each query.

        Blocks and chains call their parts through this method, and the default suits every map.
        A map that begins with a linear layer may override it to fuse the two, as `Attention` and
        `MLP` do, so that the normalised tokens are never stored. A block does not clean the
        measure that it gets back, so an override must not make a dead atom NaN or huge.

        Args:
            norm: A flax module that acts on each row, or `None` for the identity.
            mu: A measure that has no dead atom that is NaN or huge.
            key: As for `condition`.
        """
        normed = mu.with_points(applied(norm, mu.points))
        f, nu = _checked_result(self, normed, self.condition(normed, key=key))
        return query_function(_answer_after, columns_of(f), norm, f), sanitised(nu)

    def __call__(
        self,
        mu: Measure,
        x: ArrayLike,
        *,
        times: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "*m d_out"]:
        """Return Γ(μ, x).

        Args:
            mu: The context.
            x: The queries, of shape (m, d), or one query of shape (d,). Each has the columns of
                an atom, or those of its place if the map does not take features in its queries.
            times: One time for all queries, or one for each. A causal map needs them.
            key: A random key, which turns dropout on.

        Returns:
            An array of shape (m, d′), or (d′,) for one query.
        """
        f, _ = condition(self, mu, key)
        return f(x, times)

    def push(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Measure:
        """Return the next measure. It is Γ(μ, ·)♯μ, unless `is_pushforward` says otherwise."""
        _, nu = condition(self, mu, key)
        return nu

    def trajectory(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> list[Measure]:
        """Return the measure after each step of the map.

        A chain takes a step for each layer. A network takes one for each block, and its measures
        are those of the tokens, of dimension `width`. A flow gives evenly spaced times. Any other
        map takes a single step, to its pushforward.

        >>> import mtt
        >>> double = mtt.Pointwise(lambda x: 2 * x)
        >>> [nu.mean().item() for nu in (double @ double).trajectory(mtt.Measure([[1], [5]]))]
        [6.0, 12.0]
        """
        return [self.push(mu, key=key)]

    def given(self, c: PyTree) -> "InContextMap":
        """Return the in-context map (μ, x) ↦ Γ(μ, x; c). See `Model.given`."""
        raise unwanted(self, c)

    def takes_condition(self) -> bool:
        """Return whether `given` accepts a condition, which it does if the class defines it.

        A chain, a block or a head asks this of its parts, and passes c only to those that say yes.
        Override it in a map that takes a condition only if one of its own parts does.
        """
        return type(self).given is not InContextMap.given

    def takes_query_features(self) -> bool:
        """Return whether a query has all the columns of an atom, and not just those of a place."""
        return True

    def is_pushforward(self) -> bool:
        """Return whether the next measure has the atoms f(yⱼ) and the weights of μ.

        Override it in a map that changes weights, divides atoms or adds noise, as `Reweighting`,
        `Split` and some flows do. `mtt.testing.check_map` then tries the laws that remain.
        """
        return True

    def __matmul__(self, first: "InContextMap") -> "Chain":
        """Return the composition Γ₂ ⋄ Γ₁, in which the right side acts first."""
        return Chain(first, self)

    def __rmatmul__(self, last: "InContextMap") -> "Chain":
        return Chain(self, last)


class Chain(InContextMap):
    """The composition ⋄ of maps, in the order in which they act: `Chain(a, b)` is `b @ a`.

        (Γ₂ ⋄ Γ₁)(μ, x) = Γ₂(ν, Γ₁(μ, x)), where ν = Γ₁(μ, ·)♯μ

    The context moves with the queries, so each map sees the measure that those before it have
    made. A map that appears several times is stored once, so that its uses stay tied in training.

    Args:
        *layers: The maps, first to last. With none, the chain is the identity.

    >>> import jax.numpy as jnp
    >>> import numpy as np
    >>> import mtt
    >>> zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
    >>> add_the_mean = mtt.Attention.from_weights(zero, zero, one, one)
    >>> mtt.Chain(mtt.Pointwise(jnp.square), add_the_mean)(mtt.Measure([[1], [3]]), [10]).tolist()
    [105.0]
    """

    def __init__(self, *layers: InContextMap) -> None:
        flat: list[InContextMap] = []
        for layer in layers:
            require_map(layer, "Each side of a composition")
            if isinstance(layer, Chain) and _only_composes(type(layer)):
                flat.extend(layer.layers)
            else:
                flat.append(layer)
        distinct = {id(layer): layer for layer in flat}
        self.maps = nnx.List(distinct.values())
        self.order = tuple(list(distinct).index(id(layer)) for layer in flat)

    @property
    def layers(self) -> tuple[InContextMap, ...]:
        """The maps, in the order in which they act."""
        return tuple(self.maps[i] for i in self.order)

    _links = layers  # what is displayed in place of its attributes

    @jit_with_parts
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Pass the context through each map once, and return f and the last measure."""
        f, measures = self._compose(mu, key)
        return f, measures[-1]

    def trajectory(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> list[Measure]:
        """Return the measure after each layer."""
        _, measures = self._compose(mu, key)
        return measures[1:]

    def _compose(self, mu: Measure, key: PRNGKeyArray | None) -> tuple[Function, list[Measure]]:
        check_measure(mu)
        return compose([functools.partial(_link, gamma) for gamma in self.layers], mu, key)

    def given(self, c: PyTree) -> "Chain":
        """Return the same chain, with c given to each layer that takes a condition."""
        if not self.takes_condition():
            raise unwanted(self, c)
        maps = [given_if_taken(gamma, c) for gamma in self.maps]
        return Chain(*(maps[i] for i in self.order))

    def takes_condition(self) -> bool:
        """Return whether a layer takes a condition, or a subclass defines `given`."""
        overridden = type(self).given is not Chain.given
        return overridden or any(gamma.takes_condition() for gamma in self.maps)

    def takes_query_features(self) -> bool:
        """Return whether the first layer takes features in its queries."""
        return not self.order or self.layers[0].takes_query_features()

    def is_pushforward(self) -> bool:
        """Return whether every layer is one."""
        return all(gamma.is_pushforward() for gamma in self.maps)

    def input_geometry(self) -> Geometry:
        """Return that of the first layer."""
        return self.layers[0].input_geometry() if self.order else Geometry()

    def output_geometry(self) -> Geometry:
        """Return that of the last layer."""
        return self.layers[-1].output_geometry() if self.order else Geometry()


def _only_composes(kind: type[Chain]) -> bool:
    """Tell whether such a chain can be replaced by its layers, as a subclass may do more."""
    return kind.condition is Chain.condition and kind.given is Chain.given


def _link(gamma: InContextMap, mu: Measure, key: PRNGKeyArray | None) -> Conditioned:
    """Condition one map of a chain, on a measure whose dead atoms the last may have spoilt."""
    return gamma.condition_after(None, as_context(mu), key)


def compose(
    steps: Sequence[Callable[[Measure, PRNGKeyArray | None], Conditioned]],
    mu: Measure,
    key: PRNGKeyArray | None,
) -> tuple[Function, list[Measure]]:
    """Condition each step on the measure that the last one made: fₗ, μₗ = stepₗ(μₗ₋₁).

    Returns:
        The composition of all the fₗ, and the measures μ₀ = μ, μ₁, μ₂, …
    """
    functions = []
    measures = [mu]
    for index, step in enumerate(steps):
        f, nu = step(measures[-1], fold(key, index))
        functions.append(f)
        measures.append(nu)
    functions = [as_query_function(f, nu.dim) for f, nu in zip(functions, measures, strict=False)]
    columns = columns_of(functions[0]) if functions else mu.dim
    return query_function(_in_turn, columns, functions), measures


def _answer_after(norm: RowFunction, f: Function, x: Points, times: Times) -> Points:
    return f(applied(norm, x), times)


def _in_turn(fs: list[Function], x: Points, times: Times) -> Points:
    for f in fs:
        columns = columns_of(f)
        x = f(x if columns.query_features else x[:, : columns.space], times)
    return x


def given_if_taken(gamma: InContextMap, c: PyTree) -> InContextMap:
    """Return `gamma.given(c)` if the map takes a condition, and otherwise the map itself."""
    if not gamma.takes_condition():
        return gamma
    conditional = gamma.given(c)
    require_map(conditional, f"What {type(gamma).__name__}.given returns")
    return conditional


def fold(key: PRNGKeyArray | None, index: int) -> PRNGKeyArray | None:
    """Derive an independent key for this index, or return `None` if there is no key."""
    if key is None:
        return None
    return jax.random.fold_in(key, index)


def as_pytree(model: Callable[..., object]) -> PyTree:
    """Return a model or a plain function in a form that `jit` takes as an argument."""
    if isinstance(model, nnx.Module):
        return model
    return Partial(model)


def parts_of(model: object) -> list[object]:
    """List a model and all the modules in it, or a plain function alone."""
    if isinstance(model, nnx.Module):
        return [part for _, part in nnx.iter_modules(model)]
    return [model]


def is_causal(model: object) -> bool:
    """Tell whether the model, or any of its parts, has a true attribute `causal`."""
    return any(getattr(part, "causal", False) for part in parts_of(model))


def query_width(gamma: InContextMap, dim: int) -> int:
    """Count the columns of the map's queries, in a context of this dimension."""
    return dim if gamma.takes_query_features() else gamma.input_geometry().place_dim(dim)


def require_map(gamma: object, name: str) -> None:
    """Refuse anything but an in-context map."""
    if not isinstance(gamma, InContextMap):
        raise ValueError(
            f"{name} must be an in-context map, got {describe(gamma)}. "
            "Wrap a function of one point in mtt.Pointwise."
        )


def as_context(mu: Measure, owner: object = None, dim: int | None = None) -> Measure:
    """Check a context, of dimension `dim` if that is given, and make its dead atoms harmless."""
    check_measure(mu)
    check_dimension(mu, owner, dim)
    return sanitised(mu)


def check_dimension(mu: Measure, owner: object, dim: int | None) -> None:
    """Refuse a measure whose points do not have the dimension that `owner` takes, if it has one."""
    if dim not in (None, mu.dim):
        raise ValueError(
            f"This {type(owner).__name__} takes points of dimension {dim}, got {mu}. "
            f"Build it for dimension {mu.dim}, or map the points first."
        )


def condition(gamma: InContextMap, mu: Measure, key: PRNGKeyArray | None) -> Conditioned:
    """Call `gamma.condition`, with the checks before and after that a user's map may leave out."""
    return _checked_result(gamma, mu, gamma.condition(as_context(mu), key=key))


def _checked_result(gamma: InContextMap, mu: Measure, result: Conditioned) -> Conditioned:
    """Check what `gamma.condition(mu)` returned, and make its f a pytree that checks queries."""
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not (is_pair and callable(result[0]) and isinstance(result[1], Measure)):
        raise ValueError(
            f"{type(gamma).__name__}.condition must return a function and a measure, "
            f"as in `return f, mu.with_points(f(mu.points, mu.times))`, got {describe(result)}."
        )
    f, nu = result
    if not gamma.is_pushforward():
        warn_if_collapsed(gamma, mu, nu)
    elif _drops_weights(mu, nu):
        warn(
            f"{type(gamma).__name__}.condition returns a measure with weights of its own, and a "
            "pushforward keeps those of μ. Make it with mu.with_points(...). If it is meant to "
            "change them, let its is_pushforward return False."
        )
    return as_query_function(f, mu.dim), nu


def warn_if_collapsed(gamma: InContextMap, mu: Measure, nu: Measure) -> None:
    """Warn if one atom is known to have taken nearly all the weight, which μ had spread out."""
    if nu.weights is mu.weights or is_traced(mu.weights, nu.weights):
        return
    before, after = (np.max(np.asarray(rho.weights, float)) for rho in (mu, nu))
    if before <= _SPREAD_OUT and after >= _COLLAPSED:
        warn(
            f"The weights have collapsed onto one atom, which holds {after:.1%} of the mass after "
            f"this {type(gamma).__name__}. The growth or the scores differ too much between the "
            "atoms, so the result is a sample of size one. Use more atoms, or a shorter duration "
            "or milder scores.",
            RuntimeWarning,
        )


def _drops_weights(mu: Measure, nu: Measure) -> bool:
    """Tell whether ν is known to have other weights than μ."""
    if nu.weights is mu.weights or nu.weights.shape != mu.weights.shape or is_traced(nu.weights):
        return False
    if is_traced(mu.weights):  # constant weights cannot have come from traced ones
        return True
    before = np.asarray(mu.weights, float)
    after = np.asarray(nu.weights, float)
    return not np.allclose(before / before.sum(), after / after.sum(), rtol=1e-4, atol=1e-30)
