"""Attention and a whole step, beside `jax.nn` and cuDNN, which get no weights, and torch."""

import functools
import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array

from mtt.cli._check._rows import Check, Found
from mtt.kernels import (
    Averages,
    Flash,
    Kernel,
    Keys,
    Queries,
    Times,
    Values,
    Weights,
    attend,
    has_cuda,
)
from mtt.measure import Measure
from mtt.models import Transformer

Call = Callable[[], object]
Make = Callable[[Kernel | None], Call]

_ROUNDS = 5
_HEADS = 4
_LEAST_SECONDS = 0.05  # a round repeats a shorter call, or it would time the wait for the device


class _Size(NamedTuple):
    batch: int
    atoms: int
    head: int

    def __str__(self) -> str:
        return f"{self.batch} × {self.atoms:,} atoms, {_HEADS} heads of {self.head}"


@dataclass(frozen=True)
class _Unweighted(Kernel):
    implementation: Literal["xla", "cudnn"]

    def average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        dtype = jnp.bfloat16 if self.implementation == "cudnn" else q.dtype
        qkv = (array.astype(dtype) for array in (q, k, v))
        out = jax.nn.dot_product_attention(*qkv, implementation=self.implementation)
        return out.astype(q.dtype)


def speed_checks(tiny: bool) -> Iterator[Check]:
    """Each is mtt's time over that of its peer, forward plus backward."""
    batch = 1 if jax.default_backend() == "cpu" else 4
    heads = _Size(batch, 64 if tiny else 4096, 16)
    model = _Size(2 * batch, 64 if tiny else 2048, 16)
    attention = functools.cache(functools.partial(_attention, heads))  # each compiles once
    step = functools.cache(functools.partial(_step, model))

    def race(what: str, make: Make, ours: Kernel | None, theirs: Kernel, limit: float) -> Check:
        return Check(f"time of {what}", lambda: _ratio(make(ours), make(theirs)), limit, True)

    for what, make in {f"attention, {heads}": attention, f"an Adam step, {model}": step}.items():
        yield race(f"{what}: default / jax.nn", make, None, _Unweighted("xla"), 1)
        if has_cuda():
            yield race(f"{what}: default / cuDNN", make, None, _Unweighted("cudnn"), 1.5)
            yield race(f"{what}: flash / cuDNN", make, Flash(), _Unweighted("cudnn"), 1.2)
        elif jax.default_backend() == "tpu":
            yield race(f"{what}: flash / jax.nn", make, Flash(), _Unweighted("xla"), 1)
    if importlib.util.find_spec("torch") and jax.default_backend() != "tpu":
        name = f"time of attention, {heads}, in full precision: mtt / torch"
        yield Check(name, functools.partial(_beside_torch, heads), 1, is_advisory=True)


def _beside_torch(size: _Size) -> Found:
    """torch takes log w as a mask, and does not round its products."""
    import torch  # pyright: ignore[reportMissingImports]

    device = "cuda" if has_cuda() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        return Found(math.nan, "this build of torch has no CUDA")
    qkv = torch.randn(3, size.batch, _HEADS, size.atoms, size.head, device=device).unbind()
    qkv = [array.requires_grad_() for array in qkv]
    mask = torch.rand(size.batch, 1, 1, size.atoms, device=device).log()

    def in_torch() -> object:
        out = torch.nn.functional.scaled_dot_product_attention(*qkv, mask)
        dq, *_ = torch.autograd.grad(out.square().sum(), qkv)
        return dq[0, 0, 0, 0].item()  # which waits for the device

    in_mtt = _attention(size, None)
    with jax.default_matmul_precision("highest"):
        return _ratio(lambda: jax.block_until_ready(in_mtt()), in_torch)


def _attention(size: _Size, kernel: Kernel | None) -> Call:
    shape = size.batch, size.atoms, _HEADS, size.head
    q, k, v = jax.random.normal(jax.random.key(0), (3, *shape))
    w = jax.random.uniform(jax.random.key(1), shape[:2])

    def loss(q: Array, k: Array, v: Array, w: Array) -> Array:
        return jnp.square(attend(q, k, v, w, kernel=kernel)).sum()

    return functools.partial(jax.jit(jax.grad(loss, (0, 1, 2))), q, k, v, w)


def _step(size: _Size, kernel: Kernel | None) -> Call:
    width = _HEADS * size.head
    model = Transformer(2, 2, width=width, depth=3, heads=_HEADS, kernel=kernel, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (size.batch, size.atoms, 2))
    batch = Measure(x, jax.random.uniform(jax.random.key(1), x.shape[:2]))
    adam = optax.adam(1e-3)
    state, structure = jax.tree.flatten((model, adam.init(model)))  # pyright: ignore[reportArgumentType]

    def loss(model: Transformer, batch: Measure) -> Array:
        return jnp.square(jax.vmap(model.push)(batch).points).mean()

    @jax.jit
    def step(state: list[Array], batch: Measure) -> list[Array]:
        model, moments = jax.tree.unflatten(structure, state)
        updates, moments = adam.update(jax.grad(loss)(model, batch), moments)
        return jax.tree.leaves((optax.apply_updates(model, updates), moments))

    return functools.partial(step, state, batch)


def _ratio(*calls: Call) -> Found:
    """Of the two calls' median times, as they take turns."""
    jax.block_until_ready([call() for call in calls])
    rounds = [list(map(_seconds, calls)) for _ in range(_ROUNDS)]
    own, peer = map(statistics.median, zip(*rounds, strict=True))
    return Found(own / peer, f"{1e3 * own:.4g} ms and {1e3 * peer:.4g} ms")


def _seconds(call: Call, count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())
    elapsed = time.perf_counter() - start
    return elapsed / count if elapsed >= _LEAST_SECONDS else _seconds(call, 4 * count)
