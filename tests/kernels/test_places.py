"""`attend(space=)`, whose logits have the distance between two places in them."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from kernel_checks import check_places, draw, with_places
from oracles import assert_close, derivative, spatial_attention

import mtt


def test_the_oracle_agrees_with_finite_differences():
    g, *inputs = draw(4, 6, key_dim=4)
    rng = np.random.default_rng(1)
    for i, gradient in enumerate(spatial_attention(2, g, g[..., 0], *inputs)[2:]):
        direction = rng.normal(size=gradient.shape) * (inputs[3] > 0 if i == 3 else 1)

        def loss(x, i=i):
            out, logs, *_ = spatial_attention(2, g, g[..., 0], *inputs[:i], x, *inputs[i + 1 :])
            return (g * out).sum() + (g[..., 0] * logs).sum()

        assert_close((gradient * direction).sum(), derivative(loss, inputs[i], direction), 1e-7)


def test_values_and_gradients_with_times(kernel):
    check_places(kernel, 2, *draw(70, 45, key_dim=5), np.arange(70), np.arange(45))


@pytest.mark.parametrize(
    ("space", "key_dim", "m"), [(1, 2, 9), (3, 16, 1601), (2, 30, 9), (4, 6, 9)]
)
def test_other_sizes(fused, space, key_dim, m):
    check_places(fused, space, *draw(m, 17, heads=1, key_dim=key_dim))


def test_many_coordinates_in_plain_jax():
    check_places(mtt.kernels.Tiled(5, 7), 6, *draw(9, 17, key_dim=8), np.arange(9), np.arange(17))


def test_a_dead_place_changes_nothing_whatever_it_holds(kernel):
    g, q, k, v, w = draw(70, 45, key_dim=5)
    times = np.arange(70), np.arange(45)
    *expected, _ = spatial_attention(2, g, g[..., 0], q, k, v, w, *times)
    k[1], k[4], k[7] = np.nan, np.inf, 1e30
    *found, dw = with_places(kernel, 2, g, g[..., 0], q, k, v, w, *times)
    for actual, right in zip(found, expected, strict=True):
        assert_close(actual, right)
    assert np.isfinite(dw).all()


def test_a_wide_measure_keeps_its_digits(kernel):
    """Two clusters lie 600 bandwidths apart. The expanded square is wrong there by 1e-2."""
    g, q, k, v, w = draw(40, 60, key_dim=5)
    q[::2, :, :2] += 600
    k[::2, :, :2] += 600
    expected = spatial_attention(2, g, g[..., 0], q, k, v, w)[:2]
    found = mtt.attend(q, k, v, w, kernel=kernel, space=2, return_log_mass=True)
    for actual, right in zip(found, expected, strict=True):
        assert_close(actual, right, 2e-4)


def test_a_kernel_that_knows_no_places_gets_the_square_expanded():
    @dataclasses.dataclass(frozen=True)
    class Own(mtt.kernels.Kernel):
        def average(self, q, k, v, w, times):
            return mtt.kernels.Dense().average(q, k, v, w, times)

    check_places(Own(), 2, *draw(9, 17, key_dim=5))


def test_a_geometric_head_counts_the_mass_around_a_far_atom(kernel):
    layer = mtt.mixers.Geometric(3, heads=2, space=2, kernel=kernel, rngs=nnx.Rngs(0))
    near = np.random.default_rng(0).normal(size=(9, 3)) / 10
    both = mtt.Measure(np.vstack([near, near + np.array([250, 250, 0])]))
    first, second = np.split(np.asarray(layer.push(both).points)[:, 2], 2)
    assert_close(first, second, 1e-4)


def test_second_derivatives(fused):
    _, q, k, v, w = draw(3, 5, heads=1, key_dim=3, value_dim=1)
    g = np.ones((3, 1, 1))

    def total(q):
        return mtt.attend(q, k, v, w, kernel=fused, space=2).sum()

    def gradient(q):
        return spatial_attention(2, g, 0 * g[..., 0], q, k, v, w)[2]

    _, found = jax.jit(lambda q: jax.jvp(jax.grad(total), (q,), (q,)))(q)
    assert_close(found, derivative(gradient, q, q))


@pytest.mark.parametrize(("space", "message"), [(3, "leaves none of the 3"), (-1, "at least 0")])
def test_a_bad_space(space, message):
    with pytest.raises(ValueError, match=message):
        mtt.attend(*draw(2, 2)[1:], space=space)
