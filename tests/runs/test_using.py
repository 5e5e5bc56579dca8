"""What `predict` and `evaluate` say of a table, and the way out of a damaged run."""

import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from helpers import without_room
from run_tables import FLAGS, FOLDS, SAVED_RUN, SMALL, histograms

import mtt
from mtt.cli import main

RNG = np.random.default_rng(0)
TABLE = pl.DataFrame(
    {"g": np.tile(np.arange(20), 4), "seconds": RNG.uniform(2, 8, 80), "dose": 3.0}
).with_columns(y=pl.col("seconds").mean().over("g"), id=pl.format("=r{}", pl.int_range(80)))
FIT = ["fit", "table.csv", "--group", "g", "--points", "seconds", "dose", "--label", "y", *FLAGS]
FIT += [*FOLDS, "--steps", "1", "--out", "run"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    columns = {"group": "g", "points": ["seconds", "dose"], "label": "y"}
    mtt.fit_table(TABLE, **columns, out=out, steps=1, holdout=0.1, **SMALL)
    return out


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.write_csv("table.csv")
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.parametrize(
    ("column", "rows", "value", "message"),
    [
        ("seconds", pl.col("g") > 11, pl.col("seconds") * 1000, r"8 of the 20 groups: \('12',\)"),
        ("seconds", pl.col("g") == 3, pl.col("seconds") / 1000, r"1 of the 20 groups: \('3',\)"),
        ("seconds", pl.col("id") == "=r5", 999999, r"1 of the 20 groups: \('5',\)"),
        ("dose", pl.col("g") == 7, 3.1, r"always 3, in 1 of the 20 groups: \('7',\)"),
    ],
)
def test_groups_outside_the_training_range_are_named(column, rows, value, message, run):
    changed = TABLE.with_columns(pl.when(rows).then(value).otherwise(column).alias(column))
    with pytest.warns(UserWarning, match=f"'{column}' lies far outside.*{message}"):
        mtt.predict_table(run, changed)


@pytest.mark.parametrize(
    "key", [pl.col("g").cast(float), pl.col("g").cast(str).str.zfill(3)], ids=["7.0", "007"]
)
def test_a_training_group_is_known_however_its_key_is_typed(key, run):
    notes = mtt.evaluate_table(run, TABLE.with_columns(key)).notes
    assert any("Training used the keys of 18 of these groups" in note for note in notes)


def test_kept_columns_match_the_rows_again(run):
    by_group = dict(mtt.predict_table(run, TABLE).iter_rows())
    assert main(["predict", "run", "table.csv", "--out", "a.csv", "--keep", "ID", "g"]) == 0
    assert pl.read_csv("a.csv")["id"].to_list() == [f"'=r{i}" for i in range(80)]
    for table in (TABLE, "table.csv"):
        found = mtt.predict_table(run, table, keep=True)
        assert found.columns == ["g", "seconds", "dose", "y", "id", "predicted y"]
        assert found["id"].equals(TABLE["id"])
        assert found["predicted y"].to_list() == [by_group[key] for key in found["g"]]
    with pytest.raises(ValueError, match="no column 'name'"):
        mtt.predict_table(run, TABLE, keep="name")


def test_kept_columns_beside_a_predicted_measure():
    table = histograms()[0].with_row_index().sample(fraction=1, shuffle=True, seed=0)
    found = mtt.predict_table(SAVED_RUN, table, keep="index")
    assert found["index"].equals(table["index"])
    assert found["age"].to_list() == table["age"].to_list()
    assert (
        found.drop("index")
        .sort("land", "age")
        .equals(mtt.predict_table(SAVED_RUN, table).sort("land", "age"))
    )


def test_a_far_value_in_training_gets_a_note(run, capsys):
    TABLE.with_columns(TABLE["seconds"].clone().scatter(range(8), 999999)).write_csv("table.csv")
    assert main([*FIT, "--overwrite"]) == 0
    assert "'seconds' holds 999999, so far from its other values" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "finished"),
    [
        ("run.json", 40, True),
        ("run.json", 0, False),
        ("model.json", 40, True),
        ("arrays-*/state/manifest.ocdbt", 10, True),
        ("checkpoint/model.json", 40, False),
        ("checkpoint/arrays-*/state/manifest.ocdbt", 10, False),
    ],
)
def test_a_damaged_run_is_named_and_overwrite_replaces_it(name, size, finished, run, capsys):
    (file,) = run.glob(name)
    file.write_bytes(file.read_bytes()[:size])
    (run / "mine.txt").write_text("mine")
    if not finished:
        (run / "results.json").unlink()
    assert main(FIT) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert str(file.relative_to(run.parent)) in message
    assert "--overwrite" in message
    assert file.stat().st_size == size
    assert main([*FIT, "--overwrite"]) == 0
    assert mtt.predict_table(run, TABLE).shape == (20, 2)
    assert (run / "mine.txt").read_text() == "mine"


def test_the_damaged_baselines_of_an_earlier_run_are_named(tmp_path):
    run = shutil.copytree(SAVED_RUN, tmp_path / "run")
    (run / "baselines.npz").write_bytes(b"PK")
    before, after = histograms()
    with pytest.raises(ValueError, match=r"baselines\.npz"):
        mtt.evaluate_table(run, before, target_table=after)


def test_overwrite_replaces_the_checkpoint_of_another_run(run, capsys):
    (run / "results.json").unlink()
    shutil.rmtree(run / "checkpoint")
    shutil.copytree(SAVED_RUN / "checkpoint", run / "checkpoint")
    assert main(FIT) == 1
    assert "does not continue this run" in capsys.readouterr().err
    assert main([*FIT, "--overwrite"]) == 0


@pytest.mark.parametrize("cause", ["File too large", "No space left on device"])
@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_predictions_without_room_end_in_one_line(cause, name, run, monkeypatch, capsys):
    (run.parent / name).write_text("mine")
    with without_room(cause, monkeypatch):
        assert main(["predict", "run", "table.csv", "--out", name, "--keep-all"]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert f"{name}: {cause}" in message
    assert (run.parent / name).read_text() == "mine"


def test_two_labels(run, capsys):
    with pytest.raises(ValueError, match="A label is one column, got 2"):
        mtt.fit_table(TABLE, group="g", points="seconds", label=["y", "dose"], out="new")
    assert main([*FIT[:9], "id", *FIT[9:]]) == 1
    assert "A label is one column, got 2: 'y', 'id'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_that_outgrows_the_memory_ends_in_one_line(run):
    capped = f'ulimit -v {2**26}; exec "$@"'  # 64 GiB, and one matrix alone takes 160
    arguments = [sys.executable, "-m", "mtt", *FIT, "--width", "200000", "--out", "new"]
    done = subprocess.run(["sh", "-c", capped, "sh", *arguments], capture_output=True, text=True)
    assert done.returncode == 1
    (message,) = done.stderr.splitlines()
    assert message.startswith("mtt: out of memory")


@pytest.mark.parametrize("manifest", [b"{}", b"\0" * 50, None])
def test_a_run_is_known_without_its_manifest(manifest, run):
    shutil.rmtree(run / "checkpoint")
    (run / "run.json").unlink()
    if manifest is not None:
        (run / "run.json").write_bytes(manifest)
    assert main([*FIT, "--overwrite"]) == 0


def test_names_alone_do_not_make_a_folder_a_run(run):
    shutil.rmtree(run)
    names = "checkpoint/weights.pt", "model.json", "metrics.jsonl", "run.json"
    (run / "checkpoint").mkdir(parents=True)
    for name in names:
        (run / name).touch()
    assert main([*FIT, "--overwrite"]) == 1
    assert all((run / name).exists() for name in names)
