"""Where accuracy is promised, no product is rounded. For a network, the user chooses."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import lowered, randomised
from meshes import mesh_of
from oracles import assert_close
from rounding import ROUNDINGS, rounded

import mtt
from mtt import tasks, theory
from mtt.maps._recoded import Recoded
from mtt.transport._rough import rough_plan

RNG = np.random.default_rng(0)
X, Y = RNG.uniform(-1, 1, (2, 12, 2)).astype("f")
W = RNG.uniform(0.1, 1, 12).astype("f")
NU = mtt.Measure(Y, W[::-1])
DENSE = mtt.kernels.Dense()


@functools.cache
def compiled():
    return theory.compile_integral(lambda x, y: jnp.exp(x @ y / 4), [-1], [1], tolerance=1e-2)


def geometric_head(mu, kernel=DENSE):
    """Without the layers around it, which are the network's."""
    mixer = randomised(mtt.mixers.Geometric(2, kernel=kernel, rngs=nnx.Rngs(0)))
    k = mu.points[:, None, :1]
    context = mixer._context(mu, mu.points, k, mu.points[:, None])
    return mixer._heads(context, k, mu.points, None)


def l2_head(mu):
    matrix = np.eye(2)[None]
    return mtt.mixers.L2.from_weights(matrix, matrix, matrix, matrix).with_kernel(DENSE)(mu, Y)


def plan(mu, **options):
    coupling = mtt.optimal_transport(mu, NU, epsilon=0.3, **options)
    return coupling.plan, coupling.potentials, coupling.cost, coupling.map(Y)


def soap_steps(mu):
    optimizer = mtt.soap(0.1, every=1, eps=0.1)
    gradient = mu.points[:2]
    _, state = optimizer.update(gradient, optimizer.init(gradient))
    return optimizer.update(mu.points[2:4], state)[0]


def scalar_head(mu):
    z = mu.points[:, :, None]
    series = mtt.kernels._series.series
    return series(mtt.kernels._types.Inputs(z, z, z, mu.weights, None), 8, False).out


def recoded(mu):
    class Shift(mtt.Pointwise):
        def given(self, c):
            return mtt.Pointwise(lambda x: x + c)

    model = Recoded(Shift(jnp.sin), nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    return model.given(mu.points[0])(mu, Y)


def appended_positions(mu):
    embedding = mtt.sequence.Embedding(2, vocabulary=1, positions="appended", rngs=nnx.Rngs(0))
    return embedding.push(mtt.sequence.tokens([0] * 12, times=mu.points[:, 0])).points


def density(mu):
    network = mtt.DensityNetwork(width=4, depth=1, kernel=DENSE, rngs=nnx.Rngs(0))
    return mtt.density(mu, network=network).log_prob(Y)


def line(mu):
    return mu.with_points(mu.points[:, :1])


TARGETS = [
    tasks.KernelIntegral(jnp.outer),
    tasks.Density(),
    tasks.MeanShift(),
    tasks.CDF(0.3),
    tasks.Standardize(),
    tasks.Whiten(),
    tasks.EntropicMap(NU, 0.3),
]
PROMISES = {type(target).__name__: functools.partial(target, x=Y) for target in TARGETS} | {
    "a user's target": lambda mu: (
        mtt.Task(lambda key: mu, lambda mu, x: x @ mu.points.T).draw(jax.random.key(0)).y
    ),
    "a loss": lambda mu: mtt.Supervised(lambda y, target: (y @ target.T) ** 2)(
        mtt.Pointwise(jnp.sin), mtt.Example(mu, y=jnp.asarray(Y))
    ),
    "moments": lambda mu: (mu.mean(), mu.covariance(), mu.integrate(jnp.sin)),
    "wasserstein": lambda mu: mtt.wasserstein(mu, NU, exact=False),
    "on a line": lambda mu: mtt.wasserstein(line(mu), line(NU)),
    "divergence": lambda mu: mtt.sinkhorn_divergence(mu, NU),
    "sliced": lambda mu: mtt.sliced_wasserstein(mu, NU),
    "energy": lambda mu: mtt.energy_distance(mu, NU, unbiased=True),
    # This has no product today, so it gets one that shows that the search works.
    "Laplace": lambda mu: theory.laplace(mu, Y, W) + mu.integrate(jnp.sum),
    "compress": lambda mu: mtt.compress(mu, 3),
    "plan": plan,
    "sharp plan": lambda mu: mtt.optimal_transport(mu, NU).plan,
    "plan of a user's cost": functools.partial(plan, cost=lambda x, y: -x @ y),
    "unbalanced plan": functools.partial(plan, unbalanced=1.0),
    "rough plan": lambda mu: rough_plan(mu, NU),
    "geometric head": geometric_head,
    "geometric head on a ring": lambda mu: geometric_head(mu, mtt.kernels.Ring(mesh_of(atoms=2))),
    "L2 head": l2_head,
    "scalar head": scalar_head,
    "theorem": lambda mu: compiled().with_kernel(DENSE)(line(mu), Y[:, :1]),
    "theorem in a chain": lambda mu: (mtt.Pointwise(jnp.sin) @ compiled().with_kernel(DENSE))(
        line(mu), Y[:, :1]
    ),
    "its trajectory": lambda mu: compiled().with_kernel(DENSE).trajectory(line(mu))[-1],
    "expression": lambda mu: theory.elementary([1.0, 0.5], c=1, v=1).with_kernel(DENSE)(mu, Y),
    "Lipschitz": lambda mu: theory.lipschitz(lambda mu, x: jnp.tanh(x @ X.T), mu),
    "SOAP": soap_steps,
    "density": density,
    "change of units": lambda mu: mtt.Pointwise(nnx.Linear(2, 2, rngs=nnx.Rngs(0))).push(mu),
    "units of queries": lambda mu: mtt.Pointwise(lambda x: X @ x)(mu, mu.points),
    "units of a condition": recoded,
    "appended positions": appended_positions,
}


def with_gradient(f):
    def both(x, w):
        y, pullback = jax.vjp(lambda x, w: f(mtt.Measure(x, w)), x, w)
        return y, pullback(y)

    return both


def precisions(f):
    products = re.findall(r"stablehlo\.dot_general.*", lowered(with_gradient(f), X, W))
    return {"precision = [HIGHEST, HIGHEST]" in product for product in products}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROMISES)
def test_no_product_is_rounded_on_a_gpu(name):
    compiled()
    with jax.default_matmul_precision(None):
        assert precisions(PROMISES[name]) == {True}


def values(f):
    return jax.jit(lambda x, w: f(mtt.Measure(x, w)))(X, W)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROMISES)
def test_rounding_changes_no_value(name):
    compiled()
    right = values(PROMISES[name])
    with rounded("bfloat16"):
        jax.tree.map(functools.partial(assert_close, tolerance=1e-6), values(PROMISES[name]), right)


def network():
    model = mtt.Transformer(2, 2, width=8, depth=1, heads=2, kernel=DENSE, rngs=nnx.Rngs(0))
    return randomised(model)


@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_would_be_noticed(name):
    f = functools.partial(network(), x=Y)
    right = values(f)
    with rounded(name):
        assert 0.01 < np.abs(values(f) - right).max() * 2 ** ROUNDINGS[name] < 100


def test_jaxs_setting_chooses_for_a_network_and_for_its_gradient():
    f = functools.partial(network().with_kernel(None), x=Y)

    def in_full(mu):
        with jax.default_matmul_precision("highest"):
            return f(mu)

    with jax.default_matmul_precision(None):
        assert precisions(f) == {False}
        assert precisions(in_full) == {True}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_changes_no_figure_of_a_report(name):
    task = mtt.Task(tasks.GaussianMixtures(dim=2, atoms=9), tasks.MeanShift())
    right = mtt.evaluate(network(), task, count=2, sizes=[]).metrics
    with rounded(name):
        assert mtt.evaluate(network(), task, count=2, sizes=[]).metrics == right


def test_a_stored_run_on_latitudes_tells_them_apart():
    """Release 0.1.0 wrote the run's model, for latitudes of 48.85 ± 0.02 and years as `given`."""
    model = mtt.load(Path(__file__).parents[1] / "saving" / "saved" / "format-1-latitudes")
    mu = mtt.Measure(np.linspace(48.83, 48.87, 20)[:, None])

    def predictions():
        return np.stack([model.given([year]).push(mu).points[:, 0] for year in (2050, 2051)])

    right = predictions()
    with rounded("tensorfloat32"):
        found = predictions()
    assert len(np.unique(found)) == 40
    # Only the network's own layers are rounded, each to a part in 2,000.
    assert np.abs(found - right).max() < 0.005 * np.ptp(right)


@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_breaks_no_law(name):
    class Centre(mtt.Mixer):
        def summarize(self, mu):
            return mu.weights @ mu.points

        def answer(self, mean, x, times=None):
            return x - mean

    with rounded(name):
        mtt.testing.check_map(Centre(), dim=2)
