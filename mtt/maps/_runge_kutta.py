"""Explicit Runge–Kutta steps of a given size, with forward and reverse derivatives.

diffrax's own steps have no reverse derivative under `shard_map`.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Method = Literal["rk4", "midpoint", "euler"]
State = TypeVar("State")  # a pytree of matrices
Time = Float[Array, ""]


class Tableau(NamedTuple):
    """The Butcher tableau of an explicit method.

    Stage i is kᵢ = v(t + cᵢh, x + h Σⱼ aᵢⱼkⱼ), with cᵢ = Σⱼ aᵢⱼ, and the step is x + h Σᵢ bᵢkᵢ.
    `a` starts at the row of the second stage, as that of the first is empty.
    """

    a: Sequence[Sequence[float]]
    b: Sequence[float]


TABLEAUS: dict[Method, Tableau] = {
    "rk4": Tableau(a=[[1 / 2], [0, 1 / 2], [0, 0, 1]], b=[1 / 6, 1 / 3, 1 / 3, 1 / 6]),
    "midpoint": Tableau(a=[[1 / 2]], b=[0, 1]),
    "euler": Tableau(a=[], b=[1]),
}


def step(
    v: Callable[[Time, State], State], t: Time, x: State, h: Time | float, tableau: Tableau
) -> State:
    """Step from x at time t to time t + h. The stages are a loop, so that v is compiled once."""
    stages = len(tableau.b)
    rows = np.array([[*row, *[0] * (stages - len(row))] for row in ([], *tableau.a, tableau.b)])
    matrix = jnp.asarray(rows, t.dtype)

    def moved(slopes: State, row: Array | int) -> State:
        return jax.tree.map(lambda x, slopes: x + h * slopes[row], x, slopes)

    # Or a gradient would lift attention's masks out of this loop, and store their n² entries.
    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def stage(slopes: State, i: Array) -> tuple[State, None]:
        """Add stage i to `slopes`, which holds for each row of the matrix its sum so far."""
        k = v(t + matrix[i].sum() * h, moved(slopes, i))
        column = matrix[:, i, None, None]
        return jax.tree.map(lambda slopes, k: slopes + column * k, slopes, k), None

    zeros = jax.tree.map(lambda x: jnp.stack([jnp.zeros_like(x)] * len(rows)), x)
    slopes, _ = jax.lax.scan(stage, zeros, jnp.arange(stages))
    return moved(slopes, stages)
