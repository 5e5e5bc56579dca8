"""The classical transformer, as the special case of atoms with times and uniform weights."""

from mtt.sequence import _saved as _saved
from mtt.sequence._atoms import check_ids as check_ids
from mtt.sequence._atoms import patches, tokens
from mtt.sequence._attention import attention
from mtt.sequence._embedding import Embedding
from mtt.sequence._influence import influence
from mtt.sequence._inputs import Given as Given
from mtt.sequence._inputs import as_measure as as_measure
from mtt.sequence._inputs import each as each
from mtt.sequence._inputs import ids_of as ids_of
from mtt.sequence._inputs import is_batch as is_batch
from mtt.sequence._inputs import numbered as numbered
from mtt.sequence._inputs import right_padded as right_padded
from mtt.sequence._models import Decoder, Encoder, EncoderDecoder
from mtt.sequence._positions import sinusoids
from mtt.sequence._pretrained import from_pretrained
from mtt.sequence._stack import exact_gelu as exact_gelu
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
