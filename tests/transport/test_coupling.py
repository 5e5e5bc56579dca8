"""Plans, potentials and maps, against POT and the conditions of optimality."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from helpers import largest_array
from oracles import assert_close, derivative, f64
from ott.geometry import costs
from scipy.spatial.distance import cdist
from scipy.special import softmax

import mtt
from mtt import Measure, optimal_transport

N, M = 12, 9
RNG = np.random.default_rng(0)
X, Y = (RNG.normal(size=(size, 3)).astype("f") for size in (N, M))
A, B = (RNG.dirichlet(np.full(size, 3)) for size in (N, M))
QUERIES = RNG.normal(size=(5, 3)).astype("f")


def squared(x, y):
    return cdist(x, y, "sqeuclidean")


def geodesic(x, y):
    return jnp.arctan2(jnp.linalg.norm(jnp.cross(x, y)), x @ y) ** 2


# Each cost, and the same in NumPy.
COSTS = {
    "default": (None, squared),
    "cosine": (costs.Cosine(), lambda x, y: cdist(x, y, "cosine")),
    "cubed": (costs.PNormP(3), lambda x, y: cdist(x, y, "minkowski", p=3) ** 3 / 3),
    "negative": (costs.NegDotProduct(), lambda x, y: -np.float64(x) @ y.T),
    "geodesic": (geodesic, lambda x, y: np.arccos(1 - cdist(x, y, "cosine")) ** 2),
}


def padded(points, weights):
    """With two dead atoms at the end: at the origin, and at NaN."""
    return Measure(np.r_[points, np.zeros((1, 3)), np.full((1, 3), np.nan)], [*weights, 0, 0])


def entropic_plan(C, epsilon, a=A, b=B):
    return ot.sinkhorn(a, b, C, epsilon, "sinkhorn_log", numItermax=10**5, stopThr=1e-13)


@pytest.mark.parametrize("name", COSTS)
def test_the_exact_plan_and_its_certificate(name):
    cost, matrix = COSTS[name]
    C = matrix(X, Y)
    coupling = optimal_transport(padded(X, A), padded(Y, B), cost=cost, exact=True)
    assert_close(coupling.plan, np.pad(ot.emd(A, B, C), (0, 2)), 1e-7)
    assert coupling.cost == pytest.approx(ot.emd2(A, B, C), rel=1e-6)
    f, g = coupling.potentials
    assert np.isfinite(np.r_[f, g]).all()
    slack = C - f[:N, None] - g[:M]
    assert slack.min() > -1e-7
    assert slack[coupling.plan[:N, :M] > 0].max() < 1e-7
    assert_close([A @ f[:N], B @ g[:M]], [coupling.cost / 2] * 2, 1e-6)


@pytest.mark.parametrize("name", COSTS)
def test_the_entropic_plan_and_its_potentials(name):
    cost, matrix = COSTS[name]
    C = matrix(X, Y)
    coupling = optimal_transport(padded(X, A), padded(Y, B), cost=cost, epsilon=0.2)
    plan = entropic_plan(C, 0.2)
    assert_close(coupling.plan, np.pad(plan, (0, 2)), 1e-5)
    assert_close(coupling.cost, (plan * C).sum(), 1e-4)
    f, g = f64(*coupling.potentials)
    assert np.isfinite(np.r_[f, g]).all()
    assert_close(np.outer(A, B) * np.exp((f[:N, None] + g[:M] - C) / 0.2), plan, 1e-5)
    assert_close(A @ f[:N], B @ g[:M])


@pytest.mark.parametrize("name", ["default", "cosine", "cubed"])
def test_the_default_epsilon_gives_the_least_cost_within_two_percent(name):
    cost, matrix = COSTS[name]
    solve = functools.partial(optimal_transport, cost=cost)
    # One cost leaves jit. The others run as plain calls, whose programs other tests share.
    solve = jax.jit(solve) if name == "cosine" else functools.partial(solve, exact=False)
    coupling = solve(padded(X, A), padded(Y, B))
    assert coupling.cost == pytest.approx(ot.emd2(A, B, matrix(X, Y)), rel=0.02)
    assert_close(coupling.plan[:N, :M], entropic_plan(matrix(X, Y), float(coupling.epsilon)), 5e-4)


@pytest.mark.parametrize("exact", [None, False])
@pytest.mark.parametrize("shift", [0, 7])
def test_two_far_clusters_keep_their_shape(exact, shift):
    x = np.random.default_rng(0).normal(size=(200, 2))
    x[100:, 0] += 20
    coupling = optimal_transport(Measure(x), Measure(x + shift), exact=exact)
    assert coupling.cost == pytest.approx(2 * shift**2, rel=1e-5, abs=1e-12)
    assert_close(coupling.map(x), x + shift)


@pytest.mark.parametrize("exact", [None, False])
def test_a_huge_cost_forbids_a_move_and_blurs_no_other(exact):
    def cost(x, y):
        return ((x - y) ** 2).sum() + 1e12 * (x[0] * y[0] < -1)

    C = squared(X, Y) + 1e3 * (np.outer(X[:, 0], Y[:, 0]) < -1)
    coupling = optimal_transport(padded(X, A), padded(Y, B), cost=cost, exact=exact)
    assert coupling.cost == pytest.approx(ot.emd2(A, B, C), rel=0.02)


@pytest.mark.slow
def test_the_gradient_of_the_cost_at_the_default_epsilon():
    mu, nu = padded(X, A), padded(Y, B)
    epsilon = float(optimal_transport(mu, nu, exact=False).epsilon)
    slope = jax.jit(jax.grad(lambda x: optimal_transport(mu.with_points(x), nu).cost))
    gradient = slope(mu.points)[:N]

    def cost(x):
        return (squared(x, Y) * entropic_plan(squared(x, Y), epsilon)).sum()

    direction = np.random.default_rng(0).normal(size=X.shape)
    assert_close((gradient * direction).sum(), derivative(cost, X, direction), 2e-3)


@pytest.mark.parametrize("exact", [True, False])
def test_a_plain_call_evaluates_the_matrix_of_a_cost_once(exact):
    calls = []

    def cost(x, y):
        calls.append(1)
        return ((x - y) ** 2).sum()

    optimal_transport(padded(X, A), padded(Y, B), cost=cost, exact=exact)
    assert len(calls) == 1


def test_an_exact_coupling_can_enter_jit():
    coupling = optimal_transport(Measure(X, A), Measure(Y, B))
    assert_close(jax.jit(lambda coupling: coupling.map(X))(coupling), coupling.map(X))


def test_the_entropic_map_at_new_points():
    mu, nu = padded(X, A), padded(Y, B)
    plan = entropic_plan(squared(X, Y), 0.2)
    log_v = np.log(plan[0]) + squared(X, Y)[0] / 0.2
    images = softmax(log_v - squared(QUERIES, Y) / 0.2, axis=1) @ Y
    coupling = optimal_transport(mu, nu, epsilon=0.2)
    assert_close(coupling.map(QUERIES), images, 1e-4)
    assert_close(mu.push(coupling.map).mean(), B @ Y, 1e-4)

    # For h(z) = Σ |z|³ / 3, ∇h(z) = z|z|, and ∇h* is its inverse.
    cubed, matrix = COSTS["cubed"]
    log_v = np.log(entropic_plan(matrix(X, Y), 0.2)[0]) + matrix(X, Y)[0] / 0.2
    z = QUERIES[:, None] - Y
    slope = np.einsum("km,kmd->kd", softmax(log_v - matrix(QUERIES, Y) / 0.2, axis=1), z * abs(z))
    images = QUERIES - np.sign(slope) * abs(slope) ** 0.5
    assert_close(optimal_transport(mu, nu, cost=cubed, epsilon=0.2).map(QUERIES), images, 1e-4)


@pytest.mark.parametrize("cost", [None, costs.PNormP(1), costs.PNormP(1.5), costs.Cosine()])
def test_the_exact_map_is_the_matching_at_the_atoms_and_near_them(cost):
    coupling = optimal_transport(Measure(X[:M]), Measure(Y), cost=cost, exact=True)
    partners = Y[coupling.plan.argmax(1)]
    assert_close(coupling.map(X[:M]), partners)
    assert_close(coupling.map(X[:M] + 1e-3), partners)


def test_a_split_atom_has_one_image_and_the_sphere_is_kept():
    twins = Measure([[0], [0], [5]], [1, 3, 4])
    coupling = optimal_transport(twins, Measure([[1], [2], [9]], [1, 3, 4]), exact=True)
    assert_close(coupling.map([0]), [1.75])
    sphere = Y / np.linalg.norm(Y, axis=1, keepdims=True)
    coupling = optimal_transport(padded(X, A), padded(sphere, B), cost=costs.Cosine(), epsilon=0.2)
    assert_close(np.linalg.norm(coupling.map(QUERIES), axis=1), np.ones(5))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("scale", "offsets"), [(1, (1e5, 1e5)), (1, (-1e5, 3e4)), (1e-25, (0, 0)), (1e25, (0, 0))]
)
def test_any_offset_and_scale(exact, scale, offsets):
    x, y = (np.float32(scale * z + offset) for z, offset in zip((X, Y), offsets, strict=True))
    x0, y0 = ((z - z.mean(0)) / scale for z in f64(x, y))
    epsilon = 0.01 * np.trace(np.cov(x0.T, aweights=A, ddof=0) + np.cov(y0.T, aweights=B, ddof=0))
    solve = functools.partial(
        optimal_transport, padded(x, A), padded(y, B), cost=costs.SqEuclidean()
    )
    sharp = np.float64(solve(exact=exact).plan[:N, :M])
    assert (sharp * squared(x0, y0)).sum() == pytest.approx(
        ot.emd2(A, B, squared(x0, y0)), rel=0.02
    )
    if not exact and scale != 1:
        return  # an ε in these units is no float32
    coupling = solve(epsilon=None if exact else epsilon)
    plan = ot.emd(A, B, squared(x0, y0)) if exact else entropic_plan(squared(x0, y0), epsilon)
    assert_close(coupling.plan[:N, :M], plan)
    images = plan / A[:, None] @ np.float64(y)
    np.testing.assert_allclose(coupling.map(x), images, rtol=2e-7, atol=5e-4 * scale)
    if scale == 1:
        assert coupling.cost == pytest.approx((plan * squared(x, y)).sum(), rel=1e-4)


def test_far_atoms_are_solved_exactly_and_otherwise_reported():
    mu = Measure([[1e20, 0], [0, 0], [1, 0], [2, 0], [3, 0], [4, 0]])
    nu = Measure([[4, 1], [0, 1], [1e20, 0]], [2, 3, 1])
    coupling = optimal_transport(mu, nu, exact=True)
    assert_close(6 * coupling.plan, np.eye(3)[[2, 1, 1, 1, 0, 0]], 1e-6)
    assert coupling.cost == pytest.approx(11 / 6)
    assert not optimal_transport(mu, nu, epsilon=0.1, return_converged=True)[1]


@pytest.mark.parametrize("size", [1e-5, 1e5])
def test_the_default_epsilon_of_a_tiny_or_a_huge_cost(size):
    mu, nu = Measure([[0], [size]]), Measure([[0], [1.1 * size]])
    assert_close(optimal_transport(mu, nu, cost=costs.PNormP(4.0), exact=False).plan, np.eye(2) / 2)


def test_a_very_light_atom_keeps_its_place_in_an_exact_plan():
    mu, nu = Measure([[10, 0], [0, 0], [1, 0]], [1e-20, 1, 1]), Measure([[5, 0], [6, 0]])
    coupling = optimal_transport(mu, nu, exact=True)
    assert coupling.map([10, 0]).tolist() == [6, 0]
    assert coupling.plan[0, 1] / 5e-21 == pytest.approx(1)
    assert optimal_transport(nu, mu, exact=True).plan[1, 0] / 5e-21 == pytest.approx(1)


def test_too_few_iterations_warn():
    with pytest.warns(mtt.ConvergenceWarning, match="did not converge in 1 iterations"):
        optimal_transport(padded(X, A), padded(Y, B), epsilon=1e-3, max_iterations=1)
    hasty = functools.partial(optimal_transport, epsilon=1e-3, max_iterations=1)
    assert np.isnan(jax.jit(hasty)(padded(X, A), padded(Y, B)).cost)


@pytest.mark.parametrize("exact", [False, True])
def test_dirac_masses(exact):
    coupling = optimal_transport(Measure([[0, 0]]), Measure([[3, 4]]), exact=exact)
    assert_close([coupling.plan[0, 0], coupling.cost, *coupling.map([7, 7])], [1, 25, 3, 4])
    assert_close(np.ravel(coupling.potentials), [12.5, 12.5])


@pytest.mark.parametrize("name", ["default", "cubed"])
def test_derivatives_of_the_plan_under_jit_and_vmap(name):
    cost, matrix = COSTS[name]
    rng = np.random.default_rng(1)
    G = rng.normal(size=(N, M))
    inputs = {"x": np.r_[Y[:1], X[1:]], "b": B}  # two atoms coincide, where a norm has a kink

    def ours(inputs):
        mu, nu = Measure(inputs["x"], A), Measure(Y, inputs["b"])
        coupling = optimal_transport(mu, nu, cost=cost, epsilon=0.5)
        return (G * coupling.plan).sum() + coupling.cost

    def pots(x, b):
        return ((G + matrix(x, Y)) * entropic_plan(matrix(x, Y), 0.5, b=b / b.sum())).sum()

    batch = jax.tree.map(lambda array: np.float32(array[None]), inputs)
    value, gradients = jax.jit(jax.vmap(jax.value_and_grad(ours)))(batch)
    assert_close(value[0], pots(**inputs), 1e-4)
    for key, at in inputs.items():
        direction = rng.normal(size=at.shape)
        slope = derivative(lambda z, key=key: pots(**inputs | {key: z}), at, direction)
        assert_close((gradients[key][0] * direction).sum(), slope, 1e-3)


def test_a_coupling_leaves_jit_and_only_its_plan_is_quadratic():
    def all_but_the_plan(mu, nu):
        coupling = optimal_transport(mu, nu)
        return coupling, coupling.cost, coupling.potentials, coupling.map(mu.points)

    n = 50_000
    mu = Measure(np.zeros((n, 2)))
    assert largest_array(all_but_the_plan, mu, mu) <= 64 * n


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": costs.Cosine}, "or an instance such as"),
        ({"cost": "cosine"}, "cost must be a function of two points"),
        ({"cost": lambda x, y: x - y}, r"cost\(x, y\) must be one number"),
        ({"cost": lambda x, y: np.linalg.norm(x - y)}, "must use jax.numpy"),
        ({"cost": lambda x, y: jnp.log(x @ y)}, "it is nan from atom 0 of mu"),
        ({"cost": lambda x, y: jnp.log(x @ y), "exact": False}, "it is nan from atom 0 of mu"),
        ({"epsilon": 0}, "epsilon must be a positive number"),
        ({"epsilon": 0.1, "exact": True}, "Pass one of them"),
        ({"max_iterations": 0}, "max_iterations must be"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        optimal_transport(Measure(X), Measure(Y), **options)


def test_two_spaces_need_a_cost():
    mu, nu = Measure([[0], [1]]), Measure([[1, 7], [0, 8]])
    with pytest.raises(ValueError, match="must lie in the same space"):
        optimal_transport(mu, nu)
    coupling = optimal_transport(mu, nu, cost=lambda x, y: (x - y[0]) ** 2, exact=True)
    assert_close(coupling.map([1]), [1, 7])
    with pytest.raises(ValueError, match=r"x must have shape \(k, 1\)"):
        coupling.map([1, 7])
