"""What the two compilers share: the registers of a token, and the model that they return."""

from collections.abc import Sequence
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mtt.maps import MLP, Attention, Chain, InContextMap
from mtt.maps._base import Conditioned, Function, Points, Times, query_function
from mtt.maps._display import count
from mtt.measure import Measure


class Registers(NamedTuple):
    """The rows for a token's four registers, of sizes d, d′, d′ and d′."""

    x: np.ndarray
    u: np.ndarray
    p: np.ndarray
    s: np.ndarray

    @staticmethod
    def of(rows: np.ndarray, d_out: int) -> "Registers":
        """Cut up a row for each of the token's coordinates."""
        return Registers(*np.split(rows, [-3 * d_out, -2 * d_out, -d_out]))


def scalar_heads(
    read: Float[np.ndarray, "H d_tok"], write: Float[np.ndarray, "H d_tok"], c: Any
) -> Attention:
    """Head h attends to the coordinate read[h], with sharpness c[h], and adds along write[h]."""
    Q, K, W = np.reshape(c, (-1, 1, 1)) * read[:, None], read[:, None], write[..., None]
    return Attention.from_weights(Q, K, K, W)


@final
class Compiled(Chain):
    """A chain of `Attention` layers and `MLP`s that a compiler wrote.

    Attributes:
        grid_error: What `compile_integral` measured, and `None` from `compile_expression`. It
            describes the parameters as they were compiled, and training does not update it.
    """

    def __init__(self, layers: Sequence[InContextMap], grid_error: float | None = None) -> None:
        super().__init__(*layers)
        self.grid_error = grid_error

    def __repr__(self) -> str:
        depth = sum(isinstance(layer, Attention) for layer in self.layers)
        error = "" if self.grid_error is None else f", grid_error={self.grid_error:.2g}"
        return f"Compiled({depth} attention layers{error})  # {count(self):,} parameters"

    __str__ = __repr__

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Scan over the blocks, so that XLA compiles one of them and not hundreds."""
        layers = self.layers
        start = next((i for i, layer in enumerate(layers) if isinstance(layer, Attention)), -1)
        blocks = list(zip(layers[start:-1:2], layers[start + 1 :: 2], strict=False))
        if start + 2 * len(blocks) != len(layers) - 1 or not _alike(blocks):
            return super().condition(mu, key)

        first, nu = Chain(*layers[:start]).condition(mu)
        middle, points = _through_blocks([jax.tree.leaves(b) for b in blocks], blocks[0], nu)
        last, nu = layers[-1].condition(nu.with_points(points))
        return query_function(_answer, mu.dim, first, middle, last), nu


def _alike(blocks: list[tuple[InContextMap, InContextMap]]) -> bool:
    """Whether the blocks differ only in their numbers, as they do unless a user replaced one."""
    if not blocks or not all(type(a) is Attention and type(b) is MLP for a, b in blocks):
        return False
    flat = [jax.tree.flatten(block) for block in blocks]
    outlines = [(tree, [(x.shape, x.dtype) for x in leaves]) for leaves, tree in flat]
    return all(outline == outlines[0] for outline in outlines)


@jax.jit
def _through_blocks(leaves: list[list[Array]], like: Any, mu: Measure) -> tuple[Function, Points]:
    """Each block's function, stacked, and the points that come out."""

    def step(points: Points, arrays: list[Array]) -> tuple[Points, Function]:
        f, nu = Chain(*jax.tree.unflatten(jax.tree.structure(like), arrays)).condition(
            mu.with_points(points)
        )
        return nu.points, f

    stacked = [jnp.stack(arrays) for arrays in zip(*leaves, strict=True)]
    start = mu.points.astype(jnp.result_type(mu.points, *stacked))
    points, functions = jax.lax.scan(step, start, stacked)
    return functions, points


@jax.jit
def _answer(first: Function, middle: Function, last: Function, x: Points, times: Times) -> Points:
    x = first(x, times)
    x = x.astype(jnp.result_type(x, *jax.tree.leaves(middle)))
    return last(jax.lax.scan(lambda x, f: (f(x, times), None), x, middle)[0], times)
