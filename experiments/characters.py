"""Claim: a small decoder predicts the characters of real text better than a trigram model does.

The text is Python's own help topics, which differ a little between versions of Python. Many
paragraphs occur in several topics, so only the first copy of each is kept. The last tenth is held
out, and both models score the same characters of it, in the same windows.
"""

import sys
import time
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np
import tyro
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view

import mtt
from mtt import sequence


@dataclass(frozen=True)
class Config:
    """Train a character-level decoder, and compare it with a trigram model."""

    steps: int = 3000
    window: int = 64
    validate: bool = False
    """Leave the last tenth out altogether, and score the tenth before it. Use this to tune."""
    seed: int = 0


def corpus() -> str:
    """Each distinct paragraph, on one line."""
    paragraphs = (part.split() for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n".join(dict.fromkeys(" ".join(words) for words in paragraphs if words))


def trigram_loss(train: np.ndarray, windows: np.ndarray, size: int) -> float:
    """Interpolated Kneser-Ney, with each order's discount from its counts of ones and twos."""

    def smoothed(counts: np.ndarray, lower: np.ndarray) -> np.ndarray:
        once, twice = (counts == 1).sum(), (counts == 2).sum()
        discount = (once + 1) / (once + 2 * twice + 2)
        kept, total = np.maximum(counts - discount, 0), counts.sum(-1, keepdims=True)
        p = (kept + (total - kept.sum(-1, keepdims=True)) * lower) / np.maximum(total, 1)
        return np.where(total > 0, p, lower)

    counts = np.zeros((size, size, size))
    np.add.at(counts, tuple(sliding_window_view(train, 3).T), 1)
    continued = (counts > 0).sum(0)  # after how many characters each pair occurs
    unigram = smoothed((continued > 0).sum(0), np.full(size, 1 / size))
    trigram = smoothed(counts, smoothed(continued, unigram))
    # A window's first prediction has only one character to go on.
    first = smoothed(counts.sum(0), unigram)[windows[:, 0], windows[:, 1]]
    others = trigram[windows[:, :-2], windows[:, 1:-1], windows[:, 2:]]
    return float(-np.log(np.column_stack([first, others])).mean())


def main(config: Config) -> None:
    """Print both losses and a sample, and fail if the decoder is not the better."""
    text = corpus()
    alphabet, ids = np.unique(list(text), return_inverse=True)
    tenth = len(ids) // 10
    ids = ids[:-tenth] if config.validate else ids
    train, held_out = ids[:-tenth], ids[-tenth:]
    seen = sliding_window_view(train, config.window + 1)[::7]
    unseen = sliding_window_view(held_out, config.window + 1)[:: config.window]

    rngs = nnx.Rngs(config.seed)
    embedding = sequence.Embedding(96, vocabulary=len(alphabet), rngs=rngs)
    model = sequence.Decoder(embedding, depth=3, hidden=256, rngs=rngs)
    holdout = len(seen) + np.arange(len(unseen))
    data = mtt.tasks.teacher_forcing(model, np.concatenate([seen, unseen]), holdout=holdout)
    start = time.perf_counter()
    model = mtt.fit(model, data, config.steps, seed=config.seed, progress=False).model
    seconds = time.perf_counter() - start

    loss = mtt.evaluate(model, data)["cross_entropy"]
    baseline = trigram_loss(train, unseen, len(alphabet))
    print(f"\n{len(train):,} characters to train on, {len(held_out):,} held out; {seconds:.0f} s\n")
    print("| Model | Held-out nats per character |\n|---|---|")
    print(f"| Trigram | {baseline:.3f} |\n| Decoder | {loss:.3f} |\n")
    prompt = np.searchsorted(alphabet, list("The "))
    new = model.generate(prompt, config.window - len(prompt), key=config.seed, top_p=0.9)
    print("A sample:", repr("".join(alphabet[[*prompt, *new]])))
    if not loss < baseline:
        sys.exit("The decoder's loss is not below the trigram model's.")


if __name__ == "__main__":
    main(tyro.cli(Config))
