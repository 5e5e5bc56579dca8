"""`Decoder`, a causal language model."""

from collections.abc import Callable
from typing import Any, final

import jax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._util import Numbers
from mtt.kernels import Kernel
from mtt.maps import (
    Points,
    times_rows,
)
from mtt.measure import Measure
from mtt.models import output_layer
from mtt.sequence._base import OneStack, check_embedding, keep_settings, pushed_points
from mtt.sequence._embedding import Embedding
from mtt.sequence._generation import Stop, generate, in_form_of, prompts_of
from mtt.sequence._inputs import SequenceLike, as_measure, call_compiled, is_batch
from mtt.sequence._sampling import sampling
from mtt.sequence._stack import Memory, Settings, Stack
from mtt.sequence._teacher_forcing import NextIds, shifted


@final
class Decoder(OneStack):
    """A causal language model, such as GPT-2: it maps each token to the logits of the next.

    Train it on `mtt.tasks.teacher_forcing(decoder, sequences)`, and then call `generate`.
    The other arguments are those of `Encoder`, without `out_dim` and `causal`.

    Args:
        embedding: An embedding with a vocabulary, whose ids the model predicts.
        tied: Whether the logits come from the embedding's table, in place of a layer of their own.
        stop: The id that ends a generated sequence, if there is one.

    >>> from flax import nnx
    >>> import mtt
    >>> rngs = nnx.Rngs(0)
    >>> embedding = mtt.sequence.Embedding(8, vocabulary=10, rngs=rngs)
    >>> decoder = mtt.sequence.Decoder(embedding, depth=1, rngs=rngs)
    >>> decoder.logits([3, 1, 4]).shape, decoder.generate([3, 1, 4], steps=5).shape
    ((3, 10), (5,))
    """

    def __init__(
        self,
        embedding: Embedding,
        *,
        depth: int = 3,
        heads: int = 4,
        hidden: int | None = None,
        dropout: float = 0,
        norm_first: bool = True,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        epsilon: float = 1e-6,
        tied: bool = False,
        stop: int | None = None,
        fine_tuning_rate: float | None = None,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_embedding(embedding, "embedding", stop=stop)
        width = embedding.width
        settings = Settings(depth, heads, hidden, dropout, norm_first, activation, epsilon, kernel)
        settings = settings.checked(width)
        keep_settings(self, settings)
        self.embedding = embedding
        self.tied = tied
        self.fine_tuning_rate = fine_tuning_rate
        self.stop = stop
        self.stack = Stack(width, settings, causal=True, rngs=rngs)
        self.output = None if tied else output_layer(width, embedding.vocabulary or 0, rngs)
        if tied:  # the table's rows have length √width, which would make the first logits huge
            last: Any = self.stack.norm if norm_first else self.stack.blocks[-1].mlp_norm
            last.scale[...] /= width

    def logits(
        self,
        sequence: SequenceLike,
        weights: Numbers | None = None,
        *,
        times: Numbers | None = None,
    ) -> Float[Array, "*batch n vocabulary"]:
        """Return the logits of the token after each token. The arguments are `Encoder.encode`'s."""
        mu = as_measure(self.embedding, sequence, weights, times)
        return call_compiled(pushed_points, self, mu)

    def generate(
        self,
        prompt: SequenceLike,
        steps: int,
        *,
        key: PRNGKeyArray | int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Stop = None,
        weights: Numbers | None = None,
        times: Numbers | None = None,
        capacity: int | None = None,
    ) -> Any:
        """Continue a prompt, one token at a time, with a key-value cache.

        Args:
            prompt: Text or ids, or a list of them of any lengths, which gives a list.
            steps: The most tokens to add.
            key: A key or an integer, to sample with. With none, generation is greedy.
            temperature: Divides the logits. The default is 1, and 0 is greedy.
            top_k: Sample among the k likeliest tokens.
            top_p: Of those, sample among the fewest that have this probability. Ties are kept.
            stop: An id, several, or the text of one, that ends a sequence and is left out of it.
                The default is the model's own, and `()` never stops.
            weights: One for each token of the prompt. Each new token has weight 1. Weight 0 masks
                a token. At either end it marks padding, which takes up no position.
            times: The tokens' positions, by default 0, 1, 2, … from the first live token. New
                tokens follow the last live one.
            capacity: The tokens that the cache holds, prompt included. One compiled program serves
                each capacity and number of prompts. The default is a power of two from 128 up.

        Returns:
            What follows the prompt: the new ids for ids, and the new text for text.
        """
        prompts = prompts_of(self.embedding, prompt, weights, times)
        options = sampling(key, temperature, top_k, top_p)
        new = generate(self, prompts, None, steps, options, stop, capacity)
        return in_form_of(prompt, is_batch(self.embedding, prompt), prompts, new, self.tokenizer)

    def next_token_examples(
        self, sequences: SequenceLike, sources: None = None
    ) -> tuple[Measure, Measure, NextIds]:
        """Return the contexts, the queries and the targets for `mtt.tasks.teacher_forcing`."""
        if sources is not None:
            raise ValueError("An EncoderDecoder needs sources=, and a Decoder takes none.")
        fed, following = shifted(self.embedding, sequences)
        return fed, fed, following

    def _writer(self) -> tuple[Embedding, Stack]:
        return self.embedding, self.stack

    def _memory(self, source: Measure | None) -> Memory:
        return None

    def _read(self, tokens: Points) -> Points:
        return times_rows(tokens, self.embedding.table[...]) if self.tied else super()._read(tokens)
