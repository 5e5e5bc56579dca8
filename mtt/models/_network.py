"""The base class of all networks, which puts an embedding before blocks and an output after."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from mtt._util import check_counts, check_finite, check_rngs, describe, float_array
from mtt.maps import (
    Chain,
    Conditioned,
    Function,
    InContextMap,
    Points,
    Times,
    Units,
    affine,
    as_context,
    compose,
    jit_with_parts,
    query_function,
    unwanted,
)
from mtt.measure import Frame, Measure, frame
from mtt.models._block import Block
from mtt.models._large import compute_in, dtype_name, rematerialised
from mtt.models._layers import input_layer, layer_norm, output_layer


def fourier_features(x: Points, octaves: int) -> Float[Array, "m features"]:
    """Return x, followed by sin(2ʲπx) and cos(2ʲπx) for each j < octaves."""
    angles = [2.0**j * jnp.pi * x for j in range(octaves)]
    return jnp.concatenate([x, *map(jnp.sin, angles), *map(jnp.cos, angles)], axis=-1)


Covariates = Float[Array, " covariates"] | None


class _Shared(NamedTuple):
    """What the embedding of a query takes from the context."""

    covariates: Covariates
    own_frame: Frame | None  # the measure's mean and spread, if the network standardises by them


def _standardised(own_frame: Frame, x: Points) -> Points:
    """Standardise x, and clip it, because near a Dirac mass its squares would overflow."""
    y = own_frame(x)
    farthest = float(jnp.finfo(y.dtype).max) ** 0.4
    return y.clip(-farthest, farthest)


def check_causal(causal: bool, standardize: bool) -> None:
    """Refuse a causal network that would read the future."""
    if causal and standardize:
        raise ValueError(
            "standardize=True reads the whole measure, which causal=True forbids. Choose one."
        )


class Network(InContextMap):
    """A linear embedding, a chain of blocks, a norm and a linear output.

    A point is converted from the user's units, standardised if that was asked for, embedded, passed
    through the blocks, read out, and converted back. The other arguments are `Transformer`'s.

    Args:
        block: A function that builds one block, given the width of its MLP.
        space: How many leading coordinates share one scale, as distance is measured in them.
        standardized: How many leading coordinates `standardize` covers. The default is all.
        final_norm: Whether a layer norm comes before the output.
    """

    def __init__(
        self,
        block: Callable[[int], Block],
        *,
        in_dim: int,
        out_dim: int,
        width: int,
        depth: int,
        hidden: int | None,
        octaves: int,
        residual: bool,
        standardize: bool,
        covariates: int,
        dtype: DTypeLike | None,
        remat: bool,
        space: int = 0,
        standardized: int | None = None,
        final_norm: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(rngs)
        check_counts(in_dim=in_dim, out_dim=out_dim, width=width, depth=depth)
        if hidden is None:
            hidden = 2 * width
        check_counts(hidden=hidden)
        check_counts(least=0, octaves=octaves, covariates=covariates)
        if residual and in_dim != out_dim:
            raise ValueError(
                f"residual=True adds x to the output, so in_dim and out_dim must be equal, "
                f"got {in_dim} and {out_dim}."
            )
        self.in_dim = in_dim
        self.out_dim = out_dim
        self.width = width
        self.depth = depth
        self.hidden = hidden
        self.octaves = octaves
        self.residual = residual
        self.standardize = standardize
        self.covariates = covariates
        self.dtype = dtype_name(dtype)
        self.remat = remat

        if standardized is None:
            standardized = in_dim if standardize else 0
        self.units = Units(
            in_dim,
            out_dim,
            covariate_dim=covariates,
            space=space,
            standardized=standardized,
            residual=residual,
        )
        self.embedding = input_layer(in_dim * (1 + 2 * octaves) + covariates, width, rngs)
        self.blocks = Chain(*(block(hidden) for _ in range(depth)))
        if self.dtype is not None:
            compute_in(self.dtype, self.blocks)
        self.norm = layer_norm(width, rngs) if final_norm else None
        # A residual model starts as the identity.
        self.output = output_layer(width, out_dim, rngs, zero=residual)

    @jit_with_parts
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return f = Λ(μ, ·) and ν = f♯μ."""
        return self._condition(None, mu, key)

    def trajectory(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> list[Measure]:
        """Return the measure of the tokens after each block."""
        return self._trajectory(None, mu, key)

    def given(self, c: PyTree) -> InContextMap:
        """Return the in-context map Λ(μ, x; c). With covariates, c has shape (covariates,).

        Each mixer that defines `given` receives c too. Without covariates, c may be any pytree.
        """
        return Given(self, c)

    def takes_condition(self) -> bool:
        """Return whether the network has covariates, or a mixer that takes a condition."""
        return self.covariates > 0 or self._mixers_take_condition()

    def _mixers_take_condition(self) -> bool:
        return self.blocks.takes_condition()

    def before_training(self) -> None:
        """Keep `fit` from setting the units of a network that was trained in some other way."""
        assert self.output.bias is not None
        if np.asarray(self.output.bias[...]).any():  # it starts at zero
            self.units.freeze()

    def _condition(self, c: PyTree, mu: Measure, key: PRNGKeyArray | None) -> Conditioned:
        """Condition the network on μ, under the condition c if that is not `None`."""
        mu = as_context(mu, self, self.in_dim)
        shared, tokens = self._embed_context(c, mu)
        through_blocks, measures = self._run_blocks(c, tokens, key)
        f = query_function(Network._answer, mu.dim, self, shared, through_blocks)
        return f, mu.with_points(self._read(shared.own_frame, mu.points, measures[-1].points))

    def _trajectory(self, c: PyTree, mu: Measure, key: PRNGKeyArray | None) -> list[Measure]:
        _, tokens = self._embed_context(c, as_context(mu, self, self.in_dim))
        _, measures = self._run_blocks(c, tokens, key)
        return [nu.with_points(self._tokens_in(nu.points)) for nu in measures[1:]]

    def _embed_context(self, c: PyTree, mu: Measure) -> tuple[_Shared, Measure]:
        """Return what the queries share with the atoms, and the measure of the atoms' tokens."""
        mu, covariates = self.units.context(mu, c if self.covariates else None)
        own_frame = self._frame(mu)
        if own_frame is not None:
            mu = mu.with_points(_standardised(own_frame, mu.points))
        mu = as_context(mu)  # in these units, a dead atom may have become huge
        return _Shared(covariates, own_frame), mu.with_points(self._embed(covariates, mu.points))

    def _run_blocks(
        self, c: PyTree, tokens: Measure, key: PRNGKeyArray | None
    ) -> tuple[Function, list[Measure]]:
        """Return the blocks' function of a query's token, and the tokens before and after each."""
        blocks = self.blocks
        if c is not None and self._mixers_take_condition():
            blocks = blocks.given(c)
        if self.remat:
            steps = [functools.partial(rematerialised, block) for block in blocks.layers]
        else:
            steps = [functools.partial(block.condition_after, None) for block in blocks.layers]
        return compose(steps, tokens, key)

    def _answer(self, shared: _Shared, blocks: Function, x: Points, times: Times) -> Points:
        """Answer queries: embed them, pass them through the conditioned blocks, and read them."""
        seen = self.units.points(x)
        if shared.own_frame is not None:
            seen = _standardised(shared.own_frame, seen)
        return self._read(shared.own_frame, x, blocks(self._embed(shared.covariates, seen), times))

    def _frame(self, mu: Measure) -> Frame | None:
        """Return the measure's own mean and spread, if the network standardises by them."""
        return frame(mu) if self.standardize else None

    def _embed(self, c: Covariates, x: Points) -> Points:
        """Return the tokens of points that are already in the network's own units."""
        features = fourier_features(self.units.tempered(x), self.octaves)
        if c is not None:
            c = self.units.tempered(c)
            features = jnp.hstack([features, jnp.broadcast_to(c, (len(x), len(c)))])
        elif self.covariates:
            raise ValueError(
                f"This {type(self).__name__} has covariates={self.covariates}, and got no "
                f"condition. Call model.given(c) with c of shape ({self.covariates},). In a task "
                "or a data set, give each example its c as given=."
            )
        return affine(self.embedding, features)

    def _tokens_in(self, points: Points) -> Points:
        """Return the tokens in a block's output, without any places that are carried along."""
        return points

    def _read(self, own_frame: Frame | None, x: Points, tokens: Points) -> Points:
        """Turn the last block's tokens into the outputs at the points x, in the user's units."""
        y = affine(self.output, self._tokens_in(tokens), self.norm)
        y = self.units.outputs.inverse(y)
        if not self.residual:
            return y
        if own_frame is not None:
            y = own_frame.scale * y
        return x + y


@final
class Given(InContextMap):
    """What `network.given(c)` returns: the map Λ(μ, x; c). Training leaves c as it is."""

    def __init__(self, network: Network, c: PyTree) -> None:
        if not network.takes_condition():
            raise unwanted(network, c)
        if network.covariates:
            c = _checked_covariates(c, network.covariates)
        else:  # Python's own numbers would be saved in 64 bits, which JAX cannot load
            c = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, int | float) else x, c)
        self.network = network
        self.c = nnx.data(c)  # marked, as flax would take a tracer for a setting

    @jit_with_parts
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        return self.network._condition(self.c, mu, key)

    def trajectory(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> list[Measure]:
        return self.network._trajectory(self.c, mu, key)

    def given(self, c: PyTree) -> InContextMap:
        raise ValueError(
            f"This {type(self.network).__name__} has its condition already, and was given "
            f"{describe(c)} too. Use the model from before its given(c)."
        )

    def takes_condition(self) -> bool:
        return False


def _checked_covariates(c: ArrayLike, count: int) -> Float[Array, " count"]:
    """Return the condition as a finite vector of this length, or refuse it."""
    needs = f"With covariates={count}, the condition must have shape ({count},)"
    if isinstance(c, Measure | Mapping) or c is None:
        raise ValueError(
            f"{needs}, got {describe(c)}. Make a vector of it, or write a model with its own "
            "given(c), which may take any pytree."
        )
    vector = jnp.atleast_1d(float_array(c, "The condition"))
    if vector.shape != (count,):
        raise ValueError(
            f"{needs}, got {jnp.shape(float_array(c, 'c'))}. Pass a class as "
            f"jax.nn.one_hot(label, {count}), and map over several conditions with jax.vmap."
        )
    check_finite(**{"The condition": vector})
    return vector
