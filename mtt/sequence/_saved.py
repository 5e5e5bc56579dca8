"""The names under which this package's classes are saved and pickled. They must never change."""

from mtt.saving import add_pickled, add_saved
from mtt.sequence._decoder import Decoder
from mtt.sequence._embedding import Embedding
from mtt.sequence._encoder import Encoder
from mtt.sequence._encoder_decoder import EncoderDecoder
from mtt.sequence._stack import Stack, exact_gelu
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

add_pickled("Tokenizer", Tokenizer, "definition")
add_pickled("Stack", Stack)
