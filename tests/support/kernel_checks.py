"""Checks of `attend` and of the fused layer against NumPy, forward and backward."""

import functools

import jax
import numpy as np
from oracles import (
    assert_close,
    attention,
    attention_gradients,
    derivative,
    geometric_heads,
    linear_layer,
    spatial_attention,
)

import mtt
from mtt.kernels._layer import layer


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


@functools.partial(jax.jit, static_argnums=(0, 1))
def with_places(kernel, space, g, g_log, q, k, v, w, *times):
    def attend(*qkvw):
        return mtt.attend(*qkvw, *times, kernel=kernel, space=space, return_log_mass=True)

    found, pull = jax.vjp(attend, q, k, v, w)
    return *found, *pull((g, g_log))


def check_places(kernel, space, g, *inputs):
    """A dead key's dw can be huge, and would hide the errors of the rest. So it is scaled."""
    arguments = space, g, g[..., 0], *inputs
    *expected, true_dw = spatial_attention(*arguments)
    *found, dw = with_places(kernel, *arguments)
    for actual, right in zip(found, expected, strict=True):
        assert_close(actual, right)
    size = np.maximum(np.abs(true_dw), np.abs(true_dw[inputs[3] > 0]).max())
    assert_close(dw / size, true_dw / size, 1e-4)


def draw_heads(m, n, heads=2, key_dim=3, value_dim=5, space=2):
    """A cotangent, and the variables of geometric heads: q, k, v, w, x, y and log γ."""
    _, *qkvw = draw(m, n, heads, key_dim, value_dim)
    rng = np.random.default_rng(1)
    shapes = [(m, heads, value_dim + space + 1), (m, space), (n, space), (heads,)]
    g, x, y, log_gamma = (rng.normal(size=shape).astype("f") for shape in shapes)
    return g, [*qkvw, x, y, log_gamma / 2 - np.log(space, dtype="f")]


def draw_far_clusters(space):
    """As `draw_heads`, with the places in two clusters that are 600 bandwidths apart."""
    g, variables = draw_heads(40, 60, space=space)
    *_, x, y, log_gamma = variables
    log_gamma[:] = -np.log(space)
    x[::2] += 600
    y[::2] += 600
    return g, variables


def heads_of(kernel, times, q, k, v, w, x, y, log_gamma):
    return mtt.kernels.geometric_heads(q, k, v, w, times, kernel, x=x, y=y, log_gamma=log_gamma)


@functools.partial(jax.jit, static_argnums=0)
def heads_and_gradients(kernel, g, variables, times=None):
    out, pull = jax.vjp(functools.partial(heads_of, kernel, times), *variables)
    return out, pull(g)


def check_heads(kernel, g, variables, times=None, tolerance=2e-5):
    """Each gradient is compared with a finite difference along a random direction."""
    out, gradients = heads_and_gradients(kernel, g, variables, times)
    assert_close(out, geometric_heads(*variables, *times or ()), tolerance)
    rng = np.random.default_rng(2)
    for i, gradient in enumerate(gradients):
        direction = rng.normal(size=gradient.shape)

        def loss(x, i=i):
            moved = *variables[:i], x, *variables[i + 1 :]
            return (g * geometric_heads(*moved, *times or ())).sum()

        error = np.vdot(gradient, direction) - derivative(loss, variables[i], direction)
        assert abs(error) <= tolerance * max(1, np.linalg.norm(gradient)), f"variable {i}"


def check_layer(rows, size, widths, before):
    rng = np.random.default_rng(0)
    shapes = [(rows, 2 * size if before == "gate" else size), (size, sum(widths)), (sum(widths),)]
    inputs = [rng.normal(size=shape).astype("f") for shape in shapes]
    g = rng.normal(size=(rows, sum(widths))).astype("f")

    @jax.jit
    def both_ways(*inputs):
        f = functools.partial(layer, before=before, epsilon=0.01, widths=widths)
        parts, pull = jax.vjp(f, *inputs)
        return parts, pull(np.split(g, np.cumsum(widths)[:-1], axis=1))

    parts, gradients = both_ways(*inputs)
    assert_close(np.concatenate(parts, axis=1), linear_layer(*inputs, before, 0.01))
    for i, gradient in enumerate(gradients):
        direction = rng.normal(size=gradient.shape)

        def loss(x, i=i):
            return (g * linear_layer(*inputs[:i], x, *inputs[i + 1 :], before, 0.01)).sum()

        error = np.vdot(gradient, direction) - derivative(loss, inputs[i], direction)
        assert abs(error) <= 2e-5 * max(1, np.linalg.norm(gradient))
