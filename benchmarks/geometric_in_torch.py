"""`GeometricTransformer` in torch, with the same parameters, as a peer to race.

torch's fused attention has no log-mass that can be differentiated. So each call gets one more key,
of logit 0, whose share tells the mass. No matrix of queries by keys is then stored.
"""

import math

import numpy as np
import torch  # pyright: ignore[reportMissingImports]
from flax import nnx
from torch import Tensor  # pyright: ignore[reportMissingImports]
from torch.nn import functional as F  # pyright: ignore[reportMissingImports]

import mtt

Parameters = dict[str, Tensor]

PACE = 0.3  # the inducing atoms' places are their parameters times this


def parameters_of(model: nnx.Module, device: str = "cpu") -> Parameters:
    """By their paths."""
    flat = nnx.to_flat_state(nnx.state(model, nnx.Param))
    arrays = {".".join(map(str, path)): np.asarray(value[...]) for path, value in flat}
    return {name: torch.tensor(x, device=device, requires_grad=True) for name, x in arrays.items()}


def push(model: mtt.GeometricTransformer, theta: Parameters, x: Tensor, w: Tensor) -> Tensor:
    """The images of the atoms: of one measure with inducing atoms, and otherwise of a batch."""
    mix = _mix_directly if model.inducing is None else _mix_by_inducing
    h = _linear(theta, "embedding", x)
    for index in range(model.depth):
        block = _within(theta, f"blocks.maps.{index}.")
        h = h + mix(_within(block, "mixer."), model.heads, x, _soft_norm(h), w)
        normed = _soft_norm(h)
        gated = _linear(block, "mlp.up", normed) * F.silu(_linear(block, "mlp.gate", normed))
        h = h + _linear(block, "mlp.down", gated)
    return _linear(theta, "output", h)


def _mix_directly(theta: Parameters, heads: int, x: Tensor, h: Tensor, w: Tensor) -> Tensor:
    def split(rows: Tensor) -> Tensor:
        return rows.unflatten(2, (heads, -1)).transpose(1, 2)

    q, k, v = (split(_linear(theta, name, h)) for name in ("query", "key", "value"))
    gamma = theta["log_gamma"].exp()[:, None, None]
    y = x[:, None].expand(-1, heads, -1, -1)
    keys = [k, y, _square(y), torch.ones_like(y[..., :1])]
    found = _attend_in_batch(_queries(q, y, gamma), keys, [v, y], w.log())
    means, places, share, _ = found.split([v.shape[-1], x.shape[-1], 1, 1], -1)
    joined = torch.cat([means, gamma.sqrt() * (places - share * y), share], -1)
    return joined.transpose(1, 2).flatten(2) @ theta["output.kernel"]


def _mix_by_inducing(theta: Parameters, heads: int, x: Tensor, h: Tensor, w: Tensor) -> Tensor:
    def split(rows: Tensor) -> Tensor:
        return rows.unflatten(1, (heads, -1)).transpose(0, 1)

    q, k, v = (split(_linear(theta, name, h)) for name in ("query", "key", "value"))
    size, space = v.shape[-1], x.shape[-1]
    gamma, own_gamma = (theta[name].exp()[:, None, None] for name in ("log_gamma", "own_log_gamma"))
    z = PACE * theta["places"].reshape(heads, -1, space)
    y = x.expand(heads, -1, -1)

    keys = [k, y, _square(y), torch.ones_like(y[..., :1])]
    found = _attend(_queries(split(theta["own_queries"]), z, own_gamma), keys, [v, y], w.log())
    means, places, share, rest = found.split([size, space, 1, 1], -1)
    means, places, log_mass = means / share, places / share, (share / rest).log()

    seen = _soft_norm(torch.cat([means, own_gamma.sqrt() * (places - z), share, z], -1))
    gated = _linear(theta, "up", seen) * F.silu(_linear(theta, "gate", seen))
    changes = _linear(theta, "down", torch.cat([seen, gated], -1))
    dv, dk, dy, dz, gain, tightness = changes.split([size, k.shape[-1], space, space, 1, 1], -1)
    log_weight = log_mass + torch.log1p(gamma + own_gamma) * space / 2 + gain
    z = z + dz / own_gamma.sqrt()
    r = F.softplus(tightness) / math.log(2)
    keys = [split(theta["own_keys"]) + dk, r * z, r * _square(z) - log_weight / gamma, r]
    values = [means + dv, places + dy / own_gamma.sqrt()]
    uniform = torch.full(z.shape[1:2], -math.log(z.shape[1]))

    found = _attend(_queries(q, y, gamma), keys, values, uniform)
    means, places, share, _ = found.split([size, space, 1, 1], -1)
    joined = torch.cat([means, gamma.sqrt() * (places - share * y), share], -1)
    return joined.transpose(0, 1).flatten(1) @ theta["output.kernel"]


def _queries(q: Tensor, x: Tensor, gamma: Tensor) -> Tensor:
    nearness = torch.cat([2 * x, -torch.ones_like(x[..., :1]), -_square(x)], -1)
    return torch.cat([q / math.sqrt(q.shape[-1]), gamma * nearness], -1)


def _attend(queries: Tensor, keys: list[Tensor], values: list[Tensor], log_w: Tensor) -> Tensor:
    keys, values = ([part[None] for part in parts] for parts in (keys, values))
    return _attend_in_batch(queries[None], keys, values, log_w[None])[0]


def _attend_in_batch(q: Tensor, keys: list[Tensor], values: list[Tensor], log_w: Tensor) -> Tensor:
    """share × (the averages, 1), and then 1 − share."""
    one = torch.ones_like(values[0][..., :1])
    v = F.pad(torch.cat([*values, one], -1), (0, 1, 0, 1))
    v[..., -1, -1] = 1
    # The fused kernel wants a multiple of 4 on a GPU, and the size of the values on a CPU.
    missing = -q.shape[-1] % 4 if q.is_cuda else v.shape[-1] - q.shape[-1]
    q, k = F.pad(q, (0, missing)), F.pad(torch.cat(keys, -1), (0, missing, 0, 1))
    mask = F.pad(log_w, (0, 1))[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=1)


def _within(theta: Parameters, prefix: str) -> Parameters:
    return {name.removeprefix(prefix): x for name, x in theta.items() if name.startswith(prefix)}


def _linear(theta: Parameters, name: str, x: Tensor) -> Tensor:
    return F.linear(x, theta[f"{name}.kernel"].T, theta[f"{name}.bias"])


def _square(x: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True)


def _soft_norm(h: Tensor) -> Tensor:
    return h * torch.rsqrt(1 + h.square().mean(-1, keepdim=True) / 4)
