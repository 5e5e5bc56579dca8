"""Points that are a place followed by features."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close

import mtt

POINTS = np.random.default_rng(0).uniform(0.1, 0.9, (6, 3)).astype("f")
MU = mtt.Measure(POINTS, np.arange(6))


def network(out_dim, **options):
    sizes = {"space": 2, "width": 4, "depth": 1, "heads": 1}
    return randomised(mtt.GeometricTransformer(3, out_dim, **sizes | options, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("standardize", [False, True])
def test_a_residual_network_moves_places_and_carries_features(standardize):
    carrying = network(3, residual=True, standardize=standardize)
    moving = network(3, residual=True, standardize=standardize, move_features=True)
    carried, moved = (model.push(MU).points for model in (carrying, moving))
    np.testing.assert_array_equal(carried[:, 2], POINTS[:, 2])
    assert_close(carried[:, :2], moved[:, :2])
    assert np.abs(moved - POINTS).max(0).min() > 1e-2
    assert_close(carrying(MU, POINTS), carried)


def test_a_residual_network_may_return_the_places_alone():
    plain, residual = network(2), network(2, residual=True)
    nnx.update(residual, nnx.state(plain, nnx.Param))
    assert_close(residual.push(MU).points, POINTS[:, :2] + plain.push(MU).points)


@pytest.mark.parametrize("steps", [None, 8])
def test_a_flow_moves_each_place_at_the_rate_of_its_feature(steps):
    flow = mtt.Flow(mtt.Pointwise(lambda z: z[2] * z[:2]), steps=steps, space=2)
    expected = np.c_[POINTS[:, :2] * np.exp(POINTS[:, 2:]), POINTS[:, 2]]
    assert_close(flow(MU, POINTS), expected)
    assert_close(flow.trajectory(MU)[-1].points[1:], expected[1:])
    np.testing.assert_array_equal(flow.push(MU).points[:, 2], POINTS[:, 2])


def test_a_flow_on_a_torus_wraps_and_one_on_the_sphere_turns():
    drift = mtt.Flow(mtt.Pointwise(lambda z: 5 * z[2] * jnp.ones(2)), space=2, period=(1, None))
    ends = POINTS[:, :2] + 5 * POINTS[:, 2:]
    assert_close(drift(MU, POINTS), np.c_[ends[:, 0] % 1, ends[:, 1], POINTS[:, 2]])
    spin = mtt.Flow(mtt.Pointwise(lambda z: z[2] * jnp.r_[-z[1], z[0]]), space=2, sphere=True)
    angles = np.arctan2(POINTS[:, 1], POINTS[:, 0]) + POINTS[:, 2]
    assert_close(spin(MU, POINTS), np.c_[np.cos(angles), np.sin(angles), POINTS[:, 2]])


@pytest.mark.parametrize("out_dim", [2, 3])
def test_a_flow_takes_its_geometry_from_its_field(out_dim):
    field = network(out_dim, period=1, covariates=2)
    flow = mtt.Flow(field, 5, steps=1, method="euler", time_dependent=True).given([0.5])
    step = 5 * field.given([0, 0.5]).push(MU).points[:, :2]
    assert_close(flow.push(MU).points, np.c_[(POINTS[:, :2] + step) % 1, POINTS[:, 2]])


def test_a_flow_moves_features_if_asked():
    field = network(3, move_features=True)
    for flow in (
        mtt.Flow(field, steps=1, method="euler"),
        mtt.Flow(network(3), 1, 1, method="euler", space=3),
    ):
        assert_close(flow.push(MU).points, POINTS + field.push(MU).points)


def test_queries_may_be_places_alone_in_chains_and_flows_too():
    model = network(2, query_features=False)
    places = POINTS[:, :2]
    answers = model(MU, places)
    assert_close(model.push(MU).points, answers)
    assert np.abs(model(MU.with_points(POINTS * [1, 1, -1]), places) - answers).max() > 1e-3
    assert_close((mtt.Pointwise(jnp.negative) @ model)(MU, places), -answers)
    assert_close((model @ mtt.Pointwise(jnp.abs))(MU, -POINTS), answers)
    flow = mtt.Flow(model, steps=1, method="euler")
    assert_close(flow(MU, places), places + answers)
    assert_close(flow.push(MU).points, np.c_[places + answers, POINTS[:, 2]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: network(1)(MU, POINTS[:, :2]), "A query carries features.*query_features=False"),
        (lambda: network(1, query_features=False)(MU, POINTS), r"carries no features.*\(m, 2\)"),
        (lambda: mtt.Flow(network(2))(MU, POINTS[:, :2]), "A query carries features"),
        (lambda: network(1, space=None, query_features=False), "Pass space="),
        (lambda: network(3, query_features=False, residual=True), "pass out_dim=2"),
        (lambda: network(1, residual=True), "For the moved places alone"),
        (lambda: mtt.Flow(network(1)).push(MU), "the 2 coordinates of a place"),
        (lambda: mtt.Flow(network(2, period=1), sphere=True), "torus or on the sphere"),
        (lambda: mtt.Flow(network(2), period=-1), "period must be a positive"),
        (lambda: mtt.relative_l2([1, 2], [0, 0]), "zero everywhere"),
        (lambda: mtt.relative_l2([1, 2], [1, 2, 3]), "one shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("unit", [1e-25, 1, 1e25])
def test_the_relative_error_is_weighted_in_any_units(unit):
    rng = np.random.default_rng(0)
    (guess, truth), w = rng.normal(size=(2, 6, 2)), np.arange(6.0)
    expected = np.sqrt(w @ ((guess - truth) ** 2).sum(1) / (w @ (truth**2).sum(1)))
    guess[0] = np.nan
    assert_close(mtt.relative_l2(unit * guess, unit * truth, w), expected)
    assert not jax.grad(mtt.relative_l2)(unit * truth, unit * truth, w).any()


def test_evaluate_averages_the_relative_error_over_meshes_of_any_size():
    rng = np.random.default_rng(0)
    meshes = [mtt.Measure(rng.normal(size=(n, 1)), rng.random(n)) for n in (3, 9, 40)]
    targets = [scale * np.exp(mu.points) for scale, mu in zip((1, 2, 50), meshes, strict=True)]
    expected = np.mean([0, 1 / 2, 49 / 50])
    data = mtt.Dataset(meshes, targets, holdout="all")
    assert_close(mtt.evaluate(mtt.Pointwise(jnp.exp), data)["relative_l2"], expected)
    assert_close(mtt.evaluate([np.exp(mu.points) for mu in meshes], data)["relative_l2"], expected)
    zeros = mtt.Dataset(meshes, [0 * y for y in targets], holdout="all")
    assert "all zero" in mtt.evaluate(mtt.Pointwise(jnp.exp), zeros).omitted["relative_l2"]


def test_places_on_a_circle_are_scored_by_the_way_round():
    still = mtt.Flow(mtt.Pointwise(jnp.zeros_like), steps=1, period=1)
    mu = mtt.Measure([[0.95], [0.5]])
    rows = mtt.Dataset([mu], [np.array([[0.05], [2.6]])], holdout="all")
    assert_close(mtt.evaluate(still, rows)["mean_error"], 0.1)
    assert_close(
        mtt.evaluate([mu.points], rows, geometry=still.output_geometry())["mean_error"], 0.1
    )
    assert_close(mtt.Supervised()(still, mtt.Example(mu, y=jnp.array([[0.05], [2.6]]))), 0.01)
    nu = mtt.Measure([[0.6], [0.05]])
    assert_close(mtt.evaluate(still, mtt.Dataset([mu], [nu], holdout="all"))["wasserstein"], 0.1)
    loss = mtt.Supervised()(still, mtt.Example(mu, y=nu, exact=True))
    assert loss == pytest.approx((np.sin(0.1 * np.pi) / np.pi) ** 2, rel=0.02)


def test_swapped_species_are_no_right_answer_whatever_their_codes():
    still = mtt.Flow(mtt.Pointwise(jnp.zeros_like), steps=1, space=1)
    losses = []
    for code in (1e-6, 1e6):
        mu, swapped = (mtt.Measure([[-side, 0], [side, code]]) for side in (1, -1))
        losses.append(mtt.Supervised()(still, mtt.Example(mu, y=swapped, exact=True)))
        report = mtt.evaluate(still, mtt.Dataset([mu], [swapped], holdout="all"))
        assert report["wasserstein"] == 0
        assert_close(report["wasserstein_with_features"], 2)
    assert_close(losses, [4, 4], 0.02)
    places = mtt.Example(mu, y=mtt.Measure([[-1], [1]]), exact=True)
    assert mtt.Supervised()(still, places) == 0


def test_a_target_may_leave_out_the_features_of_an_equivariant_flow():
    field = mtt.EquivariantTransformer(1, width=2, depth=1, heads=1, rngs=nnx.Rngs(0))
    field.vector_output.kernel[...] *= 0
    still = mtt.Flow(field, steps=1, method="euler")
    nu = mtt.Measure(POINTS[:, :2] + np.array([3, 4]), MU.weights)
    assert_close(mtt.Supervised()(still, mtt.Example(MU, y=nu, exact=True)), 25)
    assert_close(mtt.evaluate(still, mtt.Dataset([MU], [nu], holdout="all"))["wasserstein"], 5)


def test_a_model_of_places_ignores_features_that_the_data_know_at_its_queries():
    model = network(1, query_features=False)
    data = mtt.Dataset([MU], [model(MU, POINTS[:3, :2]) + 1], queries=[POINTS[:3]], holdout="all")
    assert_close(mtt.evaluate(model, data)["mean_error"], 1)
    many = mtt.Measure(np.repeat(POINTS, 50, axis=0))
    assert_close(mtt.push_by_coreset(model, many, 12).measure.points, model.push(many).points)
