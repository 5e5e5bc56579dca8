"""Each class that an older mtt stored, in a folder or a pickle, opens and predicts the same."""

import functools
import io
import json
import pickle
import subprocess
import sys
import warnings

import chex
import jax
import numpy as np
import polars as pl
import pytest
import stored_examples as stored
from flax import nnx
from sklearn.exceptions import InconsistentVersionWarning
from stored_examples import FIRST, RELEASE

import mtt
from mtt import saving


def assert_as_recorded(found, path):
    with np.load(path) as expected:
        assert found.keys() == expected.keys()
        for name, values in found.items():
            np.testing.assert_allclose(values, expected[name], rtol=1e-4, atol=2e-5, err_msg=name)


@functools.cache
def from_folders():
    skeleton = stored.Pen(stored.users_models(seed=5))
    return mtt.load(RELEASE / "registered"), mtt.load(RELEASE / "skeleton", skeleton)


@functools.cache
def from_pickle():
    return stored.upgraded(RELEASE / "models.pkl")


@functools.cache
def results():
    # The pipeline holds a Ridge, which warns if another version of scikit-learn pickled it.
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        return stored.upgraded(RELEASE / "results.pkl")


def models_in(zoo, pen, *_):
    return zoo.by_name() | pen.by_name()


def test_every_model_of_the_release_predicts_the_same():
    assert_as_recorded(stored.predictions(models_in(*from_folders())), RELEASE / "models.npz")


def test_an_upgraded_pickle_holds_the_very_models_that_the_folders_do():
    pickled, loaded = models_in(*from_pickle()), models_in(*from_folders())
    assert pickled["sinkhorn"].mixer.func is mtt.mixers.Sinkhorn
    pickled["sinkhorn"].mixer = loaded["sinkhorn"].mixer  # two partials are never equal
    for name, model in loaded.items():
        assert jax.tree.structure(pickled[name]) == jax.tree.structure(model), name
        chex.assert_trees_all_equal(pickled[name], model)


def test_an_upgraded_pickle_keeps_ties_edits_and_kernels():
    zoo, pen, edited = from_pickle()
    first, second = edited.blocks.layers
    layers = zoo.by_name()["layers"].layers
    assert edited is pen.edited
    assert layers[0] is layers[-1]
    assert first.mlp.layers[0].kernel is second.mlp.layers[0].kernel
    assert first.mlp.activation is stored.squash
    assert first.mixer.kernel == mtt.kernels.Tiled(2, 3)


def test_a_users_subclass_of_a_network_is_upgraded_as_that_network():
    model, cls, expected = stored.upgraded(RELEASE / "subclass.pkl")
    assert (type(model), cls, model.tag) == (stored.Tagged, stored.Tagged, "mine")
    np.testing.assert_allclose(jax.jit(stored.prediction)(model), expected, atol=2e-5)


def test_an_upgraded_model_is_saved_to_a_folder_without_a_skeleton(tmp_path):
    model = models_in(*from_pickle())["inducing"]
    mtt.save(model, tmp_path)
    chex.assert_trees_all_equal(mtt.load(tmp_path), model)


def test_the_networks_of_the_first_version_predict_the_same():
    pen = mtt.load(FIRST / "skeleton", stored.Pen(stored.first_models(seed=5)))
    # They take the places of the release's, so that both tests share one compiled program.
    found = stored.predictions(models_in(*from_folders()) | pen.by_name())
    assert_as_recorded({name: found[name] for name in pen.by_name()}, FIRST / "expected.npz")


def test_a_pickle_of_format_3_holds_the_model_of_its_folder():
    folder = stored.SAVED / "format-3"
    pickled = pickle.loads((folder / "model.pkl").read_bytes())
    chex.assert_trees_all_equal(pickled, mtt.load(folder))


def test_a_skeleton_is_checked_inside_an_old_block():
    manifest = json.loads((RELEASE / "edited.json").read_text())
    skeleton = nnx.clone(from_folders()[1].edited)
    assert saving.mismatch(manifest, skeleton) is None
    skeleton.blocks.layers[1].mlp.activation = jax.nn.relu
    assert saving.mismatch(manifest, skeleton).startswith("at activation, it has")


@pytest.mark.parametrize("opening", [from_folders, from_pickle])
def test_an_old_network_gets_units_that_count_as_set(opening):
    zoo, pen, *_ = opening()
    for network in (zoo.own, zoo.by_name()["geometric"], pen.edited):
        assert network.units.is_set[...] == 1


def test_old_paths_map_to_todays_in_the_order_of_saving():
    manifest, (zoo, _) = saving.read_manifest(RELEASE / "registered"), from_folders()
    paths = saving.current_paths(manifest, zoo)
    block = f"members/{zoo.names.index('geometric')}/blocks/maps/0"
    assert list(paths) == list(manifest["arrays"])
    assert paths[f"{block}/up/kernel"] == f"{block}/mlp/up/kernel"
    assert saving.mismatch(manifest, zoo) is None
    wider = nnx.clone(zoo)
    wider.own.output = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    assert saving.mismatch(manifest, wider) == "at own/output/bias, it has (3,) in place of (2,)"


def test_estimators_and_results_answer_the_same():
    assert_as_recorded(stored.answers(results()), RELEASE / "results.npz")


def test_a_new_process_finds_the_estimators_by_itself(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(results()["unfitted"]))
    program = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')))"
    printed = subprocess.check_output(
        [sys.executable, "-c", program, tmp_path / "a.pkl"], text=True
    )
    assert printed.strip() == "MeasureClassifier(steps=7)"


def test_a_file_of_joblibs_is_upgraded_too():
    regressor = stored.upgraded(RELEASE / "regressor.joblib")
    expected = results()["regressor"].predict(stored.BAGS)
    np.testing.assert_array_equal(regressor.predict(stored.BAGS), expected)


def test_the_other_objects_keep_their_values():
    found = results()
    assert found["unfitted"].get_params() == mtt.sklearn.MeasureClassifier(steps=7).get_params()
    assert found["comparison"].figures["mean target"] == {"MAE": 2.0}
    assert found["comparison"].verdict == "win"
    assert found["comparison"].notes == ["A note."]
    np.testing.assert_array_equal(found["measure"].weights, stored.MU.weights)
    assert found["normal"].deviation.tolist() == [2]
    assert found["task"].target == mtt.tasks.MeanShift(0.5)
    assert found["settings"][1:] == [mtt.FitDefaults("soap"), mtt.kernels.Dense()]
    assert found["example"].per_query
    assert found["example"].queries_are_atoms
    assert found["function"] is mtt.energy_distance


def test_old_objects_have_the_attributes_that_new_ones_have():
    found, data = results(), mtt.Dataset([stored.NU] * 2, [1.0, 2.0], holdout=0)
    pairs = [
        (found["task"], mtt.Task(found["task"].sample, found["task"].target)),
        (found["settings"][0], mtt.Supervised()),
        (found["settings"][1], mtt.FitDefaults()),
        (found["comparison"], mtt.Comparison({}, 0, [])),
        (found["example"], mtt.Example(stored.NU, stored.NU.points)),
        (found["data"][0], data),
    ]
    for old, new in pairs:
        assert vars(old).keys() == vars(new).keys(), type(new)


def test_an_old_data_set_gives_its_old_report():
    readout = mtt.Readout(mtt.Pointwise(jax.numpy.sin))
    report = mtt.evaluate(readout, results()["data"][0])
    assert report.metrics == pytest.approx(results()["reports"][1].metrics, rel=1e-5)


def test_old_reports_can_be_shown():
    for report in results()["reports"]:
        assert all(name in repr(report) for name in report.metrics)
    assert results()["reports"][2].plot().axes[1].get_xlabel() == "cross-entropy"
    assert "after 4 steps" in repr(results()["result"])


@pytest.mark.parametrize("opening", [from_pickle, results])
def test_no_new_pickle_holds_the_path_of_one_of_mtts_classes(opening):
    objects = opening()
    if isinstance(objects, dict):
        objects = objects | {"function": None}  # pickle knows any function by its path

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            assert module == "mtt.saving" or not module.startswith("mtt"), f"{module}.{name}"
            return super().find_class(module, name)

    Spy(io.BytesIO(pickle.dumps(objects))).load()


def test_a_plain_load_of_old_results_says_how_to_upgrade_them():
    with pytest.raises(ValueError, match=r"mtt upgrade OLD\.pkl --out NEW\.pkl"):
        pickle.loads((RELEASE / "results.pkl").read_bytes())


def test_a_plain_load_of_an_old_report_is_refused():
    with pytest.raises(ValueError, match=r"Report has changed since.*mtt upgrade"):
        pickle.loads(b"\x80\x02cmtt.evaluation._report\nReport\n)\x81}Vmetrics\n}sb.")


def test_a_saved_estimator_and_its_pickle_answer_the_same_by_every_method():
    folder = RELEASE.with_name("format-3-estimator")
    bags = [[[0.0], [1.0]], [[3.0], [4.0], [5.0]]]
    for classifier in (mtt.load(folder), pickle.loads((folder / "estimator.pkl").read_bytes())):
        assert classifier.predict(bags).tolist() == ["low", "high"]
        for method, expected in json.loads((folder / "expected.json").read_text()).items():
            found = classifier.decision_function(bags, method=method)
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, err_msg=method)


def test_a_saved_run_on_snapshots_answers_the_same():
    folder = RELEASE.with_name("format-4-dynamics")
    assert_as_recorded(stored.of_dynamics(mtt.load(folder)), folder / "expected.npz")
    table = pl.DataFrame({"t": 0, "x": [0, 1]})
    later = mtt.predict_table(folder, table, at=1, method="transport interpolation")
    np.testing.assert_allclose(later.select("x", "relative mass"), [[2, 3], [4, 3]], rtol=1e-5)
