"""What the encoder, the decoder and the encoder-decoder share."""

from flax import nnx
from jaxtyping import PRNGKeyArray

from mtt._util import check_counts, describe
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
    query_function,
)
from mtt.measure import Measure
from mtt.sequence._embedding import Embedding
from mtt.sequence._stack import Settings, Stack
from mtt.sequence._tokenizer import Tokenizer


def keep_settings(model: Model, settings: Settings) -> None:
    """Store the settings as attributes, from which `mtt.save` learns how to build the model."""
    kept = settings._replace(activation=as_attribute(settings.activation, "activation"))._asdict()
    for name in kept.keys() - {"kernel"}:
        setattr(model, name, kept[name])


def check_embedding(embedding: object, name: str, **tokens: int | None) -> None:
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


def embedded(embedding: Embedding, mu: Measure) -> Measure:
    """Return the measure of the embedded tokens."""
    return embedding.condition(mu)[1]


def pushed_points(model: InContextMap, mu: Measure) -> Points:
    """Return the model's output at each token."""
    return model.push(mu).points


class OneStack(InContextMap):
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
        stack, tokens = self.stack.condition(embedded(self.embedding, mu), key)
        f = query_function(OneStack._answer, mu.dim, self, stack)
        return f, mu.with_points(self._read(tokens.points))

    def trajectory(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> list[Measure]:
        """Return the measure of the tokens after each block."""
        return self.stack.trajectory(embedded(self.embedding, as_context(mu)), key)

    def _answer(self, stack: Function, x: Points, times: Times) -> Points:
        return self._read(stack(self.embedding._embed(x, times), times))

    def _read(self, tokens: Points) -> Points:
        return tokens if self.output is None else affine(self.output, tokens)
