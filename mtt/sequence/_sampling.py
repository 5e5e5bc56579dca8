"""The choice of the next token."""

import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mtt._util.checks import as_key, check_counts, check_positive, describe


class Sampling(NamedTuple):
    """The settings, as arrays, so that no change of them compiles anything."""

    key: PRNGKeyArray
    temperature: Float[Array, ""]  # 0 is greedy
    top_k: Int[Array, ""]
    top_p: Float[Array, ""]


def sampling(
    key: PRNGKeyArray | int | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
) -> Sampling:
    """Checked settings, with the defaults filled in."""
    greedy = isinstance(temperature, numbers.Real) and temperature == 0
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    if key is None and not greedy and (names := [k for k, v in given.items() if v is not None]):
        raise ValueError(
            f"{names[0]}= is for sampling, which needs key=. Without one, it is greedy."
        )
    temperature = 1 if temperature is None else temperature
    top_k, top_p = 2**30 if top_k is None else top_k, 1 if top_p is None else top_p
    check_positive(temperature=1 if greedy else temperature, top_p=top_p)
    check_counts(top_k=top_k)
    if top_p > 1:
        raise ValueError(f"top_p must be a probability in (0, 1], got {describe(top_p)}.")
    return Sampling(
        as_key(0 if key is None else key, "key"),
        jnp.float32(0 if key is None else temperature),
        jnp.int32(min(top_k, 2**30)),
        jnp.float32(top_p),
    )


def choose(logits: Float[Array, "batch V"], how: Sampling, step: ArrayLike) -> Int[Array, " batch"]:
    """The next token of each row. A row's draws depend on its number, not on the other rows."""

    def draw(logits: Float[Array, " V"], row: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(how.key, row), step)
        return jax.random.categorical(key, restricted(logits, how))

    return jax.lax.cond(
        how.temperature >= np.finfo(np.float32).tiny,
        lambda: jax.vmap(draw)(logits.astype(jnp.float32), jnp.arange(len(logits))),
        lambda: logits.argmax(-1),
    ).astype(jnp.int32)


def restricted(logits: Float[Array, " V"], how: Sampling) -> Float[Array, " V"]:
    """The logits over the temperature, with −∞ outside the top k, and then outside the top p."""
    gaps = logits.max() - logits
    s = -gaps / how.temperature

    def top_k() -> Array:
        return jnp.where(_nearest(gaps, jnp.ones(len(s), jnp.int32), how.top_k), s, -jnp.inf)

    def top_p() -> Array:
        return jnp.where(_nearest(gaps, jax.nn.softmax(s), how.top_p), s, -jnp.inf)

    s = jax.lax.cond(how.top_k < len(s), top_k, lambda: s)
    return jax.lax.cond(how.top_p < 1, top_p, lambda: s)


def _nearest(gaps: Float[Array, " V"], mass: Array, wanted: ArrayLike) -> Bool[Array, " V"]:
    """The tokens of the smallest gaps that together have the wanted mass, and their ties.

    Non-negative floats are ordered like their bits. So 31 sums find the threshold exactly, which
    on a CPU is several times quicker than a sort.
    """
    bits = jax.lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def refine(i: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (30 - i)).astype(jnp.int32)
        return jnp.where(jnp.where(bits < higher, mass, 0).sum() < wanted, higher, threshold)

    return bits <= jax.lax.fori_loop(0, 31, refine, jnp.int32(0))
