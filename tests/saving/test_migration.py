"""What release 0.1.0 stored keeps its function, where a model built today has another."""

import json
import pickle
import shutil

import chex
import format_1_models as old
import numpy as np
import pytest
from flax import nnx
from oracles import assert_close
from stored_examples import SAVED, upgraded

import mtt

EXPECTED = json.loads((old.FOLDER / "expected.json").read_text())
OPENINGS = {
    "load": lambda: mtt.load(old.FOLDER / "model"),
    "skeleton": lambda: mtt.load(old.FOLDER / "model", old.bundle()),
    "old skeleton": lambda: mtt.load(old.FOLDER / "model", mtt.load(old.FOLDER / "model")),
    "pickle": lambda: upgraded(old.FOLDER / "model.pkl"),
}


def assert_keeps_its_function(model):
    assert (model.flow.steps, model.flow.method) == (16, "rk4")
    for name, values in old.outputs(model).items():
        np.testing.assert_allclose(values, EXPECTED[name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize("opening", OPENINGS)
def test_a_model_of_format_1_keeps_its_function(opening):
    assert_keeps_its_function(OPENINGS[opening]())


def test_each_of_those_functions_needs_its_setting():
    today = old.bundle()
    stored = mtt.load(old.FOLDER / "model")
    for part, saved in zip([*today.parts, today.own], [*stored.parts, stored.own], strict=True):
        nnx.update(part, nnx.state(saved))
    nnx.update(today.chain.layers[0], nnx.state(stored.chain))
    for name, values in old.outputs(today).items():
        assert np.abs(values - np.array(EXPECTED[name])).max() > 1e-3, name


def test_loading_leaves_the_skeleton_as_it_is():
    skeleton = old.bundle()
    mtt.load(old.FOLDER / "model", skeleton)
    chex.assert_trees_all_equal_structs(skeleton, old.bundle())


@pytest.mark.parametrize("opening", ["load", "pickle"])
def test_the_settings_survive_another_save(opening, tmp_path):
    model = OPENINGS[opening]()
    for i, part in enumerate(model.parts):
        mtt.save(part, tmp_path / str(i))
        chex.assert_trees_all_equal(mtt.load(tmp_path / str(i)), part)
    with pytest.warns(UserWarning, match="pass it as skeleton"):  # its constructor lacks them
        mtt.save(model, tmp_path / "whole")
    assert_keeps_its_function(mtt.load(tmp_path / "whole", old.bundle()))


def test_a_model_of_today_gets_none_of_them(tmp_path):
    model = old.bundle()
    mtt.save(model, tmp_path)
    copies = mtt.load(tmp_path), mtt.load(tmp_path, model), pickle.loads(pickle.dumps(model))
    for copy in copies:
        chex.assert_trees_all_equal(old.outputs(copy), old.outputs(model))


def test_a_checkpoint_of_format_1_resumes_as_often_as_it_is_broken(tmp_path):
    folder = shutil.copytree(old.FOLDER / "checkpoint", tmp_path / "checkpoint")
    assert len(old.fit(8, checkpoints=folder).history["loss"]) == 8
    result = old.fit(None, checkpoints=folder)
    np.testing.assert_allclose(result.history["loss"], EXPECTED["loss"], rtol=1e-4)
    assert_close(result.model.push(old.MU).points, EXPECTED["end"], 1e-4)
    assert mtt.load(folder).standardize_features


def test_a_model_of_format_3_keeps_moving_its_features(tmp_path):
    """Before format 4, the residual network and the flow moved the features too."""
    folder = SAVED / "format-3-features"
    expected = json.loads((folder / "expected.json").read_text())
    loaded = mtt.load(folder)
    mtt.save(loaded, tmp_path)
    copies = mtt.load(tmp_path), pickle.loads((folder / "model.pkl").read_bytes())
    for model in (loaded, *copies):
        assert_close(model.push(mtt.Measure(expected["points"])).points, expected["pushed"])


def test_todays_skeleton_opens_a_model_whose_features_moved(tmp_path):
    options = {"space": 2, "width": 2, "depth": 1, "heads": 1, "rngs": nnx.Rngs(0)}
    field = mtt.GeometricTransformer(3, 3, **options)
    skeleton = mtt.Chain(
        mtt.GeometricTransformer(3, 3, residual=True, **options),
        mtt.Flow(field, steps=1, method="euler"),
    )
    expected = json.loads((SAVED / "format-3-features" / "expected.json").read_text())
    mtt.save(mtt.load(SAVED / "format-3-features", skeleton), tmp_path)
    model = mtt.load(tmp_path, skeleton)
    assert_close(model.push(mtt.Measure(expected["points"])).points, expected["pushed"])
    assert not field.move_features
