"""A run knows its data on a processor that rounds differently, and still notices an edit."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from fcs_files import floats, stained
from run_tables import SAVED_FLOW, SMALL, clouds, treated

import mtt
from mtt.runs import _fit
from mtt.runs._earlier import may_be_its_data
from mtt.runs._folder import Folder
from mtt.runs._question import Question
from mtt.runs._reading import read_data
from mtt.tables import Columns
from mtt.training._trainer import Trainer

PLATE = {"group": "file", "points": ["A", "B"], "label": "level", "compensate": True}
CLOUDS = {"group": "site", "points": "x", "target": "centred", "arcsinh": 500}
CONTROL, AFTER = treated()


class Recognised(BaseException):
    """Stands for the training, which follows once the folder's run is found to be the same."""


def round_differently(monkeypatch, error=2**-51):
    """Change the functions whose last bits depend on the processor."""
    arcsinh, inv = np.arcsinh, np.linalg.inv
    monkeypatch.setattr(np, "arcsinh", lambda x: arcsinh(x) * (1 + error * np.sign(np.cos(x))))
    monkeypatch.setattr(np.linalg, "inv", lambda matrix: inv(matrix) * (1 + error))


def interrupt(*_, **__):
    raise Recognised


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns a function that starts or resumes one run, and stops before it trains."""
    monkeypatch.setattr(_fit, "carry_out", interrupt)

    def start(table, **columns):
        with pytest.raises(Recognised):
            mtt.fit_table(table, **columns, out=tmp_path / "run", **SMALL)

    return start


def test_a_table_is_known_by_its_numbers_before_arcsinh(start, monkeypatch):
    table = clouds()
    start(table, **CLOUDS)
    round_differently(monkeypatch)
    start(table, **CLOUDS)
    for name in ("x", "centred"):
        values = table[name].to_numpy().copy()
        values[3] = np.nextafter(values[3], np.inf)
        with pytest.raises(ValueError, match="with other data"):
            start(table.with_columns(**{name: values}), **CLOUDS)


def test_fcs_files_are_known_by_their_contents(start, tmp_path, monkeypatch):
    stained(tmp_path / "plate")
    start(tmp_path / "plate", **PLATE)
    round_differently(monkeypatch)
    moved = shutil.copytree(tmp_path / "plate", tmp_path / "moved")
    sheet = pl.read_csv(moved / "samples.csv")
    sheet.with_columns(unused=pl.lit("a remark")).write_csv(moved / "samples.csv")
    start(moved, **PLATE)


@pytest.mark.parametrize("edit", ["label", "events"])
def test_an_edited_plate_is_other_data(edit, start, tmp_path):
    true = stained(plate := tmp_path / "plate")
    start(plate, **PLATE)
    if edit == "label":
        sheet = pl.read_csv(plate / "samples.csv")
        sheet.with_columns(pl.col("level") + 1).write_csv(plate / "samples.csv")
    else:
        (plate / "s5.fcs").write_bytes(floats(true[5], keywords={"$SPILLOVER": "2,A,B,1,0,0,1"}))
    with pytest.raises(ValueError, match="with other data"):
        start(plate, **PLATE)


def test_a_table_of_targets_counts_beside_fcs_files(start, tmp_path, monkeypatch):
    true = stained(tmp_path / "before")
    stained(tmp_path / "after")
    columns = PLATE | {"label": None, "target_table": tmp_path / "after"}
    start(tmp_path / "before", **columns)
    round_differently(monkeypatch)
    start(tmp_path / "before", **columns)
    other = floats(true[0], keywords={"$SPILLOVER": "2,A,B,1,0,0,1"})
    (tmp_path / "after" / "s5.fcs").write_bytes(other)
    with pytest.raises(ValueError, match="with other data"):
        start(tmp_path / "before", **columns)


@pytest.mark.slow
def test_the_checkpoints_of_a_run_resume_on_another_processor(tmp_path, monkeypatch):
    def fit():
        return mtt.fit_table(clouds(), **CLOUDS, out=tmp_path, steps=40, **SMALL)

    with monkeypatch.context() as broken:
        broken.setattr(Folder, "write_predictor", interrupt)
        with pytest.raises(Recognised):
            fit()
    kept = (tmp_path / "checkpoint" / "model.json").read_bytes()
    round_differently(monkeypatch, 1e-8)  # which reaches float32, as it does in a large table
    fit()
    assert (tmp_path / "checkpoint" / "model.json").read_bytes() == kept


def resume_format_2(folder, control=CONTROL, after=AFTER, finished=False):
    """Its checksum was taken after `arcsinh`."""
    run = shutil.copytree(SAVED_FLOW, folder / "run")
    if not finished:
        (run / "results.json").unlink()
    request = json.loads((run / "run.json").read_text())["request"]
    columns = {"group": "kind", "points": ["a", "b"], "given": "drug", "arcsinh": 50}
    mtt.fit_table(control, **columns, target_table=after, out=run, progress=False, **request)


def test_an_unfinished_run_of_format_2_goes_on_with_its_own_data_alone(tmp_path, monkeypatch):
    round_differently(monkeypatch)
    monkeypatch.setattr(Trainer, "step", interrupt)  # the first member has finished
    with pytest.raises(Recognised):
        resume_format_2(tmp_path / "same")
    edited = AFTER.with_columns(a=pl.col("a") + (pl.int_range(pl.len()) == 3))
    with pytest.raises(ValueError, match="checkpoint does not continue this run"):
        resume_format_2(tmp_path / "edited", after=edited)
    with pytest.raises(ValueError, match="a finished run with other data"):
        resume_format_2(tmp_path / "finished", after=edited, finished=True)
    with pytest.raises(ValueError, match="an unfinished run with other data"):
        resume_format_2(tmp_path / "more", *treated(8))


@pytest.mark.parametrize(
    ("donors", "arcsinh", "goes_on"), [("AABB", 5, True), ("ABAB", 5, False), ("AABB", None, False)]
)
def test_another_checksum_needs_computed_numbers_and_whole_families(donors, arcsinh, goes_on):
    table = pl.DataFrame({"g": list("pqrs"), "x": range(4), "y": range(4), "donor": list(donors)})
    question = Question(Columns(("g",), ("x",), None), "label", ("y",), None, related="donor")
    data = read_data(question._replace(arcsinh=arcsinh), table, None, False, [])
    parts = [[("p",), ("q",)], [("r",), ("s",)]]
    assert may_be_its_data(data, "of another processor", parts, True) == goes_on
