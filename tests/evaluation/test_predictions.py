"""A user's own head and kind of prediction, through `fit` and `evaluate`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracles import assert_close
from scipy import stats

import mtt
from mtt import Example, Measure


class Poisson(NamedTuple):
    log_rate: jax.Array

    def estimate(self):
        return jnp.exp(self.log_rate)

    def loss(self, y):
        return -jax.scipy.stats.poisson.logpmf(y, self.estimate()).sum(-1)

    def metrics(self, y):
        return {"log_likelihood": -self.loss(y), "above": y > self.estimate()}


class Counts(mtt.Head):
    """A count at each query. It has an argument and a parameter of its own."""

    def __init__(self, body, offset):
        super().__init__(body)
        self.offset = nnx.Param(jnp.array(offset))

    def predict_at(self, mu, queries, *, key=None):
        outputs = self.body.push(mu).points if queries is None else self.body(mu, queries.points)
        return Poisson(outputs + self.offset[...])


class Total(mtt.Head):
    def __call__(self, mu):
        return Poisson(self.body.push(mu).mean())


X = np.array([[0.0], [1], [np.nan]])
MU = Measure(X, [1, 3, 0])
Y = np.array([[2], [1], [-1]])  # the count at the dead atom has no likelihood


@pytest.mark.parametrize(
    "model",
    [Counts(mtt.Chain(), 0.0), lambda mu, x: Poisson(x), [Poisson(X)]],
    ids=["predict_at", "function", "made elsewhere"],
)
def test_its_metrics_are_those_of_scipy_without_the_padding(model):
    report = mtt.evaluate(model, mtt.Dataset([MU], [Y], holdout="all"))
    assert_close(report["log_likelihood"], stats.poisson([1, np.e]).logpmf([2, 1]) @ [0.25, 0.75])
    assert_close(report["mean_error"], 0.25 + 0.75 * (np.e - 1))
    assert_close(report["above"], 0.25)


def test_it_serves_for_a_whole_measure_and_a_loss_gets_it():
    example = Example(MU, y=jnp.array(3))
    head = Total(mtt.Chain())
    losses = jax.jit(
        lambda: [
            mtt.Supervised(root=True)(head, example),
            mtt.Supervised(lambda poisson, y: y - poisson.log_rate)(head, example),
        ]
    )
    assert_close(losses(), [-stats.poisson(np.exp(0.75)).logpmf(3), 2.25])


def test_fit_trains_it_by_its_own_loss_under_a_condition():
    class Dosed(mtt.InContextMap):
        def __init__(self):
            self.slope = nnx.Param(jnp.zeros(()))

        def condition(self, mu, key=None):
            raise AssertionError("It ran without its condition.")

        def given(self, c):
            return mtt.Pointwise(lambda x: c * self.slope[...] * x)

    x = np.random.default_rng(0).uniform(-1, 1, (200, 16, 1))
    dose = np.arange(200) % 2
    y = np.random.default_rng(1).poisson(np.exp(1 + 0.5 * dose[:, None, None] * x))
    data = mtt.Dataset([MU] * 200, y, dose, queries=x)
    head = mtt.fit(Counts(Dosed(), 0.0), data, 200, learning_rate=0.05, progress=False).model
    assert_close([head.offset[...], head.body.slope[...]], [1, 0.5], 0.05)

    rate = np.exp(head.offset[...] + head.body.slope[...] * dose[:, None, None] * x)
    expected = stats.poisson(rate).logpmf(y)[data.test].mean()
    assert_close(mtt.evaluate(head, data)["log_likelihood"], expected)


def test_an_integer_estimate_is_a_class():
    class Threshold(NamedTuple):
        score: jax.Array

        def estimate(self):
            return (self.score[:, 0] > 0.5).astype(int)

        def loss(self, y):
            return jax.nn.relu(1 - (2 * y - 1) * self.score[:, 0])

        def metrics(self, y):
            return {"hinge": self.loss(y)}

    data = mtt.Dataset([MU], [[[1], [1], [0]]], holdout="all")
    report = mtt.evaluate(lambda mu, x: Threshold(x), data)
    assert report.metrics == pytest.approx({"accuracy": 0.75, "hinge": 0.25})


def test_a_vector_as_long_as_the_measure_can_be_declared_one_target():
    assert Example(MU, y=np.zeros(3)).per_query
    example = Example(MU, y=np.zeros(3), per_query=False)
    with pytest.raises(ValueError, match="one target for each measure"):
        jax.eval_shape(lambda: mtt.Supervised()(mtt.Chain(), example))


class Averaged(Poisson):
    def loss(self, y):
        return super().loss(y).mean()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda mu, x: Averaged(x), r"Averaged.loss\(y\) must have a value for each of the 3"),
        (lambda mu, x: Poisson(x[:2]), r"a row for each of the 3 queries, got the shape \(2, 1\)"),
        (lambda mu, x: Poisson(jnp.tile(x, 2)), r"predicts shape \(3, 2\), but the target"),
        (lambda mu, x: {"rate": x}, "an mtt.Prediction with the methods estimate, loss and"),
    ],
)
def test_a_prediction_that_breaks_the_interface_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: mtt.Supervised()(model, Example(MU, y=Y)))


def test_a_standard_deviation_that_is_not_positive_is_named_though_evaluate_compiles():
    with pytest.raises(ValueError, match=r"refuses example 0.*standard deviation is 0"):
        mtt.evaluate(lambda mu, x: mtt.Normal(x, x), mtt.Dataset([MU], [Y], holdout="all"))


def test_default_losses_follow_the_units_of_the_target():
    x, y = np.random.default_rng(0).normal(size=(2, 6, 1))

    @jax.jit
    def losses(unit):
        mu, nu = Measure(unit * x), Measure(unit * y)
        loss, same = mtt.Supervised(), mtt.Chain()
        return jnp.array(
            [
                loss(same, Example(mu, y=nu.points)) / unit**2,
                loss(same, Example(mu, y=nu, exact=True)) / unit**2,
                loss(same, Example(mu, y=nu)) / unit,
                loss(lambda mu, x: mtt.Normal(x, unit), Example(mu, y=nu.points)) - jnp.log(unit),
            ]
        )

    assert_close(losses(1.0)[1], ((np.sort(x, 0) - np.sort(y, 0)) ** 2).mean())
    for unit in (1e-4, 1e4):
        assert_close(losses(unit), losses(1.0))
