"""Training flows on snapshots: the data set, the objective, and what they recover."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracles import assert_close
from scipy.spatial.distance import cdist, pdist

import mtt
from mtt.transport import energy_of_weighted_sample

KEY = jax.random.key(0)
STILL = mtt.Pointwise(jnp.zeros_like)


def test_each_sample_is_paired_with_the_next_of_its_population():
    one, two, three = (np.full((n, 1), n) for n in (1, 2, 3))
    series = [[three, one, two], [three, None, one]]
    data = mtt.snapshots(series, [7, 0, 2], [[8, 1, 2], [5, None, 10]], holdout=[1])
    assert data.test.tolist() == [2]
    batch = data.examples.batch(np.arange(3), np.random.default_rng(0))
    mu, y = batch.mu, batch.y
    assert_close(mu.mean()[:, 0], [1, 2, 1])
    assert_close(y.measure.mean()[:, 0], [2, 3, 3])
    assert_close(np.array(y[1:]), [[0, 2, 2], [2, 5, 5], np.log([2, 4, 0.5])])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([np.ones(4)] * 2, [0, 1]), r"One feature has the shape \(n, 1\)"),
        (({0: np.ones((4, 1)), 2: np.ones((4, 1))}, [0, 2]), "series must hold samples"),
        (([np.ones((4, 1))] * 2, ["d0", "d1"]), "times must be numbers"),
        (([np.ones((4, 1))], [0]), "Population 0 is seen at a single time"),
        (([np.ones((4, 1))] * 2, [1, 1]), "two samples at the time 1"),
        (([np.ones((4, 1))] * 2, [0, 1, 2]), "2 samples, and there are 3 times"),
        (([np.ones((4, 1))] * 2, [0, np.nan]), "times must be finite"),
        (([np.ones((4, 1))] * 2, [0, 1], [1, 0]), "mass must be positive.*0 at the time 1"),
        ((np.ones((4, 1)), [0, 1]), "series must be a list of populations"),
    ],
)
def test_bad_series_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        mtt.snapshots(*arguments)


def test_the_loss_is_the_energy_distance_and_the_error_of_the_mass():
    flow = mtt.Flow(mtt.Pointwise(jnp.ones_like), steps=1, growth=mtt.Pointwise(jnp.ones_like))
    later = mtt.Snapshot(mtt.Measure([[4.0], [6], [8]]), start=1.0, duration=2.0, log_mass=0.5)
    example = mtt.Example(mtt.Measure(np.zeros((6, 1))), y=later)
    _, parts = mtt.SnapshotMatching()(flow, example, KEY)
    assert_close(parts["energy"], 2 * 4 - 8 / 3)
    assert_close(parts["mass_error"], 1.5)


def test_the_energy_is_unbiased_and_no_atom_gains_by_flying_off():
    x, y = np.random.default_rng(0).normal(size=(2, 30, 2))
    expected = 2 * cdist(x, y).mean() - pdist(x).mean() - pdist(y).mean()
    assert float(energy_of_weighted_sample(*map(mtt.Measure, (x, y)))) == pytest.approx(
        expected, abs=1e-5
    )
    weights = np.r_[1, np.full(29, 1e-3)]
    near, far = (mtt.Measure(np.r_[x[:1], k * x[1:]], weights) for k in (1, 1000))
    assert mtt.energy_distance(far, mtt.Measure(y), unbiased=True) < -100
    losses = [energy_of_weighted_sample(mu, mtt.Measure(y)) for mu in (near, far)]
    assert -0.1 < losses[0] < losses[1]


@pytest.mark.parametrize(("length", "hour"), [(1, 1), (1e3, 60)])
def test_drift_noise_and_growth_are_recovered_in_any_units(length, hour, optimised):
    """Ornstein–Uhlenbeck from several starts, at uneven times, with a mass that grows at 0.4."""
    rng, times = np.random.default_rng(0), np.array([0, 0.3, 1, 2])

    def sample(mean, deviation, t):
        variance = deviation**2 * np.exp(-2 * t) + 0.25 * (1 - np.exp(-2 * t)) / 2
        return length * rng.normal(mean * np.exp(-t), variance**0.5, (rng.integers(300, 500), 1))

    starts = [(-2, 0.05), (1, 0.6), (2, 0.1), (-1, 0.3), (0, 0.02)]
    series = [[sample(*start, t) for t in times] for start in starts]
    data = mtt.snapshots(series, hour * times, [np.exp(0.4 * times)] * 5)
    field, growth = (mtt.ContextFree(1, 1, width=8, depth=1, rngs=nnx.Rngs(i)) for i in (0, 1))
    flow = mtt.Flow(field, steps=3, noise="learn", growth=growth)
    flow = mtt.fit(flow, data, 400, batch_size=4, progress=False).model

    x = np.linspace(-1.5, 1.5, 7)[:, None]
    mu = mtt.Measure(length * x)
    assert float(flow.noise_level()) * hour**0.5 / length == pytest.approx(0.5, rel=0.1)
    np.testing.assert_allclose(flow.velocity(mu) * hour / length, -x, atol=0.2)
    assert float(flow.growth_rate(mu).mean()) * hour == pytest.approx(0.4, abs=0.05)


def test_unbalanced_flow_matching_grows_a_cluster_in_place(optimised):
    rng = np.random.default_rng(0)
    before, after = (
        rng.normal(np.repeat([-3, 3], sizes), 0.3)[:, None] for sizes in ([48, 48], [24, 72])
    )
    field, growth = (mtt.ContextFree(1, 1, width=8, depth=1, rngs=nnx.Rngs(i)) for i in (0, 1))
    data = mtt.snapshots([before, after], [0, 2], [1, 2])
    options = {"objective": mtt.FlowMatching(unbalanced=0.2), "batch_size": 2, "progress": False}
    flow = mtt.fit(mtt.Flow(field, 2.0, growth=growth), data, 200, **options).model
    nu, log_mass = flow.advance(mtt.Measure(before))
    assert np.abs(nu.points - before).max() < 0.7
    assert float(nu.weights[48:].sum()) == pytest.approx(0.75, abs=0.03)
    assert float(jnp.exp(log_mass)) == pytest.approx(2, rel=0.05)


def test_an_objective_names_what_it_cannot_train():
    example = mtt.Example(mtt.Measure([[0.0]]), y=mtt.Measure([[1.0]]))
    with pytest.raises(ValueError, match="SnapshotMatching"):
        mtt.FlowMatching()(mtt.Flow(STILL, noise=1), example, KEY)
    with pytest.raises(ValueError, match=r"trains an mtt\.Flow"):
        mtt.SnapshotMatching()(STILL, example, KEY)
