"""The tiled kernel skips just the tiles that cannot matter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_checks import check, draw

import mtt
from mtt.kernels import Tiled, _tiled

KERNEL = Tiled(4, 4)


@pytest.fixture
def visits(monkeypatch):
    """Counts the tiles whose peak a call computes."""
    calls, peak = [], _tiled.peak

    def counted(s, w):
        jax.debug.callback(lambda: calls.append(1))
        return peak(s, w)

    def visits(f, *arguments):
        calls.clear()
        jax.block_until_ready(jax.jit(f)(*arguments))
        jax.effects_barrier()
        return len(calls)

    monkeypatch.setattr(_tiled, "peak", counted)
    return visits


@pytest.mark.cpu
def test_which_tiles_are_visited(visits):
    x, w, times = jnp.ones((16, 1, 2)), 1.0 * (jnp.arange(16) < 4), jnp.arange(16)

    def total(x, w, times=None):
        return KERNEL.average(x, x, x, w, times).sum()

    assert visits(total, x, w) == 4
    assert visits(total, x, w + 1, (times, times)) == 4 + 3 + 2 + 1
    assert visits(jax.vmap(total, (None, 0)), x, jnp.stack([w, w[::-1]])) == 8
    assert visits(lambda x, w: jax.jvp(lambda x: total(x, w), (x,), (x,)), x, w) == 4
    assert visits(lambda x, w: jax.jvp(lambda w: total(x, w), (w,), (w,)), x, w) == 16


def test_a_whole_dead_tile_keeps_its_derivative_in_w():
    g, q, k, v, w = draw(6, 12)
    w[4:] = 0
    check(KERNEL, g, q, k, v, w)

    def mixed(kernel):
        def slope(w):
            return jax.grad(lambda q: (mtt.attend(q, k, v, w, kernel=kernel) * g).sum())(q).sum()

        return jax.jit(jax.grad(slope))(w)

    np.testing.assert_allclose(mixed(KERNEL), mixed(mtt.kernels.Dense()), atol=1e-5)
