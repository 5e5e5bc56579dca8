"""Generation, as one compiled loop on the key-value cache.

The cache is each block's context, with spare atoms of weight zero. Prompts enter it in chunks of a
fixed size, so the program depends only on the number of prompts and on the capacity.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from mtt._util import Numbers, check_counts, is_traced, next_power_of_two, real_array
from mtt.maps import Context, Points
from mtt.measure import Measure, unchecked
from mtt.sequence._atoms import check_ids, id_array
from mtt.sequence._embedding import Embedding
from mtt.sequence._inputs import SequenceLike, as_measure, ids_of, is_batch, read_each, rows_of
from mtt.sequence._sampling import Sampling, choose
from mtt.sequence._stack import Memory, Stack
from mtt.sequence._tokenizer import Tokenizer

Ids = Int[np.ndarray, " n"]
Stop = int | str | Sequence[int] | None
Generated = str | np.ndarray | list[str | np.ndarray]

_LEAST_CAPACITY = 128


class Writer(Protocol):
    """What generation needs of a `Decoder` or an `EncoderDecoder`."""

    stop: int | None

    def _writer(self) -> tuple[Embedding, Stack]:
        """Return the embedding and the stack of the causal half."""
        ...

    def _read(self, tokens: Points) -> Points:
        """Turn the stack's outputs into logits."""
        ...

    def _memory(self, source: Measure) -> Memory:
        """Encode a source for the cross-attention."""
        ...


class Prompt(NamedTuple):
    """A prompt's ids, their times, and their weights relative to a new token's weight of 1."""

    ids: Ids
    weights: Float[np.ndarray, " n"]
    times: Int[np.ndarray, " n"]


def prompts_of(
    embedding: Embedding, given: SequenceLike, weights: Numbers | None, times: Numbers | None
) -> list[Prompt]:
    """Check one prompt or a batch of them, and return a list in both cases."""

    def prompt(given: SequenceLike, weights: Numbers | None, times: Numbers | None) -> Prompt:
        if isinstance(given, Measure):
            raise ValueError(
                "A prompt is text or ids, not a Measure, whose weights do not tell how heavy a new "
                "token is. Pass weights=, beside which each new token has weight 1."
            )
        ids = ids_of(embedding, given)
        if not len(ids):
            raise ValueError("The prompt is empty. Give it at least one token.")
        weights = np.ones(len(ids)) if weights is None else real_array(weights, "weights")
        as_measure(embedding, ids, weights, times)
        weights = np.asarray(weights, np.float64)
        if times is not None:
            return _timed(ids, weights, id_array(times, "times"))
        live = np.flatnonzero(weights)
        unpadded = slice(live[0], live[-1] + 1)
        return Prompt(ids[unpadded], weights[unpadded], np.arange(len(ids[unpadded])))

    refuse_tracers(given, weights, times)
    if not is_batch(embedding, given):
        return [prompt(given, weights, times)]
    return read_each(prompt, rows_of(given, weights=weights, times=times))


def _timed(ids: Ids, weights: Float[np.ndarray, " n"], times: Numbers) -> Prompt:
    """Build a prompt with its own times. Dead tokens then hold no position, and are left out."""
    live = weights != 0
    times = np.asarray(times)[live]
    if (np.diff(times) <= 0).any():
        raise ValueError(f"The times of a prompt's live tokens must increase, got {times}.")
    return Prompt(ids[live], weights[live], times)


def refuse_tracers(*arguments: PyTree) -> None:
    """Refuse to run under a transformation, as the length of a result depends on its values."""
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
    options: Sampling,
    stop: Stop,
    capacity: int | None,
) -> list[Ids]:
    """Return the new ids of each prompt, up to its first stop token."""
    refuse_tracers(model, sources, options)
    check_counts(least=0, steps=steps)
    embedding, _ = model._writer()
    longest = max(len(prompt.ids) for prompt in prompts)
    capacity = _capacity(longest, steps, capacity, embedding.length)
    latest = max(int(prompt.times[-1]) for prompt in prompts)
    if embedding.length is not None and latest + steps >= embedding.length:
        raise ValueError(
            f"After the time {latest}, {steps} steps run past the learned table of "
            f"{embedding.length} positions. Take fewer steps."
        )
    if stop is None:
        stop = model.stop
    stops = _stops(stop, embedding)
    batch = _batched(prompts, sources, capacity)

    written = jax.tree.map(np.asarray, _loop(model, batch, np.int32(steps), options, stops))
    if not written.finite.all():
        raise ValueError(
            f"The logits for sequence {written.finite.argmin()} are not finite. "
            "Look for NaN in the model's parameters."
        )
    return [row[:count].copy() for row, count in zip(written.ids, written.counts, strict=True)]


def in_form_of(
    given: SequenceLike,
    batched: bool,
    prompts: list[Prompt],
    new: list[Ids],
    tokenizer: Tokenizer | None,
) -> Generated:
    """Return the new ids in the form of the prompt: text for text, and a list for a batch."""
    texts = [isinstance(given, str)] * len(new)
    if batched and not isinstance(given, Measure | jax.Array):
        texts = [isinstance(one, str) for one, *_ in rows_of(given)]
    results: list[str | np.ndarray] = []
    for is_text, prompt, ids in zip(texts, prompts, new, strict=True):
        results.append(tokenizer._continuation(prompt.ids, ids) if tokenizer and is_text else ids)
    return results if batched else results[0]


def _capacity(longest: int, steps: int, capacity: int | None, table: int | None) -> int:
    """Return the number of tokens that the cache is to hold, and refuse too long a sequence."""
    if capacity is not None:
        check_counts(capacity=capacity)
    limits = {"learned table of positions": table, "cache's capacity": capacity}
    for name, limit in limits.items():
        if limit is not None and longest + steps > limit:
            raise ValueError(
                f"A prompt of {longest} tokens and {steps} steps make {longest + steps} tokens, "
                f"but the {name} has room for {limit}. Shorten the prompt, or take fewer steps."
            )
    if capacity is not None:
        return capacity
    power_of_two = max(_LEAST_CAPACITY, next_power_of_two(longest + steps))
    if table is None:
        return power_of_two
    return min(power_of_two, table)


def _stops(stop: Stop, embedding: Embedding) -> Bool[np.ndarray, " V"]:
    """Tell for each id whether it ends a sequence."""
    vocabulary = embedding.vocabulary or 0
    if isinstance(stop, str):
        given = ids_of(embedding, stop)
        if len(given) != 1:
            raise ValueError(
                f"A text to stop at must be one token, but this one has the ids {given}."
            )
    else:
        given = real_array(() if stop is None else stop, "stop")
    ids = id_array(np.ravel(given), "stop")
    check_ids(ids, vocabulary, "the vocabulary", "stop token")
    return np.isin(np.arange(vocabulary), ids)


class _Batch(NamedTuple):
    """A batch of prompts, padded with weight zero up to the cache's capacity."""

    ids: Int[Array | np.ndarray, "batch capacity"]
    weights: Float[Array | np.ndarray, "batch capacity"]
    times: Int[Array | np.ndarray, "batch capacity"]
    lengths: Int[Array | np.ndarray, " batch"]
    sources: Measure | None


def _batched(prompts: list[Prompt], sources: Measure | None, capacity: int) -> _Batch:
    ids = np.zeros((len(prompts), capacity), np.int32)
    weights = np.zeros((len(prompts), capacity))
    times = np.zeros_like(ids)
    lengths = np.array([len(prompt.ids) for prompt in prompts], np.int32)
    for row, prompt in enumerate(prompts):
        ids[row, : lengths[row]] = prompt.ids
        weights[row, : lengths[row]] = prompt.weights
        times[row] = np.pad(prompt.times, (0, capacity - lengths[row]), "edge")
    unfit = (weights > 1e30) | ((weights > 0) & (weights < 1e-30))
    if unfit.any():
        raise ValueError(
            f"A prompt's weights must be 0 or from 1e-30 to 1e30, got {weights[unfit][0]:g}. "
            "Each new token has weight 1."
        )
    return _Batch(ids, weights, times, lengths, sources)


class _Written(NamedTuple):
    """The new ids of each row, how many of them count, and whether its logits were all finite."""

    ids: Int[Array, "batch capacity"]
    counts: Int[Array, " batch"]
    finite: Bool[Array, " batch"]


class _State(NamedTuple):
    """What the loop carries from one token to the next."""

    step: Int[Array, ""]
    contexts: list[Context]
    last: Int[Array, " batch"]  # the token that is read next
    written: _Written

    def running(self) -> Bool[Array, " batch"]:
        """Tell which rows still write. A row has stopped once its count is behind the step."""
        return self.written.counts == self.step


@jax.jit
def _loop(model: Writer, batch: _Batch, steps: Array, options: Sampling, stops: Array) -> _Written:
    """Read the prompts into the cache, and then write one token a step until all rows stop."""
    embedding, stack = model._writer()
    size, capacity = batch.ids.shape
    memory = None
    if batch.sources is not None:
        memory = jax.vmap(model._memory)(batch.sources)

    @functools.partial(jax.vmap, in_axes=(None, 0, 0, 0, 0, 0))
    def absorb(
        slot: Array,
        contexts: list[Context],
        memory: Memory,
        ids: Array,
        weights: Array,
        times: Array,
    ) -> tuple[list[Context], Points]:
        """Write some tokens into one row's cache, and return their outputs too."""
        points = embedding._embed(ids[:, None], times, weights)
        return stack.decode(unchecked(points, weights, times), memory, contexts, slot)

    # A prompt's last token is left for the first step. All rows share the slots, but not the times.
    ends = batch.lengths - 1
    rows = jnp.arange(size)
    chunk = min(capacity, max(16, capacity // 8))

    def read_chunk(index: Array, contexts: list[Context]) -> list[Context]:
        slot = jnp.minimum(index * chunk, capacity - chunk)
        ids = jax.lax.dynamic_slice_in_dim(batch.ids, slot, chunk, axis=1)
        weights = jax.lax.dynamic_slice_in_dim(batch.weights, slot, chunk, axis=1)
        times = jax.lax.dynamic_slice_in_dim(batch.times, slot, chunk, axis=1)
        weights = jnp.where(slot + jnp.arange(chunk) < ends[:, None], weights, 0)
        contexts, _ = absorb(slot, contexts, memory, ids, weights, times)
        return contexts

    def unfinished(state: _State) -> Bool[Array, ""]:
        return (state.step < steps) & state.running().any()

    def advance(state: _State) -> _State:
        step = state.step
        running = state.running()
        weights = jnp.where(step == 0, batch.weights[rows, ends], 1)
        times = step + batch.times[rows, ends]
        slot = ends.max() + step
        contexts, outputs = absorb(
            slot, state.contexts, memory, state.last[:, None], weights[:, None], times[:, None]
        )
        logits = model._read(outputs[:, 0])
        chosen = choose(logits, options, step)
        finite = state.written.finite & (jnp.isfinite(logits.max(-1)) | ~running)
        counts = state.written.counts + (running & finite & ~stops[chosen])
        ids = state.written.ids.at[:, step].set(chosen)
        return _State(step + 1, contexts, chosen, _Written(ids, counts, finite))

    dtype = jnp.result_type(*jax.tree.leaves(model))
    contexts = jax.vmap(lambda _: stack.empty_cache(capacity, dtype))(rows)
    if batch.sources is None:  # or else the prompt is the start token alone
        chunks = -(-ends.max() // chunk)
        contexts = jax.lax.fori_loop(jnp.int32(0), chunks, read_chunk, contexts)
    zeros = jnp.zeros_like(batch.ids)
    finite = jnp.ones(size, bool)
    last = jnp.asarray(batch.ids[rows, ends])
    start = _State(jnp.int32(0), contexts, last, _Written(zeros, zeros[:, 0], finite))
    return jax.lax.while_loop(unfinished, advance, start).written
