"""Chooses the next token from its logits: greedily, or by sampling with top-k and top-p."""

import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mtt._util import as_key, check_counts, check_positive, describe

_ALL = 2**30  # a top_k that no vocabulary reaches


class Sampling(NamedTuple):
    """The settings of sampling. They are arrays, so that new values compile nothing."""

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
    """Check the settings, and return them with the defaults filled in."""
    greedy = isinstance(temperature, numbers.Real) and temperature == 0
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    given = [name for name, value in settings.items() if value is not None]
    if given and key is None and not greedy:
        raise ValueError(
            f"{given[0]}= is for sampling, which needs key=. Without one, it is greedy."
        )
    if temperature is None:
        temperature = 1
    if top_k is None:
        top_k = _ALL
    if top_p is None:
        top_p = 1
    if not greedy:
        check_positive(temperature=temperature)
    check_positive(top_p=top_p)
    check_counts(top_k=top_k)
    if top_p > 1:
        raise ValueError(f"top_p must be a probability in (0, 1], got {describe(top_p)}.")
    if key is None:
        key = 0  # which is never drawn from
        temperature = 0
    return Sampling(
        key=as_key(key, "key"),
        temperature=jnp.float32(temperature),
        top_k=jnp.int32(min(top_k, _ALL)),
        top_p=jnp.float32(top_p),
    )


def choose(
    logits: Float[Array, "batch V"], options: Sampling, step: ArrayLike
) -> Int[Array, " batch"]:
    """Choose the next token of each row. Its draw depends on its index, not on the other rows."""

    def draw(logits: Float[Array, " V"], row: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(options.key, row), step)
        return jax.random.categorical(key, restricted(logits, options))

    def sampled() -> Array:
        return jax.vmap(draw)(logits.astype(jnp.float32), jnp.arange(len(logits)))

    def greedy() -> Array:
        return logits.argmax(-1)

    samples = options.temperature >= np.finfo(np.float32).tiny
    return jax.lax.cond(samples, sampled, greedy).astype(jnp.int32)


def restricted(logits: Float[Array, " V"], options: Sampling) -> Float[Array, " V"]:
    """Divide the logits by the temperature, and put −∞ outside the top k and then the top p."""
    gaps = logits.max() - logits
    s = -gaps / options.temperature

    def top_k() -> Array:
        kept = _likeliest(gaps, jnp.ones(len(s), jnp.int32), options.top_k)
        return jnp.where(kept, s, -jnp.inf)

    def top_p() -> Array:
        kept = _likeliest(gaps, jax.nn.softmax(s), options.top_p)
        return jnp.where(kept, s, -jnp.inf)

    s = jax.lax.cond(options.top_k < len(s), top_k, lambda: s)
    return jax.lax.cond(options.top_p < 1, top_p, lambda: s)


def _likeliest(gaps: Float[Array, " V"], mass: Array, wanted: ArrayLike) -> Bool[Array, " V"]:
    """Mark the fewest of the likeliest tokens that have the wanted mass, and their ties.

    Non-negative floats are ordered like their bits. So 31 sums find the threshold exactly, which
    on a CPU is several times quicker than a sort.
    """
    bits = jax.lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def refine(i: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (30 - i)).astype(jnp.int32)
        mass_below = jnp.where(bits < higher, mass, 0).sum()
        return jnp.where(mass_below < wanted, higher, threshold)

    return bits <= jax.lax.fori_loop(0, 31, refine, jnp.int32(0))
