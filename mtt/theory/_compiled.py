"""The parts that both compilers use: a token's registers, and the model that they return."""

from collections.abc import Sequence
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import highest_precision
from mtt.maps import (
    MLP,
    Attention,
    Chain,
    Conditioned,
    Function,
    InContextMap,
    Points,
    Times,
    count,
    query_function,
)
from mtt.measure import Measure

_Block = tuple[InContextMap, InContextMap]  # an attention layer, and the MLP after it
_HIGHEST_RATE = 1e-5
_TOTAL_STEP = 0.25  # the rate times the number of parameters


class Registers(NamedTuple):
    """The rows of a matrix that belong to a token's four registers, of sizes d, d′, d′ and d′."""

    x: Float[np.ndarray, "d width"]  # the point
    u: Float[np.ndarray, "d_out width"]  # the factor that attention works on
    p: Float[np.ndarray, "d_out width"]  # the product so far
    s: Float[np.ndarray, "d_out width"]  # the sum so far

    @staticmethod
    def of(rows: Float[np.ndarray, "d_tok width"], d_out: int) -> "Registers":
        """Split a matrix that has a row for each of the token's coordinates."""
        return Registers(*np.split(rows, [-3 * d_out, -2 * d_out, -d_out]))


def scalar_heads(
    read: Float[np.ndarray, "H d_tok"],
    write: Float[np.ndarray, "H d_tok"],
    c: Float[np.ndarray, " H"] | float,
    causal: bool,
) -> Attention:
    """Build attention whose head h reads ⟨read[h], x⟩, has sharpness c[h], and adds to write[h]."""
    K = V = read[:, None]
    Q = np.reshape(c, (-1, 1, 1)) * K
    W = write[..., None]
    return Attention.from_weights(Q, K, V, W, causal=causal)


@final
class Compiled(Chain):
    """A chain of `Attention` layers and `MLP`s whose parameters a compiler wrote.

    Attributes:
        grid_error: The largest error that `compile_integral` measured. It is `None` for a model
            from `compile_expression`, and after `fit` has changed the parameters.
    """

    def __init__(self, layers: Sequence[InContextMap], grid_error: float | None = None) -> None:
        super().__init__(*layers)
        self.grid_error = grid_error

    @property
    def fine_tuning_rate(self) -> float:
        """The peak learning rate that `fit` uses by default.

        Adam moves every parameter by about the rate, and no layer here normalises its output. So
        the effects of a step add up, and the rate must fall with the number of parameters.
        """
        return min(_HIGHEST_RATE, _TOTAL_STEP / max(count(self), 1))

    def before_training(self) -> None:
        """Forget `grid_error`, which training makes untrue. `fit` calls this on its own copy."""
        self.grid_error = None

    def __repr__(self) -> str:
        depth = sum(isinstance(layer, Attention) for layer in self.layers)
        error = "" if self.grid_error is None else f", grid_error={self.grid_error:.2g}"
        return f"Compiled({depth} attention layers{error})  # {count(self):,} parameters"

    __str__ = __repr__

    trajectory = highest_precision(Chain.trajectory)

    @highest_precision
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return f = Γ(μ, ·) and ν = f♯μ, by a scan, so that XLA compiles only one block."""
        layers = self.layers
        start = next((i for i, layer in enumerate(layers) if isinstance(layer, Attention)), -1)
        blocks = list(zip(layers[start:-1:2], layers[start + 1 :: 2], strict=False))
        all_but_last = start + 2 * len(blocks) == len(layers) - 1
        if not (all_but_last and _alike(blocks)):
            f, nu = super().condition(mu, key)
            return query_function(_call_in_highest_precision, mu.dim, f), nu

        first, nu = Chain(*layers[:start]).condition(mu)
        leaves = [jax.tree.leaves(block) for block in blocks]
        middle, points = _through_blocks(leaves, blocks[0], nu)
        last, nu = layers[-1].condition(nu.with_points(points))
        return query_function(_answer, mu.dim, first, middle, last), nu


@highest_precision
def _call_in_highest_precision(f: Function, x: Points, times: Times) -> Points:
    return f(x, times)


def _alike(blocks: list[_Block]) -> bool:
    """Return whether the blocks can be stacked, which they can unless a user replaced one."""
    if not blocks:
        return False
    outlines = []
    for block in blocks:
        attention, mlp = block
        if type(attention) is not Attention or type(mlp) is not MLP:
            return False
        leaves, structure = jax.tree.flatten(block)
        outlines.append((structure, [(x.shape, x.dtype) for x in leaves]))
    return all(outline == outlines[0] for outline in outlines)


@jax.jit
def _through_blocks(
    leaves: list[list[Array]], like: _Block, mu: Measure
) -> tuple[Function, Points]:
    """Push μ through the blocks. Return their functions, stacked, and the final points."""
    structure = jax.tree.structure(like)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def step(points: Points, arrays: list[Array]) -> tuple[Points, Function]:
        attention, mlp = jax.tree.unflatten(structure, arrays)
        f, nu = Chain(attention, mlp).condition(mu.with_points(points))
        return nu.points, f

    stacked = [jnp.stack(arrays) for arrays in zip(*leaves, strict=True)]
    start = mu.points.astype(jnp.result_type(mu.points, *stacked))
    points, functions = jax.lax.scan(step, start, stacked)
    return functions, points


@jax.jit
@highest_precision
def _answer(first: Function, middle: Function, last: Function, x: Points, times: Times) -> Points:
    """Apply the first layers, the stacked blocks and the last layer to queries."""

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def step(x: Points, f: Function) -> tuple[Points, None]:
        return f(x, times), None

    x = first(x, times)
    x = x.astype(jnp.result_type(x, *jax.tree.leaves(middle)))
    x, _ = jax.lax.scan(step, x, middle)
    return last(x, times)
