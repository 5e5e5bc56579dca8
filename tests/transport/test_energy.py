"""The energy distance, against its definition in float64 and against scipy on a line."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close
from scipy import stats
from scipy.spatial.distance import cdist, pdist

import mtt

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(9, 3)), 1 + 2 * RNG.normal(size=(7, 3))
A, B = RNG.dirichlet(np.ones(9)), RNG.dirichlet(np.ones(7))
value_and_gradient = jax.jit(jax.value_and_grad(mtt.energy_distance))


def definition(x, a, y, b):
    return 2 * a @ cdist(x, y) @ b - a @ cdist(x, x) @ a - b @ cdist(y, y) @ b


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-20, 0), (1e25, 0), (1, 1e4)])
def test_weighted_measures_at_any_scale_with_a_dead_atom(scale, offset):
    x, y = ((scale * z + offset).astype("f") for z in (X, Y))
    mu = mtt.Measure(np.r_[x, np.full((1, 3), np.nan)], np.r_[A, 0])
    found = mtt.energy_distance(mu, mtt.Measure(y, B))
    assert float(found) == pytest.approx(definition(x, A, y, B), rel=1e-5, abs=0)


@pytest.mark.parametrize("code", [[999999, 0], [0, -1e12], [1e20, 1e20], [3e38, -3e38]])
def test_far_atoms_of_equal_mass_leave_the_distance_of_the_rest(code):
    x, y = np.random.default_rng(0).normal(size=(2, 225, 2)).astype("f")
    y += 0.3
    a = np.full(225, 0.9 / 225)
    mu, nu = (mtt.Measure(np.r_[z, np.tile(code, (25, 1))]) for z in (x, y))
    value, gradient = value_and_gradient(mu, nu)
    assert value == pytest.approx(definition(x, a, y, a), rel=1e-5)
    shift = np.array([1e-4, 0])
    slope = (definition(x + shift, a, y, a) - definition(x - shift, a, y, a)) / 2e-4
    assert gradient.points[:225, 0].sum() == pytest.approx(slope, rel=1e-4)


def test_far_atoms_of_one_measure_alone():
    x, y = np.random.default_rng(0).normal(size=(2, 250, 2)).astype("f")
    y += 0.3
    x[0] = 999999
    mu, nu, a = mtt.Measure(x), mtt.Measure(y), np.full(250, 1 / 250)
    assert mtt.energy_distance(mu, nu) == pytest.approx(definition(x, a, y, a), rel=1e-5)
    unbiased = 2 * cdist(x, y).mean() - pdist(x).mean() - pdist(y).mean()
    assert mtt.energy_distance(mu, nu, unbiased=True) == pytest.approx(unbiased, rel=1e-3)


def test_nearly_equal_measures_keep_their_digits():
    x = X.astype("f")
    y = x + np.float32(1e-5)
    found = mtt.energy_distance(mtt.Measure(x, A), mtt.Measure(y, A))
    assert found == pytest.approx(definition(x, A, y, A), rel=1e-4)


@pytest.mark.parametrize(("dim", "unbiased"), [(1, False), (3, False), (3, True)])
def test_a_live_nan_is_not_hidden(dim, unbiased):
    mu = mtt.Measure(X[:, :dim], A)
    spoiled = mu.with_points(mu.points.at[1].set(np.nan))
    assert np.isnan(mtt.energy_distance(spoiled, mu, unbiased=unbiased))


def test_on_a_line_it_is_the_square_of_scipys():
    found = mtt.energy_distance(mtt.Measure(X[:, :1], A), mtt.Measure(Y[:, :1], B))
    assert_close(found, stats.energy_distance(X[:, 0], Y[:, 0], A, B) ** 2)


def test_on_a_line_the_gradient_is_that_in_the_plane():
    def energy(x, a, columns):
        mu, nu = mtt.Measure(x * columns, a), mtt.Measure(Y[:, :1] * columns, B)
        return mtt.energy_distance(mu, nu, unbiased=True)

    both = jax.jit(jax.value_and_grad(energy, (0, 1)))
    x = jnp.asarray(np.r_[X[:1], X[:1], Y[:1], X[3:]][:, :1])  # with ties
    a = jnp.asarray(A).at[2].set(0)
    jax.tree.map(assert_close, both(x, a, np.ones(1)), both(x, a, np.array([0.6, 0.8])))


def test_the_unbiased_form_pairs_no_atom_with_itself():
    found = mtt.energy_distance(mtt.Measure(X), mtt.Measure(Y), unbiased=True)
    assert_close(found, 2 * cdist(X, Y).mean() - pdist(X).mean() - pdist(Y).mean())


def test_between_small_samples_it_prefers_the_true_spread_where_w2_does_not():
    x, y = np.random.default_rng(0).normal(size=(2, 200, 16, 24))
    truth = mtt.Measure(y)
    energy = jax.vmap(lambda mu, nu: mtt.energy_distance(mu, nu, unbiased=True))
    right, narrow = (energy(mtt.Measure(s * x), truth) for s in (1, 0.6))
    assert abs(right.mean()) < 3 * right.std() / 200**0.5
    assert narrow.mean() > 0.2
    w2 = [mtt.wasserstein(mtt.Measure(s * x[0]), mtt.Measure(y[0]), exact=True) for s in (1, 0.6)]
    assert w2[1] < w2[0]


def test_the_gradient_is_right_and_is_finite_where_atoms_coincide():
    x = np.r_[X[:1], X[:1], Y[:1], X[3:]]
    loss = jax.grad(lambda x, a: mtt.energy_distance(mtt.Measure(x, a), mtt.Measure(Y, B)), (0, 1))
    in_points, in_weights = jax.jit(loss)(jnp.asarray(x), jnp.asarray(A))

    def slope(dx, da):
        ends = [(x + h * dx, (A + h * da) / (A + h * da).sum()) for h in (1e-6, -1e-6)]
        return np.subtract(*(definition(*end, Y, B) for end in ends)) / 2e-6

    assert_close(in_points.ravel(), [slope(e.reshape(9, 3), 0) for e in np.eye(27)])
    assert_close(in_weights, [slope(0, e) for e in np.eye(9)])


def test_memory_is_linear_for_the_gradient_too():
    def temporary_bytes(n):
        x = jax.ShapeDtypeStruct((n, 2), jnp.float32)
        slope = jax.grad(lambda x, y: mtt.energy_distance(mtt.Measure(x), mtt.Measure(y)))
        return jax.jit(slope).lower(x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**15) < 4 * temporary_bytes(2**13)


def test_two_spaces_are_refused():
    with pytest.raises(ValueError, match="same space"):
        mtt.energy_distance(mtt.Measure(X), mtt.Measure(Y[:, :2]))
