"""A new network learns equally well in any units."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mtt

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(64, 1, 2)) + RNG.normal(size=(64, 8, 2))
CENTRED = POINTS - POINTS.mean(1, keepdims=True)
# For the points and for the targets: a shift and a scale.
UNITS = {
    "far": ((500, 40), (-3e4, 2e3)),
    "tiny": ((0, 1e-4), (0, 1e-4)),
    "huge points and tiny targets": ((0, 1e12), (1e-11, 1e-12)),
    "huge targets": ((0, 1), (0, 1e13)),
}


def network(kind=mtt.Transformer, out_dim=2, in_dim=2, **options):
    return kind(in_dim, out_dim, width=8, depth=1, rngs=nnx.Rngs(0), **options)


def dataset(points=POINTS, targets=CENTRED, **options):
    return mtt.Dataset(mtt.Measure(points), targets, holdout=range(48, 64), **options)


def fit(model, data, steps=1, **options):
    result = mtt.fit(model, data, steps, progress=False, **options)
    assert result.stopped is None
    return result.model


def arrays(scaling):
    return np.asarray(scaling.shift[...]), np.asarray(scaling.scale[...])


def assert_identity(scaling):
    shift, scale = arrays(scaling)
    assert not shift.any()
    assert (scale == 1).all()


def at_held_out(predict, points):
    return np.asarray(jax.jit(jax.vmap(predict))(mtt.Measure(points[48:])), float)


@functools.cache
def relative_error(kind, of_points=(0, 1), of_targets=(0, 1)):
    points = of_points[0] + np.multiply(of_points[1], POINTS)
    targets = of_targets[0] + np.multiply(of_targets[1], CENTRED)
    model = fit(network(kind), dataset(points, targets), 300)
    errors = at_held_out(lambda mu: model.push(mu).points, points) - targets[48:]
    return ((errors**2).mean((0, 1)) / targets.var((0, 1))).max()


@pytest.mark.parametrize("kind", [mtt.Transformer, mtt.GeometricTransformer])
@pytest.mark.parametrize("units", UNITS)
def test_a_network_learns_as_well_as_at_unit_size(kind, units):
    assert relative_error(kind) < 0.05  # a map that ignores the measure gets about 0.5
    assert relative_error(kind, *UNITS[units]) < 2 * relative_error(kind)


def test_each_column_may_have_its_own_unit():
    error = relative_error(mtt.Transformer, ((1e6, 0), (1e3, 1e-3)))
    assert error < 2 * relative_error(mtt.Transformer)


def test_only_the_places_share_a_scale():
    points = np.concatenate([POINTS * [10, 1000], 7 + 1e-3 * POINTS[..., :1]], -1)
    model = fit(network(mtt.GeometricTransformer, in_dim=3, space=2), dataset(points))
    shift, scale = arrays(model.units.points)
    spread = points[:48].std((0, 1)) * 3**0.5
    assert scale[0] == scale[1] == pytest.approx(np.sqrt((spread[:2] ** 2).mean()), rel=0.3)
    assert (shift[2], scale[2]) == pytest.approx((7, spread[2]), rel=0.3)


def test_the_units_are_set_once_and_everything_sees_the_users(tmp_path):
    points, targets = 500 + 40 * POINTS, 500 + 40 * CENTRED
    seen = []

    def objective(model, example, key):
        prediction = model.push(example.mu).points
        numbers = {"point": example.mu.mean()[0], "prediction": prediction.mean()}
        return ((prediction - example.y) ** 2).mean(), numbers

    def callback(progress):
        seen.append(progress.model(mtt.Measure(points[0]), points[0, 0])[0])

    new = network()
    options = {"objective": objective, "optimizer": optax.adamw(1e-3, weight_decay=10)}
    result = mtt.fit(new, dataset(points, targets), 4, callback=callback, progress=False, **options)
    first = result.model
    for curve in (seen, result.history["point"], result.history["prediction"]):
        np.testing.assert_allclose(curve, 500, rtol=0.1)
    assert_identity(new.units.points)
    chex.assert_trees_all_equal_structs(first, new)

    mtt.save(first, tmp_path)
    second = fit(mtt.load(tmp_path), dataset(), **options)
    chex.assert_trees_all_equal(second.units, first.units)


def test_a_network_that_was_trained_by_hand_or_frozen_is_left_alone():
    by_hand, frozen = network(), network()
    gradients = jax.jit(jax.grad(lambda model: model.push(mtt.Measure(POINTS[0])).mean().sum()))
    by_hand = jax.tree.map(lambda p, g: p - 0.01 * g, by_hand, gradients(by_hand))
    frozen.units.freeze()
    for model in (by_hand, frozen):
        units = fit(model, dataset(500 + POINTS, 500 + CENTRED)).units
        assert_identity(units.points)
        assert_identity(units.outputs)


def test_each_network_takes_the_units_of_what_reaches_it():
    before = mtt.Pointwise(lambda x: 1000 * x + 1e5)
    after = mtt.Pointwise(lambda y: 1e4 * y + 1e6)
    chain = mtt.Chain(before, network(mtt.ContextFree, residual=True), network(), after)
    _, first, second, _ = fit(chain, dataset(POINTS, 1e6 + 1e4 * CENTRED)).layers
    for units in (first.units, second.units):
        shift, scale = arrays(units.points)
        np.testing.assert_allclose(shift, 1e5, rtol=0.01)
        np.testing.assert_allclose(scale, 1000 * 6**0.5, rtol=0.3)
    assert_identity(second.units.outputs)  # the last layer has the targets' units already


def _looped(f):
    def twice(mu):
        def step(mu, _):
            return mu.with_points(0 * f(mu)), f(mu)  # the second step shows the network only zeros

        return jax.lax.scan(step, mu, length=2)[1][0]

    return twice


def _differentiated(f):
    return lambda mu: jax.jvp(lambda x: f(mu.with_points(x)), [mu.points], [0 * mu.points])[0]


WRAPPERS = {
    "checkpoint": jax.checkpoint,
    "scan": _looped,
    "jvp": _differentiated,
    "vmap": lambda f: lambda mu: jax.vmap(f)(mtt.stack([mu, mu])).mean(0),
    "cond": lambda f: lambda mu: jax.lax.cond(mu.mean()[0] > 480, f, lambda mu: mu.points, mu),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_network_takes_its_units_inside_a_users_transformation(wrapper):
    def objective(model, example, key):
        predict = WRAPPERS[wrapper](lambda mu: model.push(mu).points)
        return ((predict(example.mu) - example.y) ** 2).mean()

    data = dataset(500 + 40 * POINTS, 3e4 + 2e3 * CENTRED)
    units = fit(network(mtt.ContextFree), data, objective=objective).units
    np.testing.assert_allclose(arrays(units.points), [[500] * 2, [40 * 6**0.5] * 2], rtol=0.25)
    np.testing.assert_allclose(arrays(units.outputs), [[3e4] * 2, [2e3] * 2], rtol=0.2)


@pytest.mark.parametrize("loop", [jax.vmap, lambda f: functools.partial(jax.lax.map, f)])
def test_a_series_of_covariates_is_never_magnified(loop):
    doses = jnp.linspace(1e-3, 1, 9)[:, None]

    def objective(model, example, key):
        return loop(lambda dose: model.given(dose).push(example.mu).mean())(doses).var()

    model = fit(network(mtt.ContextFree, covariates=1), dataset(), objective=objective)
    assert 0.8 < np.abs(model.units.covariates(doses)).max() < 1.1


@pytest.mark.parametrize("case", ["potential", "sphere"])
def test_watching_needs_no_host_if_the_context_comes_from_outside(case, monkeypatch):
    def potential(model, example, key):
        gradient = jax.grad(lambda x: model(example.mu, x).sum())
        return ((jax.vmap(gradient)(example.mu.points) - example.y) ** 2).mean()

    monkeypatch.delattr(jax.debug, "callback")  # it fails under JAX_PLATFORMS=cuda
    body = network(mtt.ContextFree)
    if case == "sphere":
        body, shift = fit(mtt.Flow(body, steps=1, sphere=True), dataset(500 + POINTS)).field, 0.707
    else:
        body, shift = fit(body, dataset(500 + POINTS), objective=potential), 500
    np.testing.assert_allclose(arrays(body.units.points)[0], shift, rtol=0.01)


@pytest.mark.parametrize(
    ("targets", "loss"),
    [
        (np.exp(3 + CENTRED / 2), lambda log_rate, count: jnp.exp(log_rate) - count * log_rate),
        (1.0 * (CENTRED > 2), optax.sigmoid_binary_cross_entropy),
        (CENTRED.argmax(-1, keepdims=True), None),
    ],
    ids=["log-rates", "logits", "classes"],
)
def test_outputs_that_are_not_the_targets_keep_their_scale(targets, loss):
    model = fit(network(mtt.ContextFree), dataset(targets=targets), loss=loss)
    assert_identity(model.units.outputs)


@pytest.mark.parametrize("scale", [1e-8, 1e4])
def test_error_bars_learn_the_noise(scale):
    noise = np.random.default_rng(1).normal(size=(64, 8, 1))
    targets = scale * (5 + POINTS[..., :1] + 0.2 * noise)
    model = fit(mtt.ErrorBars(network(mtt.ContextFree)), dataset(targets=targets), 300)
    deviations = at_held_out(lambda mu: model.at_atoms(mu).deviation, POINTS)
    assert np.median(deviations) == pytest.approx(0.2 * scale, rel=0.25)


def test_error_bars_take_the_units_of_whole_numbers():
    counts = (5e4 + 5e3 * POINTS[..., :1]).astype(int)
    model = fit(mtt.ErrorBars(network(mtt.ContextFree)), dataset(targets=counts))
    shift, scale = arrays(model.body.units.outputs)
    np.testing.assert_allclose([shift, scale], [[5e4, 0], [5e3 * 2**0.5, 1]], rtol=0.2)


@pytest.mark.parametrize(("shift", "scale"), [(500, 40), (0, 1e-4)])
def test_each_quantile_takes_the_unit_of_the_target(shift, scale):
    def pinball(model, example, key):
        errors = example.y - model.push(example.mu).points
        levels = jnp.array([0.1, 0.9])
        return jnp.maximum(levels * errors, (levels - 1) * errors).mean()

    data = dataset(targets=shift + scale * CENTRED[..., :1])
    found = arrays(fit(network(mtt.ContextFree), data, objective=pinball).units.outputs)
    np.testing.assert_allclose(found, [[shift] * 2, [scale] * 2], atol=0.2 * scale)


def test_the_members_of_an_ensemble_all_take_the_unit_of_the_target():
    class Pair(mtt.Model):
        def __init__(self):
            self.members = nnx.List([network(mtt.ContextFree), network(mtt.ContextFree)])

        def __call__(self, mu, x):
            return sum(member(mu, x) for member in self.members) / 2

    for member in fit(Pair(), dataset(targets=500 + 40 * CENTRED)).members:
        np.testing.assert_allclose(arrays(member.units.outputs), [[500] * 2, [40] * 2], rtol=0.2)


def test_queries_count_beside_narrow_atoms():
    queries = np.random.default_rng(1).uniform(-1, 1, (64, 8, 2))
    model = fit(network(), dataset(1e-3 * POINTS, np.sin(queries), queries=queries))
    np.testing.assert_allclose(arrays(model.units.points)[1], 0.5**0.5, rtol=0.2)


def test_a_readout_learns_from_covariates_in_any_units():
    doses = np.random.default_rng(1).normal(3e4, 1e3, (64, 1))
    model = mtt.Readout(network(mtt.DeepSets, 1, covariates=1))
    model = fit(model, dataset(targets=doses * 1e-9, given=doses), 200)
    prediction = model.given([3.1e4])(mtt.Measure(POINTS[50]))
    assert prediction.item() == pytest.approx(3.1e-5, abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["residual", "pushforward", "flow"])
def test_measures_move_in_any_units(head):
    points = 1e-4 * (50 + POINTS)
    data = dataset(points, mtt.Measure(points + 5e-4))
    objective = None
    if head == "flow":
        field = network(mtt.ContextFree, covariates=1)
        model, objective = mtt.Flow(field, steps=2, time_dependent=True), mtt.FlowMatching()
    else:
        model = network(mtt.ContextFree, residual=head == "residual")
    model = fit(model, data, 200, objective=objective)
    moved = at_held_out(lambda mu: model.push(mu).points, points)
    assert (moved - points[48:]).mean() == pytest.approx(5e-4, rel=0.05)
    assert moved.std() == pytest.approx(points[48:].std(), rel=0.2)


@pytest.mark.parametrize("kind", [mtt.Transformer, mtt.GeometricTransformer])
@pytest.mark.parametrize("case", ["constant column", "one point", "zeros"])
def test_degenerate_data_trains(kind, case):
    points = {
        "constant column": POINTS * [1, 0] + [0, 1e6],
        "one point": np.full_like(POINTS, 0.1),
        "zeros": np.zeros_like(POINTS),
    }[case]
    model = fit(network(kind), dataset(points, 3 * points), 300)
    predictions = at_held_out(lambda mu: model.push(mu).points, points)
    np.testing.assert_allclose(predictions[..., 1], 3 * points[48:, :, 1], rtol=0.01, atol=1e-3)


def test_a_stray_value_and_padding_decide_no_scale():
    points = np.random.default_rng(1).normal(size=(64, 300, 2))
    points[:, 0] = 999999
    points[:, 1:40] = np.nan
    weights = np.isfinite(points[..., 0])
    data = mtt.Dataset(mtt.Measure(points, weights), np.arange(64.0)[:, None])
    units = fit(mtt.Readout(network(mtt.ContextFree, 1)), data).body.units
    np.testing.assert_allclose(arrays(units.points), [[0, 0], [3**0.5] * 2], atol=0.15)


RARE_RNG = np.random.default_rng(2)
MANY = RARE_RNG.normal(size=(1000, 1, 2)) + RARE_RNG.normal(size=(1000, 8, 2))
IS_RARE = RARE_RNG.random((1000, 1)) < 0.03


def error_on_many(points, targets, seed=0):
    data = mtt.Dataset(mtt.Measure(points), targets, holdout=range(800, 1000))
    model = fit(network(), data, 400, seed=seed)
    found = jax.jit(jax.vmap(lambda mu: model.push(mu).points))(mtt.Measure(points[800:]))
    return ((found - targets[800:]) ** 2).mean() / targets.var((0, 1)).mean()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_what_happens_in_few_examples_is_learnt_from_every_seed(unit, seed):
    rare = unit * IS_RARE * (1 + 0.1 * MANY[..., 1])
    points = np.stack([MANY[..., 0], rare], -1)
    assert error_on_many(points, np.stack([rare, -rare], -1), seed) < 0.1


@pytest.mark.parametrize("far", ["a code for missing", "spikes over faint noise"])
def test_far_values_neither_drown_the_rest_nor_are_lost(far):
    points = MANY.copy()
    if far == "a code for missing":
        points[..., 1] = np.where(IS_RARE, -9999, points[..., 1])
        targets = np.where(points == -9999, 0, points)
    else:
        is_spike = MANY[..., 1] > 3.3
        points[..., 1] = np.where(is_spike, 1, 1e-4 * MANY[..., 1])
        targets = np.stack([points[..., 0], 10 * is_spike], -1)
    assert error_on_many(points, targets) < 0.05


def test_far_values_are_tempered_only_if_training_has_some():
    z = np.float32([-4e6, -4, 0, 3, 4 * np.e])
    plain, far = (fit(network(), dataset(x)).units for x in (POINTS, np.exp(3 * POINTS)))
    np.testing.assert_array_equal(plain.tempered(z), z)
    np.testing.assert_allclose(far.tempered(z), [-4 - 4 * np.log(1e6), -4, 0, 3, 8], rtol=1e-6)
    slopes = jax.vmap(jax.grad(far.tempered))(z)
    np.testing.assert_allclose(slopes, [1e-6, 1, 1, 1, 1 / np.e], rtol=1e-5)


@pytest.mark.parametrize(("unit", "constant"), [(1e-4, 0), (1, 500)])
def test_a_constant_target_column_drowns_no_other(unit, constant):
    assert error_on_many(MANY, MANY * [unit, 0] + [0, constant]) < 0.01


def test_a_column_that_varies_by_rounding_alone_is_constant():
    points = np.float32(POINTS)
    points[..., 1] = (points[..., 1] + 1) - points[..., 1]
    assert np.ptp(points[..., 1]) > 0
    assert arrays(fit(network(), dataset(points)).units.points)[1][1] == pytest.approx(1)


@pytest.mark.parametrize(("shift", "scale"), [(500, 40), (0, 1e-4)])
def test_an_objective_without_targets_learns_in_any_units(shift, scale):
    def to_the_mean(model, example, key):
        return ((model.push(example.mu).points - example.mu.mean()) ** 2).mean()

    points = shift + scale * POINTS
    model = fit(network(), dataset(points, None), 300, objective=to_the_mean)
    found = at_held_out(lambda mu: model.push(mu).points, points)
    assert (((found - points[48:].mean(1, keepdims=True)) / scale) ** 2).mean() < 0.05


@pytest.mark.parametrize("duration", [0.01, -100])
def test_a_field_takes_units_of_speed_and_time_from_its_flow(duration):
    at_rest, moved = 1e3 * POINTS * [1, 0], 1e3 * (POINTS * [1, 0] + [5, 0] + CENTRED)
    field = network(mtt.ContextFree, covariates=1)
    flow = mtt.Flow(field, duration, steps=1, method="euler", time_dependent=True)
    units = fit(flow, dataset(at_rest, moved)).field.units
    speeds = np.multiply(arrays(units.outputs), [[duration], [abs(duration)]])
    np.testing.assert_allclose(speeds, [[5e3, 0], [1e3, 1e3]], atol=150)
    middle, half = np.ravel(arrays(units.covariates))
    assert (middle, half) == pytest.approx((duration / 2, abs(duration) / 2), rel=0.1)
    assert arrays(units.points)[1][1] == pytest.approx(1e3 * 3**0.5, rel=0.2)


def test_a_standardising_network_still_follows_shifts_and_scalings():
    model = network(standardize=True, residual=True)
    model = fit(model, dataset(500 + 40 * POINTS, 500 + 40 * CENTRED), 20)
    plain, moved = (model.push(mtt.Measure(x)).points for x in (POINTS[0], 3 + 100 * POINTS[0]))
    assert np.abs(plain - POINTS[0]).max() > 0.01
    np.testing.assert_allclose((moved - 3) / 100, plain, atol=1e-4)


def test_a_users_module_can_hold_units():
    class Line(mtt.InContextMap):
        def __init__(self):
            self.units = mtt.Units(2, 2)
            self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

        def condition(self, mu, key=None):
            mean = self.units.context(mu)[0].mean()

            def f(x, times=None):
                return self.units.outputs.inverse(self.linear(self.units.points(x) - mean))

            return f, mu.with_points(f(mu.points))

    points = 500 + 40 * POINTS
    model = fit(Line(), dataset(points, 1e-5 * CENTRED), 300, learning_rate=0.05)
    found = at_held_out(lambda mu: model.push(mu).points, points)
    np.testing.assert_allclose(found, 1e-5 * CENTRED[48:], atol=1e-6)


@pytest.mark.parametrize("kind", [mtt.Transformer, mtt.GeometricTransformer])
def test_soap_is_the_default(kind):
    named = fit(network(kind), dataset(), 3, optimizer="soap")
    chex.assert_trees_all_equal(fit(network(kind), dataset(), 3), named)
