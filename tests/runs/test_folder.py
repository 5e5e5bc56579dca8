"""The command line, and a run folder that survives any crash."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time

import chex
import numpy as np
import polars as pl
import pytest
from run_tables import FLAGS, FOLDS, SAVED_RUN, clouds, histograms

import mtt
from mtt._util._files import locked
from mtt.cli import main

COLUMNS = ["--group", "land", "--points", "age", "--weight", "people"]
FIT = ["fit", "before.csv", *COLUMNS, "--target-table", "after.csv", *FLAGS, "--steps", "200"]


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, after = histograms()
    before.write_csv("before.csv")
    after.write_csv("after.csv")
    after.filter(pl.col("land") != 7).write_csv("gap.csv")
    clouds().with_columns(
        typo=pl.col("x").cast(str).replace(str(clouds()["x"][4]), "n/a")
    ).write_csv("clouds.csv")
    shutil.copytree(SAVED_RUN, "done")


def files(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def same_run(a, b):
    chex.assert_trees_all_equal(mtt.load(a), mtt.load(b))
    for name in ("metrics.jsonl", "results.json"):
        assert (a / name).read_text() == (b / name).read_text()
    assert len(list(b.rglob("arrays-*"))) == 2  # the model's and the checkpoint's, with no litter


CLOUDS = ["fit", "clouds.csv", "--group", "site", "--points", "x", "--out", "new"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (CLOUDS, "exactly one of"),
        ([*CLOUDS, "--target", "mean", "--label", "side"], "exactly one of"),
        ([*CLOUDS, "--target", "height"], "no column 'height'. Its columns are 'site', 'x'"),
        ([*CLOUDS, "--target", "x"], "'x' is named twice"),
        ([*CLOUDS, "--target", "typo"], "row 6, column 'typo': 'n/a' is not a number"),
        ([*CLOUDS, "--label", "centred"], "A label is one value for each group"),
        ([*CLOUDS, "--label", "side", "--loss", "w1"], "The loss for this target is"),
        ([*CLOUDS, "--label", "side", "--loss", "squared"], "is not a finite number"),
        ([*CLOUDS, "--label", "side", "--head", "pushforward"], "A head is for a target table"),
        ([*CLOUDS, "--label", "side", "--holdout", "0.99"], "leaves none to train on"),
        ([*CLOUDS, "--label", "side", "--steps", "0"], "steps must be"),
        ([*FIT, "--target-table", "gap.csv", "--out", "new"], "1 of the 30 groups: ('7',)"),
        ([*FIT, "--out", "."], "is not a run of mtt fit"),
        ([*FIT, "--out", ".", "--overwrite"], "is not a run of mtt fit"),
        ([*FIT, "--out", "before.csv"], "is a file"),
        ([*FIT, "--out", "done", "--seed", "1"], "a finished run with seed=0, not 1"),
        ([*FIT, "--out", "done", "--target-table", "before.csv"], "with other data"),
        (["predict", "absent", "before.csv", "--out", "a.csv"], "does not exist"),
        (["predict", "done", "clouds.csv", "--out", "a.csv"], "no column 'land'"),
        (["predict", "done", "before.csv", "--out", "before.csv"], "would replace before.csv"),
        (["evaluate", "done", "before.csv"], "Give a target table"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(arguments, message, tmp_path, capsys):
    before = files(tmp_path)
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert files(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_a_finished_run_is_kept_and_serves_predict_and_evaluate(tmp_path, capsys):
    before = files(tmp_path / "done")
    assert main([*FIT, "--out", "done"]) == 0
    assert "Nothing changed" in capsys.readouterr().out
    with pytest.raises(ValueError, match="holds a run of mtt fit"):
        mtt.save(mtt.load("done"), "done")
    assert main(["predict", "done", "before.csv", "--out", "a.csv"]) == 0
    assert pl.read_csv("a.csv").shape == (150, 3)
    assert main(["evaluate", "done", "before.csv", "--target-table", "a.csv"]) == 0
    printed = capsys.readouterr().out.splitlines()
    assert float(next(x for x in printed if x.startswith("transformer")).split()[1]) < 1e-9
    assert files(tmp_path / "done") == before


def test_a_column_in_another_unit_gets_a_warning():
    with pytest.warns(UserWarning, match="'age' lies far outside.* 20 ± 24") as caught:
        mtt.predict_table("done", histograms()[0].with_columns(pl.col("age") * 12))
    assert caught.pop(UserWarning).filename == __file__


def test_a_run_in_use_unfinished_or_newer_is_refused(tmp_path, capsys):
    with locked(tmp_path / "done"):
        assert main([*FIT, "--out", "done", "--overwrite"]) == 1
    assert "Another process is writing" in capsys.readouterr().err
    (tmp_path / "done" / "results.json").unlink()
    with pytest.raises(ValueError, match="is not finished"):
        mtt.predict_table("done", "before.csv")
    path = tmp_path / "done" / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade mtt"):
        mtt.predict_table("done", "before.csv")


class Crash(BaseException):
    pass


@pytest.mark.slow
def test_a_crash_before_each_file_is_replaced_changes_nothing(tmp_path, monkeypatch):
    """Each attempt dies at the first replacement that none has died at before."""
    assert main([*FIT, *FOLDS, "--steps", "2", "--out", "whole"]) == 0
    replace, crashed = os.replace, []

    def fragile(draft, path):
        name = os.path.relpath(path)
        if name.startswith("done") and crashed.count(name) < 1 + name.startswith("done/check"):
            crashed.append(name)
            raise Crash
        replace(draft, path)

    monkeypatch.setattr(os, "replace", fragile)
    while True:
        with contextlib.suppress(Crash):
            assert main([*FIT, *FOLDS, "--steps", "2", "--out", "done", "--overwrite"]) == 0
            break
    assert len(set(crashed)) == 9  # five files, and the checkpoints of two stages in two folds
    same_run(tmp_path / "whole", tmp_path / "done")


@pytest.mark.slow
def test_kill_9_and_a_second_process(tmp_path):
    def start(out):
        command = [sys.executable, "-m", "mtt", *FIT, *FOLDS, "--steps", "1500"]
        command += ["--out", out]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    assert start("whole").wait() == 0
    metrics, steps = tmp_path / "broken" / "metrics.jsonl", 0
    for delay in np.random.default_rng(0).uniform(0, 0.3, 2):
        with start("broken") as process:
            while not metrics.exists() or metrics.stat().st_size <= steps:
                assert process.poll() is None
                time.sleep(0.02)
            with pytest.raises(BlockingIOError), locked(tmp_path / "broken"):
                pass
            time.sleep(delay)
            process.kill()
        steps = metrics.stat().st_size
        assert not (tmp_path / "broken" / "results.json").exists()
    assert start("broken").wait() == 0
    same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_the_manuals_commands(capsys):
    page = (SAVED_RUN.parents[3] / "docs" / "your-table.md").read_text(encoding="utf-8")
    example, fit, predict = (x.split() for x in re.findall(r"^mtt ([^#\n]*)", page, re.M))
    assert [main(example), main([*fit, "--steps", "20", *FLAGS, *FOLDS]), main(predict)] == [
        0,
        0,
        0,
    ]
    assert pl.read_csv(predict[-1]).columns == ["sample", "size", "glow", "kind"]
    assert main(example) == 1
    assert "exists" in capsys.readouterr().err
