"""Objectives of one's own, validation, callbacks, and going on from a result."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from meshes import mesh_of
from oracles import assert_close

import mtt
from mtt import Example, Measure

POINTS = np.float32([[1], [3], [np.nan]])
FIXED = mtt.Task(lambda key: Measure(POINTS, [1, 3, 0]))
TRAIN = mtt.Dataset(Measure(np.ones((4, 2, 1))), np.full((4, 2, 1), 2.0), holdout=0)
# The slope rises towards 2 in training, and passes the 1 that suits these examples.
OTHER = mtt.Dataset(Measure(np.ones((3, 2, 1))), np.ones((3, 2, 1)), holdout=0)


@mtt.register("tests.Slope")
class Slope(mtt.Mixer):
    def __init__(self):
        self.a = nnx.Param(jnp.zeros(()))

    def summarize(self, mu):
        return ()

    def answer(self, summary, x, times=None):
        return self.a[...] * x


def fit(model=None, task=TRAIN, steps=12, **options):
    defaults = {"progress": False, "batch_size": 4}
    if not isinstance(model, mtt.FitResult):
        defaults["optimizer"] = optax.sgd(0.05)
    return mtt.fit(model or Slope(), task, steps, **defaults | options)


def slope_after(steps):
    """Gradient descent on (a − 2)²."""
    return 2 * (1 - 0.9 ** np.asarray(steps))


def noisy(model, example, key):
    error = mtt.Supervised()(model, example, key)
    jitter = jax.random.normal(key) * model.a[...]
    return error + 0.1 * jitter, {"error": error, "jitter": jitter}


def sample(key):
    mu = Measure(jax.random.normal(key, (4, 1)))
    return Example(mu, y=2 * mu.points)


FRESH = mtt.Task(sample)
EVERYTHING = {"objective": noisy, "validation": OTHER, "every": 4, "optimizer": optax.adam(0.2)}


@functools.cache
def unbroken():
    return fit(task=FRESH, **EVERYTHING)


def assert_same(result, expected):
    chex.assert_trees_all_equal(
        *((x.model, x.best, x.history) for x in (result, expected)), strict=True
    )


def test_a_step_descends_the_objective_and_its_numbers_join_the_history():
    def objective(model, example, key):
        assert (example.x, example.y, example.given) == (None, None, None)
        mean = model.push(example.mu).mean()[0]
        return (mean - 5) ** 2, {"mean": mean, "atoms": jnp.count_nonzero(example.queries.weights)}

    result = fit(task=FIXED, steps=2, objective=objective)
    first = 0.05 * 2 * 5 * 2.5
    assert_close(result.history["loss"], [25, (2.5 * first - 5) ** 2])
    assert_close(result.history["mean"], [0, 2.5 * first])
    assert result.history["atoms"].tolist() == [2, 2]
    assert result.best is result.model


def test_an_objective_gets_the_example_as_it_was_drawn_and_needs_no_callable_model():
    class Level(nnx.Module):
        def __init__(self):
            self.value = nnx.Param(jnp.zeros(()))

    def sample(key):
        y = {"pair": (Measure([[1]]), Measure([[2], [np.inf]], [1, 0])), "gap": jnp.nan}
        return Example(Measure([[0]]), [[4], [6]], y, given=[1, 2])

    def objective(model, example, key):
        means = [nu.weights @ nu.points[:, 0] for nu in example.y["pair"]]
        total = sum(means) + example.x.mean() + example.given.sum()
        return (model.value[...] - total) ** 2

    result = fit(Level(), mtt.Task(sample), 1, objective=objective, optimizer=optax.sgd(0.5))
    assert_close(result.model.value[...], 3 + 5 + 3)


def test_a_loss_is_short_for_its_objective():
    short = fit(steps=3, loss=optax.huber_loss)
    assert_same(fit(steps=3, objective=mtt.Supervised(optax.huber_loss)), short)
    assert_close(short.history["loss"][0], 1.5)


def test_validation_finds_the_best_model_and_leaves_training_alone():
    result = fit(validation=OTHER, every=5, steps=13)
    assert result.history["validation_step"].tolist() == [5, 10, 13]
    assert_close(result.history["validation_loss"], (slope_after([5, 10, 13]) - 1) ** 2)
    assert_close([result.best.a[...], result.model.a[...]], slope_after([5, 13]))
    (curve,) = mtt.plot.history(result.history).axes[-1].lines
    assert curve.get_xdata().tolist() == [5, 10, 13]


def test_validation_takes_what_a_data_set_holds_out_and_no_dropout():
    data = mtt.Dataset(Measure(np.ones((3, 1, 1))), np.c_[[2.0, 2, 7]][..., None], holdout=[2])
    result = fit(mtt.Dropout(0.5) @ Slope(), data, 1, validation=data)
    assert_close(result.history["validation_loss"], [(result.model.layers[0].a[...] - 7) ** 2])


def test_a_task_validates_on_the_same_unseen_examples_each_time():
    def objective(model, example, key):
        return model.a[...] * 0, {"point": example.mu.points[0, 0], "key": jax.random.uniform(key)}

    history = fit(task=FRESH, steps=2, batch_size=64, objective=objective, validation=FRESH).history
    for name in ("point", "key"):
        first, second = history[f"validation_{name}"]
        assert first == second
        assert np.abs(history[name] - first).min() > 1e-4


def test_a_callback_sees_the_progress_and_only_true_stops():
    seen = []

    def callback(progress):
        seen.append((progress.step, progress.metrics, progress.model.a[...]))
        return jnp.array(True) if progress.step == 9 else len(seen)

    result = fit(validation=OTHER, every=3, callback=callback)
    steps, metrics, slopes = zip(*seen, strict=True)
    assert steps == (3, 6, 9)
    assert_close(slopes, slope_after(steps))
    assert metrics[-1] == {k: x[-1] for k, x in result.history.items() if k != "validation_step"}
    assert (len(result.history["loss"]), result.model.a[...]) == (9, slopes[-1])
    assert result.stopped == "The callback stopped training after 9 steps."


def test_going_on_equals_one_longer_call():
    half = fit(task=FRESH, steps=8, **EVERYTHING)
    assert_same(fit(half, FRESH, 4), unbroken())
    assert len(half.history["loss"]) == 8


def test_going_on_keeps_the_batch_size_the_seed_and_the_mesh():
    options = {"batch_size": 6, "seed": 5, "mesh": mesh_of(batch=2)}
    half = fit(task=FRESH, steps=2, **options)
    assert_same(mtt.fit(half, FRESH, 2, progress=False), fit(task=FRESH, steps=4, **options))


def test_a_named_optimiser_goes_on_with_its_moments_and_a_new_schedule():
    def descent(a, state, steps):
        rates = optax.warmup_cosine_decay_schedule(0.1 / 2, 0.1, 1, steps)
        adam = optax.chain(optax.clip_by_global_norm(4), optax.scale_by_adam())
        # The first gradient has the norm 4.
        state = adam.init(a) if state is None else state
        for step in range(steps):
            direction, state = adam.update(2 * (a - 2), state)
            a -= rates(step) * (direction + 1e-4 * a)
        return a, state

    result = fit(fit(steps=10, optimizer="adamw", learning_rate=0.1), steps=10)
    assert_close(result.model.a[...], descent(*descent(jnp.zeros(()), None, 10), 10)[0])


def test_going_on_with_another_objective_scores_the_earlier_best_again():
    first = fit(steps=6, validation=OTHER, every=6)

    def raised(model, example, key):
        return 100 + mtt.Supervised()(model, example), {"slope": model.a[...]}

    result = fit(first, steps=6, objective=raised)
    assert result.best.a[...] == first.model.a[...]
    assert np.isnan(result.history["slope"]).tolist() == [True] * 6 + [False] * 6


def test_going_on_with_other_data_validates_on_that_and_a_spent_schedule_is_named():
    def data(slope):
        return mtt.Dataset(TRAIN.measures, np.full((4, 2, 1), slope), holdout=[0])

    first = data(2.0)
    result = fit(fit(task=first, validation=first), data(-5.0))
    assert result.best.a[...] == result.model.a[...] < 0
    spent = fit(steps=3, optimizer=optax.sgd(optax.linear_schedule(0.1, 0, 3)))
    with pytest.warns(UserWarning, match="Every update after step 3 was zero"):
        fit(spent, steps=3)
    with pytest.warns(UserWarning, match="Every update after step 3 was zero"):
        fit(spent, steps=3, optimizer=optax.sgd(lambda count: -3e-9))
    fit(spent, steps=3, optimizer=optax.sgd(lambda count: 1e-5))  # small, but meant


def test_an_example_that_an_objective_rebuilds_still_ignores_its_dead_atoms():
    def sample(key):
        mu = Measure([[1], [50]], [1, 0])
        return mu, mu.points

    def objective(model, example, key):
        return mtt.Supervised()(model, Example(example.mu, example.x, example.y))

    result = fit(task=mtt.Task(sample, lambda mu, x: x), steps=1, objective=objective)
    assert result.history["loss"].tolist() == [1]


def test_a_validation_that_gives_no_score_is_named():
    classes = mtt.Dataset(TRAIN.measures, [0, 1, 0, 2], holdout=[3])
    with pytest.raises(ValueError, match="for validation has a class outside"):
        fit(mtt.Readout(mtt.MLP(1, 2, (), rngs=nnx.Rngs(0))), classes, validation=classes)
    with pytest.warns(RuntimeWarning, match="No validation loss was finite"):
        fit(validation=OTHER, loss=lambda y, target: y + jnp.log(target - 1.5))


def test_no_error_or_stop_in_a_callback_loses_a_step(tmp_path):
    def failing(progress):
        if progress.step == 4:
            raise OSError("the log is full")

    with pytest.raises(OSError, match="the log is full"):
        fit(task=FRESH, **EVERYTHING, callback=failing, checkpoints=tmp_path)
    seen = []

    def stopping(progress):
        seen.append(progress.step)
        return progress.step == 8

    stopped = fit(task=FRESH, **EVERYTHING, callback=stopping, checkpoints=tmp_path)
    assert seen == [4, 8]
    chex.assert_trees_all_equal(mtt.load(tmp_path), stopped.model)
    with pytest.raises(ValueError, match="a different validation"):
        fit(task=FRESH, **EVERYTHING | {"validation": TRAIN}, checkpoints=tmp_path)
    assert_same(fit(task=FRESH, **EVERYTHING, checkpoints=tmp_path), unbroken())


def test_a_call_that_goes_on_resumes_too(tmp_path):
    half = fit(task=FRESH, steps=4, **EVERYTHING, checkpoints=tmp_path / "first")
    with pytest.raises(ValueError, match="to go on from that call's result, choose another"):
        fit(half, FRESH, 8, checkpoints=tmp_path / "first")
    fit(half, FRESH, 8, checkpoints=tmp_path / "second", callback=lambda progress: True)
    assert_same(fit(half, FRESH, 8, checkpoints=tmp_path / "second"), unbroken())


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"batch": 4}, {"batch": 2, "atoms": 2}])
def test_all_of_it_works_on_a_mesh(sizes, tmp_path):
    mesh = mesh_of(**sizes)
    options = {"mesh": mesh, "checkpoints": tmp_path, "callback": lambda now: now.step == 8}
    result = fit(fit(task=FRESH, **EVERYTHING, **options), FRESH, 4, mesh=mesh)
    found, expected = ((x.model, x.best, x.history) for x in (result, unbroken()))
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-6)


def test_a_result_still_pickles_and_then_says_what_it_lacks():
    copy = pickle.loads(pickle.dumps(unbroken()))
    assert_same(copy, unbroken())
    with pytest.raises(ValueError, match=r"no optimiser's state.*result\.model"):
        fit(copy)
    with pytest.raises(ValueError, match=r"another kind of optimiser.*result\.model"):
        fit(unbroken(), optimizer=optax.sgd(0.1))


def test_a_condition_that_is_not_finite_is_named():
    task = mtt.Task(lambda key: Example(Measure([[1]]), given=jnp.log(-jax.random.uniform(key))))
    with pytest.warns(RuntimeWarning, match="at step 0 has a condition that is not finite"):
        fit(task=task, objective=lambda model, example, key: model.a[...] * example.given)


def returning(value):
    return {"objective": lambda model, example, key: value}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (returning(jnp.ones(3)), r"a scalar loss, .* got an array of shape \(3,\). It sees one"),
        (returning(None), "a scalar loss, .* got None"),
        (returning((1.0, 2.0)), r"a scalar loss, .* got \(1.0, 2.0\)"),
        (returning((1.0, {"a": jnp.ones(2)})), r"'a' must be one real number, got .*\(2,\)"),
        (returning((1.0, {"loss": 1})), "names a number 'loss'. Choose"),
        (returning(1.0) | {"loss": optax.l2_loss}, "both loss=.* and objective=.* Pass one"),
        ({"objective": optax.l2_loss}, r"objective\(model, example, key\).* as loss="),
        ({"objective": "mse"}, r"objective\(model, example, key\), got 'mse'"),
        ({"objective": lambda model, *_: float(model.a[...])}, "An objective runs under jax.jit"),
        ({"task": FIXED}, "has no target.*pass objective="),
        ({"task": mtt.Dataset(TRAIN.measures)}, "has no target.*pass objective="),
        ({"task": mtt.Task(sample, lambda mu, x: x)}, "has a target too. Leave one"),
        ({"task": mtt.Task(lambda key: Example(POINTS))}, "mu must be a Measure"),
        ({"task": mtt.Dataset(TRAIN.measures, holdout="all")}, "nothing to train on"),
        ({"validation": FIXED}, "has no target"),
        ({"validation": TRAIN}, "validation is the training data"),
        ({"validation": 0.1}, "validation must be an mtt.Task or an mtt.Dataset, got 0.1"),
        ({"every": 0}, "every must be a whole number"),
        ({"callback": [print]}, "callback must be a function"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)
