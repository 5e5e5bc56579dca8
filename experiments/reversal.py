"""Claim: an encoder-decoder learns to reverse sequences of varying length, to 99% exact match.

Each kind of position gets the same data, steps and seed. A held-out sequence never occurs in
training. It counts as right if greedy generation returns all of its reversal, and then stops.
"""

import sys
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import tyro
from flax import nnx

import mtt
from mtt import sequence

DIGITS, START, STOP = 10, 10, 11
LEARNT = 0.99  # the share of held-out strings that a model which has learnt the task reverses


@dataclass(frozen=True)
class Config:
    """Train on reversals with each kind of position, and test within and beyond their lengths."""

    steps: int = 4000
    examples: int = 60_000
    lengths: tuple[int, int] = (4, 16)
    """The shortest and the longest sequence in training."""
    beyond: tuple[int, ...] = (17, 18, 20, 24)
    """Longer lengths to test on."""
    tests: int = 1000
    """How many sequences to test on, in each column."""
    seed: int = 0


def distinct(rng: np.random.Generator, count: int, low: int, high: int) -> list[tuple[int, ...]]:
    """Different sequences of digits, in the order in which they were first drawn."""
    found: dict[tuple[int, ...], None] = {}
    while len(found) < count:
        found[tuple(rng.integers(DIGITS, size=rng.integers(low, high + 1)).tolist())] = None
    return list(found)


def build(positions: Any, longest: int, seed: int) -> sequence.EncoderDecoder:
    """A learned table has rows for the longer tests too, though training never reaches them."""
    rngs, length = nnx.Rngs(seed), longest + 2 if positions == "learned" else None
    source, target = (
        sequence.Embedding(64, vocabulary=DIGITS + 2, positions=positions, length=length, rngs=rngs)
        for _ in range(2)
    )
    return sequence.EncoderDecoder(
        source, target, start=START, stop=STOP, depth=2, hidden=128, rngs=rngs
    )


def exact_match(model: sequence.EncoderDecoder, sources: list[tuple[int, ...]]) -> float:
    """The share of the sources that the model reverses without a fault."""
    steps = max(map(len, sources)) + 1
    outputs = model.generate(sources, steps, capacity=steps + 1)
    return float(np.mean([tuple(y) == x[::-1] for x, y in zip(sources, outputs, strict=True)]))


def main(config: Config) -> None:
    """Print the table, and fail if no kind of position learns the task."""
    rng, (low, high) = np.random.default_rng(config.seed), config.lengths
    drawn = distinct(rng, config.tests + config.examples, low, high)
    tests = {f"{low} to {high}, held out": drawn[: config.tests]}
    tests |= {f"Length {n}": distinct(rng, config.tests, n, n) for n in config.beyond}
    sources, longest = drawn[config.tests :], max(high, *config.beyond)
    reversals = [source[::-1] for source in sources]
    model = build("learned", longest, config.seed)
    data = mtt.tasks.teacher_forcing(model, reversals, sources=sources, holdout=0)

    print("| Positions |", " | ".join(tests), "| Seconds |\n" + "|---" * (len(tests) + 2) + "|")
    best = 0.0
    for positions in ("sinusoidal", "learned", "appended"):
        start, model = time.perf_counter(), build(positions, longest, config.seed)
        fitted = mtt.fit(model, data, config.steps, batch_size=32, seed=config.seed, progress=False)
        seconds = time.perf_counter() - start
        scores = [exact_match(fitted.model, column) for column in tests.values()]
        cells = [positions, *(f"{score:.1%}" for score in scores), f"{seconds:.0f}"]
        print("|", " | ".join(cells), "|", flush=True)
        best = max(best, scores[0])
    if best < LEARNT:
        sys.exit(f"No model learnt the task: the best exact match is {best:.1%}.")


if __name__ == "__main__":
    main(tyro.cli(Config))
