"""Runs with conditions: a treatment in the target table, and a dose beside a label or a target."""

import json
import re
import shutil

import anndata
import chex
import jax
import numpy as np
import polars as pl
import pytest
from cell_data import texts_in_pictures
from helpers import compilations
from oracles import assert_close
from run_tables import FLAGS, SAVED_FLOW, SMALL, clouds, treated

import mtt
from mtt.cli import main
from mtt.runs._folder import Folder

CONTROL, AFTER = treated()
CELLS = {"group": "kind", "points": ["a", "b"]}
FIT = ["fit", "control.csv", "--group", "kind", "--points", "a", "b", *FLAGS, "--out", "new"]
PREDICT = ["predict", str(SAVED_FLOW), "control.csv", "--out", "out.csv"]


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CONTROL.write_csv("control.csv")
    CONTROL.with_columns(drug=pl.lit("water")).write_csv("water.csv")
    CONTROL.with_columns(dose=pl.int_range(pl.len()) // 50).write_csv("varying.csv")
    AFTER.write_csv("after.csv")
    treated(8)[1].write_csv("spare.csv")


@pytest.mark.slow
def test_the_default_is_a_flow_that_keeps_the_spread_and_folds_give_the_figures(tmp_path):
    settings = SMALL | {"width": 16, "steps": 150}
    with compilations() as names:
        scores = mtt.fit_table(
            CONTROL, **CELLS, target_table=AFTER, given="drug", out="run", **settings
        )
    assert sum("_step" in name for name in names) == 1
    assert scores.groups == 14
    ours = scores.figures["transformer"]
    assert scores.figures["blend"]["energy"] < 0.1 * scores.figures["no change"]["energy"]
    assert ours["energy"] < 0.1 * scores.figures["no change"]["energy"]
    assert ours["spread"] == pytest.approx(1, abs=0.1)
    assert Folder("run").results() == scores

    found = mtt.predict_table("run", CONTROL)
    assert found.columns == ["kind", "drug", "a", "b", "weight"]
    moments = pl.mean("a"), pl.std("b").alias("deviation")
    ours, true = (x.group_by("drug").agg(moments).sort("drug").drop("drug") for x in (found, AFTER))
    np.testing.assert_allclose(ours.to_numpy(), true.to_numpy(), rtol=0.1)

    mu = mtt.read_table(CONTROL, **CELLS)["t0",]
    nu = jax.jit(lambda model: model.given([0, 1])(mu))(mtt.load("run"))
    assert_close(nu.points, found.filter(kind="t0", drug="=widen")["a", "b"].to_numpy())

    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert re.search(r"<h3>t\d, &lt;i&gt;shift</h3>", page)
    assert {"a", "b", "true", "predicted"} <= texts_in_pictures(page)


def test_a_saved_flow_with_a_condition_opens_and_predicts_the_same():
    """It has two members and an arcsinh, all of which the model from `load` holds."""
    found = mtt.predict_table(SAVED_FLOW, CONTROL.filter(kind="t0"))
    expected = pl.read_csv(SAVED_FLOW.parent / "predictions-2.csv")
    np.testing.assert_allclose(found["a", "b"].to_numpy(), expected["a", "b"].to_numpy(), 1e-4)
    mu = mtt.read_table(CONTROL, **CELLS)["t0",]
    nu = jax.jit(lambda model: model.given([0, 1])(mu))(mtt.load(SAVED_FLOW))
    np.testing.assert_allclose(nu.points, found.filter(drug="=widen")["a", "b"].to_numpy(), 1e-4)
    with pytest.raises(ValueError, match=r"model.given\(c\), with c of shape \(2,\)"):
        mtt.load(SAVED_FLOW)(mu)
    assert Folder(SAVED_FLOW).results().verdict == "loss"


def test_a_flag_or_a_column_picks_the_classes():
    everything = mtt.predict_table(SAVED_FLOW, CONTROL)
    assert main([*PREDICT[:-1], "out.h5ad", "--given", "Drug==widen"]) == 0
    written = anndata.read_h5ad("out.h5ad")
    assert (list(written.var_names), set(written.obs["drug"])) == (["a", "b"], {"=widen"})
    assert_close(written.X, everything.filter(drug="=widen")["a", "b"].to_numpy())

    drug = pl.when(kind="t3").then(pl.lit("=widen")).otherwise(pl.lit("<i>shift"))
    own = mtt.predict_table(SAVED_FLOW, CONTROL.with_columns(drug=drug))
    assert own.sort("kind", "a").equals(everything.filter(drug=drug).sort("kind", "a"))
    overruled = mtt.predict_table(SAVED_FLOW, "water.csv", given={"drug": None}, keep=True)
    assert overruled.drop("drug_").equals(everything)


def test_evaluate_passes_over_targets_without_an_input():
    other = AFTER.filter(kind="t0").with_columns(kind=pl.lit("far"), drug=pl.lit("new"))
    some = CONTROL.filter(pl.col("kind") < "t2")
    scores = mtt.evaluate_table(SAVED_FLOW, some, target_table=pl.concat([other, AFTER]))
    assert scores.groups == 4
    assert "11 groups of the targets have no input" in repr(scores)
    with pytest.raises(
        ValueError, match="row 1, column 'drug': training never saw the class 'new'"
    ):
        mtt.evaluate_table(
            SAVED_FLOW, some.head(5).with_columns(kind=pl.lit("far")), target_table=other
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*PREDICT, "--given", "drug=water"], "never saw the class 'water', only '<i>shift'"),
        ([*PREDICT[:2], "water.csv", *PREDICT[3:]], "row 2, column 'drug': training never saw"),
        ([*PREDICT, "--given", "dose=1"], "no column 'dose'. Its columns are 'drug'"),
        ([*FIT, "--target-table", "spare.csv", "--given", "drug"], "2 targets without an input"),
        ([*FIT, "--target-table", "after.csv", "--given", "dose"], "Neither control.csv nor after"),
        (
            ["fit", "after.csv", *FIT[2:], "--target-table", "after.csv", "--given", "drug"],
            "The first table holds only the inputs",
        ),
        ([*FIT, "--target-table", "after.csv", "--given", "a"], "'a' is named twice"),
        ([*FIT, "--target-table", "after.csv", "--folds", "7"], "cannot make 7 folds"),
        ([*PREDICT, "--method", "forest"], "method is one of 'transformer'"),
        ([*FIT, "--target-table", "after.csv", "--arcsinh", "0"], "arcsinh must be a positive"),
        ([*FIT, "--target-table", "after.csv", "--noise", "-1"], "noise must be a number from 0"),
        ([*FIT, "--target-table", "after.csv", "--head", "flow", "--loss", "energy"], "no loss"),
        (
            ["fit", "varying.csv", *FIT[2:], "--target-table", "after.csv", "--given", "dose"],
            "row 52, column 'dose': the group ('t0',) has the condition '1' here, and '0' in row 2",
        ),
        (
            ["fit", "varying.csv", *FIT[2:], "--target-table", "after.csv", "--related", "dose"],
            "related groups has one value for each group",
        ),
    ],
)
def test_a_mistake_gets_one_message(arguments, message, tmp_path, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "new").exists()
    assert not (tmp_path / "out.csv").exists()


DOSED = clouds().with_columns(dose=1000 + pl.col("site").cast(int) % 5)
DOSED = DOSED.with_columns(y=pl.col("mean") / 100 + pl.col("dose"))


@pytest.mark.parametrize("kind", ["label", pytest.param("target", marks=pytest.mark.slow)])
def test_a_number_beside_a_label_or_a_target(kind):
    columns = {"group": "site", "points": "x", "weight": "w", kind: "y", "given": "dose"}
    scores = mtt.fit_table(DOSED, **columns, out="run", steps=20, holdout=0.2, **SMALL)
    assert scores.figures["blend"]["RMSE"] < 0.01 * scores.figures["mean target"]["RMSE"]
    assert scores.figures["ridge regression"]["RMSE"] < 0.01  # which is given the dose too

    table = DOSED.drop("dose", "y")
    found = mtt.predict_table("run", table, given={"dose": [1001, 1003]})
    low, high = (found.filter(dose=dose)["y"] for dose in (1001, 1003))
    assert (high - low).mean() == pytest.approx(2, abs=0.2)
    if kind == "label":
        mu = mtt.read_table(table, group="site", points="x", weight="w")[found["site"][0],]
        assert mtt.load("run").given([1001])(mu).item() == pytest.approx(low[0], abs=0.01)
    with pytest.warns(UserWarning, match="saw 'dose' from 1000 to 1004, and it is given as 1005"):
        mtt.predict_table("run", table.with_columns(dose=1005))
    with pytest.raises(ValueError, match="needs a number for 'dose'"):
        mtt.predict_table("run", table)
    with pytest.raises(ValueError, match="'dose' is a number, got 'high'"):
        mtt.predict_table("run", table, given={"dose": "high"})


def test_a_class_that_only_held_out_groups_had_is_not_predicted(tmp_path):
    run = shutil.copytree(SAVED_FLOW, tmp_path / "run")
    saved = json.loads((run / "run.json").read_text())
    saved["given_ranges"]["high"][0] = 0
    (run / "run.json").write_text(json.dumps(saved))
    assert set(mtt.predict_table(run, CONTROL)["drug"]) == {"=widen"}
    with pytest.raises(ValueError, match="never saw the class '<i>shift', only '=widen'"):
        mtt.predict_table(run, CONTROL, given={"drug": "<i>shift"})


@pytest.mark.slow
def test_a_broken_run_resumes_all_its_networks(tmp_path, monkeypatch):
    table = clouds(8).with_columns(mean=pl.col("mean").round() + pl.col("site").cast(int) % 3)
    settings = {"group": "site", "points": "x", "label": "mean", "loss": "squared", **SMALL}
    settings |= {"steps": 2, "members": 2}

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(mtt.sklearn.Learnt, "comparison", interrupt)
        with pytest.raises(KeyboardInterrupt, match="The same command resumes"):
            mtt.fit_table(table, out="run", **settings)
    networks, folds, members, stages = 2, 2, 2, 2
    assert len(list(tmp_path.glob("run/checkpoint*"))) == networks * folds * members * stages
    resumed = mtt.fit_table(table, out="run", **settings)
    assert [path.name for path in tmp_path.glob("run/checkpoint*")] == ["checkpoint"]
    assert resumed == mtt.fit_table(table, out="whole", **settings)


def test_evaluate_tells_of_donors_that_trained_the_run():
    table = clouds().with_columns(donor=pl.format("d{}", pl.col("site").cast(int) % 10))
    columns = {"group": "site", "points": "x", "label": "mean", "related": "donor"}
    mtt.fit_table(table, **columns, out="run", steps=1, **SMALL)
    folds = [{int(site) % 10 for (site,) in fold} for fold in Folder("run").read().folds]
    assert sorted(donor for fold in folds for donor in fold) == list(range(10))

    later = table.with_columns(pl.col("site") + "b", pl.col("donor").str.to_uppercase())
    assert "same donor as 40 of these groups" in repr(mtt.evaluate_table("run", later))
    strangers = later.with_columns(pl.col("donor") + "x")
    assert "Training used" not in repr(mtt.evaluate_table("run", strangers))


def test_one_group_gets_the_safest_method_and_says_so():
    one = {"table": CONTROL.filter(kind="t0"), "target_table": AFTER.filter(kind="t0")}
    one["target_table"] = one["target_table"].filter(drug="<i>shift")
    scores = mtt.fit_table(**one, **CELLS, out="run", steps=1, **SMALL | {"folds": None})
    assert (scores.figures, scores.shares["mean shift"]) == ({}, 1)
    assert "too few groups to check" in repr(scores)
    with pytest.raises(
        ValueError, match=r"holdout=0\.1 takes all the groups, of which there are 1"
    ):
        mtt.fit_table(**one, **CELLS, out="other", holdout=0.1)


@pytest.mark.slow
def test_a_dilution_series_is_told_apart_at_its_low_end():
    doses = np.tile(10.0 ** np.arange(-3, 4), 6).repeat(4)
    x = np.random.default_rng(0).normal(size=len(doses))
    table = pl.DataFrame({"g": np.arange(len(x)) // 4, "x": x, "dose": doses})
    table = table.with_columns(y=1 / (1 + pl.col("dose") / 0.03))
    columns = {"group": "g", "points": "x", "label": "y", "given": "dose"}
    scores = mtt.fit_table(table, **columns, out="run", steps=300, **SMALL | {"folds": 3})
    assert scores.verdict != "win"
    for method, tolerance in [(None, 0.01), ("transformer", 0.1)]:
        found = mtt.predict_table("run", table.head(16), method=method)["y"]
        np.testing.assert_allclose(found, [0.97, 0.75, 0.23, 0.03], atol=tolerance)


def test_a_saved_blend_predicts_the_same_by_every_method():
    control = treated(4, 6)[0].filter(kind="t0")
    expected = pl.read_csv(SAVED_FLOW.parent / "predictions-4.csv")
    for (method,), rows in expected.partition_by("method", as_dict=True).items():
        found = mtt.predict_table(SAVED_FLOW.with_name("format-4"), control, method=method)
        assert_close(found["a", "b"].to_numpy(), rows["a", "b"].to_numpy())


@pytest.mark.slow
def test_an_unfinished_flow_of_format_2_is_finished_by_its_own_recipe(tmp_path):
    run = shutil.copytree(SAVED_FLOW, tmp_path / "run")
    for name in ("results.json", "baselines.npz", "model.json"):
        (run / name).unlink()
    saved = json.loads((run / "run.json").read_text())
    columns = CELLS | {"given": "drug", "arcsinh": saved["question"]["arcsinh"]}
    scores = mtt.fit_table(
        CONTROL, **columns, target_table=AFTER, out=run, progress=False, **saved["request"]
    )
    assert scores.groups == 14
    chex.assert_trees_all_equal(mtt.load(run / "checkpoint"), mtt.load(SAVED_FLOW / "checkpoint"))
    again = mtt.evaluate_table(run, CONTROL, target_table=AFTER)
    assert list(again.figures) == list(scores.figures)
    assert again.figures["mean shift"]["energy"] < again.figures["no change"]["energy"]
