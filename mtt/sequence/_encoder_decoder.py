"""`EncoderDecoder`, which translates one sequence into another."""

from collections.abc import Callable
from typing import Any, final

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._util import Numbers, check_counts
from mtt.kernels import Kernel
from mtt.maps import (
    Model,
    Points,
    affine,
    fold,
)
from mtt.measure import Measure
from mtt.models import output_layer
from mtt.sequence._base import check_embedding, embedded, keep_settings
from mtt.sequence._embedding import Embedding
from mtt.sequence._generation import Prompt, Stop, generate, in_form_of, refuse_tracers
from mtt.sequence._inputs import SequenceLike, as_measure, call_compiled, padded
from mtt.sequence._sampling import sampling
from mtt.sequence._stack import Key, Memory, Settings, Stack
from mtt.sequence._teacher_forcing import NextIds, shifted


@final
class EncoderDecoder(Model):
    """The original transformer, which translates one sequence into another.

    An encoder reads the source, and a causal decoder attends to the encoder's output. Train it on
    `mtt.tasks.teacher_forcing(model, targets, sources=sources)`, and then call `generate`.

    It is called as `model(source, target)` on two measures, and returns the logits at the target's
    atoms. It is not an in-context map, because those atoms see each other. The other arguments are
    those of `Encoder`, without `out_dim` and `causal`, and hold for both halves.

    Args:
        source: The encoder's embedding.
        target: The decoder's. By default the two share one.
        start: The id that the decoder's input begins with.
        stop: The id that ends its output, if there is one.

    >>> from flax import nnx
    >>> import mtt
    >>> rngs = nnx.Rngs(0)
    >>> embedding = mtt.sequence.Embedding(8, vocabulary=10, rngs=rngs)
    >>> model = mtt.sequence.EncoderDecoder(embedding, start=0, depth=1, rngs=rngs)
    >>> model.logits([3, 1, 4], [0, 4]).shape
    (2, 10)
    """

    def __init__(
        self,
        source: Embedding,
        target: Embedding | None = None,
        *,
        start: int,
        stop: int | None = None,
        depth: int = 3,
        heads: int = 4,
        hidden: int | None = None,
        dropout: float = 0,
        norm_first: bool = True,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        epsilon: float = 1e-6,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_embedding(source, "source")
        written = source if target is None else target
        check_embedding(written, "target", start=start, stop=stop)
        check_counts(least=0, start=start)
        width = source.width
        if written.width != width:
            raise ValueError(f"The embeddings must share a width, got {width} and {written.width}.")
        settings = Settings(depth, heads, hidden, dropout, norm_first, activation, epsilon, kernel)
        settings = settings.checked(width)
        keep_settings(self, settings)
        # Stored twice, a shared embedding would be untied by the first update.
        self.source = source
        self.target = None if written is source else written
        self.start = start
        self.stop = stop
        self.encoder = Stack(width, settings, causal=False, rngs=rngs)
        self.decoder = Stack(width, settings, causal=True, cross=True, rngs=rngs)
        self.output = output_layer(width, written.vocabulary or 0, rngs)

    def __call__(
        self, source: Measure, target: Measure, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "m vocabulary"]:
        """Return the logits of the token after each atom of the target. A key turns dropout on."""
        memory = self._memory(source, fold(key, 0))
        written = embedded(self.target_embedding, target)
        _, tokens = self.decoder.condition(written, fold(key, 1), memory)
        return self._read(tokens.points)

    def logits(
        self, source: SequenceLike, target: SequenceLike
    ) -> Float[Array, "*batch m vocabulary"]:
        """Return the logits of the token after each token of the target.

        Args:
            source: The encoder's input, in any form that `Encoder.encode` takes.
            target: The decoder's input, likewise. Begin it with `start`.
        """
        measures = as_measure(self.source, source), as_measure(self.target_embedding, target)
        return call_compiled(EncoderDecoder.__call__, self, *measures)

    def generate(
        self,
        source: SequenceLike,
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
        """Translate a source, and return the new ids or text, without `start`.

        The source may have any form that `Encoder.encode` takes, and `weights` and `times` belong
        to it. The other arguments are those of `Decoder.generate`.
        """
        refuse_tracers(source, weights, times)
        mu = as_measure(self.source, source, weights, times)
        rank = len(mu.batch_shape)
        if rank > 1:
            raise ValueError(f"generate takes at most one batch axis, got {mu}.")
        sources = jax.tree.map(lambda x: x.reshape(-1, *x.shape[rank:]), padded(mu))
        start = Prompt(np.array([self.start]), np.ones(1), np.zeros(1, int))
        prompts = [start] * len(sources.points)
        options = sampling(key, temperature, top_k, top_p)
        new = generate(self, prompts, sources, steps, options, stop, capacity)
        return in_form_of(source, bool(rank), prompts, new, self.target_embedding.tokenizer)

    def predict_at(
        self, mu: Measure, queries: Measure | None, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "m vocabulary"]:
        """Return the logits after each of the decoder's tokens. `fit` and `evaluate` call this."""
        if queries is None:
            raise ValueError(
                "An EncoderDecoder needs the decoder's tokens as the queries, and the tokens that "
                "follow them as the targets. mtt.tasks.teacher_forcing builds such a data set."
            )
        return self(mu, queries, key=key)

    def next_token_examples(
        self, sequences: SequenceLike, sources: SequenceLike | None = None
    ) -> tuple[Measure, Measure, NextIds]:
        """Return the contexts, the queries and the targets for `mtt.tasks.teacher_forcing`."""
        if sources is None:
            raise ValueError("An EncoderDecoder needs sources=, and a Decoder takes none.")
        end = [] if self.stop is None else [self.stop]
        fed, following = shifted(self.target_embedding, sequences, [self.start], end)
        mu = as_measure(self.source, sources)
        if mu.batch_shape != fed.batch_shape:
            count = len(following)
            raise ValueError(f"{count} sequences need a list of {count} sources, got {mu}.")
        return mu, fed, following

    @property
    def target_embedding(self) -> Embedding:
        """The decoder's embedding, which is `source` if the two halves share one."""
        return self.source if self.target is None else self.target

    def _writer(self) -> tuple[Embedding, Stack]:
        return self.target_embedding, self.decoder

    def _memory(self, source: Measure, key: Key = None) -> Memory:
        _, encoded = self.encoder.condition(embedded(self.source, source), key)
        return self.decoder.memory_of(encoded)

    def _read(self, tokens: Points) -> Points:
        return affine(self.output, tokens)
