"""The names of this package's classes in a saved model. They are part of the format."""

from mtt._util import add_saved
from mtt.sequence._embedding import Embedding
from mtt.sequence._models import Decoder, Encoder, EncoderDecoder
from mtt.sequence._stack import exact_gelu
from mtt.sequence._tokenizer import Tokenizer

add_saved("Tokenizer", Tokenizer, "definition")
add_saved(
    "Embedding",
    Embedding,
    "width vocabulary features positions length axes segments tokenizer padding exact_angles",
)
add_saved(
    "Encoder",
    Encoder,
    "embedding out_dim depth heads hidden dropout norm_first activation epsilon "
    "causal fine_tuning_rate",
)
add_saved(
    "Decoder",
    Decoder,
    "embedding depth heads hidden dropout norm_first activation epsilon tied stop fine_tuning_rate",
)
add_saved(
    "EncoderDecoder",
    EncoderDecoder,
    "source target start stop depth heads hidden dropout norm_first activation epsilon",
)
add_saved("mtt.exact_gelu", exact_gelu)
