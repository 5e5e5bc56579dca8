"""The base class of all networks, which puts an embedding before blocks and an output after."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mtt._util import check_counts, check_rngs
from mtt.kernels import is_recording
from mtt.maps import (
    Chain,
    Conditioned,
    Function,
    Points,
    Times,
    Units,
    affine,
    as_context,
    compose,
    query_function,
)
from mtt.measure import Frame, Geometry, Measure, QueryColumns, frame
from mtt.models._block import Block
from mtt.models._given import Conditional, Covariates, with_covariates
from mtt.models._large import compute_in, dtype_name, rematerialised
from mtt.models._layers import input_layer, layer_norm, output_layer


def fourier_features(x: Points, octaves: int) -> Float[Array, "m features"]:
    """Return x, followed by sin(2ʲπx) and cos(2ʲπx) for each j < octaves."""
    angles = [2.0**j * jnp.pi * x for j in range(octaves)]
    return jnp.concatenate([x, *map(jnp.sin, angles), *map(jnp.cos, angles)], axis=-1)


Origin = Float[Array, "1 space"] | None  # the point that places are measured from, if it is not 0


class _Shared(NamedTuple):
    """What the embedding of a query takes from the context."""

    covariates: Covariates
    origin: Origin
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


class Network(Conditional):
    """A linear embedding, a chain of blocks, a norm and a linear output.

    A point is converted from the user's units, standardised if that was asked for, embedded, passed
    through the blocks, read out, and converted back. The other arguments are `Transformer`'s.

    Args:
        block: A function that builds one block, given the width of its MLP.
        space: How many leading coordinates share one scale, as distance is measured in them.
        standardized: How many leading coordinates `standardize` covers. The default is all.
        embedded: How many columns `_columns_to_embed` returns, if not `in_dim`.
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
        embedded: int | None = None,
        final_norm: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(rngs)
        check_counts(in_dim=in_dim, out_dim=out_dim, width=width, depth=depth)
        if hidden is None:
            hidden = 2 * width
        check_counts(hidden=hidden)
        check_counts(least=0, octaves=octaves, covariates=covariates)
        if residual and out_dim not in (in_dim, space):
            places = f" For the moved places alone, pass out_dim={space}." * (0 < space < in_dim)
            raise ValueError(
                f"residual=True adds x to the output, so in_dim and out_dim must be equal, "
                f"got {in_dim} and {out_dim}.{places}"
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
        embedded = in_dim if embedded is None else embedded
        self.embedding = input_layer(embedded * (1 + 2 * octaves) + covariates, width, rngs)
        self.blocks = Chain(*(block(hidden) for _ in range(depth)))
        if self.dtype is not None:
            compute_in(self.dtype, self.blocks)
        self.norm = layer_norm(width, rngs) if final_norm else None
        # A residual model starts as the identity.
        self.output = output_layer(width, out_dim, rngs, zero=residual)

    def takes_condition(self) -> bool:
        """Return whether the network has covariates, or a mixer that takes a condition."""
        return self.covariates > 0 or self._mixers_take_condition()

    def output_geometry(self) -> Geometry:
        """Return that of the input if the network moves it, and otherwise a flat one."""
        return self.input_geometry() if self.residual else Geometry()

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
        space = self.input_geometry().place_dim(mu.dim)
        columns = QueryColumns(mu.dim, space, self.takes_query_features())
        f = query_function(Network._answer, columns, self, shared, through_blocks)
        if not columns.query_features:  # an atom then has another token than a query at its place
            return f, mu.with_points(f(mu.points[:, :space], mu.times))
        return f, mu.with_points(self._read(shared.own_frame, mu.points, measures[-1].points))

    def _trajectory(self, c: PyTree, mu: Measure, key: PRNGKeyArray | None) -> list[Measure]:
        _, tokens = self._embed_context(c, as_context(mu, self, self.in_dim))
        _, measures = self._run_blocks(c, tokens, key)
        return [nu.with_points(self._tokens_in(nu.points)) for nu in measures[1:]]

    def _embed_context(self, c: PyTree, mu: Measure) -> tuple[_Shared, Measure]:
        """Return what the queries share with the atoms, and the measure of the atoms' tokens."""
        origin = self._origin(mu)
        mu = mu.with_points(self._measured_from(origin, mu.points))
        mu, covariates = self.units.context(mu, c if self.covariates else None)
        own_frame = self._frame(mu)
        if own_frame is not None:
            mu = mu.with_points(_standardised(own_frame, mu.points))
        mu = as_context(mu)  # in these units, a dead atom may have become huge
        tokens = self._embed(covariates, mu.points)
        return _Shared(covariates, origin, own_frame), mu.with_points(tokens)

    def _run_blocks(
        self, c: PyTree, tokens: Measure, key: PRNGKeyArray | None
    ) -> tuple[Function, list[Measure]]:
        """Return the blocks' function of a query's token, and the tokens before and after each."""
        blocks = self.blocks
        if c is not None and self._mixers_take_condition():
            blocks = blocks.given(c)
        if self.remat and not is_recording():
            steps = [functools.partial(rematerialised, block) for block in blocks.layers]
        else:
            steps = [functools.partial(block.condition_after, None) for block in blocks.layers]
        return compose(steps, tokens, key)

    def _answer(self, shared: _Shared, blocks: Function, x: Points, times: Times) -> Points:
        """Answer queries: embed them, pass them through the conditioned blocks, and read them."""
        width = x.shape[1]
        seen = jnp.pad(x, [(0, 0), (0, self.in_dim - width)])  # if it is a place alone
        seen = self.units.points(self._measured_from(shared.origin, seen))
        if shared.own_frame is not None:
            seen = _standardised(shared.own_frame, seen)
        tokens = self._embed(shared.covariates, seen[:, :width])
        return self._read(shared.own_frame, x, blocks(tokens, times))

    def _origin(self, mu: Measure) -> Origin:
        """Return the point to measure places from."""
        return None

    def _measured_from(self, origin: Origin, x: Points) -> Points:
        """Return the points with their places measured from that origin."""
        return x

    def _columns_to_embed(self, x: Points) -> Points:
        """Return what the first layer sees of points that are in the network's own units."""
        return x

    def _frame(self, mu: Measure) -> Frame | None:
        """Return the measure's own mean and spread, if the network standardises by them."""
        return frame(mu) if self.standardize else None

    def _embed(self, c: Covariates, x: Points) -> Points:
        """Return the tokens of points that are already in the network's own units."""
        features = fourier_features(self.units.tempered(self._columns_to_embed(x)), self.octaves)
        return affine(self.embedding, with_covariates(self, features, c))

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
            y *= jnp.broadcast_to(own_frame.scale, self.in_dim)[: self.out_dim]
        geometry = self.output_geometry()
        places, features = geometry.split(x[:, : self.out_dim])
        step, _ = geometry.split(y)
        return jnp.hstack([geometry.projected(places + step), features])
