"""Small sequence models for the tests, and the same models in flax's own layers."""

import functools
from pathlib import Path

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from helpers import randomised

from mtt import sequence

V, WIDTH = 11, 8
REFERENCES = Path(__file__).parents[1] / "sequence" / "references"


def embedding(width=WIDTH, **options):
    options = options if "features" in options else {"vocabulary": V} | options
    return sequence.Embedding(width, rngs=nnx.Rngs(1), **options)


@functools.cache
def build(name):
    sizes = {"depth": 2, "heads": 2, "hidden": 6, "dropout": 0.25, "rngs": nnx.Rngs(0)}
    learned = {"positions": "learned", "length": 48}
    return randomised(
        {
            "encoder": lambda: sequence.Encoder(embedding(), 3, **sizes),
            "norm last": lambda: sequence.Encoder(embedding(**learned), norm_first=False, **sizes),
            "decoder": lambda: sequence.Decoder(embedding(**learned), **sizes),
            "series": lambda: sequence.Encoder(embedding(features=2), causal=True, **sizes),
            "both": lambda: sequence.EncoderDecoder(
                embedding(), embedding(**learned), start=0, **sizes
            ),
        }[name]()
    )


def sinusoids(times, width):
    return np.array(
        [
            [
                (np.cos if j % 2 else np.sin)(t / 10000 ** (2 * (j // 2) / width))
                for j in range(width)
            ]
            for t in times
        ]
    )


def flax_attention(layer, x, context, causal, seen=None):
    """The keys get a bias too, which mtt does without."""
    stacks = {"query": layer.Q, "key": layer.K, "value": layer.V}
    biases = {"query": layer.Q_bias, "key": 3 * layer.Q_bias, "value": layer.V_bias}
    parameters = {
        name: {"kernel": stack[...].transpose(2, 0, 1), "bias": biases[name][...]}
        for name, stack in stacks.items()
    }
    parameters["out"] = {"kernel": layer.W[...].transpose(0, 2, 1), "bias": layer.W_bias[...]}
    y, sown = flax.linen.MultiHeadAttention(layer.heads).apply(
        {"params": parameters},
        x,
        context,
        mask=flax.linen.make_causal_mask(x[:, 0]) if causal else None,
        sow_weights=True,
        mutable="intermediates",
    )
    if seen is not None:
        seen += sown["intermediates"]["attention_weights"]
    return y


def flax_stack(table, stack, ids, causal, memory=None, seen=None):
    n, first = len(ids), stack.norm_first
    learned = table.positions == "learned"
    x = table.table[...][ids]
    x += table.position_table[0, :n] if learned else sinusoids(range(n), x.shape[1])

    def sublayer(x, norm, f):
        return x + f(norm(x)) if first else norm(x + f(x))

    x = x if first else stack.norm(x)
    for block in stack.blocks:
        up, down = block.mlp.layers
        x = sublayer(
            x,
            block.mixer_norm,
            lambda x, b=block: flax_attention(b.mixer, x, x, causal, seen),
        )
        if memory is not None:
            x = sublayer(
                x,
                block.cross_norm,
                lambda x, b=block: flax_attention(b.cross, x, memory, False, seen),
            )
        x = sublayer(x, block.mlp_norm, lambda x, up=up, down=down: down(jax.nn.gelu(up(x))))
    return stack.norm(x) if first else x


@jax.jit
def in_flax(model, *ids):
    """The outputs, and each attention's matrices (H, m, n) in the order in which they act."""
    seen, ids = [], [jnp.asarray(x) for x in ids]
    if isinstance(model, sequence.EncoderDecoder):
        memory = flax_stack(model.source, model.encoder, ids[0], False, None, seen)
        x = flax_stack(model.target, model.decoder, ids[1], True, memory, seen)
    else:
        causal = isinstance(model, sequence.Decoder)
        x = flax_stack(model.embedding, model.stack, ids[0], causal, None, seen)
    return x if model.output is None else model.output(x), seen
