"""Few queries and many keys, and the reverse, which the fused kernel takes in slices."""

import jax
import numpy as np
import pytest
from kernel_checks import check, draw
from oracles import assert_close, attention, log_mass, log_mass_gradients

import mtt

SIZES = [(5, 4001), (4001, 5)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", SIZES)
def test_values_and_gradients(fused, sizes, causal):
    rng = np.random.default_rng(0)
    times = [rng.integers(0, 50, size) for size in sizes] if causal else []
    check(fused, *draw(*sizes), *times)


@pytest.mark.parametrize("sizes", SIZES)
def test_the_log_mass_and_its_gradients_in_a_batch(fused, sizes):
    g, q, k, v, w = draw(*sizes)

    def both(q):
        def logs(q, k, w):
            return mtt.attend(q, k, v, w, kernel=fused, return_log_mass=True)[1]

        value, pull = jax.vjp(logs, q, k, w)
        return value, *pull(g[..., 0])

    expected = log_mass(q, k, w), *log_mass_gradients(g[..., 0], q, k, w)
    for actual, right in zip(jax.jit(jax.vmap(both))(np.stack([-q, q])), expected, strict=True):
        assert_close(actual[1], right)


def test_whole_slices_may_be_dead_or_negligible(fused):
    _, q, k, v, w = draw(5, 4001)
    w[:2000] = 0
    k[3900] *= 300
    expected = attention(q, k, v, w)
    k[:2000] = v[:2000] = np.nan
    assert_close(mtt.attend(q, k, v, w, kernel=fused), expected)
    assert not mtt.attend(q, k, v, 0 * w, kernel=fused).any()
    v[2001] = np.nan
    assert np.isnan(mtt.attend(q, k, v, w, kernel=fused)).all()


def test_a_million_keys_keep_their_digits(fused):
    _, q, k, v, w = draw(2, 10**6, heads=1, key_dim=2, value_dim=1)
    assert_close(mtt.attend(q, k, v + 1, w, kernel=fused), attention(q, k, v + 1, w), 1e-6)
