"""Geometric heads on bare arrays, which the C++ computes in one call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from kernel_checks import check_heads, draw_far_clusters, draw_heads, heads_and_gradients, heads_of
from oracles import assert_close, derivative, geometric_heads

import mtt


def unsorted_times(m, n):
    """The first queries see nothing. The earliest key is alive, or Z would jump with its weight."""
    rng = np.random.default_rng(0)
    return np.arange(m) % 9 - 1, np.r_[0, rng.integers(0, 8, n - 1)]


def test_values_and_gradients_with_times(kernel):
    check_heads(kernel, *draw_heads(70, 45), unsorted_times(70, 45))


@pytest.mark.parametrize(
    ("m", "n", "heads", "key_dim", "space", "causal"),
    [
        (1, 1, 1, 1, 1, False),
        (33, 97, 4, 8, 2, False),  # the default model's heads
        (9, 17, 2, 13, 3, False),
        (9, 17, 2, 5, 31, False),
        (401, 399, 1, 2, 4, True),  # threads share the head
        (5, 1601, 2, 3, 2, True),  # the long side is cut into slices
        (1601, 5, 2, 3, 2, True),
    ],
)
def test_other_sizes(fused, m, n, heads, key_dim, space, causal):
    times = unsorted_times(m, n) if causal else None
    check_heads(fused, *draw_heads(m, n, heads, key_dim, 16, space), times)


def test_dead_and_future_atoms_change_nothing_whatever_they_hold(kernel):
    g, variables = draw_heads(70, 45)
    query_times, key_times = unsorted_times(70, 45)
    clean = heads_and_gradients(kernel, g, variables, (query_times, key_times))
    _, k, v, _, _, y, _ = variables
    y[1], k[4], v[7] = 1e30, np.nan, np.inf
    out, gradients = heads_and_gradients(kernel, g, variables, (query_times, key_times))
    assert_close(out, clean[0])
    for i in (0, 1, 2, 4, 5, 6):  # a dead atom's own weight has another derivative there
        assert_close(gradients[i], clean[1][i])
    assert np.isfinite(gradients[3]).all()

    y[2] = np.nan
    out, _ = heads_and_gradients(kernel, g, variables, (query_times, key_times))
    early = query_times < key_times[2]
    assert_close(out[early], clean[0][early])
    assert np.isnan(out[~early]).all()


def test_a_query_that_sees_only_dead_atoms_has_no_derivative(kernel):
    g, variables = draw_heads(70, 45)
    key_times = np.where(variables[3] == 0, 0, 1)
    out, gradients = heads_and_gradients(kernel, g, variables, (np.zeros(70, int), key_times))
    assert not any(array.any() for array in (out, *gradients))


def test_an_atom_whose_distance_overflows_is_just_far_away(kernel):
    g, variables = draw_heads(70, 45)
    times = unsorted_times(70, 45)
    found = []
    for place in (1e3, 1e20):
        variables[5][2] = place
        found.append(jax.tree.leaves(heads_and_gradients(kernel, g, variables, times)))
    for near, far in zip(*found, strict=True):
        assert_close(far, near)


@pytest.mark.parametrize("space", [2, 5])
def test_two_clusters_600_bandwidths_apart(kernel, space):
    """A place is then known to 3e-5. The expanded square is wrong by 1e-2."""
    if type(kernel).__name__ == "CudaOnHost" and space > 3:
        pytest.skip("the tensor cores expand the square of so many coordinates")
    g, variables = draw_far_clusters(space)
    *_, y, log_gamma = variables
    heads = functools.partial(heads_of, kernel, None)
    direction = np.random.default_rng(0).normal(size=y.shape).astype("f")

    def along(heads, y):
        return heads(*variables[:5], y, log_gamma)

    out, change = jax.jit(lambda y: jax.jvp(functools.partial(along, heads), (y,), (direction,)))(y)
    assert_close(out, geometric_heads(*variables), 2e-4)
    assert_close(change, derivative(functools.partial(along, geometric_heads), y, direction), 5e-4)
    if isinstance(kernel, mtt.kernels.Fused):  # which also takes γ's gradient from the differences
        check_heads(kernel, g, variables, tolerance=5e-4)


def test_shares_that_saturate(fused):
    """The logits lie between -300 and 300, and the weights span 30 orders of magnitude."""
    g, variables = draw_heads(20, 7, space=1)
    variables[0] *= 60
    variables[3] *= np.geomspace(1e-20, 1e10, 7, dtype="f")
    out, gradients = heads_and_gradients(fused, g, variables)
    assert_close(out, geometric_heads(*variables), 1e-4)
    assert (out[..., -1] == 1).any()
    assert (out[..., -1] < 1e-20).any()
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_a_batch_of_any_one_variable(fused):
    g, variables = draw_heads(6, 9)

    @jax.jit
    def batches(variables):
        def with_one(i, x):
            return heads_and_gradients(fused, g, [*variables[:i], x, *variables[i + 1 :]])

        pairs = [jnp.stack([x**2, x]) for x in variables]
        return [jax.vmap(functools.partial(with_one, i))(x) for i, x in enumerate(pairs)]

    expected = jax.tree.leaves(heads_and_gradients(fused, g, variables))
    for batch in batches(variables):
        for pair, right in zip(jax.tree.leaves(batch), expected, strict=True):
            assert_close(pair[1], right)


def test_second_derivatives(fused):
    g, variables = draw_heads(3, 5, heads=1, space=4)
    directions = [0.3 * x for x in variables]

    def loss(heads, t):
        return (g * heads(*(x + t * dx for x, dx in zip(variables, directions, strict=True)))).sum()

    found = jax.jit(
        jax.grad(jax.grad(functools.partial(loss, functools.partial(heads_of, fused, None))))
    )
    ends = [loss(geometric_heads, np.float64(t)) for t in (-1e-3, 0, 1e-3)]
    assert_close(found(0.0), np.diff(ends, 2)[0] / 1e-6)


def test_a_model_trains_through_one_call_for_each_pass(fused):
    if not isinstance(fused, mtt.kernels.Fused) or jax.default_backend() != "cpu":
        pytest.skip("only the C++ has such a call")
    model = mtt.GeometricTransformer(2, 2, width=8, depth=1, rngs=nnx.Rngs(0))
    step = jax.jit(jax.grad(lambda model: model.push(mtt.Measure(np.eye(2))).points.sum()))
    program = step.lower(model).as_text()
    assert program.count("@mtt_geometric_forward") == program.count("@mtt_geometric_backward") == 1
    assert "@mtt_forward" not in program
