"""The default `wasserstein` on a CPU, against POT and SciPy, and where it may not call the host."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from helpers import compilations, lowered
from meshes import mesh_of
from oracles import assert_close, f64
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import mtt
from mtt import Measure, wasserstein
from mtt.transport._exact import _simplex

by_sinkhorn = functools.partial(wasserstein, exact=False)


def normal_pair(n, dim=2, seed=0):
    return map(Measure, np.random.default_rng(seed).normal(size=(2, n, dim)))


def random_pair(seed, n=30, m=41, dim=3):
    """In any unit and at any offset, with uneven weights."""
    rng = np.random.default_rng(seed)
    unit = 10.0 ** rng.integers(-8, 8)
    offset = rng.choice([0, 100])
    clouds = (unit * (rng.standard_t(3, size=(size, dim)) + offset) for size in (n, m))
    return [Measure(x, rng.exponential(size=len(x)) ** rng.integers(1, 4)) for x in clouds]


def by_pot(mu, nu, p=2):
    """W_p, and its gradients in the points and the weights of both measures."""
    x, a, y, b = f64(mu.points, mu.weights, nu.points, nu.weights)
    a, b = a / a.sum(), b / b.sum()
    lengths = cdist(x, y)
    unit = lengths.max()
    plan, log = ot.emd(a, b, (lengths / unit) ** p, numItermax=10**8, log=True)
    value = unit * log["cost"] ** (1 / p)
    pulls = (plan * (lengths / value) ** (p - 1) / lengths)[..., None] * (x[:, None] - y)
    slope = value / p / log["cost"]
    f, g = log["u"], log["v"]
    return value, [pulls.sum(1), slope * (f - a @ f), -pulls.sum(0), slope * (g - b @ g)]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture(params=["stored", "column generation"])
def simplex(request, monkeypatch):
    if request.param == "column generation":
        monkeypatch.setattr(_simplex, "_MOST_STORED", 50)
        monkeypatch.setattr(_simplex, "_CANDIDATES", 2)
        monkeypatch.setattr(_simplex, "_BLOCK", 300)


@pytest.mark.cpu
@pytest.mark.parametrize("p", [1, 1.5, 2, 4])
def test_the_value_and_every_gradient_are_pots(p, simplex):
    both = jax.jit(jax.value_and_grad(functools.partial(wasserstein, p=p), (0, 1)))
    for seed in range(20):
        mu, nu = random_pair(seed)
        expected, gradients = by_pot(mu, nu, p)
        value, found = both(mu, nu)
        assert [value, wasserstein(mu, nu, p)] == pytest.approx([expected] * 2, rel=1e-6, abs=0)
        for ours, theirs in zip(jax.tree.leaves(found), gradients, strict=True):
            assert relative_error(ours, theirs) < 1e-4, seed


@pytest.mark.cpu
@pytest.mark.parametrize("dim", [2, 20])
@pytest.mark.parametrize("n", [256, 257, 1000])
def test_the_gradient_has_no_cliff(n, dim):
    mu, nu = normal_pair(n, dim)
    _, partner = linear_sum_assignment(cdist(mu.points, nu.points, "sqeuclidean"))
    steps = np.float64(mu.points) - np.float64(nu.points)[partner]
    expected = steps / n / np.sqrt((steps**2).sum(1).mean())
    assert relative_error(jax.grad(wasserstein)(mu, nu).points, expected) < 1e-6


def test_a_plain_call_on_2000_atoms_is_exact_and_compiles_nothing():
    mu, nu = normal_pair(2000)
    with compilations() as names:
        value = wasserstein(mu, nu)
    assert names == []
    assert value.dtype == jnp.float32
    assert value == pytest.approx(by_pot(mu, nu)[0], rel=1e-6)


def test_a_high_order_between_nearly_equal_weights(simplex):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(250, 2))
    mu, nu = Measure(x), Measure(x, 1 + 0.01 * rng.normal(size=250))
    a, b = (w / w.sum() for w in f64(mu.weights, nu.weights))
    expected = ot.emd2(a, b, cdist(mu.points, mu.points) ** 4, numItermax=10**8) ** 0.25
    assert wasserstein(mu, nu, 4) == pytest.approx(expected, rel=1e-6)
    assert wasserstein(nu, nu, 4) == 0


@pytest.mark.cpu
def test_far_atoms_and_very_light_ones(simplex):
    x, y = np.random.default_rng(0).normal(size=(2, 30, 2))
    expected, (pulls, *_) = by_pot(Measure(x), Measure(y))
    mu, nu = (Measure(np.r_[z, np.tile([1e20, 0], (10, 1))]) for z in (x, y))
    value, gradient = jax.value_and_grad(wasserstein)(mu, nu)
    assert value == pytest.approx(0.75**0.5 * expected, rel=1e-6)
    assert_close(gradient.points[:30], 0.75**0.5 * pulls)

    light = Measure(np.r_[x, [[1e12, 0]]], np.r_[np.full(30, 1 / 30), 1e-22])
    assert wasserstein(light, Measure(y)) == pytest.approx(np.sqrt(expected**2 + 100), rel=1e-5)


@pytest.mark.cpu
@pytest.mark.parametrize("exact", [None, True])
def test_every_transformation_gives_the_plain_value(exact):
    distance = functools.partial(wasserstein, exact=exact)
    mu, nu = normal_pair(9)
    shifts = jnp.arange(6.0).reshape(2, 3)
    expected = [by_pot(mu.with_points(mu.points + s), nu) for s in shifts.ravel()]

    def at(shift):
        return distance(mu.with_points(mu.points + shift), nu)

    values, slopes = jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(at))))(shifts)
    assert_close(values.ravel(), [value for value, _ in expected])
    assert_close(slopes.ravel(), [gradients[0].sum() for _, gradients in expected])
    assert_close(jax.vmap(at)(shifts[0]), values[0])
    assert_close(jax.lax.map(jax.jacfwd(jax.checkpoint(at)), shifts[0]), slopes[0])


@pytest.mark.cpu
def test_each_device_of_a_mesh_solves_its_own_examples():
    mesh = mesh_of(batch=4)
    mu, nu = (Measure(x) for x in np.random.default_rng(0).normal(size=(2, 4, 300, 100)))
    each = jax.vmap(jax.grad(wasserstein))
    split = jax.shard_map(each, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    chex.assert_trees_all_close(jax.jit(split)(mu, nu).points, each(mu, nu).points)


@pytest.mark.cpu
def test_only_a_program_for_this_cpu_calls_the_host():
    mu, nu = normal_pair(9)
    assert "callback" in lowered(wasserstein, mu, nu, platform="cpu")
    assert "callback" not in lowered(by_sinkhorn, mu, nu, platform="cpu")
    assert "callback" not in lowered(wasserstein, mu, nu, platform="cuda")
    exported = jax.export.export(jax.jit(jax.value_and_grad(wasserstein)))(mu, nu)
    assert "callback" not in exported.mlir_module()
    value, gradient = exported.call(mu, nu)
    expected, (pulls, *_) = by_pot(mu, nu)
    assert value == pytest.approx(expected, rel=0.02)
    assert relative_error(gradient.points, pulls) < 0.02
    with pytest.raises(ValueError, match=r"exact=True runs on the host.*accelerator"):
        lowered(functools.partial(wasserstein, exact=True), mu, nu, platform="cuda")


@pytest.mark.parametrize(
    ("distance", "n", "platform"),
    [(by_sinkhorn, 257, "cpu"), (wasserstein, 257, "cuda"), (wasserstein, 40_000, "cpu")],
)
def test_a_gradient_that_no_solver_can_give_is_refused(distance, n, platform):
    with pytest.raises(ValueError, match=r"within 2%.*sinkhorn_divergence"):
        lowered(jax.grad(distance), *normal_pair(n), platform=platform)


def test_a_plain_call_is_exact_on_an_accelerator_too(monkeypatch):
    mu, nu = normal_pair(100)
    exact, _ = by_pot(mu, nu)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert wasserstein(mu, nu) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("distance", [wasserstein, mtt.sinkhorn_divergence])
def test_a_second_derivative_is_refused(distance):
    mu, nu = normal_pair(9)
    with pytest.raises(ValueError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(lambda x: distance(mu.with_points(x), nu)), mu.points)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_weights_lose_no_move(dtype):
    mu, nu = (Measure(10.0 * (np.arange(4096) < k)[:, None]) for k in (2048, 2458))
    mu, nu = jax.tree.map(lambda array: array.astype(dtype), (mu, nu))
    assert wasserstein(mu, nu) == pytest.approx(10 * np.sqrt(410 / 4096))


def test_the_gradient_with_jit_disabled():
    mu, nu = normal_pair(9)
    with jax.disable_jit():
        assert_close(jax.grad(wasserstein)(mu, nu).points, by_pot(mu, nu)[1][0])


def test_a_plain_call_on_a_mesh_is_exact():
    mu, nu = normal_pair(12)
    expected, _ = by_pot(mu, nu)
    with jax.set_mesh(mesh_of(atoms=2)):
        mu = jax.device_put(mu, jax.P("atoms"))
        assert wasserstein(mu, nu) == pytest.approx(expected)
        assert mtt.optimal_transport(mu, nu).cost == pytest.approx(expected**2)


@pytest.mark.cpu
def test_many_atoms_against_few_have_a_gradient():
    mu, nu = Measure(np.zeros((100_000, 2))), Measure(np.eye(2))
    assert "callback" in lowered(jax.grad(wasserstein), mu, nu, platform="cpu")


def test_a_dead_points_tangent_counts_for_nothing():
    mu, nu = Measure([[0, 0], [np.nan, 0]], [1, 0]), Measure([[3, 4]])
    tangent = jnp.array([[1, 0], [np.nan, 0]])
    _, change = jax.jvp(lambda x: wasserstein(mu.with_points(x), nu), (mu.points,), (tangent,))
    assert change == pytest.approx(-0.6)


@pytest.mark.parametrize("kind", ["other atoms", "the same atoms", "the same measure"])
def test_a_default_coupling_is_optimal(kind, simplex):
    for seed in range(10):
        mu, nu = random_pair(seed, m=30)
        nu = {"other atoms": nu, "the same atoms": nu.with_points(mu.points)}.get(kind, mu)
        a, b = (w / w.sum() for w in f64(mu.weights, nu.weights))
        costs = cdist(mu.points, nu.points, "sqeuclidean")
        unit = costs.max()
        coupling = mtt.optimal_transport(mu, nu)
        assert coupling.epsilon == 0
        assert_close(coupling.plan, ot.emd(a, b, costs / unit), 1e-9)
        f, g = coupling.potentials
        assert ((costs - f[:, None] - g) / unit).min() > -1e-9
        assert (a @ f + b @ g) / unit == pytest.approx(coupling.cost / unit, abs=1e-9)


def test_column_generation_takes_few_rounds_where_atoms_coincide(monkeypatch):
    x, y = np.random.default_rng(0).normal(size=(2, 900, 2)).round()
    expected = np.sqrt(ot.emd2([], [], cdist(x, y, "sqeuclidean")))
    solve, solves = _simplex._network_simplex, []

    def counted(*problem):
        solves.append(1)
        return solve(*problem)

    monkeypatch.setattr(_simplex, "_network_simplex", counted)
    monkeypatch.setattr(_simplex, "_MOST_STORED", 300**2)
    assert wasserstein(Measure(x), Measure(y)) == pytest.approx(expected, rel=1e-6)
    assert len(solves) <= 5
