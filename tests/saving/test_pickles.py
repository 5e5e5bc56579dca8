"""A pickle holds a versioned description, and loses nothing that a plain one would keep."""

import copy
import copyreg
import functools
import io
import pickle

import chex
import cloudpickle
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
import stored_examples as stored
from flax import nnx
from format_1_models import Bundle, Dosed

import mtt
from mtt.cli import main

OLD = stored.SAVED / "format-1-settings" / "model.pkl"


def again(value):
    return pickle.loads(pickle.dumps(value))


def by_joblib(value):
    file = io.BytesIO()
    joblib.dump(value, file)
    file.seek(0)
    return joblib.load(file)


def network(**options):
    return mtt.Transformer(2, 2, width=4, depth=2, heads=1, hidden=3, rngs=nnx.Rngs(0), **options)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    chex.assert_trees_all_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    "trip", [again, by_joblib, copy.deepcopy, lambda x: pickle.loads(cloudpickle.dumps(x))]
)
def test_a_users_code_edits_ties_and_kernels_come_back(trip):
    pen = stored.perturbed(stored.Pen(stored.users_models()))
    found = trip(pen)
    assert_same(found, pen)
    first, second = found.edited.blocks.layers
    assert first.mlp.layers[0].kernel is second.mlp.layers[0].kernel
    assert found.wrapped.layers[0].offset.dtype == np.float64


def test_what_two_models_share_stays_shared():
    body = network()
    body.blocks.layers[1].mlp = body.blocks.layers[0].mlp
    alone, head, output = again([body, mtt.Readout(body), body.output])
    assert head.body is alone
    assert alone.blocks.layers[1].mlp is alone.blocks.layers[0].mlp
    assert output.kernel is alone.output.kernel


class Frozen(nnx.Variable):
    pass


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: setattr(m, "note", {"trained on": "Monday"}),
        lambda m: setattr(m, "extra", nnx.data({"table": jnp.ones(2)})),
        lambda m: setattr(m, "heads", 0),  # which the constructor refuses
        lambda m: setattr(m, "blocks", mtt.Pointwise(stored.squash) @ m.blocks),
        lambda m: setattr(m, "output", nnx.Linear(4, 7, use_bias=False, rngs=nnx.Rngs(1))),
        lambda m: setattr(m, "norm", None),
        lambda m: setattr(m.embedding, "bias", Frozen(m.embedding.bias[...])),
        lambda m: setattr(m.embedding, "dtype", jnp.bfloat16),
    ],
)
def test_an_edited_model_comes_back_as_it_was(edit):
    model = network()
    edit(model)
    assert_same(again(model), model)


def test_a_deleted_part_stays_deleted():
    model = network()
    del model.norm
    assert not hasattr(again(model), "norm")


@pytest.mark.parametrize("c", [[0.5, 2], {"dose": np.float32([2])}, stored.NU])
def test_a_condition_comes_back(c):
    model = network(covariates=2) if isinstance(c, list) else network(mixer=Dosed)
    given = model.given(c)
    assert_same(again(given), given)


def test_a_function_that_pickle_cannot_name_comes_back_if_mtt_or_cloudpickle_can():
    assert again(mtt.Pointwise(jax.nn.relu)).fn is jax.nn.relu
    cube = pickle.loads(cloudpickle.dumps(mtt.Pointwise(lambda x: x**3)))
    assert cube.fn(2) == 8


def test_a_mixer_is_known_by_its_name():
    pickled = pickle.dumps(network(mixer=functools.partial(mtt.mixers.Sinkhorn, iterations=2)))
    assert b"mtt.mixers" not in pickled
    assert pickle.loads(pickled).blocks.layers[0].mixer.iterations == 2


def test_float64_is_kept_also_by_an_upgrade(tmp_path):
    with jax.enable_x64():
        model = mtt.Attention.from_weights(*np.full((4, 1, 1, 1), 0.1))
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(model))
    mtt.upgrade_pickle(tmp_path / "a.pkl", tmp_path / "b.pkl")
    with jax.enable_x64():
        assert pickle.loads((tmp_path / "b.pkl").read_bytes()).Q[...].item() == 0.1


def test_a_shallow_copy_shares_its_parts():
    model = network()
    shallow = copy.copy(model)
    shallow.note = "new"
    assert shallow.blocks is model.blocks
    assert not hasattr(model, "note")


class Described:
    """Pickles as the call that it is given."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def newer_model():
    return Described(mtt.saving.unpickle_model, {"format_version": 99})


@pytest.mark.parametrize(
    "newer",
    [
        newer_model(),
        Described(mtt.saving.unpickle_record, "Measure", 99, {}),
        Described(mtt.saving.unpickle_record, "Novelty", 1, {}),
    ],
)
def test_a_newer_pickle_is_refused(newer):
    with pytest.raises(ValueError, match=r"newer than this mtt.*Upgrade mtt"):
        again(newer)


def test_a_description_without_one_of_its_arrays_is_refused():
    function, (description,) = copyreg.dispatch_table[mtt.Transformer](network())
    del description["parts"]["output/bias"]
    with pytest.raises(ValueError, match="Transformer lacks its output/bias"):
        function(description)


def test_the_command_converts_each_object_of_a_file_and_leaves_that_as_it_is(tmp_path, capsys):
    old, new = tmp_path / "old.pkl", tmp_path / "new.pkl"
    contents = OLD.read_bytes() + pickle.dumps("and a note")
    old.write_bytes(contents)
    assert main(["upgrade", str(old), "--out", str(new)]) == 0
    assert capsys.readouterr().out == f"Wrote {new}.\n"
    assert old.read_bytes() == contents
    with new.open("rb") as file:
        assert isinstance(pickle.load(file), Bundle)
        assert pickle.load(file) == "and a note"


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (lambda: b"", "it is empty"),
        (lambda: OLD.read_bytes()[:5000], "it is truncated"),
        (lambda: b"x,y\n1,2\n", "not a pickle"),
        (lambda: b"group,x\n1,2\n", "not a pickle"),
        (lambda: b"cell,x\na,2\n", "not a pickle"),
        (lambda: b"\x80\x02clab_code\nMine\n.", "it needs lab_code.Mine, which cannot be imported"),
        (
            lambda: b"\x80\x02cmtt.maps._new\nNovelty\n.",
            "mtt.maps._new.Novelty, which this version",
        ),
        (lambda: pickle.dumps(newer_model()), "format version 99"),
    ],
)
def test_a_file_that_cannot_be_read_is_left_as_it_is(contents, cause, tmp_path, capsys):
    old = tmp_path / "old.pkl"
    old.write_bytes(contents())
    assert main(["upgrade", str(old), "--out", str(tmp_path / "new.pkl")]) == 1
    message = capsys.readouterr().err
    assert f"{old} cannot be upgraded" in message
    assert cause in message
    assert list(tmp_path.iterdir()) == [old]
    assert old.read_bytes() == contents()


@pytest.mark.parametrize("out", ["old.pkl", "other.pkl"])
def test_an_upgrade_replaces_no_file(out, tmp_path, capsys):
    files = {tmp_path / "old.pkl": pickle.dumps(1, protocol=2), tmp_path / "other.pkl": b"mine"}
    for path, contents in files.items():
        path.write_bytes(contents)
    assert main(["upgrade", str(tmp_path / "old.pkl"), "--out", str(tmp_path / out)]) == 1
    assert f"{out} exists already" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_the_help_warns_that_a_pickle_runs_code(capsys):
    with pytest.raises(SystemExit):
        main(["upgrade", "--help"])
    assert "can run any code as it is read, so use this on your own files alone" in " ".join(
        capsys.readouterr().out.split()
    )
