"""One table for untreated and treated rows, and treatments that training never saw."""

import json

import numpy as np
import polars as pl
import pytest
from run_tables import SMALL, treated

import mtt
from mtt.cli import main
from mtt.runs._question import question_of
from mtt.runs._reading import read_data
from mtt.tables import Columns

CONTROL, AFTER = treated(3, 20)
BOTH = pl.concat([CONTROL.with_columns(drug=pl.lit("none")), AFTER], how="diagonal")
TIMED = BOTH.with_columns(time=6 + 18 * (pl.int_range(pl.len()) % 2))
ROLES = {"group": "kind", "points": ["a", "b"]}


def read(table, given, control=None, related=None, targets=None, descriptors=None):
    columns = Columns.of("kind", ["a", "b"], None)
    is_described = descriptors is not None
    question = question_of(
        columns, None, None, targets, given, related, None, False, control, is_described
    )
    return read_data(question, table, targets, None, [], descriptors=descriptors)


def test_one_table_gives_the_examples_that_two_give():
    one, two = read(BOTH, "drug", "none"), read(CONTROL, "drug", targets=AFTER)
    assert one.question.given == two.question.given
    assert one.y.names == two.y.names
    assert one.checksum == two.checksum


@pytest.mark.parametrize(
    ("values", "control", "classes"),
    [
        ([0.0, 1.5, 3.0], "0", None),
        (["0,0", "1,5", "3"], 0, None),
        (["ctrl", "1", "10"], "ctrl", None),
        ([False, True, True], "False", ("true",)),
        ([" DMSO", "x", "x"], "DMSO", ("x",)),
    ],
)
def test_a_control_is_found_in_any_spelling(values, control, classes):
    spelled = dict(zip(["none", "<i>shift", "=widen"], values, strict=True))
    data = read(BOTH.with_columns(pl.col("drug").replace_strict(spelled)), "drug", control)
    assert data.question.given[0].classes == classes
    np.testing.assert_array_equal(data.groups.points, CONTROL["a", "b"].to_numpy())


def test_a_dose_belongs_to_the_treatment_and_a_sex_to_the_group():
    dose = pl.when(pl.col("drug") != "none").then(pl.col("drug").str.len_chars())
    table = BOTH.with_columns(dose=dose, sex=pl.col("kind") == "t1")
    data = read(table, ["sex", "drug", "dose"], "none")
    assert data.question.control == ("none", "drug", ("drug", "dose"))
    assert data.given[2:4].tolist() == [[0, 1, 1, 0, 8], [0, 1, 0, 1, 6]]


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        (BOTH, "--given drug --control None", "no row with the control 'None': 'drug' holds '<i>"),
        (BOTH[20:], "--given drug --control none", "no control rows.* for 't0'"),
        (BOTH[:60], "--given drug --control none", "no treated rows"),
        (TIMED, "--given drug time --control none", "several values of 'time'.*Add 'time' to the"),
        (
            pl.concat([BOTH, BOTH[:1].with_columns(drug=pl.lit("NONE"))]),
            "--given drug --control none",
            "'NONE' in 'drug', which looks like",
        ),
        (BOTH, "--control none", "Name that column with --given"),
        (BOTH, "--given drug --control none --label a", "exactly one of"),
        (BOTH, "--given drug --control none --group kind drug", "cannot be part of the group"),
    ],
)
def test_a_bad_control_gets_one_message(table, flags, message, tmp_path, capsys):
    table.write_csv(path := tmp_path / "cells.csv")
    roles = ["--group", "kind", "--points", "a", "b", *flags.split()]
    assert main(["fit", str(path), *roles, "--out", str(tmp_path / "run")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert pl.Series([line]).str.contains(message).item()
    assert not (tmp_path / "run").exists()


def test_a_few_stray_cells_are_no_example():
    control, after = treated(3, 40)
    is_stray = (pl.col("kind") == "t1") & (pl.col("drug") == "=widen")
    parts = (
        control.with_columns(drug=pl.lit("none"))[38:],
        after.filter(~is_stray),
        after.filter(is_stray)[:2],
    )
    data = read(pl.concat(parts, how="diagonal"), "drug", "none")
    assert data.y.names == [("t1", "<i>shift"), ("t2", "<i>shift"), ("t2", "=widen")]


def screen():
    """Each of 14 drugs shifts the cells by a linear function of its two descriptors."""
    rng = np.random.default_rng(0)
    numbers = np.vstack([np.zeros(2), rng.uniform(-1, 1, (12, 2)), [[0.3, -0.4], [-0.4, 0.2]]])
    names = ["none", *(f"d{i}" for i in range(14))]
    shifts = dict(zip(names, numbers @ [[4, 1], [-2, 3]], strict=True))
    parts = [
        pl.DataFrame(rng.normal(kind, 0.5, (40, 2)) + shifts[name], ["a", "b"]).with_columns(
            kind=kind, drug=pl.lit(name)
        )
        for kind in range(2)
        for name in names
    ]
    return (
        pl.concat(parts),
        pl.DataFrame({"drug": names, "u": numbers[:, 0], "v": numbers[:, 1]}),
        shifts,
    )


@pytest.mark.slow
def test_descriptors_predict_for_a_treatment_that_training_never_saw(tmp_path, capsys):
    table, descriptors, shifts = screen()
    is_new = pl.col("drug").is_in(["d12", "d13"])
    table.filter(~is_new).write_csv(cells := tmp_path / "cells.csv")
    descriptors.write_csv(drugs := tmp_path / "drugs.csv")
    run = tmp_path / "run"
    flags = "--group kind --points ? --given drug --control none --holdout 0.25 --steps 3 --folds 2"
    flags += " --width 8 --depth 1 --heads 2 --quiet"
    assert (
        main(["fit", str(cells), *flags.split(), "--descriptors", str(drugs), "--out", str(run)])
        == 0
    )
    assert capsys.readouterr() == ("", "")

    saved = json.loads((run / "run.json").read_text())
    parts = [{drug for _, drug in part} for part in [saved["split"]["test"], *saved["folds"]]]
    assert (len(parts[0]), sum(map(len, parts)), len(set.union(*parts))) == (3, 12, 12)
    assert json.loads((run / "results.json").read_text())["groups"] == 6
    assert "For treatments that it never saw" in (run / "report.html").read_text(encoding="utf-8")

    with pytest.raises(ValueError, match=r"never saw the class 'd12'.*--descriptors"):
        mtt.predict_table(run, table, given={"drug": "d12"})
    with pytest.raises(ValueError, match=r"describes 'd0', .* by other numbers than training saw"):
        mtt.predict_table(run, table, descriptors=descriptors.with_columns(u=-pl.col("u")))
    found = mtt.predict_table(run, table, given={"drug": ["d12", "d13"]}, descriptors=drugs)
    before = table.filter(drug="none")["a", "b"].to_numpy().mean(0)
    for drug in ("d12", "d13"):
        effect = found.filter(drug=drug)["a", "b"].to_numpy().mean(0) - before
        assert np.linalg.norm(effect - shifts[drug]) < 0.25 * np.linalg.norm(shifts[drug])
    scores = mtt.evaluate_table(
        run, table.filter(is_new | (pl.col("drug") == "none")), descriptors=drugs
    )
    assert scores.figures["blend"]["energy"] < scores.figures["no change"]["energy"] / 10
    assert not any("Training used" in note for note in scores.notes)


@pytest.mark.parametrize("tables", ["one", "two"])
def test_related_holds_out_a_dose_from_all_groups(tables):
    dose = pl.col("drug").replace_strict({"none": 0, "<i>shift": 1, "=widen": 10})
    data = read(BOTH.with_columns(dose=dose), "dose", 0, "dose")
    if tables == "two":
        data = read(CONTROL, "dose", related="dose", targets=AFTER.with_columns(dose=dose))
    assert data.holds_out_treatments
    assert data.families.tolist() == [0, 1] * 3


@pytest.mark.parametrize(
    ("descriptors", "message"),
    [
        ({"drug": ["<i>shift"], "u": [1]}, "no row for '=widen'"),
        ({"drug": ["<i>shift", "=widen", "=widen"], "u": [1, 2, 3]}, "'=widen' has several rows"),
        (
            {"drug": ["<i>shift", "=widen"], "smiles": ["CO", "CC"]},
            "'smiles'.*whole column is text",
        ),
        ({"drug": ["<i>shift", "=widen"]}, "no column of numbers"),
        ({"name": ["<i>shift", "=widen"], "u": [1, 2]}, "no column 'drug'"),
    ],
)
def test_bad_descriptors_are_named(descriptors, message):
    with pytest.raises(ValueError, match=message):
        read(BOTH, "drug", "none", descriptors=pl.DataFrame(descriptors))


def test_a_run_with_another_control_is_not_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr("mtt.runs._fit.carry_out", lambda *_, **__: None)
    for _ in range(2):
        mtt.fit_table(BOTH, **ROLES, given="drug", control="none", out=tmp_path, **SMALL)
    with pytest.raises(ValueError, match="run with another control"):
        mtt.fit_table(BOTH, **ROLES, given="drug", control="=widen", out=tmp_path, **SMALL)
