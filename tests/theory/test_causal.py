"""Theorem 2: its contexts, its targets, its models and its search."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from flax import nnx
from oracles import assert_close, f64
from scipy.spatial.distance import cdist

import mtt
from mtt import Measure, tasks, theory
from mtt.tasks import Causal, Moving

MEAN = tasks.KernelIntegral(lambda x, y: y)
RNG = np.random.default_rng(0)
POINTS, WEIGHTS, TIMES = (
    RNG.uniform(-1, 1, (9, 2)),
    RNG.exponential(size=9),
    RNG.permutation(9) // 2,
)
X, WHEN = RNG.uniform(-1, 1, (3, 2)), np.array([1.5, 2, 9])


def speed_and_start_mass(mu):
    """The largest W₂(μ(·|s), μ(·|t)) / |s − t|, by POT, and the mass at time 0."""
    points, weights, times = f64(mu.points, mu.weights, mu.times)
    speeds = [0]
    for s, t in itertools.pairwise(np.unique(times[weights > 0])):
        (x, a), (y, b) = ((points[times == u], weights[times == u]) for u in (s, t))
        distance = np.sqrt(ot.emd2(a / a.sum(), b / b.sum(), cdist(x, y, "sqeuclidean")))
        speeds.append((distance - 1e-3) / (t - s))  # less the root of the weights' rounding
    return max(speeds), weights[times == 0].sum()


@pytest.mark.parametrize("n", [None, 1, 41])
def test_each_context_is_in_the_class_of_the_theorem(n):
    sampler = Moving(tasks.UniformBoxes(2, atoms=(1, 23), queries=4), speed=2, start_mass=0.3)
    draw = jax.jit(jax.vmap(functools.partial(sampler, n=n)))
    mu, x = jax.tree.map(np.asarray, draw(jax.random.split(jax.random.key(0), 100)))
    speeds, masses = zip(*map(speed_and_start_mass, mu), strict=True)
    assert max(speeds) <= 2
    assert min(masses) >= 0.3
    assert np.abs(mu.points).max() <= 1
    assert 0 <= min(mu.times.min(), x.times.min()) < 0.9 < max(mu.times.max(), x.times.max()) <= 1
    live = np.count_nonzero(mu.weights, axis=1)
    assert set(live) == {n} if n else len(set(live)) > 15
    if n != 1:
        assert max(speeds) > 1.5
        frames = {len(np.unique(rho.times[rho.weights > 0])) for rho in mu}
        assert min(frames) <= 2
        assert max(frames) > 15


def test_any_sampler_can_move():
    sampler = Moving(lambda key: Measure([[np.nan], [5], [7]], [0, 1, 3]), speed=0)
    mu = jax.jit(functools.partial(sampler, n=6))(jax.random.key(0))
    assert mu.weights.all()
    assert set(mu.points.ravel().tolist()) <= {5, 7}


def test_enough_tracks_keep_whitening_bounded_and_a_condition_stays():
    def dosed(key):
        return mtt.Example(*tasks.GaussianMixtures(dim=2)(key), given=jnp.ones(1))

    task = mtt.Task(Moving(dosed, fewest_tracks=8), Causal(tasks.Whiten()))
    examples = jax.jit(lambda keys: jax.lax.map(task.draw, keys))(
        jax.random.split(jax.random.key(0), 64)
    )
    assert np.abs(examples.y).max() < 200
    assert examples.given.shape == (64, 1)


TARGETS = [
    tasks.Density(),
    tasks.MeanShift(),
    tasks.CDF(),
    tasks.Quantile(),
    tasks.Standardize(),
    tasks.Whiten(),
    tasks.EntropicMap(Measure(X), 0.5),
]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: type(target).__name__)
def test_a_causal_target_is_the_target_on_the_past(target):
    mu = Measure(POINTS, WEIGHTS, times=TIMES)
    on_past = jax.jit(lambda weights, x: target(Measure(POINTS, weights), x))
    expected = [on_past(WEIGHTS * (t >= TIMES), x) for x, t in zip(X, WHEN, strict=True)]
    call = jax.jit(lambda mu: Causal(target)(mu, X, times=WHEN))
    assert_close(call(mu), expected)
    spoilt = mu.with_points(np.where(TIMES[:, None] > 2, np.nan, POINTS))
    assert_close(call(spoilt)[:2], expected[:2])


def test_no_mass_gives_zero_and_a_condition_is_passed_on():
    dosed = Causal(lambda mu, x, given: x + given * mu.mean())
    mu = Measure([[2], [6]], times=[0, 1])
    assert dosed(mu, [[1]] * 3, times=[-1, 0, 1], given=10).ravel().tolist() == [0, 21, 41]


def test_a_task_gives_times_to_the_target_that_must_have_them():
    def labels(target):
        task = mtt.Task(lambda key: Measure([[2], [6]], times=[0, 1]), target)
        return task.draw(jax.random.key(0)).y.ravel().tolist()

    assert labels(Causal(MEAN)) == [2, 4]
    assert labels(lambda mu, x, times: times) == [0, 1]
    assert labels(lambda mu, x, times=3: times * x) == [6, 18]
    assert labels(lambda mu, x, times=None: x if times is None else 0 * x) == [2, 6]


def test_the_compilers_are_causal_on_request():
    mu = Measure(POINTS[:, :1], WEIGHTS, times=TIMES)
    x, seen = X[:, :1], WEIGHTS * (WHEN[:, None] >= TIMES)
    seen /= seen.sum(1, keepdims=True)
    integral = theory.compile_integral(lambda x, y: x * y**2, -1, 1, causal=True)
    assert_close(integral(mu, x, times=WHEN), x * (seen @ POINTS[:, :1] ** 2), 1e-4)
    product = theory.compile_expression(theory.elementary([1], v=1) ** 2, causal=True)
    assert_close(product(mu, x, times=WHEN), (x + seen @ POINTS[:, :1]) ** 2)
    trained = theory.fixed_width(1, 1, depth=1, causal=True, rngs=nnx.Rngs(0))
    assert trained.layers[2].causal
    assert theory.check_bounds(trained)


@pytest.mark.parametrize(("speed", "reach"), [(0.5, 0.5), (np.inf, 8**0.5)])
def test_the_search_reaches_the_edge_of_the_class_and_stays_in_it(speed, reach):
    """The mean so far lags the whole mean most if the start has mass σ, and the rest is far off."""
    mu, x, time, error = theory.worst_causal_case(
        Causal(MEAN), MEAN, [0, 0], 2, speed=speed, start_mass=0.25, starts=4
    )
    assert error == pytest.approx(0.75 * reach, rel=0.01)
    assert_close(np.linalg.norm(Causal(MEAN)(mu, x, times=time) - mu.mean()), error)
    fastest, mass = speed_and_start_mass(mu)
    assert fastest <= speed
    assert mass >= 0.25


def test_the_search_moves_the_times_of_the_atoms_and_of_the_query():
    def bump(mu, x, times):
        return jnp.exp(-50 * (mu.times[-1] - 0.7) ** 2 - 50 * (times - 0.3) ** 2)

    found = theory.worst_causal_case(bump, lambda mu, x: 0 * x, 0, 1, frames=2, starts=1)
    assert_close([found.mu.times[-1], found.time, found.error], [0.7, 0.3, 1], 2e-3)


def test_evaluate_searches_the_class_of_the_sampler():
    sampler = Moving(tasks.UniformBoxes(1, atoms=6, queries=2), speed=0.5, start_mass=0.2)
    report = mtt.evaluate(MEAN, mtt.Task(sampler, Causal(MEAN)), count=4, sizes=[], search=True)
    assert report["searched_error"] == pytest.approx(0.8 * 0.5, rel=0.01)
    assert 0 < report["domain_error"] < report["worst_domain_error"] < report["searched_error"]
    assert report.worst_case.time < 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Causal(tasks.Whiten), "or an instance such as"),
        (lambda: Causal(lambda mu: mu.mean()), r"Write it as f\(mu, x\)"),
        (lambda: Causal(MEAN)(Measure(X), X, times=0), "the measure has none"),
        (lambda: Causal(MEAN)(Measure(X, times=WHEN), X), "the queries have none"),
        (lambda: Moving(tasks.UniformBoxes), "or an instance such as"),
        (lambda: Moving(tasks.UniformBoxes(), speed=-1), "speed must be a number of at least 0"),
        (lambda: Moving(tasks.UniformBoxes(), speed=np.inf), "needs a finite speed"),
        (lambda: Moving(lambda key: X)(jax.random.key(0)), r"must return \(mu, x\), mu or"),
        (lambda: theory.worst_causal_case(MEAN, MEAN, 0, 1, start_mass=0), "must be above 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
