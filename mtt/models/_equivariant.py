"""The transformer that turns and reflects with its input, in any dimension."""

from typing import ClassVar, NamedTuple, final

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mtt._jax import highest_precision
from mtt._util import check_counts, check_rngs, initial
from mtt.kernels import Kernel, check_kernel
from mtt.maps import (
    Conditioned,
    FitDefaults,
    Points,
    Times,
    Units,
    affine,
    as_context,
    query_function,
    soft_norm,
)
from mtt.measure import Geometry, Measure, QueryColumns
from mtt.mixers import live_centre
from mtt.models._equivariant_block import Atoms, EquivariantBlock, Tokens, mixed
from mtt.models._given import Conditional, Covariates, with_covariates
from mtt.models._layers import input_layer, output_layer


class _Context(NamedTuple):
    """All that a query needs to know of the measure."""

    origin: Float[Array, "1 d"]
    covariates: Covariates
    blocks: list[Atoms]


@final
class EquivariantTransformer(Conditional):
    """A transformer that respects rotations, reflections and shifts, in any dimension.

    A point is a place of any dimension d, followed by its features. A row of the output holds the
    vectors, of d numbers each, and then the scalars. If all places undergo x ↦ Rx + b, for an
    orthogonal matrix R, then each vector v becomes Rv, and the scalars stay as they are.

    Use it where space has no preferred origin or direction, as for the forces between particles.
    With the default of one vector, it is a field for `mtt.Flow`. No parameter depends on d, so a
    model that was trained in the plane also runs in space.

    Its heads are like those of `mtt.mixers.Geometric`. Their logits depend on scalars and on
    distances, so each head's mean offset is a vector. Inner products of vectors give new scalars,
    and scalars gate the sums of vectors.

    Args:
        features: The number of scalars that follow each place, such as a mass or a charge.
        scalars: The number of scalars in the output.
        vectors: The number of vectors in the output.
        width: The number of scalars that each point carries between the blocks.
        depth: The number of blocks.
        heads: The number of heads in each block. Their bandwidths start from wide to narrow.
        anisotropic: Whether each point also carries a mean and a covariance matrix, by which its
            heads measure distance. They can then follow a thin or tilted neighbourhood. Each head
            takes about d² more coordinates.
        covariates: The length of a vector c of further scalars, which all points share. If it is
            not 0, call the network as `model.given(c)(mu, x)`.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    References:
        Satorras, Hoogeboom and Welling, E(n) Equivariant Graph Neural Networks, 2021.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> model = mtt.EquivariantTransformer(scalars=1, width=16, depth=1, rngs=nnx.Rngs(0))
    >>> [model.push(mtt.Measure(np.eye(d))).dim for d in (2, 5)]
    [3, 6]
    """

    fit_defaults: ClassVar[FitDefaults] = FitDefaults("soap", root_loss=True)
    symmetry: ClassVar[str] = "euclidean"

    def __init__(
        self,
        features: int = 0,
        scalars: int = 0,
        vectors: int = 1,
        *,
        width: int = 64,
        depth: int = 3,
        heads: int = 4,
        anisotropic: bool = False,
        covariates: int = 0,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(rngs)
        check_kernel(kernel)
        check_counts(width=width, depth=depth, heads=heads)
        check_counts(0, features=features, scalars=scalars, vectors=vectors, covariates=covariates)
        if not scalars + vectors:
            raise ValueError("With scalars=0 and vectors=0, there is no output. Raise either.")
        self.features = features
        self.scalars = scalars
        self.vectors = vectors
        self.width = width
        self.depth = depth
        self.heads = heads
        self.anisotropic = anisotropic
        self.covariates = covariates

        channels = max(2 * heads, vectors)
        self.units = Units(
            1 + features, vectors + scalars, covariate_dim=covariates, vectors=vectors
        )
        self.embedding = input_layer(1 + features + covariates, width, rngs)
        self.blocks = nnx.List(
            EquivariantBlock(width, channels, heads, anisotropic, kernel, rngs)
            for _ in range(depth)
        )
        self.gates = initial.linear(width, channels, rngs, gain=0.5)
        self.vector_output = initial.linear(channels, vectors, rngs, gain=0.1, bias=None)
        self.scalar_output = output_layer(width, scalars, rngs)

    def input_geometry(self) -> Geometry:
        """Return the geometry in which all but the last `features` coordinates are the place."""
        return Geometry(-self.features or None)

    def before_training(self) -> None:
        """Keep `fit` from setting the units of a network that was trained in some other way."""
        assert self.gates.bias is not None
        assert self.scalar_output.bias is not None
        if any(np.asarray(bias[...]).any() for bias in (self.gates.bias, self.scalar_output.bias)):
            self.units.freeze()  # they start at zero

    @highest_precision  # or an accelerator's rounding would break the symmetry
    def _condition(self, c: PyTree, mu: Measure, key: PRNGKeyArray | None) -> Conditioned:
        context, tokens = self._run_blocks(c, mu)
        columns = QueryColumns(mu.dim, mu.dim - self.features)
        f = query_function(EquivariantTransformer._answer, columns, self, context)
        return f, mu.with_points(self._read(tokens[-1]))

    @highest_precision
    def _trajectory(self, c: PyTree, mu: Measure, key: PRNGKeyArray | None) -> list[Measure]:
        _, tokens = self._run_blocks(c, mu)
        return [mu.with_points(step.scalars) for step in tokens]

    def _run_blocks(self, c: Covariates, mu: Measure) -> tuple[_Context, list[Tokens]]:
        """Pass the atoms through the blocks. Return the context, and the tokens after each."""
        mu = as_context(mu)
        if mu.dim <= self.features:
            raise ValueError(
                f"With features={self.features}, a point is a place followed by that many numbers, "
                f"so its dimension must be larger, got {mu}."
            )
        origin = live_centre(self.input_geometry().places_of(mu), causal=False)
        mu, c = self.units.context(mu.with_points(self._measured_from(origin, mu.points)), c)
        mu = as_context(mu)  # in these units, a dead atom may have become huge
        tokens = [self._embed(c, mu.points)]
        atoms = []
        for block in self.blocks:
            atoms.append(block.summarize(tokens[-1], mu.weights))
            tokens.append(block.answer(atoms[-1], tokens[-1]))
        return _Context(origin, c, atoms), tokens[1:]

    @highest_precision
    def _answer(self, context: _Context, x: Points, times: Times) -> Points:
        x = self.units.points(self._measured_from(context.origin, x))
        tokens = self._embed(context.covariates, x)
        for block, atoms in zip(self.blocks, context.blocks, strict=True):
            tokens = block.answer(atoms, tokens)
        return self._read(tokens)

    def _measured_from(self, origin: Float[Array, "1 d"], x: Points) -> Points:
        return x - jnp.pad(origin, [(0, 0), (0, self.features)])

    def _embed(self, c: Covariates, x: Points) -> Tokens:
        """Make scalars of the features. No vector is known yet, and no direction is preferred."""
        x = x.astype(jnp.result_type(x, self.embedding.kernel[...]))
        places, features = self.input_geometry().split(x)
        m, d = places.shape
        inputs = jnp.hstack([jnp.ones_like(x[:, :1]), self.units.tempered(features)])
        scalars = affine(self.embedding, with_covariates(self, inputs, c))
        vectors = jnp.zeros_like(places[:, None]).repeat(self.gates.out_features, axis=1)
        identity = jnp.broadcast_to(jnp.eye(d, dtype=x.dtype), (m, d, d))
        return Tokens(places, scalars, vectors, identity if self.anisotropic else None)

    def _read(self, tokens: Tokens) -> Points:
        """Return the output's vectors and then its scalars, in the user's units."""
        h = soft_norm(tokens.scalars)
        vectors = mixed(self.vector_output, (1 + self.gates(h))[..., None] * tokens.vectors)
        m, count, d = vectors.shape
        y = jnp.hstack([vectors.reshape(m, count * d), self.scalar_output(h)])
        return self.units.outputs.inverse(y)
