import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tqdm
from flax import nnx
from oracles import assert_close

import mtt
from mtt import Measure

SAMPLE = mtt.tasks.UniformBoxes(1, atoms=(4, 12), queries=6)
RNG = np.random.default_rng(0)
DOUBLE = mtt.Task(SAMPLE, lambda mu, x: 2 * x + 1)


def fit(*arguments, **options):
    return mtt.fit(*arguments, **{"progress": False} | options)


def affine(in_dim=1, out_dim=1):
    return mtt.MLP(in_dim, out_dim, (), rngs=nnx.Rngs(0))


def line(model):
    """The slope and intercept of an affine map on the line."""
    intercept, slope = (leaf.item() for leaf in jax.tree.leaves(model))
    return slope, intercept


@pytest.mark.slow
def test_the_defaults_learn_what_needs_the_context():
    task = mtt.Task(SAMPLE, mtt.tasks.MeanShift(0.5))
    mu, x = jax.jit(jax.vmap(SAMPLE))(jax.random.split(jax.random.key(1), 200))
    truth = jax.jit(jax.vmap(task.target))(mu, x)

    def error(network):
        model = fit(network(1, 1, width=16, depth=1, rngs=nnx.Rngs(0)), task, 500).model
        return ((jax.jit(jax.vmap(model))(mu, x) - truth) ** 2).mean() / truth.var()

    assert error(mtt.Transformer) < 0.03
    assert error(mtt.ContextFree) > 0.2


def test_it_compiles_once_leaves_the_model_alone_and_shows_progress(capsys, monkeypatch):
    mtt.fit(affine(), DOUBLE, 3)
    assert not capsys.readouterr().err  # which is no terminal
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    model = affine()
    before = jax.tree.map(np.array, model)
    task = mtt.Task(chex.assert_max_traces(SAMPLE.__call__, n=1), DOUBLE.target)
    result = mtt.fit(model, task, 30)
    chex.assert_trees_all_equal(model, before)
    chex.assert_shape(list(result.history.values()), (30,))
    assert result.stopped is None
    assert "30/30" in capsys.readouterr().err


@pytest.mark.slow
def test_a_seed_decides_the_run_to_the_bit():
    model = mtt.Transformer(1, 1, width=8, depth=1, heads=1, rngs=nnx.Rngs(0))
    task = mtt.Task(mtt.tasks.UniformBoxes(1, atoms=(200, 400)), lambda mu, x: x - mu.mean())
    a, b = (fit(model, task, 5, batch_size=1, seed=seed) for seed in (3, jax.random.PRNGKey(3)))
    chex.assert_trees_all_equal((a.model, a.history), (b.model, b.history))
    assert line(fit(affine(), DOUBLE, 2, seed=3).model) != line(
        fit(affine(), DOUBLE, 2, seed=4).model
    )


def test_one_step_is_gradient_descent_on_the_weighted_error():
    x, w = np.array([1.0, 3.0, np.nan]), np.array([0.25, 0.75, 0])
    task = mtt.Task(lambda key: Measure(x[:, None], w), lambda mu, x: x[:, 0] ** 2)
    slope, intercept = line(affine())
    residual = (slope * x + intercept - x**2)[:2]
    for loss in (None, lambda p, y, weights: weights @ ((p - y) ** 2).sum(axis=1)):
        result = fit(affine(), task, 1, optimizer=optax.sgd(0.1), loss=loss)
        expected = slope - 0.2 * w[:2] @ (residual * x[:2]), intercept - 0.2 * w[:2] @ residual
        assert_close(line(result.model), expected)
        assert_close(result.history["loss"], [w[:2] @ residual**2])


@pytest.mark.parametrize(
    ("optimizer", "loss"),
    [
        (optax.lbfgs(), None),
        (optax.MultiSteps(optax.sgd(0.9), 2), optax.l2_loss),
        (
            optax.chain(optax.sgd(0.5), optax.contrib.reduce_on_plateau(patience=50)),
            optax.huber_loss,
        ),
    ],
)
def test_optimisers_that_want_more_than_the_gradient(optimizer, loss):
    result = fit(affine(), DOUBLE, 100, optimizer=optimizer, loss=loss)
    assert_close(line(result.model), (2, 1), 1e-3)


def test_a_loss_sees_all_of_an_examples_rows():
    task = mtt.Task(
        lambda key: (Measure([[0]]), [[1], [-3], [2]]), lambda *arguments: 0 * arguments[1]
    )
    slope = line(affine())[0]
    result = fit(
        affine(), task, 1, loss=lambda p, y: jnp.abs(p - y).max(), learning_rate=lambda _: 0
    )
    assert_close(result.history["loss"], [3 * abs(slope)])
    assert line(result.model) == line(affine())


def test_a_plain_module_trains_as_a_head():
    class Scale(nnx.Module):
        def __init__(self):
            self.factor = nnx.Param(jnp.zeros(()))

        def __call__(self, mu):
            return self.factor[...] * mu.mean()

    model = fit(
        Scale(), mtt.Task(SAMPLE, lambda mu: 3 * mu.mean()), 50, optimizer=optax.sgd(3.0)
    ).model
    assert_close(model.factor[...], 3)


def test_a_samplers_negative_weights_are_named():
    task = mtt.Task(
        lambda key: (Measure(np.ones((9, 1)), jax.random.normal(key, (9,))), [[0]]), DOUBLE.target
    )
    with pytest.warns(RuntimeWarning, match="a weight that is negative"):
        fit(affine(), task, 1)


def test_a_layer_shared_between_parts_stays_tied():
    shared = affine()
    task = mtt.Task(SAMPLE, lambda mu: 4 * mu.mean())
    model = fit(mtt.Readout(shared, shared), task, 3).model
    assert model.body is model.then
    assert line(model.body) != line(shared)


@pytest.mark.parametrize("dim", [1, 2])
def test_a_pushforward_learns_from_a_transport_loss(dim):
    sample = dataclasses.replace(SAMPLE, dim=dim)
    task = mtt.Task(sample, lambda mu: mu.push(lambda y: y + 0.5))
    body = jax.tree.map(lambda x: 0.7 * jnp.eye(dim) if x.ndim == 2 else x, affine(dim, dim))
    model = fit(mtt.Pushforward(body), task, 150, batch_size=4, learning_rate=0.05).model
    assert_close(model.body.layers[0].kernel[...], np.eye(dim), 0.02)
    assert_close(model.body.layers[0].bias[...], np.full(dim, 0.5), 0.02)


def test_a_reweighting_learns_a_tilt():
    task = mtt.Task(
        SAMPLE, lambda mu: Measure(mu.points, mu.weights * jnp.exp(2 * mu.points[:, 0]))
    )
    model = fit(mtt.Reweighting(affine()), task, 300, learning_rate=0.1).model
    assert line(model.body)[0] == pytest.approx(2, abs=0.02)


def test_a_readout_learns_classes_and_never_sees_held_out_examples():
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 2
    measures = [
        Measure(rng.random((1 + i % 5, 1)) + 2 * label - 1.5) for i, label in enumerate(labels)
    ]
    flipped = np.r_[labels[:20], 1 - labels[20:]]  # most labels lie, but only those held out
    data = mtt.Dataset(measures, flipped, holdout=range(20, 60))
    model = fit(mtt.Readout(affine(1, 2)), data, 100, learning_rate=0.1).model
    np.testing.assert_array_equal(jax.vmap(model)(data.measures).argmax(-1), labels)
    assert mtt.evaluate(model, data)["accuracy"] == 0


def test_a_causal_model_trains_on_timed_queries():
    def sample(key):
        mu = Measure(jax.random.normal(key, (5, 1)), times=range(5))
        return mu, Measure(jnp.zeros((2, 1)), times=[1, 3])

    task = mtt.Task(sample, lambda mu, x: jnp.stack([mu.points[:2].mean(), mu.points[:4].mean()]))
    model = mtt.Attention(1, causal=True, rngs=nnx.Rngs(0))
    assert fit(model, task, 400, learning_rate=0.1).history["loss"][-1] < 1e-5


def test_a_head_may_insist_on_a_key():
    class Noisy(mtt.Model):
        def __init__(self):
            self.level = nnx.Param(jnp.zeros(1))

        def __call__(self, mu, *, key):
            return self.level[...] + 0.01 * jax.random.normal(key)

    task = mtt.Task(SAMPLE, lambda mu: jnp.ones(1))
    assert abs(fit(Noisy(), task, 20, optimizer=optax.sgd(0.3)).model.level[0] - 1) < 0.01


def test_a_loss_that_blows_up_leaves_the_last_good_model():
    descent = optax.sgd(1e8)  # the loss grows by about 1e16 in each step
    with pytest.warns(RuntimeWarning, match="the loss is inf at step 3") as caught:
        result = fit(affine(), DOUBLE, 50, optimizer=descent)
    assert caught.pop(RuntimeWarning).filename == __file__
    assert "after 2 steps is kept" in result.stopped
    chex.assert_trees_all_equal(result.model, fit(affine(), DOUBLE, 2, optimizer=descent).model)


def test_a_last_update_that_breaks_the_model_is_undone():
    with pytest.warns(RuntimeWarning, match="the loss is (inf|nan) at step 1"):
        result = fit(affine(), DOUBLE, 1, optimizer=optax.sgd(1e30))
    assert line(result.model) == line(affine())


@pytest.mark.parametrize(
    ("target", "out_dim", "loss", "message"),
    [
        (
            lambda mu, x: jnp.log(x),
            1,
            None,
            "an example at step 0 has a non-finite point or target",
        ),
        (lambda mu, x: jnp.full(6, -1), 3, None, "class outside"),
        (lambda mu, x: jnp.full(6, 3), 3, None, "class outside"),
        (lambda mu, x: x, 1, lambda p, y: jnp.sqrt(0 * p), "gradient's norm is nan at step 0"),
    ],
)
def test_the_cause_of_a_stop_is_named(target, out_dim, loss, message):
    task = mtt.Task(lambda key: Measure(np.linspace(-1, 1, 6)[:, None]), target)
    with pytest.warns(RuntimeWarning, match=message):
        result = fit(affine(1, out_dim), task, 5, loss=loss)
    chex.assert_trees_all_equal(result.model, affine(1, out_dim))


def test_noise_that_would_be_frozen_in_a_target_is_warned_of():
    def noisy(mu, x):
        return x + np.random.randn()

    with pytest.warns(UserWarning, match="every example gets the same"):
        fit(affine(), mtt.Task(SAMPLE, noisy), 1)
    with pytest.warns(UserWarning, match="every example gets the same"):
        mtt.Dataset([Measure([[0]])] * 2, noisy)


def test_ctrl_c_keeps_the_model(monkeypatch):
    class Interrupted(tqdm.tqdm):
        def update(self):
            self.n += 1
            if self.n == 4:
                raise KeyboardInterrupt

    descent = optax.sgd(0.1)
    expected = fit(affine(), DOUBLE, 3, optimizer=descent)
    monkeypatch.setattr(tqdm, "tqdm", Interrupted)
    with pytest.warns(RuntimeWarning, match="interrupted. The model after 3 steps is kept"):
        result = fit(affine(), DOUBLE, 50, optimizer=descent)
    chex.assert_trees_all_equal((result.model, result.history), (expected.model, expected.history))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": affine(1, 2)}, r"predicts shape \(6, 2\), but the target has shape \(6, 1\)"),
        ({"model": affine(2, 1)}, "dimension 2"),
        ({"model": mtt.Pointwise(jnp.tanh)}, "nothing can be trained"),
        ({"model": mtt.Pushforward(affine())}, "Readout numbers or a class"),
        ({"model": mtt.Transformer}, "model must be a model"),
        ({"task": mtt.Task(SAMPLE, lambda mu: mu.mean())}, "Wrap it in mtt.Readout"),
        ({"task": mtt.Task(SAMPLE, lambda mu, x: np.sin(x))}, "must use jax.numpy"),
        ({"task": mtt.Task(SAMPLE, lambda mu, x: None)}, "must return an array or a Measure"),
        ({"task": mtt.Task(lambda key: jnp.ones((3, 1)), DOUBLE.target)}, r"must return \(mu, x\)"),
        ({"task": mtt.Task(lambda key: Measure(np.random.rand(3, 1)), jnp.add)}, "without its key"),
        ({"task": mtt.Task(lambda key: Measure(RNG.random((3, 1))), jnp.add)}, "without its key"),
        ({"model": affine() @ mtt.Pointwise(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))}, "nnx.Rngs"),
        ({"task": mtt.Task(np.random.default_rng, jnp.add)}, "must use jax.numpy"),
        ({"loss": lambda p, y: np.abs(p - y)}, "A loss runs under jax.jit"),
        ({"model": mtt.Readout(affine())}, "a Readout predicts once for each measure"),
        ({"task": SAMPLE}, "task must be an mtt.Task"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"optimizer": optax.adam}, r"such as optax.adam\(1e-3\)"),
        ({"optimizer": optax.adam(1.0), "learning_rate": 1.0}, "for the default optimiser"),
        ({"loss": "mse"}, "loss must be a function"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"model": affine(), "task": DOUBLE, "steps": 1} | change)
