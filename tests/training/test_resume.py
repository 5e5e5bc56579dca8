"""`fit` goes on from a checkpoint, to the bits of an unbroken run."""

import shutil
from pathlib import Path

import chex
import numpy as np
import optax
import pytest
from flax import nnx

import mtt
from mtt._util._files import locked
from mtt.training import _trainer

SAVED = Path(__file__).parent / "saved" / "format-1-checkpoint"
POINTS = np.linspace(-1, 1, 12).reshape(4, 3, 1)


def fit(folder=None, factor=2, slope=0.5, fingerprint=None, **changes):
    model = mtt.MLP(1, 1, (), rngs=nnx.Rngs(0))
    model.layers[0].kernel[...] = np.float32([[slope]])
    data = mtt.Dataset(mtt.Measure(POINTS), factor * POINTS + 1, holdout=0, fingerprint=fingerprint)
    settings = {"steps": 250, "batch_size": 2, "learning_rate": 0.1, "progress": False} | changes
    return mtt.fit(model, data, checkpoints=folder, **settings)


@pytest.fixture
def steps_taken(monkeypatch):
    """Records each step's number, and raises the error that is planned for it."""
    taken, planned, step = [], {}, _trainer.Trainer.step

    def watched(self, state, index):
        if index in planned:
            raise planned.pop(index)
        taken.append(index)
        return step(self, state, index)

    monkeypatch.setattr(_trainer.Trainer, "step", watched)
    return taken, planned


def test_a_crash_and_ctrl_c_change_nothing(tmp_path, steps_taken):
    noisy = optax.chain(optax.add_noise(0.01, 0.5, 0), optax.adam(0.01))  # its state holds a key
    settings, (taken, planned) = {"optimizer": noisy, "learning_rate": None}, steps_taken
    expected = fit(**settings)
    planned |= {130: MemoryError(), 170: KeyboardInterrupt()}
    with pytest.raises(MemoryError):
        fit(tmp_path, **settings)
    taken.clear()
    with pytest.warns(RuntimeWarning, match="interrupted"):
        so_far = fit(tmp_path, **settings).model
    chex.assert_trees_all_equal(mtt.load(tmp_path), so_far)
    result = fit(tmp_path, **settings)
    assert taken == [0, 1, 2, *range(100, 170), 0, 1, 2, *range(169, 251)]
    chex.assert_trees_all_equal((result.model, result.history), (expected.model, expected.history))


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "checkpoint")


def test_a_saved_checkpoint_still_resumes(saved):
    result = fit(saved)
    assert len(result.history["loss"]) == 250
    assert result.model(mtt.Measure([[0]]), [3]).item() == pytest.approx(7, abs=1e-2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"steps": 300}, "number of steps"),
        ({"seed": 1}, "seed"),
        ({"factor": 3}, "data set"),
        ({"factor": 2 + 1e-6}, "data set"),
        ({"slope": 0.5001}, "model"),
        ({"slope": -0.5}, "model"),
        ({"loss": optax.l2_loss}, "task, loss or optimizer"),
    ],
)
def test_another_calls_checkpoint_is_refused_and_kept(changes, cause, tmp_path):
    fit(tmp_path, callback=lambda progress: True)
    before = (tmp_path / "model.json").read_bytes()
    with pytest.raises(ValueError, match=f"another call, with a different {cause}"):
        fit(tmp_path, **changes)
    assert (tmp_path / "model.json").read_bytes() == before


def test_a_checkpoint_resumes_where_the_initial_parameters_round_differently(tmp_path):
    fit(tmp_path, callback=lambda progress: True)
    result = fit(tmp_path, slope=np.nextafter(np.float32(0.5), np.float32(1)))
    chex.assert_trees_all_equal(result.model, fit().model)


def test_a_fingerprint_stands_for_the_bits_of_a_data_set(tmp_path):
    fit(tmp_path, fingerprint="first", callback=lambda progress: True)
    for other in ("second", None):
        with pytest.raises(ValueError, match="a different fingerprint"):
            fit(tmp_path, fingerprint=other)
    with pytest.raises(ValueError, match="a different task"):
        fit(tmp_path, fingerprint="first", factor=3)
    with pytest.raises(ValueError, match="fingerprint must be a text"):
        fit(tmp_path, fingerprint=1)
    assert len(fit(tmp_path, fingerprint="first", factor=2 + 1e-6).history["loss"]) == 250


def test_optimisers_that_warm_up_from_zero_are_told_apart(tmp_path):
    def adam(peak):
        return {"optimizer": optax.adam(optax.linear_schedule(0, peak, 10**4)), "steps": 5}

    fit(tmp_path, learning_rate=None, **adam(1e-4))
    with pytest.raises(ValueError, match="different task, loss or optimizer"):
        fit(tmp_path, learning_rate=None, **adam(2e-4))


def test_a_folder_in_use_or_of_another_kind_is_refused(saved, tmp_path):
    with locked(saved), pytest.raises(BlockingIOError, match="Another process"):
        fit(saved)
    with pytest.raises(ValueError, match="not a saved mtt model"):
        fit(tmp_path)
    mtt.save(mtt.load(saved), saved)
    with pytest.raises(ValueError, match="no checkpoint of training"):
        fit(saved)


def fit_samples(folder=None, steps=30, **changes):
    model = mtt.MLP(1, 1, (), rngs=nnx.Rngs(0))
    model.layers[0].kernel[...] = np.float32([[0.5]])
    data = mtt.Dataset(mtt.Measure(POINTS), mtt.Measure(POINTS + 8), holdout=[1])
    settings = {"batch_size": 2, "validation": data, "every": 5, "progress": False} | changes
    return mtt.fit(mtt.Pushforward(model), data, steps, checkpoints=folder, **settings)


@pytest.mark.parametrize(("revision", "first_loss"), [(2, 64), (3, 16)])
def test_a_checkpoint_on_samples_resumes_under_its_own_loss(revision, first_loss, tmp_path):
    # Each was stopped after 10 steps. Revision 2 took W₂², and the targets lie 8 away.
    folder = shutil.copytree(SAVED.with_name(f"revision-{revision}-samples"), tmp_path / "saved")
    with pytest.raises(ValueError, match="a different seed"):
        fit_samples(folder, seed=1)
    assert fit_samples(folder, callback=lambda progress: progress.step == 20).stopped
    losses = fit_samples(folder).history["loss"]
    assert len(losses) == 30
    assert losses[:10].mean() == pytest.approx(first_loss, rel=0.2)
    assert losses[10:].mean() == pytest.approx(first_loss, rel=0.2)
