"""The transformer block, from which the plain, the geometric and the sequence models are built."""

import functools
from typing import Any, final

import jax
from flax import nnx
from jaxtyping import PRNGKeyArray, PyTree

from mtt._util import describe
from mtt.maps import (
    Conditioned,
    InContextMap,
    RowFunction,
    as_context,
    compose,
    given_if_taken,
    jit_with_parts,
    require_map,
    unwanted,
)
from mtt.measure import Measure
from mtt.models._residual import Residual


@final
class Block(InContextMap):
    """A transformer block: a mixer and then an MLP, each with a norm and a skip connection.

        x ← x + mixer(norm(x))
        x ← x + mlp(norm(x))

    All of mtt's networks are chains of this block, and differ only in the parts that they give it.
    Build one yourself to combine parts in a way that no network offers. Blocks compose, train and
    save like any other in-context map.

    Args:
        mixer: The map that reads the context, such as `mtt.Attention`. The block adds x, so build
            the mixer with `skip=False`. With `None`, the block is its MLP alone.
        mlp: The map that follows, such as `mtt.MLP`. Like the mixer, it must keep the dimension.
        norm: A flax module that acts on each row, such as `nnx.LayerNorm`. Each sublayer gets its
            own copy, as `mixer_norm`, `cross_norm` and `mlp_norm`.
        cross: A second mixer, which acts between the first and the MLP. In a decoder, this is the
            cross-attention.
        residual: The rule that adds each sublayer to the tokens. `mtt.Residual` can put the norm
            last, and apply dropout.

    References:
        Vaswani et al., Attention Is All You Need, 2017.
        Xiong et al., On Layer Normalization in the Transformer Architecture, 2020.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> rngs = nnx.Rngs(0)
    >>> block = mtt.Block(
    ...     mixer=mtt.Attention(8, heads=2, skip=False, rngs=rngs),
    ...     mlp=mtt.MLP(8, 8, hidden=16, rngs=rngs),
    ...     norm=nnx.RMSNorm(8, rngs=rngs),
    ... )
    >>> block.push(mtt.Measure(np.eye(8))).points.shape
    (8, 8)
    """

    # The parts may be of any class, so a type checker should not limit what is read from them.
    mixer: Any
    mixer_norm: Any
    cross: Any
    cross_norm: Any
    mlp: Any
    mlp_norm: Any

    def __init__(
        self,
        mixer: InContextMap | None,
        mlp: InContextMap,
        norm: nnx.Module | None,
        *,
        cross: InContextMap | None = None,
        residual: Residual | None = None,
    ) -> None:
        require_map(mlp, "mlp")
        for name, layer in (("mixer", mixer), ("cross", cross)):
            if layer is not None:
                require_map(layer, name)
        if not isinstance(norm, nnx.Module | None) or isinstance(norm, InContextMap):
            raise ValueError(
                f"norm must be a flax module that acts on rows, such as nnx.LayerNorm, or None, "
                f"got {describe(norm)}."
            )
        if not isinstance(residual, Residual | None):
            raise ValueError(f"residual must be an mtt.Residual, got {describe(residual)}.")
        self.mixer = nnx.data(mixer)
        self.mixer_norm = nnx.data(None if mixer is None else _copy(norm))
        self.cross = nnx.data(cross)
        self.cross_norm = nnx.data(None if cross is None else _copy(norm))
        self.mlp = mlp
        self.mlp_norm = nnx.data(norm)
        self.residual = Residual() if residual is None else residual

    @property
    def norm(self) -> nnx.Module | None:
        """The norm that the block was built with, which is that of its MLP."""
        return self.mlp_norm

    @jit_with_parts
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return f = Γ(μ, ·) and ν = f♯μ. A key turns dropout on."""
        return self.condition_after(None, as_context(mu), key)

    @jit_with_parts
    def condition_after(
        self, norm: RowFunction, mu: Measure, key: PRNGKeyArray | None = None
    ) -> Conditioned:
        """Condition each sublayer in turn. See `InContextMap.condition_after`."""
        if norm is not None:  # this block is itself a sublayer, and has nothing to fuse
            return super().condition_after(norm, mu, key)
        sublayers = [
            (self.mixer, self.mixer_norm),
            (self.cross, self.cross_norm),
            (self.mlp, self.mlp_norm),
        ]
        steps = [
            functools.partial(self.residual.around, layer, own_norm)
            for layer, own_norm in sublayers
            if layer is not None
        ]
        f, measures = compose(steps, mu, key)
        return f, measures[-1]

    def with_mixers(self, mixer: InContextMap | None, cross: InContextMap | None) -> "Block":
        """Return a block with these mixers, which shares this one's norms and MLP."""
        block = Block(mixer, self.mlp, None, cross=cross, residual=self.residual)
        block.mixer_norm = self.mixer_norm
        block.cross_norm = self.cross_norm
        block.mlp_norm = self.mlp_norm
        return block

    def given(self, c: PyTree) -> "Block":
        """Return the block in which each mixer that takes a condition has been given c."""
        if not self.takes_condition():
            raise unwanted(self, c)
        mixer = None if self.mixer is None else given_if_taken(self.mixer, c)
        cross = None if self.cross is None else given_if_taken(self.cross, c)
        return self.with_mixers(mixer, cross)

    def takes_condition(self) -> bool:
        """Return whether one of the block's mixers takes a condition."""
        return any(part is not None and part.takes_condition() for part in (self.mixer, self.cross))


def _copy(norm: nnx.Module | None) -> nnx.Module | None:
    """Return a norm with arrays of its own, because a training step may donate each only once."""
    return jax.device_put(norm, may_alias=False)
