"""A run remembers that it was trained on compensated values."""

import json
import shutil

import polars as pl
import pytest
from fcs_files import stained
from oracles import assert_close
from run_tables import SAVED_FLOW, SAVED_RUN

import mtt
from mtt.cli import main
from mtt.runs._folder import Folder

SAVED = SAVED_RUN.with_name("format-3")
FIT = ["--group", "file", "--points", "A", "B", "--label", "level", "--folds", "2"]
FIT += ["--steps", "5", "--width", "4", "--depth", "1", "--heads", "1"]


def test_a_saved_run_compensates_again_in_predict_and_evaluate(tmp_path):
    true = stained(tmp_path / "plate")
    rows = mtt.predict_table(SAVED, tmp_path / "plate", keep=True)
    assert_close(rows.select("A", "B").to_numpy(), true.reshape(-1, 2))
    expected = pl.read_csv(SAVED.parent / "predictions-3.csv")["level"].to_numpy()
    assert_close(rows["predicted level"].to_numpy()[::4], expected)
    errors = expected - (true[..., 1].mean(1) + 0.5)
    figures = mtt.evaluate_table(SAVED, tmp_path / "plate").figures["transformer"]
    assert figures["MAE"] == pytest.approx(abs(errors).mean(), rel=1e-5)

    stained(tmp_path / "exported", spills=False)
    for table in (tmp_path / "exported", rows.select("file", "A", "B")):
        with pytest.warns(UserWarning, match="takes these to be compensated already"):
            assert_close(mtt.predict_table(SAVED, table)["level"].to_numpy(), expected)


def test_a_run_is_not_continued_without_its_compensation(tmp_path):
    stained(plate := tmp_path / "plate")
    run = shutil.copytree(SAVED, tmp_path / "run")
    with (
        pytest.warns(UserWarning, match=r"s0\.fcs \(and 5 more\) has a spillover matrix"),
        pytest.raises(ValueError, match="with compensate=True, not False"),
    ):
        mtt.fit_table(plate, group="file", points=["A", "B"], label="level", out=run)


def test_the_command_trains_on_compensated_values_and_records_it(tmp_path):
    true = stained(tmp_path / "plate").reshape(-1, 2)
    run = tmp_path / "run"
    assert main(["fit", str(tmp_path / "plate"), *FIT, "--compensate", "--out", str(run)]) == 0
    saved = json.loads((run / "run.json").read_text())
    assert saved["question"]["compensate"] is True
    predictor = json.loads((run / "model.json").read_text())["predictor"]
    assert_close(predictor["ranges"]["high"], true.max(0))


@pytest.mark.parametrize("run", [SAVED_RUN, SAVED_FLOW])
def test_a_run_of_an_earlier_format_does_not_compensate(run):
    assert Folder(run).read().question.compensate is False
