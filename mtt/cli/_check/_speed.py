"""Attention and a whole step, beside `jax.nn.dot_product_attention`, which has no weights."""

import functools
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
    cases = {"attention": (_attention, _Size(batch, 64 if tiny else 4096, 64))}
    cases["an Adam step"] = _step, _Size(2 * batch, 64 if tiny else 2048, 16)
    rivals: list[tuple[str, Kernel | None, Kernel, float]]
    rivals = [("default / jax.nn", None, _Unweighted("xla"), 1.0)]
    if has_cuda():
        rivals.append(("flash / cuDNN", Flash(), _Unweighted("cudnn"), 1.2))
    elif jax.default_backend() == "tpu":
        rivals.append(("flash / jax.nn", Flash(), _Unweighted("xla"), 1.0))
    for what, (make, size) in cases.items():
        for names, ours, theirs, limit in rivals:
            measure = functools.partial(_ratio, functools.partial(make, size), ours, theirs)
            yield Check(f"time of {what}, {size}: {names}", measure, limit, is_advisory=True)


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


def _ratio(make: Callable[[Kernel | None], Call], ours: Kernel | None, theirs: Kernel) -> Found:
    """Of the medians, as the two take turns."""
    calls = make(ours), make(theirs)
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
