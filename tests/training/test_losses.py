"""The default loss on measures, and a user's loss under the queries' weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracles import assert_close
from scipy.spatial.distance import cdist

import mtt
from mtt import Example, Measure


class Stretch(mtt.Mixer):
    """x ↦ a x + b, whose atoms stay independent."""

    def __init__(self, a=1.0):
        self.a = nnx.Param(jnp.array(a))
        self.b = nnx.Param(jnp.zeros(()))

    def summarize(self, mu):
        return ()

    def answer(self, summary, x, times=None):
        return self.a[...] * x + self.b[...]


def fit(model, task, steps=1, **options):
    return mtt.fit(model, task, steps, **{"batch_size": 8, "progress": False} | options)


def normal(count, n, dim, seed):
    return np.random.default_rng(seed).normal(size=(count, n, dim))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "atoms", "target_atoms", "unit"),
    [
        (1, 32, 4, 1),
        (2, 32, 32, 1),
        (24, 32, 32, 1),
        (24, 32, 32, 1e3),  # the same program
        pytest.param(24, 16, 1, 1, marks=pytest.mark.slow),
    ],
)
def test_samples_in_a_data_set_keep_their_spread(dim, atoms, target_atoms, unit):
    x, y = unit * normal(500, atoms, dim, 0), 2 * unit * normal(500, target_atoms, dim, 1)
    data = mtt.Dataset(Measure(x), Measure(y))
    model = fit(mtt.Pushforward(Stretch()), data, 120, batch_size=4, learning_rate=0.05).model
    assert model.body.a[...] == pytest.approx(2, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "atoms"), [(1, 16), (2, 16), (24, 16)])
def test_atoms_that_attend_to_each_other_keep_the_spread_too(dim, atoms):
    x, y = normal(2000, atoms, dim, 0), 1.5 * normal(2000, atoms, dim, 1) + 1
    data = mtt.Dataset(Measure(x), Measure(y), holdout=range(200))
    body = mtt.GeometricTransformer(dim, dim, width=32, depth=1, rngs=nnx.Rngs(0))
    model = fit(mtt.Pushforward(body), data, 1000).model
    points = jax.jit(jax.vmap(model))(Measure(x[:200])).points
    assert np.sqrt(points.var(1).mean()) == pytest.approx(1.5, rel=0.1)


def fresh_samples(key):
    x, y = jax.random.normal(key, (2, 32, 24))
    return Example(Measure(x), y=Measure(2 * y))


def subsampled():
    weights = np.random.default_rng(2).random((2, 20, 500))
    x, y = (
        Measure(normal(20, 500, 24, 0), weights[0]),
        Measure(2 * normal(20, 500, 24, 1), weights[1]),
    )
    return mtt.Dataset(x, y, max_atoms=32)


def paired():
    x = normal(100, 32, 24, 0)
    return mtt.Dataset(Measure(x), Measure(2 * x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "error"), [(lambda: mtt.Task(fresh_samples), 0.1), (subsampled, 0.1), (paired, 1e-3)]
)
def test_other_sources_of_samples_keep_their_spread(make, error):
    model = fit(mtt.Pushforward(Stretch()), make(), 240, batch_size=4, learning_rate=0.05).model
    assert model.body.a[...] == pytest.approx(2, rel=error)


def test_a_reweighting_learns_a_tilt_from_samples():
    # Tilting a standard normal law by exp(x / 2) shifts it by ½.
    data = mtt.Dataset(Measure(normal(3000, 128, 1, 0)), Measure(normal(3000, 8, 1, 1) + 0.5))
    model = fit(mtt.Reweighting(Stretch(0.0)), data, 300, learning_rate=0.03).model
    assert model.body.a[...] == pytest.approx(0.5, rel=0.1)


@jax.jit
def default_loss(example):
    return mtt.Supervised()(mtt.Chain(), example)


@pytest.mark.parametrize("dim", [1, 3])
@pytest.mark.parametrize("weights", [[1, 1, 0, 1, 1], [5, 1, 0, 2, 1], [0, 1, 0, 0, 0]])
def test_the_loss_on_samples_is_its_formula(dim, weights):
    x, y = normal(1, 5, dim, 0)[0], normal(1, 7, dim, 1)[0]
    a = np.divide(weights, sum(weights))
    count = np.count_nonzero(a)
    share = 1 + 1 / (2 * (count - 1)) if weights[0] == 1 else 1
    expected = 2 * a @ cdist(x, y).mean(1) - share * a @ cdist(x, x) @ a - cdist(y, y).mean()
    mu = Measure(np.where(a[:, None] > 0, x, np.nan), weights)
    assert_close(default_loss(Example(mu, y=Measure(y))), expected)


UNEVEN = Measure([[0], [1], [2]], [1, 2, 3])
EVEN = Measure([[0], [1], [2]])


def shifted(mu):
    return mu.with_points(mu.points + 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: mtt.Task(lambda key: EVEN, shifted),
        lambda: mtt.Dataset([EVEN], shifted, holdout=0),
        lambda: mtt.Dataset([EVEN], shifted, max_atoms=2, holdout=0),
        lambda: mtt.Dataset([UNEVEN], [shifted(UNEVEN)], holdout=0),
    ],
)
def test_exact_measures_get_the_transport_loss(make):
    assert_close(fit(mtt.Pushforward(Stretch()), make()).history["loss"], [9])


X = np.array([[1.0], [2], [4], [np.nan], [np.nan]])
Y = np.array([[0.0], [5], [3], [0], [0]])
SQUARES = np.array([1, 9, 1])


def rows(weights):
    return mtt.Dataset([Measure(X, weights)], [Y], holdout=0)


def root_mean_square(a, b):
    return jnp.sqrt(((a - b) ** 2).mean())


@functools.partial(jax.jit, static_argnums=0)
def loss_and_slope(reduce, mu):
    """The reduced squared error, and its derivative in the model's intercept."""
    objective = mtt.Supervised(lambda a, b: reduce((a - b) ** 2))
    value, gradient = jax.value_and_grad(objective)(Stretch(), Example(mu, y=Y))
    return value, gradient.b[...]


@pytest.mark.parametrize("weights", [[1, 1, 1, 0, 0], [1, 2, 5, 0, 0]])
@pytest.mark.parametrize(("reduce", "count"), [(jnp.mean, 1), (jnp.sum, 3)])
def test_the_weights_count_in_a_mean_or_a_sum(weights, reduce, count):
    w = np.divide(weights[:3], sum(weights))
    value, slope = loss_and_slope(reduce, Measure(X, weights))
    assert_close(value, count * w @ SQUARES)
    assert_close(slope, 2 * count * w @ (X - Y)[:3, 0])


def test_a_mean_is_known_among_many_rows_of_any_size():
    rng = np.random.default_rng(0)
    x, y = 1e3 * rng.lognormal(size=(2, 50_000, 3))
    w = rng.random(len(x))
    loss = mtt.Supervised(lambda a, b: ((a - b) ** 2).mean())
    value = jax.jit(loss)(Stretch(), Example(Measure(x, w), y=y))
    assert value == pytest.approx(np.average(((x - y) ** 2).mean(1), weights=w), rel=1e-4)


def test_a_maximum_is_over_the_live_rows():
    result = fit(Stretch(), rows([1, 2, 5, 0, 0]), loss=lambda a, b: jnp.abs(a - b).max())
    assert_close(result.history["loss"], [3])


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (root_mean_square, np.sqrt(SQUARES.mean())),
        (lambda a, b: jnp.corrcoef(a[:, 0], b[:, 0])[0, 1], np.corrcoef(X[:3, 0], Y[:3, 0])[0, 1]),
        (lambda a, b: (a - b).reshape(3) @ np.array([1, 0, 0]), 1),
    ],
)
def test_any_loss_trains_on_even_queries(loss, expected):
    result = fit(Stretch(), mtt.Dataset([Measure(X[:3])], [Y[:3]], holdout=0), 2, loss=loss)
    assert result.stopped is None
    assert_close(result.history["loss"][0], expected)


@pytest.mark.parametrize("weights", [[1, 1, 1, 0, 0], [1, 2, 5, 0, 0]])
def test_a_loss_in_which_the_weights_cannot_count_is_refused(weights):
    with pytest.raises(ValueError, match=r"no mean, sum or maximum.*a parameter weights"):
        fit(Stretch(), rows(weights), loss=root_mean_square)
