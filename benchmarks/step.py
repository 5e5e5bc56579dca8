"""Claim: a whole Adam step of a `Transformer` is ahead of the same model in torch.

All contenders start from the same parameters and batch, and must give the same losses.
"""

from dataclasses import dataclass
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch  # pyright: ignore[reportMissingImports]
import tyro
from flax import nnx
from racing import Contender, race, ratio, row

import mtt

SHAPES = ((16, 64), (16, 512), (2, 2048))  # (batch, atoms)
RATE = 1e-3


@dataclass(frozen=True)
class Config:
    """Time a training step of 3 blocks of width 64 in mtt, in torch, and on flax's attention."""

    rounds: int = 9
    """The contenders take turns this many times, and each reports its median."""
    seed: int = 0


def on_flax(model: Any, mu: mtt.Measure) -> jax.Array:
    """The model's forward pass in flax's own layers and attention."""
    x = model.embedding(mu.points)
    for block in model.blocks.layers:
        layer, h = block.mixer, block.mixer_norm(x)
        q, k, v = (jnp.einsum("nd,hkd->nhk", h, M[...]) for M in (layer.Q, layer.K, layer.V))
        mixed = flax.linen.dot_product_attention(q, k, v, jnp.log(mu.weights)[None, None])
        x += jnp.einsum("nhk,hdk->nd", mixed, layer.W[...])
        up, down = block.mlp.layers
        x += down(jax.nn.gelu(up(block.mlp_norm(x))))
    return model.output(model.norm(x))


def in_jax(forward: Any, model: Any, batch: mtt.Measure, y: np.ndarray) -> Contender:
    """Adam steps on a forward pass of (model, measure)."""
    adam = optax.adam(RATE)
    state, structure = jax.tree.flatten((model, adam.init(model)))
    data = batch, jnp.asarray(y)

    @jax.jit
    def step(state: list[jax.Array], batch: mtt.Measure, y: jax.Array) -> Any:
        def loss(model: mtt.Transformer) -> jax.Array:
            return ((jax.vmap(forward, (None, 0))(model, batch) - y) ** 2).mean()

        model, moments = jax.tree.unflatten(structure, state)
        value, gradient = jax.value_and_grad(loss)(model)
        changes, moments = adam.update(gradient, moments)
        return jax.tree.leaves((optax.apply_updates(model, changes), moments)), value

    def run() -> float:
        state[:], value = jax.block_until_ready(step(state, *data))
        return float(value)

    return Contender(run, lambda first: [np.array([first, run(), run()])])


def in_torch(model: Any, batch: mtt.Measure, y: np.ndarray) -> Contender:
    """The same model, with one product for q, k and v, and torch's fused Adam."""
    F, parameters = torch.nn.functional, []
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"

    def tensor(array: Any) -> Any:
        return torch.tensor(np.array(array, "f", order="C"), device=device)

    def learnt(array: Any) -> Any:
        parameters.append(tensor(array).requires_grad_())
        return parameters[-1]

    def linear(layer: Any) -> tuple[Any, Any]:
        return learnt(layer.kernel[...].T), learnt(layer.bias[...])

    def norm(layer: Any) -> tuple[Any, ...]:
        return (model.width,), learnt(layer.scale[...]), learnt(layer.bias[...]), layer.epsilon

    def block(source: Any) -> tuple[Any, ...]:
        layer = source.mixer
        qkv = np.concatenate([layer.Q[...], layer.K[...], layer.V[...]]).reshape(-1, model.width)
        out = layer.W[...].swapaxes(0, 1).reshape(model.width, -1)
        norms = norm(source.mixer_norm), norm(source.mlp_norm)
        return *norms, learnt(qkv), learnt(out), *map(linear, source.mlp.layers)

    blocks = [block(source) for source in model.blocks.layers]
    embedding, last_norm, output = linear(model.embedding), norm(model.norm), linear(model.output)
    points, mask, target = (
        tensor(batch.points),
        tensor(batch.weights).log()[:, None, None],
        tensor(y),
    )
    adam = torch.optim.Adam(parameters, RATE, fused=True)

    def run() -> float:
        x = F.linear(points, *embedding)
        for first_norm, second_norm, qkv, out, up, down in blocks:
            h = F.linear(F.layer_norm(x, *first_norm), qkv).unflatten(-1, (3, model.heads, -1))
            mixed = F.scaled_dot_product_attention(*h.permute(2, 0, 3, 1, 4), attn_mask=mask)
            x = x + F.linear(mixed.transpose(1, 2).flatten(-2), out)
            h = F.linear(F.layer_norm(x, *second_norm), *up)
            x = x + F.linear(F.gelu(h, approximate="tanh"), *down)
        loss = F.mse_loss(F.linear(F.layer_norm(x, *last_norm), *output), target)
        adam.zero_grad()
        loss.backward()
        adam.step()
        return loss.item()

    return Contender(run, lambda first: [np.array([first, run(), run()])])


def main(config: Config) -> None:
    """Print the table."""
    row("Batch, atoms", "mtt ms", "torch ms", "flax ms", "torch / mtt", "flax / mtt", heading=True)
    for size, atoms in SHAPES:
        rng = np.random.default_rng(config.seed)
        x = rng.normal(size=(size, atoms, 2))
        batch, y = mtt.Measure(x, rng.uniform(0.1, 1, (size, atoms))), np.sin(x)
        model = mtt.Transformer(2, 2, width=64, depth=3, heads=4, rngs=nnx.Rngs(config.seed))
        field = {
            "mtt": in_jax(lambda model, mu: model.push(mu).points, model, batch, y),
            "torch": in_torch(model, batch, y),
            "flax": in_jax(on_flax, model, batch, y),
        }
        ms = race(field, config.rounds)
        ratios = [ratio(ms[peer], ms["mtt"]) for peer in ("torch", "flax")]
        row(f"{size}, {atoms}", *(f"{t:.1f}" for t in ms.values()), *ratios)


if __name__ == "__main__":
    main(tyro.cli(Config))
