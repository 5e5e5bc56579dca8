"""Transformers on sequences: embeddings, encoders, decoders, and pretrained language models.

A sequence is a measure whose atoms have times. With uniform weights, these are the usual models.
"""

from mtt.sequence import _saved as _saved
from mtt.sequence._atoms import patches, tokens
from mtt.sequence._attention import attention
from mtt.sequence._decoder import Decoder
from mtt.sequence._embedding import Embedding
from mtt.sequence._encoder import Encoder
from mtt.sequence._encoder_decoder import EncoderDecoder
from mtt.sequence._influence import influence
from mtt.sequence._positions import sinusoids
from mtt.sequence._pretrained import from_pretrained
from mtt.sequence._tokenizer import Tokenizer

__all__ = [
    "Decoder",
    "Embedding",
    "Encoder",
    "EncoderDecoder",
    "Tokenizer",
    "attention",
    "from_pretrained",
    "influence",
    "patches",
    "sinusoids",
    "tokens",
]
