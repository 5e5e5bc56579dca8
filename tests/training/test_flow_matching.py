"""Flow matching: its coupling against POT, its loss against a closed form, and what it learns."""

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from flax import nnx
from oracles import assert_close

import mtt
from mtt.transport._rough import rough_plan

KEY = jax.random.key(0)


@pytest.mark.parametrize("dim", [1, 3, 24])
@pytest.mark.parametrize("evenness", [1, 0.1])
def test_the_plan_has_both_marginals_and_nearly_the_least_cost(dim, evenness):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, dim)), 3 * rng.normal(size=(25, dim))
    a, b = rng.dirichlet(np.full(40, evenness)), np.r_[0, rng.dirichlet(np.full(24, evenness))]
    plan = np.asarray(jax.jit(rough_plan)(mtt.Measure(x, a), mtt.Measure(y, b)), float)
    assert_close(plan.sum(1), a)
    assert_close(plan.sum(0), b)
    cost = ot.dist(x, y)
    least, independent = ot.emd2(a, b, cost), a @ cost @ b
    assert (plan * cost).sum() - least < 0.05 * (independent - least)


@pytest.mark.parametrize("duration", [1, -2])
def test_a_constant_field_has_the_loss_of_the_optimal_pairs(duration):
    """0 goes to 1, which the target holds twice, and 10 to 13. The atom of NaN is dead."""
    mu = mtt.Measure([[10], [0], [np.nan]], [1, 3, 0])
    nu = mtt.Measure([[1], [13], [1], [np.nan]], [1, 1, 2, 0])
    flow = mtt.Flow(mtt.Pointwise(lambda x: jnp.full_like(x, 1 / duration)), duration)
    loss = jax.jit(mtt.FlowMatching())(flow, mtt.Example(mu, y=nu), KEY)
    assert_close(loss, 0.25 * (3 - 1) ** 2)


def test_it_learns_the_mean_and_the_spread_under_each_condition():
    def sample(key):
        x, y, c = jax.random.split(key, 3)
        c = jax.random.bernoulli(c, shape=(1,)).astype(float)
        nu = mtt.Measure(c + (0.5 + c) * jax.random.normal(y, (24, 2)))
        return mtt.Example(mtt.Measure(jax.random.normal(x, (32, 2))), y=nu, given=c)

    field = mtt.ContextFree(2, 2, width=16, depth=1, covariates=2, rngs=nnx.Rngs(0))
    flow = mtt.Flow(field, steps=4, method="midpoint", time_dependent=True)
    settings = {"objective": mtt.FlowMatching(), "learning_rate": 0.02, "progress": False}
    flow = mtt.fit(flow, mtt.Task(sample), 500, **settings).model
    mu = mtt.Measure(np.random.default_rng(0).normal(size=(2000, 2)))
    for c in (0, 1):
        points = np.asarray(flow.given([c]).push(mu).points)
        assert points.mean() == pytest.approx(c, abs=0.1)
        assert points.std() == pytest.approx(0.5 + c, rel=0.1)


MU = mtt.Measure([[1.0, 0.0]])
SAME = mtt.Pointwise(jnp.abs)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (SAME, MU, "trains an mtt.Flow"),
        (mtt.Flow(SAME, duration=0), MU, "duration cannot be 0"),
        (mtt.Flow(SAME), jnp.ones(2), "a measure of dimension 2"),
        (mtt.Flow(SAME), mtt.Measure([[1.0]]), "a measure of dimension 2"),
    ],
)
def test_what_it_cannot_train_is_refused(model, y, message):
    with pytest.raises(ValueError, match=message):
        mtt.FlowMatching()(model, mtt.Example(MU, y=y), KEY)
