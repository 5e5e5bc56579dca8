"""Arithmetic, written as the matrices of an MLP.

With the squared ReLU σ, both z² = σ(z) + σ(−z) and ab = ((a + b)² − (a − b)²)/4 are exact.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mtt.maps import MLP

# Affine functions of the latest layer's units. The last entry is the constant.
Forms = Float[np.ndarray, "*shape units+1"]


def squared_relu(z: Array) -> Array:
    """σ(z) = max(z, 0)²."""
    return jnp.square(jax.nn.relu(z))


class Circuit:
    """An MLP in the making. Affine steps are NumPy arithmetic on forms, and cost no layer."""

    def __init__(self, in_dim: int) -> None:
        self.inputs: Forms = np.eye(in_dim, in_dim + 1)
        self.one: Forms = np.eye(in_dim + 1)[-1]
        self._matrices: list[np.ndarray] = []

    def layer(self, *operations: Forms | tuple[Forms, Forms]) -> list[Forms]:
        """Add a hidden layer that squares each lone operand and multiplies each pair.

        Only the results survive it. To keep a value z, ask for (z, circuit.one).
        """
        roots = [
            np.stack([x[0] + x[1], x[0] - x[1]]) / 2 if isinstance(x, tuple) else x
            for x in operations
        ]
        rows = np.concatenate([root.reshape(-1, len(self.one)) for root in roots])
        self._matrices.append(np.concatenate([rows, -rows]))
        n = len(rows)
        self.one = np.eye(1, 2 * n + 1, 2 * n)[0]
        squares = np.eye(n, 2 * n + 1) + np.eye(n, 2 * n + 1, n)
        results = []
        for operation, root in zip(operations, roots, strict=True):
            square, squares = np.split(squares, [root[..., 0].size])
            square = square.reshape(*root.shape[:-1], 2 * n + 1)
            results.append(square[0] - square[1] if isinstance(operation, tuple) else square)
        return results

    def mlp(self, *outputs: Forms) -> MLP:
        """The MLP that returns these rows of forms."""
        return perceptron([*self._matrices, np.concatenate(outputs)], squared_relu)


def perceptron(matrices: Sequence[np.ndarray], activation: Callable[[Array], Array]) -> MLP:
    """The MLP with these layers. Each is (outputs, inputs + 1), with its bias last."""
    sizes = matrices[0].shape[1] - 1, *(len(matrix) for matrix in matrices)
    mlp = nnx.merge(*_skeleton(sizes, activation), copy=True)
    for linear, matrix in zip(mlp.layers, matrices, strict=True):
        linear.kernel = nnx.Param(jnp.asarray(matrix[:, :-1].T, float))
        linear.bias = nnx.Param(jnp.asarray(matrix[:, -1], float))
    return mlp


@functools.lru_cache(8)
def _skeleton(sizes: tuple[int, ...], activation: Callable[[Array], Array]) -> Any:
    def build() -> MLP:
        return MLP(sizes[0], sizes[-1], sizes[1:-1], activation=activation, rngs=nnx.Rngs(0))

    return nnx.split(nnx.eval_shape(build))
