"""SOAP, beside the algorithm of its paper in NumPy, and the optimisers that `fit` knows by name."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracles import assert_close

import mtt
from mtt.training._stacking import stacked, unstacked

B1, B2, EPS, EVERY = 0.8, 0.9, 1e-8, 4


def numpy_soap(gradients, max_side):
    """The steps for one matrix, at the rate 1."""
    mean, squares = np.zeros((2, *gradients[0].shape))
    bases = [np.eye(size) for size in mean.shape]
    covariances = [np.zeros((size, size)) for size in mean.shape]
    for t, G in enumerate(gradients, 1):
        L, R = bases
        mean = B1 * mean + (1 - B1) * G
        squares = B2 * squares + (1 - B2) * (L.T @ G @ R) ** 2
        adam = L.T @ mean @ R / (1 - B1**t) / (np.sqrt(squares / (1 - B2**t)) + EPS)
        yield -L @ adam @ R.T
        for axis, A in enumerate((G, G.T)):
            covariances[axis] = C = B2 * covariances[axis] + (1 - B2) * A @ A.T
            if t % EVERY == 0 and len(C) <= max_side:
                Q = bases[axis]
                order = np.argsort(-np.diag(Q.T @ C @ Q))
                squares = squares.take(order, axis)
                bases[axis] = np.linalg.qr((C / np.trace(C) @ Q + 1e-7 * Q)[:, order])[0]


def steps_of(optimizer, gradients):
    """The updates for gradients that are stacked along their first axis."""

    def step(state, gradient):
        return optimizer.update(gradient, state, gradient)[::-1]

    start = optimizer.init(jax.tree.map(lambda g: g[0], gradients))
    return jax.jit(lambda: jax.lax.scan(step, start, gradients)[1])()


@pytest.mark.parametrize("max_side", [512, 4])
def test_the_steps_are_those_of_the_paper(max_side, float64):
    rng = np.random.default_rng(0)
    shapes = {"tall": (6, 3), "wide": (2, 5), "heads": (2, 4, 3), "column": (3, 1), "bias": (3,)}
    gradients = {name: rng.normal(size=(14, *shape)).cumsum(-1) for name, shape in shapes.items()}
    steps = steps_of(
        mtt.soap(1, b1=B1, b2=B2, every=EVERY, max_side=max_side, clip=None), gradients
    )
    for name in ("tall", "wide", "column"):
        assert_close(steps[name], list(numpy_soap(gradients[name], max_side)), 1e-7)
    for head in range(2):
        expected = list(numpy_soap(gradients["heads"][:, head], max_side))
        assert_close(steps["heads"][:, head], expected, 1e-7)
    assert_close(steps["bias"], steps_of(optax.adam(1, B1, B2), gradients["bias"]), 1e-7)


def test_it_solves_what_adam_finds_ill_conditioned():
    rng = np.random.default_rng(0)
    A = np.linalg.qr(rng.normal(size=(12, 12)))[0] * np.geomspace(1, 0.1, 12)
    truth = rng.normal(size=(12, 4))

    def distance_left(optimizer):
        def step(carry, _):
            W, state = carry
            gradient = jax.grad(lambda W: ((A.T @ (W - truth)) ** 2).sum())(W)
            update, state = optimizer.update(gradient, state, W)
            return (W + update, state), None

        start = jnp.zeros((12, 4))
        (W, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=300)
        return np.abs(W - truth).max()

    rate = optax.linear_schedule(0.1, 0, 300)
    assert distance_left(mtt.soap(rate)) < distance_left(optax.adam(rate)) / 10


@pytest.mark.parametrize("unit", [1e-3, 1, 1e6])
def test_one_huge_gradient_counts_as_twice_the_usual_one_in_any_unit(unit):
    gradients = np.random.default_rng(0).normal(size=(40, 4, 3))
    shares = 0.97 ** np.arange(20)[::-1]
    usual = np.sqrt(np.average((gradients[:20] ** 2).sum((1, 2)), weights=shares))
    gradients[20] *= 2 * usual / np.linalg.norm(gradients[20])
    expected = steps_of(mtt.soap(1, clip=None), gradients.astype("f"))
    gradients[20] *= 1e6
    assert_close(steps_of(mtt.soap(1), (unit * gradients).astype("f")), expected, 1e-3)


def test_gradients_that_begin_late_are_not_clipped_to_nothing():
    gradients = (np.arange(20) >= 15).astype("f")
    assert (steps_of(mtt.soap(1), gradients)[15:] < -0.1).all()


def test_a_long_side_costs_no_square_of_it():
    state = jax.eval_shape(mtt.soap(1).init, jnp.zeros((50_000, 16)))
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) < 2.01 * 50_000 * 16


def test_many_small_matrices_are_not_padded_to_a_large_one():
    state = jax.eval_shape(mtt.soap(1).init, [jnp.zeros((64, 64)), jnp.zeros((1000, 2, 2))])
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) == 1 + 6 * (64 * 64 + 4000)


def test_its_numbers_can_be_injected():
    injected = optax.inject_hyperparams(mtt.soap, ("every", "max_side"))(learning_rate=0.1)
    gradients = np.random.default_rng(0).normal(size=(3, 2, 2)).astype("f")
    assert_close(steps_of(injected, gradients), steps_of(mtt.soap(0.1), gradients))


def test_zero_gradients_odd_shapes_and_half_precision():
    gradients = [jnp.zeros((12, 3, 2)), jnp.ones((12, 0, 2)), jnp.ones(12)]
    gradients.append(jnp.ones((12, 2, 2), jnp.bfloat16))
    steps = steps_of(mtt.soap(1, every=2), gradients)
    chex.assert_trees_all_equal_shapes_and_dtypes(steps, gradients)
    chex.assert_tree_all_finite(steps)
    assert not steps[0].any()
    assert_close(steps[2], -np.ones(12))


def test_weight_decay_is_taken_off_each_parameter():
    optimizer, W = mtt.soap(0.5, weight_decay=0.1), jnp.full((2, 2), 4.0)
    assert_close(optimizer.update(0 * W, optimizer.init(W), W)[0], np.full((2, 2), -0.2))


def test_a_model_needs_few_stacks_and_comes_back_from_them():
    model = mtt.GeometricTransformer(2, 2, width=32, depth=1, rngs=nnx.Rngs(0))
    assert len(jax.eval_shape(lambda: stacked(model, 512))) == 2
    chex.assert_trees_all_equal(jax.jit(lambda m: unstacked(stacked(m, 512), m, 512))(model), model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b1": 1}, "b1 must be"),
        ({"every": 0}, "every must be"),
        ({"eps": 0}, "eps must be"),
        ({"clip": 0.5}, "clip must be"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        mtt.soap(1, **options)


TASK = mtt.Task(lambda key: mtt.Measure(jax.random.normal(key, (3, 2))), lambda mu, x: x[:, ::-1])


class Line(mtt.Mixer):
    def __init__(self, defaults=None):
        self.matrix = nnx.Param(jnp.zeros((2, 2)))
        self.fit_defaults = defaults

    def summarize(self, mu):
        return ()

    def answer(self, summary, x, times=None):
        return x @ self.matrix[...]


def losses(model, task=TASK, steps=14, **options):
    return mtt.fit(model, task, steps, batch_size=2, progress=False, **options).history["loss"]


def test_the_name_means_soap_with_a_schedule():
    rate = optax.linear_schedule(0.05, 0, 14)  # too few steps to warm up
    named = losses(Line(), optimizer="soap", learning_rate=0.05)
    np.testing.assert_allclose(named, losses(Line(), optimizer=mtt.soap(rate)), rtol=1e-5)


def test_a_model_states_its_defaults_and_the_arguments_win():
    model = mtt.Chain(Line(mtt.FitDefaults("soap", learning_rate=0.05, root_loss=True)))
    options = {"optimizer": "soap", "learning_rate": 0.05, "objective": mtt.Supervised(root=True)}
    np.testing.assert_array_equal(losses(model), losses(Line(), **options))
    plain = losses(model, optimizer="adamw", objective=mtt.Supervised())
    np.testing.assert_array_equal(plain, losses(Line(), optimizer="adamw"))
    np.testing.assert_array_equal(losses(Line()), losses(Line(), optimizer="soap"))


@pytest.mark.parametrize(
    ("make", "first_loss"),
    [
        (lambda mu, f: mtt.Task(lambda key: mu, f), 3),
        (lambda mu, f: pickle.loads(pickle.dumps(mtt.Dataset([mu], f, holdout=0))), 3),
        (lambda mu, f: mtt.Task(lambda key: mtt.Example(mu, y=f(mu, mu.points))), 9),
        (lambda mu, f: mtt.Dataset([mu], [f(mu, mu.points)], holdout=0), 9),
        (lambda mu, f: mtt.Dataset([mu], f, max_atoms=2, holdout=0), 9),
    ],
)
def test_only_exact_targets_get_the_root_loss(make, first_loss):
    task = make(mtt.Measure(np.ones((3, 2))), lambda mu, x: 3 * x)
    assert losses(Line(mtt.FitDefaults(root_loss=True)), task, 1)[0] == pytest.approx(first_loss)


def test_the_root_loss_has_a_gradient_where_the_answer_is_exact():
    example = mtt.Example(mtt.Measure(np.eye(2)), y=jnp.zeros((2, 2)))
    assert not jax.grad(mtt.Supervised(root=True))(Line(), example).matrix[...].any()


def test_a_checkpoint_resumes_to_the_same_bits_and_a_result_goes_on(tmp_path):
    options = {"batch_size": 2, "progress": False, "optimizer": "soap", "every": 5}
    whole = mtt.fit(Line(), TASK, 24, **options)
    options["checkpoints"] = tmp_path
    assert mtt.fit(Line(), TASK, 24, callback=lambda p: p.step == 15, **options).stopped
    chex.assert_trees_all_equal(mtt.fit(Line(), TASK, 24, **options).model, whole.model)
    assert len(losses(whole, steps=3, learning_rate=1e-3)) == 27  # AdamW would refuse the state


def test_naming_the_optimiser_again_keeps_its_rate():
    first = mtt.fit(Line(mtt.FitDefaults("soap")), TASK, 2, learning_rate=1e-4, progress=False)
    np.testing.assert_array_equal(losses(first, steps=3, optimizer="soap"), losses(first, steps=3))


@pytest.mark.parametrize("name", [None, "soap", "adamw"])
def test_a_pretrained_part_lowers_the_default_rate_of_any_named_optimiser(name):
    pretrained = Line()
    pretrained.fine_tuning_rate = 1e-3
    outer = Line(mtt.FitDefaults("soap"))
    outer.matrix[...] = jnp.eye(2)
    found = losses(mtt.Chain(outer, mtt.Chain(pretrained)), optimizer=name)
    expected = losses(mtt.Chain(outer, mtt.Chain(Line())), optimizer=name, learning_rate=1e-3)
    np.testing.assert_array_equal(found, expected)


def test_defaults_in_another_form_are_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="Line.fit_defaults is 'soap', which fit ignores"):
        losses(Line("soap"), steps=1)


@pytest.mark.parametrize("name", ["sopa", "Adam", ""])
def test_an_unknown_name_is_refused_with_the_known_ones(name):
    with pytest.raises(ValueError, match=f'no optimiser named {name!r}. Choose "adamw" or "soap"'):
        losses(Line(), optimizer=name)
