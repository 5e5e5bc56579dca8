"""Generation, as one compiled loop on the key-value cache.

The cache is each block's context, with spare atoms of weight zero. Prompts enter it in chunks of a
fixed size, so the program depends only on the number of prompts and on the capacity.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mtt._util.checks import check_counts, is_traced, real_array
from mtt.maps._attention import Context
from mtt.maps._base import Points
from mtt.measure import Measure
from mtt.measure._measure import unchecked
from mtt.sequence._atoms import check_ids, id_array
from mtt.sequence._embedding import Embedding
from mtt.sequence._inputs import as_measure, each, ids_of, is_batch, numbered
from mtt.sequence._sampling import Sampling, choose
from mtt.sequence._stack import Cache, Memory, Stack

Ids = Int[np.ndarray, " n"]
Stop = int | str | Sequence[int] | None

_LEAST_CAPACITY = 128


class Writer(Protocol):
    """A model that generates."""

    stop: int | None

    def _parts(self) -> tuple[Embedding, Stack]: ...
    def _read(self, tokens: Points) -> Points: ...
    def _memory(self, source: Any) -> Memory: ...


class Prompt(NamedTuple):
    """Ids, and their weights on the scale on which a new token has weight 1."""

    ids: Ids
    weights: Float[np.ndarray, " n"]


def prompts_of(embedding: Embedding, given: Any, weights: Any) -> list[Prompt]:
    """The checked prompts of a batch, or the only one."""

    def prompt(given: Any, weights: Any) -> Prompt:
        if isinstance(given, Measure):
            raise ValueError(
                "A prompt is text or ids, not a Measure, whose weights do not tell how heavy a new "
                "token is. Pass weights=, beside which each new token has weight 1."
            )
        ids = ids_of(embedding, given)
        if not len(ids):
            raise ValueError("The prompt is empty. Give it at least one token.")
        weights = np.ones(len(ids)) if weights is None else real_array(weights, "weights")
        as_measure(embedding, ids, weights)
        as_measure(embedding, ids[-1:])  # the first query, even if its weight is zero
        return Prompt(ids, np.asarray(weights, np.float64))

    refuse_tracers(given, weights)
    if not is_batch(embedding, given):
        return [prompt(given, weights)]
    return numbered(prompt, each(given, weights=weights))


def refuse_tracers(*arguments: Any) -> None:
    """Generation returns results whose lengths depend on their values."""
    if is_traced(arguments):
        raise ValueError(
            "generate compiles itself, and cannot run under jax.jit, vmap or grad. "
            "For a batch, pass a list."
        )


def generate(
    model: Writer,
    prompts: list[Prompt],
    sources: Measure | None,
    steps: int,
    how: Sampling,
    stop: Stop,
    capacity: int | None,
) -> list[Ids]:
    """The new ids of each prompt, up to its first stop token."""
    refuse_tracers(model, sources, how)
    check_counts(least=0, steps=steps)
    embedding = model._parts()[0]
    longest = max(len(prompt.ids) for prompt in prompts)
    capacity = _capacity(longest, steps, capacity, embedding.length)
    stops = _stops(model.stop if stop is None else stop, embedding)

    ids, weights = np.zeros((2, len(prompts), capacity))
    for row, prompt in enumerate(prompts):
        ids[row, : len(prompt.ids)], weights[row, : len(prompt.ids)] = prompt
    if (unfit := (weights > 1e30) | ((weights > 0) & (weights < 1e-30))).any():
        raise ValueError(
            f"A prompt's weights must be 0 or from 1e-30 to 1e30, got {weights[unfit][0]:g}. "
            "Each new token has weight 1."
        )
    lengths = np.array([len(prompt.ids) for prompt in prompts], np.int32)
    batch = _Batch(ids.astype(np.int32), weights, lengths, sources)
    new, counts, finite = map(np.asarray, _loop(model, batch, np.int32(steps), how, stops))
    if not finite.all():
        raise ValueError(
            f"The logits for sequence {finite.argmin()} are not finite. "
            "Look for NaN in the model's parameters."
        )
    return [row[:count].copy() for row, count in zip(new, counts, strict=True)]


def _capacity(longest: int, steps: int, capacity: int | None, table: int | None) -> int:
    if capacity is not None:
        check_counts(capacity=capacity)
    limits = {"learned table of positions": table, "cache's capacity": capacity}
    for name, limit in limits.items():
        if limit is not None and longest + steps > limit:
            raise ValueError(
                f"A prompt of {longest} tokens and {steps} steps make {longest + steps} tokens, "
                f"but the {name} has room for {limit}. Shorten the prompt, or take fewer steps."
            )
    rounded = max(_LEAST_CAPACITY, 1 << int(longest + steps - 1).bit_length())
    return capacity or min(rounded, table or rounded)


def _stops(stop: Any, embedding: Embedding) -> Bool[np.ndarray, " V"]:
    vocabulary = embedding.vocabulary or 0
    if isinstance(stop, str) and len(stop := ids_of(embedding, stop)) != 1:
        raise ValueError(f"A text to stop at must be one token, but this one has the ids {stop}.")
    ids = id_array(np.ravel(real_array(() if stop is None else stop, "stop")), "stop")
    check_ids(ids, vocabulary, "the vocabulary", "stop token")
    return np.isin(np.arange(vocabulary), ids)


class _Batch(NamedTuple):
    ids: Int[ArrayLike, "batch capacity"]
    weights: Float[ArrayLike, "batch capacity"]
    lengths: Int[ArrayLike, " batch"]
    sources: Measure | None


class _State(NamedTuple):
    step: Int[Array, ""]
    contexts: list[Context]
    last: Int[Array, " batch"]
    new: Int[Array, "batch capacity"]
    counts: Int[Array, " batch"]  # a row has stopped once its count is behind the step
    finite: Bool[Array, " batch"]


@jax.jit
def _loop(model: Writer, batch: Any, steps: Array, how: Sampling, stops: Array) -> Any:
    embedding, stack = model._parts()
    size, capacity = batch.ids.shape
    memory = None if batch.sources is None else jax.vmap(model._memory)(batch.sources)

    @functools.partial(jax.vmap, in_axes=(None, 0, 0, 0, 0, 0))
    def absorb(slot: Array, contexts: Any, memory: Any, *atoms: Array) -> Any:
        ids, weights, times = atoms
        points = embedding._answer(ids[:, None], times, weights)
        return stack.absorb(unchecked(points, weights, times), memory, None, Cache(contexts, slot))

    # A prompt's last token is left for the first step. All rows share the slots, but not the times.
    ends, rows = batch.lengths - 1, jnp.arange(size)
    chunk = min(capacity, max(16, capacity // 8))

    def read_chunk(index: Array, contexts: list[Context]) -> list[Context]:
        slot = jnp.minimum(index * chunk, capacity - chunk)
        ids, weights = (jax.lax.dynamic_slice_in_dim(a, slot, chunk, 1) for a in batch[:2])
        times = jnp.broadcast_to(slot + jnp.arange(chunk, dtype=jnp.int32), ids.shape)
        weights = jnp.where(times < ends[:, None], weights, 0)
        return absorb(slot, contexts, memory, ids, weights, times)[0]

    def advance(state: _State) -> _State:
        step, live = state.step, state.counts == state.step
        atoms = state.last, jnp.where(step == 0, batch.weights[rows, ends], 1), ends + step
        columns = (array[:, None] for array in atoms)
        contexts, tokens = absorb(ends.max() + step, state.contexts, memory, *columns)
        logits = model._read(tokens[:, 0])
        last = choose(logits, how, step)
        finite = state.finite & (jnp.isfinite(logits.max(-1)) | ~live)
        counts = state.counts + (live & finite & ~stops[last])
        return _State(step + 1, contexts, last, state.new.at[:, step].set(last), counts, finite)

    dtype = jnp.result_type(*jax.tree.leaves(model))
    contexts = jax.vmap(lambda _: stack.blank(capacity, dtype))(rows)
    if batch.sources is None:  # or else the prompt is the start token alone
        contexts = jax.lax.fori_loop(jnp.int32(0), -(-ends.max() // chunk), read_chunk, contexts)
    zeros, finite = jnp.zeros_like(batch.ids), jnp.ones(size, bool)
    end = jax.lax.while_loop(
        lambda state: (state.step < steps) & (state.counts == state.step).any(),
        advance,
        _State(jnp.int32(0), contexts, batch.ids[rows, ends], zeros, zeros[:, 0], finite),
    )
    return end.new, end.counts, end.finite
