"""Sends a shape to a unit vector: the root of its covariance, corrected by a transformer."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mtt.maps import MLP, Model, Pointwise
from mtt.measure import Measure, stack
from mtt.models import GeometricTransformer, Readout

_FEATURES = 128  # that are integrated over a shape
_MOST_SPATIAL = 8  # dimensions; in more, all atoms are about equally far apart
_MOST_AXES = 32  # of a covariance


class Inputs(NamedTuple):
    """What the encoder reads of some shapes."""

    shapes: Measure
    roots: Float[Array, "*batch size"]


class Roots(NamedTuple):
    """Σ^½, in the best few coordinates. Between Gaussians, its distances are near W₂."""

    axes: Float[np.ndarray, "d k"]
    basis: Float[np.ndarray, "k*k size"]

    @classmethod
    def of(cls, shapes: list[Measure], size: int) -> "Roots":
        """With the coordinates that suit these shapes."""
        axes = principal_axes(np.concatenate(list(map(_factor, shapes))), _MOST_AXES)
        basis = principal_axes(np.array([_root(shape, axes) for shape in shapes]), size)
        return cls(axes, np.pad(basis, [(0, 0), (0, size - basis.shape[1])]))

    def inputs(self, shapes: list[Measure], atoms: int) -> Inputs:
        """As one batch, of so many atoms."""
        roots = np.array([_root(shape, self.axes) for shape in shapes]) @ self.basis
        return Inputs(stack(shapes, size=atoms), jnp.asarray(roots))


def principal_axes(rows: Float[np.ndarray, "n d"], most: int) -> Float[np.ndarray, "d k"]:
    """Of the second moments, the longest first."""
    _, axes = np.linalg.eigh(rows.T @ rows)
    return axes[:, ::-1][:, :most]


def _factor(shape: Measure) -> Float[np.ndarray, "n d"]:
    """A, with AᵀA = Σ."""
    return np.sqrt(np.asarray(shape.weights, float))[:, None] * np.asarray(shape.points, float)


def _root(shape: Measure, axes: Float[np.ndarray, "d k"]) -> Float[np.ndarray, " k*k"]:
    _, lengths, directions = np.linalg.svd(_factor(shape) @ axes, full_matrices=False)
    return (directions.T * lengths @ directions).ravel()


class Encoder(Model):
    """In many dimensions, a network alone would learn its training clouds by heart."""

    def __init__(self, dim: int, size: int, width: int, depth: int, heads: int, seed: int) -> None:
        rngs = nnx.Rngs(seed)
        space = dim if dim <= _MOST_SPATIAL else 0
        body = GeometricTransformer(
            dim, _FEATURES, width=width, depth=depth, heads=heads, space=space, rngs=rngs
        )
        body.units.freeze()  # the shapes are standardised already
        # Without the activation, the integrals would span only `width` dimensions.
        then = MLP(_FEATURES, size, 2 * _FEATURES, rngs=rngs)
        self.correction = Readout(Pointwise(jax.nn.gelu) @ body, then)
        self.gains = nnx.Param(jnp.ones(size))

    def __call__(self, inputs: Inputs) -> Float[Array, "batch size"]:
        """The unit vector of each shape."""
        shapes = inputs.shapes
        spanning = shapes.with_points(shapes.points * math.sqrt(shapes.dim / 3))  # about [−1, 1]ᵈ
        v = self.gains[...] * inputs.roots + 0.1 * jax.vmap(self.correction)(spanning)
        return v * jax.lax.rsqrt((v**2).sum(-1, keepdims=True) + 1e-12)
