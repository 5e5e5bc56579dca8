"""Writes arithmetic as the matrices of an MLP.

With the squared ReLU σ, both z² = σ(z) + σ(−z) and ab = ((a + b)² − (a − b)²)/4 are exact. Each
quantity is held as a *form*: the coefficients of an affine function of the latest layer's units.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mtt.maps import MLP

# Affine functions of the latest layer's units. The last entry is the constant.
Forms = Float[np.ndarray, "*shape units+1"]
Operation = Forms | tuple[Forms, Forms]  # z for z², and (a, b) for ab
Layer = Float[np.ndarray, "outputs inputs+1"]  # with its bias last
Activation = Callable[[Array], Array]


def squared_relu(z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return σ(z) = max(z, 0)²."""
    return jnp.square(jax.nn.relu(z))


class Circuit:
    """An MLP under construction. Sums of forms are NumPy arithmetic, and need no layer."""

    def __init__(self, in_dim: int) -> None:
        self.inputs: Forms = np.eye(in_dim, in_dim + 1)
        self.one: Forms = np.eye(in_dim + 1)[-1]
        self._matrices: list[Layer] = []

    def keep(self, z: Forms) -> Operation:
        """Return the operation z · 1, which carries z through a layer."""
        return z, self.one

    def layer(self, *operations: Operation) -> list[Forms]:
        """Add a hidden layer that squares each lone operand and multiplies each pair.

        Only the results survive it, so `keep` whatever else is needed later.
        """
        roots = [_to_square(operation) for operation in operations]
        rows = np.concatenate([root.reshape(-1, len(self.one)) for root in roots])
        self._matrices.append(np.concatenate([rows, -rows]))

        n = len(rows)
        width = 2 * n + 1
        self.one = np.eye(1, width, 2 * n)[0]
        squares = np.eye(n, width) + np.eye(n, width, n)  # z² = σ(z) + σ(−z)

        results = []
        for operation, root in zip(operations, roots, strict=True):
            square, squares = np.split(squares, [root[..., 0].size])
            square = square.reshape(*root.shape[:-1], width)
            if isinstance(operation, tuple):
                results.append(square[0] - square[1])
            else:
                results.append(square)
        return results

    def mlp(self, *outputs: Forms) -> MLP:
        """Finish the MLP, with these rows of forms as its outputs."""
        return perceptron([*self._matrices, np.concatenate(outputs)], squared_relu)


def _to_square(operation: Operation) -> Forms:
    """Return z itself, or for a product, the two halves in ab = ((a + b)/2)² − ((a − b)/2)²."""
    if not isinstance(operation, tuple):
        return operation
    a, b = operation
    return np.stack([a + b, a - b]) / 2


def perceptron(matrices: Sequence[Layer], activation: Activation) -> MLP:
    """Build the MLP that has these matrices."""
    in_dim = matrices[0].shape[1] - 1
    sizes = (in_dim, *(len(matrix) for matrix in matrices))
    graph, state = _skeleton(sizes, activation)
    mlp = nnx.merge(graph, state, copy=True)
    for linear, matrix in zip(mlp.layers, matrices, strict=True):
        linear.kernel = nnx.Param(jnp.asarray(matrix[:, :-1].T, float))
        linear.bias = nnx.Param(jnp.asarray(matrix[:, -1], float))
    return mlp


@functools.lru_cache(8)
def _skeleton(
    sizes: tuple[int, ...], activation: Activation
) -> tuple[nnx.GraphDef[MLP], nnx.State]:
    """Build an MLP with no values in it. Tracing is slow, and a model's blocks are all alike."""

    def build() -> MLP:
        return MLP(sizes[0], sizes[-1], sizes[1:-1], activation=activation, rngs=nnx.Rngs(0))

    return nnx.split(nnx.eval_shape(build))
