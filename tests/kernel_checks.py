"""Random inputs for `attend`, and a check of a kernel against NumPy in both directions."""

import functools

import jax
import numpy as np
from oracles import assert_close, attention, attention_gradients

import mtt


def draw(m, n, heads=2, key_dim=3, value_dim=5, seed=0):
    rng = np.random.default_rng(seed)
    shapes = [(m, heads, key_dim), (n, heads, key_dim), (n, heads, value_dim)]
    q, k, v = (rng.normal(size=shape).astype("f") for shape in shapes)
    w = rng.exponential(size=n).astype("f")
    w[1::3] = 0
    return rng.normal(size=(m, heads, value_dim)).astype("f"), q, k, v, w


@functools.partial(jax.jit, static_argnums=0)
def forward_and_backward(kernel, g, q, k, v, w, *times):
    out, pull = jax.vjp(lambda *qkvw: mtt.attend(*qkvw, *times, kernel=kernel), q, k, v, w)
    return out, *pull(g)


def check(kernel, g, *inputs, tolerance=2e-5):
    expected = attention(*inputs), *attention_gradients(g, *inputs)
    for actual, right in zip(forward_and_backward(kernel, g, *inputs), expected, strict=True):
        assert_close(actual, right, tolerance)
