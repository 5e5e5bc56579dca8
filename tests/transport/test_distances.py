"""Distances against POT and closed forms, with each way in which plain ott-jax goes wrong."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from oracles import assert_close, derivative, f64
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import mtt
from mtt import Measure, sinkhorn_divergence, sliced_wasserstein, wasserstein

in_jax = functools.partial(wasserstein, exact=False)  # by Sinkhorn, or by sorting on a line
DISTANCES = [in_jax, sinkhorn_divergence, sliced_wasserstein, wasserstein]


def linear_program(x, a, y, b, p=2):
    x, a, y, b = f64(x, a, y, b)
    costs = cdist(x, y) ** p
    return (costs.max() * ot.emd2(a / a.sum(), b / b.sum(), costs / costs.max())) ** (1 / p)


def truth(mu, nu, p=2):
    return linear_program(mu.points, mu.weights, nu.points, nu.weights, p)


def clouds(kind, seed, n=100, dim=2):
    """Keep to the default size where you can, as each size compiles the solvers again."""
    rng = np.random.default_rng(seed)
    (x, y), (a, b) = rng.normal(size=(2, n, dim)), rng.exponential(size=(2, n))
    centres = 30 * rng.normal(size=(4, dim))[np.arange(n) % 4]
    return {
        "one law": (x, a, y, b),
        "two laws": (x, a, y * rng.uniform(0.3, 2, dim) + 0.3, b),
        "heavy tails": (x / rng.normal(size=x.shape), a, y / rng.normal(size=y.shape), b),
        "clusters": (x + centres, a, y + centres, b),
        "balanced clusters": (x + centres, a, y + centres, a),
        "nearly equal": (x, a, x + 0.02 * y, a),
        "reweighted": (x, a, x, a * np.exp(0.2 * y[:, 0])),
        "very uneven": (x, a**8, y, b**8),
    }[kind]


def pair(x, a, y, b):
    return Measure(x, a), Measure(y, b)


@functools.cache
def at_order(p):
    return in_jax if p == 2 else functools.partial(in_jax, p=p)


@functools.cache
def value_and_gradients(distance):
    """In x, a, y and b. Tests share its programs by keeping to 8 or to 100 atoms."""
    return jax.jit(jax.value_and_grad(lambda *arrays: distance(*pair(*arrays)), range(4)))


def padded_to(size, *arrays):
    """Points and weights, with dead atoms at the origin."""
    return [np.r_[array, np.zeros((size - len(array), *np.shape(array)[1:]))] for array in arrays]


KINDS = (
    "one law,two laws,heavy tails,clusters,balanced clusters,nearly equal,reweighted,very uneven"
)


@pytest.mark.parametrize("kind", KINDS.split(","))
@pytest.mark.parametrize(("p", "dim"), [(2, 2), (1, 2), (3, 2), (2, 10)])
def test_sinkhorn_is_within_two_percent_and_the_default_is_exact(kind, p, dim):
    for seed in range(100, 104):
        mu, nu = pair(*clouds(kind, seed, dim=dim))
        assert in_jax(mu, nu, p) == pytest.approx(truth(mu, nu, p), rel=0.02)
        assert wasserstein(mu, nu, p) == pytest.approx(truth(mu, nu, p), rel=1e-6)


@pytest.mark.parametrize(
    ("scale", "offset", "apart"),
    [
        (1e-12, 0, 0),
        (1e-30, 0, 0),
        (1e10, 0, 0),
        (1e30, 0, 0),
        (1, 1e5, 0),
        (1e-3, 1e2, 0),
        (1, 0, 1e6),
    ],
)
@pytest.mark.parametrize("p", [1, 2])
def test_any_scale_and_offset(scale, offset, apart, p):
    x, a, y, b = clouds("two laws", 0)
    mu, nu = pair(x * scale + offset, a, y * scale + offset + apart, b)
    expected = truth(mu, nu, p)
    assert in_jax(mu, nu, p) == pytest.approx(expected, rel=0.02, abs=0)
    assert wasserstein(mu, nu, p, exact=True) == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize(("scale", "offset"), [(2.0**-40, 0), (2.0**33, 0), (1, 2.0**16)])
@pytest.mark.parametrize(
    ("distance", "degree"), [(sinkhorn_divergence, 2), (sliced_wasserstein, 1)]
)
def test_the_other_distances_scale_and_shift(distance, degree, scale, offset):
    x, a, y, b = clouds("two laws", 0)
    x, y = np.round(x * 64) / 64, np.round(y * 64) / 64  # so that the shift is exact
    moved = distance(*pair(x * scale + offset, a, y * scale + offset, b))
    assert moved == pytest.approx(
        float(distance(*pair(x, a, y, b))) * scale**degree, rel=1e-4, abs=0
    )


@pytest.mark.parametrize("flat", [0, 1], ids=["line", "plane"])
@pytest.mark.parametrize(
    ("x", "a", "y", "b", "squared"),
    [
        ([1, 0], [1, 0], [3], [1], 4),
        ([0], [1], [5], [1], 25),
        ([0, 1], [1, 0], [0, 1], [0, 1], 1),
        ([0, 1], [0.9, 0.1], [0, 1], [0.1, 0.9], 0.8),
    ],
)
def test_known_answers(flat, x, a, y, b, squared):
    direction = [0.6, 0.8] if flat else [1]
    mu, nu = pair(*padded_to(100, np.outer(x, direction), a, np.outer(y, direction), b))
    assert in_jax(mu, nu) ** 2 == pytest.approx(squared, rel=0.005 if flat else 1e-6)
    assert wasserstein(mu, nu, exact=True) ** 2 == pytest.approx(squared, rel=1e-6)
    assert sinkhorn_divergence(mu, nu) == pytest.approx(squared, rel=0.005)


@pytest.mark.parametrize("distance", DISTANCES)
def test_a_dirac_mass_against_itself(distance):
    mu = Measure([[1, 2]])
    value, gradient = jax.value_and_grad(distance, (0, 1))(mu, mu)
    assert value == 0
    chex.assert_tree_all_finite(gradient)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distance", "bound"), list(zip(DISTANCES, [1e-4, 1e-6, 1e-6, 1e-30], strict=True))
)
def test_equal_measures_give_nothing_negative(distance, bound):
    for seed in range(4):
        x, a, _, _ = clouds("one law", seed)
        value, gradient = value_and_gradients(distance)(x, a, x, a)
        assert 0 <= value < bound
        chex.assert_tree_all_finite(gradient)


def test_rounding_never_stops_the_solve_between_equal_measures_short():
    """The gap can round to 0 a round too soon, most often with few atoms that lie far apart."""
    for seed in range(50):
        x, a, _, _ = clouds("one law", seed, n=12, dim=5)
        value, converged = in_jax(*pair(x, a, x, a), return_converged=True)
        assert converged, seed
        assert value < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize(
    "distance",
    [
        *DISTANCES[:-1],
        pytest.param(wasserstein, marks=pytest.mark.cpu),  # elsewhere just a plain call is exact
        *(pytest.param(at_order(p), marks=pytest.mark.slow) for p in (1, 8)),
    ],
    ids=["W2", "divergence", "sliced", "default", "W1", "W8"],
)
def test_padding_changes_no_value_and_spoils_no_gradient(distance, dim):
    x, a, y, b = clouds("two laws", 1, n=95, dim=dim)
    expected = float(distance(*pair(x, a, y, b)))
    both = value_and_gradients(distance)
    for junk in (0, -1e3, 1e6, 1e20, np.inf, np.nan):
        extra = np.full((5, dim), junk)
        value, gradient = both(
            np.r_[extra, x], np.r_[np.zeros(5), a], np.r_[y, extra], np.r_[b, np.zeros(5)]
        )
        assert value == pytest.approx(expected, rel=1e-4)  # which also holds under value_and_grad
        chex.assert_tree_all_finite(gradient)


@pytest.mark.parametrize("p", [1, 1.5, 2])
def test_the_line_is_exact_with_padding_and_ties(p):
    rng = np.random.default_rng(2)
    for _ in range(100):
        x, y = rng.integers(-9, 9, (12, 1)), rng.normal(size=(7, 1)) * 5
        a, b = (np.r_[1, rng.integers(0, 3, n - 1)] for n in (12, 7))
        expected = linear_program(x, a, y, b, p)
        x = np.where(a[:, None] > 0, x, rng.choice([0, -1e6, 1e6, np.nan], (12, 1)))
        assert in_jax(*pair(x, a, y, b), p) == pytest.approx(expected, rel=1e-5)
        assert wasserstein(*pair(x, a, y, b), p, exact=True) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("side", [1, -1])
def test_a_light_tail_counts_at_either_end_of_the_line(side):
    x = np.logspace(0, 6, 200)
    a, b = x**-1.5 / (x**-1.5).sum(), x**-2.5 / (x**-2.5).sum()
    expected = np.sqrt(ot.wasserstein_1d(-x, -x, a, b, p=2))
    mu, nu = (Measure(side * x[:, None], w) for w in (a, b))
    assert [in_jax(mu, nu), wasserstein(mu, nu)] == pytest.approx([expected] * 2, rel=1e-5)

    # Against δ₀, W₂ = √w |y|.
    mu, dirac = Measure([[0], [side * 1e4]], [1, 1e-8]), Measure([[0]])
    value, gradient = jax.value_and_grad(wasserstein)(mu, dirac)
    assert value == pytest.approx(1, rel=1e-5)
    assert gradient.points[1, 0] == pytest.approx(side * 1e-4, rel=1e-5)
    assert gradient.weights[1] == pytest.approx(0.5e8, rel=1e-5)
    assert sliced_wasserstein(mu, dirac) == pytest.approx(1, rel=1e-5)


def test_the_sliced_distance_is_pots():
    x, a, y, b = clouds("two laws", 3, dim=3)
    a[::3] = 0
    key = jax.random.key(5)
    lines = np.asarray(jax.random.normal(key, (32, 3)), float).T
    lines /= np.linalg.norm(lines, axis=0)
    expected = ot.sliced_wasserstein_distance(x, y, a / a.sum(), b / b.sum(), projections=lines)
    assert_close(sliced_wasserstein(*pair(x, a, y, b), directions=32, key=key), expected)


def divergence(x, a, y, b, relative_epsilon):
    """The definition, by plain iterations in float64."""
    a, b = a / a.sum(), b / b.sum()
    epsilon = relative_epsilon * (a @ (x - a @ x) ** 2 + b @ (y - b @ y) ** 2).sum()

    def regularised(x, a, y, b):
        kernel, v = np.exp(-cdist(x, y, "sqeuclidean") / epsilon), np.ones(len(b))
        for _ in range(1500):
            u = 1 / (kernel @ (b * v))
            v = 1 / (kernel.T @ (a * u))
        return epsilon * (a @ np.log(u) + b @ np.log(v))

    return regularised(x, a, y, b) - (regularised(x, a, x, a) + regularised(y, b, y, b)) / 2


@pytest.mark.parametrize("kind", ["one law", "two laws"])
def test_the_divergence_is_its_definition(kind):
    arrays = clouds(kind, 4)
    assert sinkhorn_divergence(*pair(*arrays)) == pytest.approx(divergence(*arrays, 0.01), rel=1e-3)


def check_gradients(ours, oracle, arrays, tolerance):
    _, gradients = value_and_gradients(ours)(*padded_to(8, *arrays))
    gradients = [np.asarray(gradient)[: len(arrays[0])] for gradient in gradients]
    for i, gradient in enumerate(gradients):

        def along(value, i=i):
            return oracle(*arrays[:i], value, *arrays[i + 1 :])

        # Shifted by one step, so that the difference is one-sided at a weight of zero.
        steps = np.eye(gradient.size).reshape(-1, *gradient.shape)
        expected = np.array([derivative(along, arrays[i] + 1e-6 * e, e) for e in steps])
        assert_close(
            gradient.ravel() / np.abs(expected).max(), expected / np.abs(expected).max(), tolerance
        )


def with_dead_ends(dim):
    x, a, y, b = clouds("two laws", 5, n=7, dim=dim)
    x[:2], y[:2] = np.array([[-4], [4]]), np.array([[-5], [3.5]])
    a[:3], b[:2] = 0, 0
    return x, a, y, b


@pytest.mark.parametrize("p", [1, 2])
def test_gradients_on_the_line(p):
    ours, oracle = (functools.partial(f, p=p) for f in (wasserstein, linear_program))
    check_gradients(ours, oracle, with_dead_ends(1), 1e-5)


def test_gradients_of_the_divergence():
    ours, oracle = (
        functools.partial(f, relative_epsilon=0.2) for f in (sinkhorn_divergence, divergence)
    )
    x, a, y, b = clouds("two laws", 5, n=7)
    # Among the live atoms: far from them, the derivative at 0 holds only for steps far below 1e-6.
    x[0], y[0], a[0], b[0] = x[1:].mean(0), y[1:].mean(0), 0, 0
    check_gradients(ours, oracle, (x, a, y, b), 1e-3)


@pytest.mark.cpu
def test_gradients_of_wasserstein_in_the_plane():
    check_gradients(in_jax, linear_program, with_dead_ends(2), 0.01)
    check_gradients(wasserstein, linear_program, with_dead_ends(2), 1e-5)


@pytest.mark.parametrize("p", [1, 2])
def test_the_gradient_in_the_points_is_the_optimal_plans(p):
    for seed in range(100):
        x, a, y, b = clouds("one law", seed, n=8)
        a, b = (w / w.sum() if seed % 2 else np.full(8, 1 / 8) for w in (a, b))
        distances = cdist(x, y)
        plan = ot.emd(a, b, distances**p)
        pulls = (plan * distances ** (p - 2))[..., None] * (x[:, None] - y)
        expected = pulls.sum(1) * linear_program(x, a, y, b, p) ** (1 - p)
        value, (gradient, *_) = value_and_gradients(at_order(p))(x, a, y, b)
        assert np.linalg.norm(gradient - expected) < 0.01 * np.linalg.norm(expected), seed
        assert value == pytest.approx(linear_program(x, a, y, b, p), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("distance", DISTANCES)
def test_jit_of_grad_of_vmap_over_numpy_constants(distance):
    x, a, y, b = clouds("two laws", 6)

    def one(shift):
        return distance(Measure(x + shift, a), Measure(y, b))

    shifts = jnp.array([0.0, 1.0, -2.0])
    batched = jax.jit(jax.grad(lambda shifts: jax.vmap(one)(shifts).sum()))(shifts)
    each = (value_and_gradients(distance)(x + shift, a, y, b) for shift in shifts.tolist())
    expected = [in_x.sum() for _, (in_x, *_) in each]
    assert_close(batched, expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["one law", "heavy tails", "clusters", "reweighted"])
def test_sinkhorns_gradient_is_within_two_percent_or_says_that_it_may_not_be(kind):
    certified = 0
    for seed in range(4):
        _, (expected, *_) = value_and_gradients(wasserstein)(*clouds(kind, seed))
        value, (gradient, *_) = value_and_gradients(in_jax)(*clouds(kind, seed))
        converged = not np.isnan(value)
        error = np.linalg.norm(gradient - expected) / np.linalg.norm(expected)
        assert error < 0.02 or not converged, seed
        certified += bool(converged)
    assert certified


@pytest.mark.slow
@pytest.mark.parametrize("distance", [in_jax, sinkhorn_divergence])
def test_a_solve_that_stops_early_says_so(distance):
    mu, nu = pair(*clouds("clusters", 7))
    hasty = functools.partial(distance, max_iterations=1)
    batch = mtt.stack([mu, nu]), mtt.stack([nu, mu])
    calls = hasty, jax.grad(hasty), lambda *_: jax.vmap(hasty)(*batch)
    for call in calls:
        with pytest.warns(mtt.ConvergenceWarning, match="did not converge in 1 iterations"):
            call(mu, nu)
    assert not hasty(mu, nu, return_converged=True)[1]
    assert distance(mu, nu, return_converged=True)[1]
    value, gradient = jax.jit(jax.value_and_grad(hasty))(mu, nu)  # where nothing can warn
    assert np.isnan(value)
    assert np.isnan(gradient.points).all()


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("dim", [1, 2])
def test_a_live_nan_is_not_hidden(distance, dim):
    mu = Measure(clouds("one law", 0, dim=dim)[0])
    spoiled = mu.with_points(mu.points.at[1].set(np.nan))
    assert np.isnan(distance(spoiled, mu))  # with dead atoms, as it is padded
    assert np.isnan(distance(mu, spoiled))


@pytest.mark.cpu
def test_float64(float64):
    arrays = clouds("two laws", 8, dim=1)
    assert in_jax(*pair(*arrays)) == pytest.approx(linear_program(*arrays), rel=1e-12)
    x, a, y, _ = clouds("one law", 8)
    mu, nu = pair(x, a, x + 1e-5 * y, a)
    assert in_jax(mu, nu) == pytest.approx(truth(mu, nu), rel=0.02)
    assert jax.jit(wasserstein)(mu, nu) == pytest.approx(truth(mu, nu), rel=1e-9)


MU = Measure([[0, 0], [1, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wasserstein(MU, Measure([[0]])), "same space.*ℝ².*ℝ¹"),
        (lambda: sinkhorn_divergence(MU, MU.points), "nu must be a Measure"),
        (lambda: sliced_wasserstein(mtt.stack([MU]), MU), "jax.vmap"),
        (lambda: wasserstein(MU, MU, 0.5), "p ≥ 1, got p = 0.5"),
        (lambda: wasserstein(MU, MU, np.inf), "p must be .* finite, got inf"),
        (lambda: jax.jit(wasserstein)(MU, MU, 2), "static_argnames"),
        (lambda: wasserstein(MU.push(jnp.log), MU, exact=True), "finite live points"),
        (lambda: sinkhorn_divergence(MU, MU, relative_epsilon=0), "relative_epsilon must be"),
        (lambda: sliced_wasserstein(MU, MU, directions=0), "directions must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("p", [8, 16, 40])
def test_a_high_order_is_right_or_says_that_it_may_not_be(p):
    for dim in (1, 2):
        x, y = np.random.default_rng(dim).random((2, 100, dim)).astype("f")
        costs = cdist(x, y) ** p
        expected = costs[linear_sum_assignment(costs)].mean() ** (1 / p)
        assert wasserstein(Measure(x), Measure(y), p, exact=True) == pytest.approx(
            expected, rel=1e-6
        )
        value, converged = in_jax(Measure(x), Measure(y), p, return_converged=True)
        assert converged or (dim, p) > (2, 8)
        assert not converged or value == pytest.approx(expected, rel=0.02)


def test_a_small_gap_beside_a_large_spread_on_the_line():
    mu, nu = Measure([[0], [1000]]), Measure([[0.01], [1000]])
    assert in_jax(mu, nu, 8) == pytest.approx(0.01 * 0.5 ** (1 / 8))


@pytest.mark.parametrize("far", [1e2, 1e3, 1e4, 1e5])
def test_far_clusters_are_right_or_say_that_they_may_not_be(far):
    x, y = np.random.default_rng(0).normal(size=(2, 100, 2)) + far * (np.arange(100) < 50)[:, None]
    value, converged = in_jax(Measure(x), Measure(y), return_converged=True)
    assert converged or far > 1e2
    assert not converged or value == pytest.approx(truth(Measure(x), Measure(y)), rel=0.02)
