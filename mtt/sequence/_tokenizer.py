"""Turns text into ids, and ids into text."""

import functools
import json
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from jaxtyping import Int

from mtt._util import Numbers, describe, require
from mtt.sequence._atoms import check_ids, id_array


@final
@dataclass(frozen=True, repr=False)
class Tokenizer:
    """A Hugging Face tokenizer, as an immutable value that is saved with its model.

    Pass it to an `Embedding`, so that the model takes and returns text. A pretrained model has its
    own, as `model.tokenizer`. It never pads or truncates, whatever its definition says.

    Args:
        definition: The text of a `tokenizer.json`.

    >>> import mtt
    >>> words = '{"type": "WordLevel", "vocab": {"?": 0, "to": 1, "be": 2}, "unk_token": "?"}'
    >>> tokenizer = mtt.sequence.Tokenizer(
    ...     '{"pre_tokenizer": {"type": "Whitespace"}, "model": %s}' % words
    ... )
    >>> tokenizer.encode("to be or").tolist()
    [1, 2, 0]
    """

    definition: str

    def __post_init__(self) -> None:
        if not (isinstance(self.definition, str) and self.definition.lstrip().startswith("{")):
            raise ValueError(
                f"A Tokenizer takes the text of a tokenizer.json, got {describe(self.definition)}."
            )

    def __repr__(self) -> str:
        return "Tokenizer(...)"

    def encode(self, text: str) -> Int[np.ndarray, " n"]:
        """Return the ids of a text, with any special tokens that the model expects around it."""
        if not isinstance(text, str):
            raise ValueError(f"text must be one string, got {describe(text)}.")
        return np.array(_compiled(self.definition).encode(text).ids, np.int32)

    def decode(self, ids: Numbers) -> str:
        """Return the text of some ids, (n,), without the special tokens."""
        return _compiled(self.definition).decode(self._known(ids))

    def pieces(self, sequence: str | Numbers) -> list[str]:
        """Return the text of each token in a text or in some ids, as labels for a picture."""
        if isinstance(sequence, str):
            sequence = self.encode(sequence)
        ids = self._known(sequence)
        return [_compiled(self.definition).decode([i], skip_special_tokens=False) for i in ids]

    def _continuation(self, prompt: np.ndarray, new: np.ndarray) -> str:
        """Return the text that new ids add to a prompt. Alone, they might lose a leading space.

        A model's vocabulary may be padded with ids that have no text.
        """
        size = _compiled(self.definition).get_vocab_size()
        prompt = prompt[prompt < size]
        new = new[new < size]
        start = self.decode(prompt)
        whole = self.decode(np.concatenate([prompt, new]))
        if whole.startswith(start):
            return whole.removeprefix(start)
        return self.decode(new)

    def _known(self, ids: Numbers) -> list[int]:
        """Return the ids as a list, and refuse any outside the vocabulary."""
        array = id_array(ids, "ids")
        check_ids(array, _compiled(self.definition).get_vocab_size(), "the tokenizer's vocabulary")
        return array.tolist()


@functools.lru_cache(maxsize=8)
def _compiled(definition: str) -> Any:  # the optional library's class depends on its version
    """Build the library's own tokenizer from a definition, with padding and truncation off."""
    library = require("tokenizers", "Text", "pretrained")
    try:
        whole = json.dumps(json.loads(definition) | {"padding": None, "truncation": None})
        tokenizer = library.Tokenizer.from_str(whole)
        if hasattr(tokenizer, "compile"):  # from 1.0 on
            return tokenizer.compile()
        return tokenizer
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"The tokenizer's definition cannot be read: {error}") from error
