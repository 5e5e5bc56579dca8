"""Claim: mtt generates from distilgpt2 at least as fast as the transformers package.

Both decode greedily in float32 with their caches, never stop early, and must return the same
tokens. The time is that of a whole call, prompt included and compilation left out.
"""

from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import torch  # pyright: ignore[reportMissingImports]
import transformers  # pyright: ignore[reportMissingImports]
import tyro
from racing import Contender, race, ratio, row

import mtt

SHAPES = [(1, 16, 64), (8, 16, 64), (1, 512, 64)]  # prompts, their length, and new tokens


@dataclass(frozen=True)
class Config:
    """Time greedy generation beside transformers."""

    model: str = "distilbert/distilgpt2"
    rounds: int = 5


def main(config: Config) -> None:
    """Print the table."""
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    lm = mtt.sequence.from_pretrained(config.model)
    peer: Any = transformers.AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
    peer = peer.to(device).eval()
    peer.generation_config.eos_token_id = None
    text = lm.tokenizer.encode(" ".join(topics["assignment"].split()))

    def contenders(prompts: np.ndarray, steps: int) -> dict[str, Contender]:
        ids = torch.tensor(prompts, dtype=torch.long, device=device)
        settings = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
        return {
            "mtt": Contender(lambda: lm.generate(prompts, steps, stop=()), list),
            "torch": Contender(
                lambda: peer.generate(ids, max_new_tokens=steps, **settings).cpu(),
                lambda out: list(out[:, -steps:].numpy()),
            ),
        }

    print(f"\ntransformers {transformers.__version__}, on {device}")
    names = "mtt tokens/s", "transformers tokens/s", "mtt / transformers"
    row("Prompts, their length, new tokens", *names, heading=True)
    for count, length, steps in SHAPES:
        ms = race(contenders(text[: count * length].reshape(count, -1), steps), config.rounds)
        rates = [f"{1e3 * count * steps / ms[name]:.1f}" for name in ("mtt", "torch")]
        row(f"{count}, {length}, {steps}", *rates, ratio(ms["torch"], ms["mtt"]))


if __name__ == "__main__":
    main(tyro.cli(Config))
