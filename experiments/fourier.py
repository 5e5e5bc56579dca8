"""A Fourier neural operator on a square grid, after Li et al. (ICLR 2021), as a baseline."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

import mtt

Image = Float[Array, "side side channels"]


class FourierLayer(nnx.Module):
    """A convolution that acts on the lowest Fourier modes, plus a linear map at each node."""

    def __init__(self, width: int, modes: int, rngs: nnx.Rngs) -> None:
        shape = 2, 2 * modes, modes, width, width  # the real parts, and the imaginary ones
        self.spectrum = nnx.Param(jax.random.normal(rngs.params(), shape) / width)
        self.local = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, h: Image) -> Image:
        """Return the layer's output, before its activation."""
        real, imaginary = self.spectrum[...]
        modes = real.shape[1]
        waves = 2 * jnp.pi * jnp.arange(len(h))[:, None] / len(h)
        # For so few modes, products with their matrices are quicker than a whole transform.
        rows = jnp.exp(-1j * waves * jnp.arange(-modes, modes)) / len(h)
        columns = jnp.exp(-1j * waves * jnp.arange(modes)) / len(h)
        low = jnp.einsum("ik,jl,ijc->klc", rows, columns, h)
        low = jnp.einsum("klc,klcd->kld", low, real + 1j * imaginary)
        twice = jnp.where(jnp.arange(modes) > 0, 2, 1)  # for the modes that are left implied
        smooth = jnp.einsum("ik,jl,kld->ijd", rows.conj(), twice * columns.conj(), low).real
        return len(h) ** 2 * smooth + self.local(h)


class FourierOperator(mtt.Model):
    """Maps the graph of a function on a square grid, in C order, to values at its nodes."""

    def __init__(self, width: int, depth: int, modes: int, rngs: nnx.Rngs) -> None:
        self.lift = nnx.Linear(3, width, rngs=rngs)
        self.layers = nnx.List(FourierLayer(width, modes, rngs) for _ in range(depth))
        self.project = mtt.MLP(width, 1, 2 * width, rngs=rngs)

    def predict_at(self, mu: mtt.Measure, queries: None, *, key: None = None) -> Array:
        """Predict at the atoms. The grid is padded by a quarter, as the domain is not periodic."""
        side = math.isqrt(mu.size)
        h = self.lift(2 * mu.points - 1).reshape(side, side, -1)
        h = jnp.pad(h, [(0, side // 4), (0, side // 4), (0, 0)])
        for layer in self.layers:
            h = jax.nn.gelu(layer(h))
        return self.project.push(mu.with_points(h[:side, :side].reshape(mu.size, -1))).points
