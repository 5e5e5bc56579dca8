"""`fit(ema=)`, against an average that NumPy takes of the same steps."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from oracles import assert_close

import mtt

TASK = mtt.Task(mtt.tasks.UniformBoxes(dim=1, atoms=4), lambda mu, x: 2 * x + 1)
SGD = optax.sgd(0.3)
DECAY = 0.8


def fit(start=None, steps=12, **options):
    start = start or mtt.MLP(1, 1, (), rngs=nnx.Rngs(0))
    return mtt.fit(start, TASK, steps, optimizer=SGD, progress=False, **options)


def line(model):
    """The values at 0 and 1, which are linear in the parameters."""
    return np.asarray(model(mtt.Measure([[0.0]]), [[0.0], [1.0]]), "d")


@functools.cache
def lines():
    found = []
    fit(every=1, callback=lambda progress: found.append(line(progress.model)))
    return np.array(found)


def average(steps, first=0):
    return np.average(lines()[first:steps], 0, DECAY ** np.arange(steps - first)[::-1])


def test_the_model_the_callback_and_validation_see_the_average():
    seen = []
    watch = {"every": 4, "validation": TASK, "callback": lambda now: seen.append(line(now.model))}
    result = fit(ema=DECAY, **watch)
    assert np.abs(average(12) - lines()[-1]).max() > 0.01
    assert_close(seen, [average(4), average(8), average(12)])
    assert_close(line(result.model), average(12))
    assert_close(line(result.best), average(12))


def test_a_later_call_goes_on_from_the_last_step_and_not_from_the_average():
    half = fit(steps=5, ema=DECAY)
    assert_close(line(fit(half, 7).model), average(12))
    assert_close(line(fit(half, 7, ema=0).model), lines()[-1])


def test_an_average_that_begins_in_a_later_call_holds_only_its_steps():
    assert_close(line(fit(fit(steps=5), 7, ema=DECAY).model), average(12, first=5))


def test_a_model_that_was_changed_is_trained_on_as_it_is():
    found = []
    for ema in DECAY, 0:
        result = fit(steps=5, ema=ema)
        nnx.update(
            result.model, jax.tree.map(lambda x: 0 * x + 7, nnx.state(result.model, nnx.Param))
        )
        found.append(line(fit(result, 1).model))
    assert_close(*found)


def test_a_checkpoint_holds_the_average_and_resumes(tmp_path):
    fit(ema=DECAY, checkpoints=tmp_path, every=5, callback=lambda _: True)
    assert_close(line(mtt.load(tmp_path)), average(5))
    with pytest.raises(ValueError, match="another call, with a different ema"):
        fit(checkpoints=tmp_path)
    assert_close(line(fit(ema=DECAY, checkpoints=tmp_path).model), average(12))


@pytest.mark.parametrize("ema", [1, -0.1, np.nan, True, "0.9"])
def test_a_bad_decay(ema):
    with pytest.raises(ValueError, match=r"ema must be a decay in \[0, 1\)"):
        fit(ema=ema)
