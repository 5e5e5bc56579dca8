"""The encoder, the decoder, and the two together."""

from collections.abc import Callable
from typing import Any, final

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._util import Numbers, check_counts, describe
from mtt.kernels import Kernel
from mtt.maps import (
    Conditioned,
    Function,
    InContextMap,
    Model,
    Points,
    Times,
    affine,
    as_attribute,
    as_context,
    fold,
    query_function,
    times_rows,
)
from mtt.measure import Measure
from mtt.models import output_layer
from mtt.sequence._embedding import Embedding
from mtt.sequence._generation import Prompt, Stop, generate, in_form_of, prompts_of, refuse_tracers
from mtt.sequence._inputs import SequenceLike, as_measure, call_compiled, is_batch, padded
from mtt.sequence._sampling import sampling
from mtt.sequence._stack import Key, Memory, Settings, Stack
from mtt.sequence._teacher_forcing import NextIds, shifted
from mtt.sequence._tokenizer import Tokenizer


def _keep_settings(model: Model, settings: Settings) -> None:
    """Store the settings as attributes, from which `mtt.save` learns how to build the model."""
    kept = settings._replace(activation=as_attribute(settings.activation, "activation"))._asdict()
    for name in kept.keys() - {"kernel"}:
        setattr(model, name, kept[name])


def _check_embedding(embedding: object, name: str, **tokens: int | None) -> None:
    """Refuse anything but an embedding. With special tokens, it must have ids, and hold them."""
    if not isinstance(embedding, Embedding):
        raise ValueError(f"{name} must be an mtt.sequence.Embedding, got {describe(embedding)}.")
    if tokens and embedding.vocabulary is None:
        raise ValueError(
            f"A decoder predicts ids, so {name} needs vocabulary=. "
            "To predict real numbers, use Encoder(..., causal=True)."
        )
    if tokens and embedding.padding is not None:
        raise ValueError(
            f"A decoder may predict any id, so {name} cannot have padding=. "
            "Give padded tokens the weight 0 instead."
        )
    for role, token in tokens.items():
        if token is not None:
            check_counts(least=0, **{role: token})
            if token >= (embedding.vocabulary or 0):
                raise ValueError(
                    f"{role}={token} is outside the vocabulary of {embedding.vocabulary} ids."
                )


def _embedded(embedding: Embedding, mu: Measure) -> Measure:
    """Return the measure of the embedded tokens."""
    return embedding.condition(mu)[1]


def _points(model: InContextMap, mu: Measure) -> Points:
    return model.push(mu).points


def _mean(model: InContextMap, mu: Measure) -> Float[Array, " d"]:
    return model.push(mu).mean()


class _OneStack(InContextMap):
    """The base of `Encoder` and `Decoder`: an embedding, a stack and any output layer."""

    embedding: Embedding
    stack: Stack
    output: nnx.Linear | None
    fine_tuning_rate: float | None

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer of the embedding, if it has one."""
        return self.embedding.tokenizer

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return f = Λ(μ, ·) and ν = f♯μ. A key turns dropout on."""
        mu = as_context(mu)
        stack, tokens = self.stack.condition(_embedded(self.embedding, mu), key)
        f = query_function(_OneStack._answer, mu.dim, self, stack)
        return f, mu.with_points(self._read(tokens.points))

    def trajectory(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> list[Measure]:
        """Return the measure of the tokens after each block."""
        return self.stack.trajectory(_embedded(self.embedding, as_context(mu)), key)

    def _answer(self, stack: Function, x: Points, times: Times) -> Points:
        return self._read(stack(self.embedding._embed(x, times), times))

    def _read(self, tokens: Points) -> Points:
        return tokens if self.output is None else affine(self.output, tokens)


@final
class Encoder(_OneStack):
    """The encoder of a transformer, such as BERT: it maps each token to a vector, in its context.

    Use it to label tokens, or wrap it in `mtt.Readout` to label whole sequences. With `causal=True`
    it forecasts a series. It is an in-context map, on measures whose times are the positions.

    Args:
        embedding: The first layer, which says what the atoms are and how positions enter.
        out_dim: The size of a linear output. With none, the output is the last hidden state.
        depth: The number of blocks.
        heads: The number of heads in each block. Each has size width / heads, rounded up.
        hidden: The width of each block's MLP, by default 4 × width.
        dropout: The rate of `mtt.Dropout` on the embedding and on each sublayer's output.
        norm_first: Whether a sublayer is x + f(norm(x)), with one more norm after the last block.
            If not it is norm(x + f(x)), with one more norm before the first block, as in BERT.
        activation: The MLPs' activation.
        epsilon: The number that each layer norm adds to the variance.
        causal: Whether a query at time t sees only the atoms with time ≤ t.
        fine_tuning_rate: For a pretrained model, the peak rate that `fit` takes by default.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    References:
        Vaswani et al., Attention Is All You Need, 2017.

    >>> from flax import nnx
    >>> import mtt
    >>> rngs = nnx.Rngs(0)
    >>> embedding = mtt.sequence.Embedding(8, vocabulary=10, rngs=rngs)
    >>> encoder = mtt.sequence.Encoder(embedding, depth=1, rngs=rngs)
    >>> encoder.encode([3, 1, 4]).shape, encoder.pool([[3, 1, 4], [1, 5]]).shape
    ((3, 8), (2, 8))
    """

    def __init__(
        self,
        embedding: Embedding,
        out_dim: int | None = None,
        *,
        depth: int = 3,
        heads: int = 4,
        hidden: int | None = None,
        dropout: float = 0,
        norm_first: bool = True,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        epsilon: float = 1e-6,
        causal: bool = False,
        fine_tuning_rate: float | None = None,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        _check_embedding(embedding, "embedding")
        if out_dim is not None:
            check_counts(out_dim=out_dim)
        settings = Settings(depth, heads, hidden, dropout, norm_first, activation, epsilon, kernel)
        settings = settings.checked(embedding.width)
        _keep_settings(self, settings)
        self.embedding = embedding
        self.out_dim = out_dim
        self.causal = causal
        self.fine_tuning_rate = fine_tuning_rate
        self.stack = Stack(embedding.width, settings, causal=causal, rngs=rngs)
        self.output = None if out_dim is None else output_layer(embedding.width, out_dim, rngs)

    def encode(
        self,
        sequence: SequenceLike,
        weights: Numbers | None = None,
        *,
        times: Numbers | None = None,
    ) -> Float[Array, "*batch n d_out"]:
        """Return the output at each token.

        Args:
            sequence: Text, ids (n,), features (n, d) or a `Measure`. Or a list of them, of any
                lengths. Past a shorter one's end, its last row then repeats.
            weights: One for each token, uniform by default. For a batch, a list of such.
                Weight 0 masks a token. At either end it marks padding, which takes up no position.
            times: Likewise, and by default 0, 1, 2, … from the first live token.

        Returns:
            An array with a row for each token, and for a list a leading batch axis.
        """
        return call_compiled(_points, self, as_measure(self.embedding, sequence, weights, times))

    def pool(
        self,
        sequence: SequenceLike,
        weights: Numbers | None = None,
        *,
        times: Numbers | None = None,
    ) -> Float[Array, "*batch d_out"]:
        """Return one vector for the sequence: the weighted mean of the rows of `encode`.

        The arguments are those of `encode`.
        """
        return call_compiled(
            _mean, self, as_measure(self.embedding, sequence, weights, times), rows=False
        )


@final
class Decoder(_OneStack):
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
        _check_embedding(embedding, "embedding", stop=stop)
        width = embedding.width
        settings = Settings(depth, heads, hidden, dropout, norm_first, activation, epsilon, kernel)
        settings = settings.checked(width)
        _keep_settings(self, settings)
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
        return call_compiled(_points, self, as_measure(self.embedding, sequence, weights, times))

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
        _check_embedding(source, "source")
        written = source if target is None else target
        _check_embedding(written, "target", start=start, stop=stop)
        check_counts(least=0, start=start)
        width = source.width
        if written.width != width:
            raise ValueError(f"The embeddings must share a width, got {width} and {written.width}.")
        settings = Settings(depth, heads, hidden, dropout, norm_first, activation, epsilon, kernel)
        settings = settings.checked(width)
        _keep_settings(self, settings)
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
        written = _embedded(self.target_embedding, target)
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
        _, encoded = self.encoder.condition(_embedded(self.source, source), key)
        return self.decoder.memory_of(encoded)

    def _read(self, tokens: Points) -> Points:
        return affine(self.output, tokens)
