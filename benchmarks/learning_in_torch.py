"""A standard transformer in torch, and its training under AdamW or SOAP."""

import math
import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import torch  # pyright: ignore[reportMissingImports]
from torch import Tensor, nn  # pyright: ignore[reportMissingImports]
from torch.nn import functional as F  # pyright: ignore[reportMissingImports]

Optimizer = Literal["adamw", "soap"]
BATCH = 16


class Examples(NamedTuple):
    """Weighted atoms, queries and their targets, with a leading axis of examples."""

    points: np.ndarray
    weights: np.ndarray
    x: np.ndarray
    y: np.ndarray


class Block(nn.Module):
    """A pre-norm block, in which atoms and queries attend to the atoms."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        up, down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, h: Tensor, log_w: Tensor, first: int) -> Tensor:
        """The tokens from `first` on."""
        q, k, v = self.qkv(self.norm(h)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        n = log_w.shape[-1]
        mixed = F.scaled_dot_product_attention(q[:, :, first:], k[:, :, :n], v[:, :, :n], log_w)
        h = h[:, first:] + self.out(mixed.transpose(1, 2).flatten(-2))
        return h + self.mlp(h)


class Transformer(nn.Module):
    """Of width 32 and depth 3, as `mtt.Transformer`. Its last block answers only the queries."""

    def __init__(self, in_dim: int, out_dim: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(in_dim, 32)
        self.blocks = nn.ModuleList(Block(32, heads=4) for _ in range(3))
        self.output = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, out_dim))

    def forward(self, points: Tensor, weights: Tensor, x: Tensor) -> Tensor:
        """The answers at x."""
        h = self.embedding(torch.cat([points, x], 1))
        log_w = weights.log()[:, None, None]
        for block in self.blocks:
            h = block(h, log_w, points.shape[1] if block is self.blocks[-1] else 0)
        return self.output(h)


class Soap(torch.optim.Optimizer):
    """Adam in the eigenbases of the gradients' two covariances, with the settings of `mtt.soap`."""

    def __init__(self, parameters: Iterable[Tensor], rate: float) -> None:
        super().__init__(parameters, {"lr": rate})
        self.count = 0

    @torch.no_grad()
    def step(self) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """One update."""
        self.count += 1
        (group,) = self.param_groups
        rate = group["lr"] * math.sqrt(1 - 0.97**self.count) / (1 - 0.95**self.count)
        for parameter in group["params"]:
            parameter.sub_(self._direction(self.state[parameter], parameter.grad), alpha=rate)

    def _direction(self, state: dict, G: Tensor) -> Tensor:
        if not state:
            sides = G.shape if G.ndim == 2 else ()
            state |= {"mean": torch.zeros_like(G), "squares": torch.zeros_like(G)}
            state["covariances"] = [torch.zeros(side, side) for side in sides]
            state["bases"] = [torch.eye(side) for side in sides]
        mean, squares = state["mean"].lerp_(G, 0.05), state["squares"]
        if G.ndim < 2:
            return mean / (squares.lerp_(G**2, 0.03).sqrt() + 1e-8)

        L, R = state["bases"]
        squares.lerp_((L.T @ G @ R) ** 2, 0.03)
        direction = L @ (L.T @ mean @ R / (squares.sqrt() + 1e-8)) @ R.T
        for axis, A in enumerate((G, G.T)):
            covariance = state["covariances"][axis].lerp_(A @ A.T, 0.03)
            if self.count % 10 == 0:
                basis = state["bases"][axis]
                images = covariance @ basis / covariance.trace().clamp(min=1e-30)
                order = (basis * images).sum(0).abs().argsort(descending=True)
                state["bases"][axis] = torch.linalg.qr((images + 1e-7 * basis)[:, order]).Q
                state["squares"] = state["squares"].index_select(axis, order)
        return direction


def train(
    data: Examples, optimizer: Optimizer, rate: float, steps: int
) -> tuple[Transformer, float]:
    """The model and the seconds, on fresh examples in each step, with `fit`'s schedules."""
    batches = zip(*(torch.from_numpy(array).split(BATCH)[:steps] for array in data), strict=True)
    start = time.perf_counter()
    torch.manual_seed(0)
    model = Transformer(data.x.shape[-1], data.y.shape[-1])
    if optimizer == "adamw":
        rule = torch.optim.AdamW(model.parameters(), rate, weight_decay=1e-4, fused=True)
    else:
        rule = Soap(model.parameters(), rate)
    for step, (points, weights, x, y) in enumerate(batches):
        rule.param_groups[0]["lr"] = rate * _share(optimizer, step, steps)
        rule.zero_grad()
        F.mse_loss(model(points, weights, x), y).backward()
        if optimizer == "adamw":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        rule.step()
    return model, time.perf_counter() - start


def _share(optimizer: Optimizer, step: int, steps: int) -> float:
    warmup = steps // (10 if optimizer == "adamw" else 20)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    progress = (step - warmup) / (steps - warmup)
    return (1 + math.cos(math.pi * progress)) / 2 if optimizer == "adamw" else 1 - progress


def answers(model: Transformer, data: Examples) -> np.ndarray:
    """At each example's queries."""
    with torch.no_grad():
        return model(*map(torch.from_numpy, data[:3])).numpy()
