"""Each kind of target, from a table to figures and predictions in the user's terms."""

import json
import re
from types import SimpleNamespace

import jax
import numpy as np
import polars as pl
import pytest
from cell_data import texts_in_pictures
from helpers import compilations
from oracles import assert_close
from run_tables import SAVED_RUN, SMALL, clouds, histograms, treated
from scipy.stats import wasserstein_distance

import mtt
from mtt.distributed._layout import Layout
from mtt.evaluation._at_atoms import at_atoms
from mtt.runs._question import Question
from mtt.runs._reading import read_data
from mtt.runs._setup import _with_classes_in_turn
from mtt.sklearn import Condition
from mtt.tables._groups import Columns

CLOUDS = {"group": "site", "points": "x", "weight": "w"}
AGES = {"group": "land", "points": "age", "weight": "people"}


def rows_of(frame, run, part):
    saved = json.loads((run / "run.json").read_text())
    (name,) = saved["question"]["columns"]["group"]
    return frame.filter(pl.col(name).cast(str).is_in([key for (key,) in saved["split"][part]]))


@pytest.mark.slow
def test_a_value_for_each_row(tmp_path):
    table = clouds()
    result = mtt.fit_table(
        table, **CLOUDS, target="centred", out=tmp_path, steps=500, holdout=0.2, **SMALL
    )
    parts = [set(rows_of(table, tmp_path, x)["site"]) for x in ("train", "test")]
    assert ([len(part) for part in parts], len(set().union(*parts))) == ([32, 8], 40)

    test = rows_of(table, tmp_path, "test")
    found = mtt.predict_table(tmp_path, test.drop("centred"), method="transformer")
    assert found.drop("centred").equals(test["site", "x", "w"])
    squares = (
        (found["centred"] - pl.col("centred")) ** 2 * pl.col("w") / pl.col("w").sum().over("site")
    )
    rmse = (test.select(squares).sum().item() / 8) ** 0.5
    assert result.figures["transformer"]["RMSE"] == pytest.approx(rmse)
    assert rmse < 0.5 * result.figures["mean target"]["RMSE"]
    # The target is linear in the baseline's features.
    assert result.figures["ridge regression"]["RMSE"] < 0.01
    assert result.figures["ridge regression"]["RMSE"] < rmse
    assert result.verdict != "win"
    assert "lead over ridge regression in squared error is -" in repr(result)
    assert mtt.evaluate_table(tmp_path, test).figures["transformer"]["RMSE"] == pytest.approx(rmse)

    (key,), mu = next(iter(mtt.read_table(test, **CLOUDS).items()))
    pushed = jax.jit(lambda model: model.push(mu).points)(mtt.load(tmp_path))
    assert result.shares["ridge regression"] == 1
    assert_close(pushed[:, 0], test.filter(site=key)["centred"], 1e-3)


def test_a_class_for_each_group_and_users_text_stays_text(tmp_path):
    table, run = clouds().rename({"x": "<i>x"}), tmp_path / "run"
    columns = CLOUDS | {"points": "<i>x"}
    result = mtt.fit_table(table, **columns, label="side", out=run, steps=20, holdout=0.1, **SMALL)
    assert result.figures["blend"]["accuracy"] == pytest.approx(1)
    found = mtt.predict_table(run, table.drop("side"), out=tmp_path / "out.csv")
    assert found.equals(table["site", "side"].unique(maintain_order=True))
    assert ",'=<b>$high$" in (tmp_path / "out.csv").read_text()

    page = (run / "report.html").read_text(encoding="utf-8")
    assert "&lt;i&gt;x" in page
    assert not re.search("<i>|<b>|http", page)
    assert {"<i>x", "low 字", "true positive rate", "true share"} <= texts_in_pictures(page)
    assert "names the right class 100% of the time" in page
    counts = re.findall(r"<th>true [=l].*?</th><td>(\d)</td><td>(\d)</td>", page)
    (right, wrong), (also_wrong, also_right) = np.array(counts, int)
    assert (right + also_right, wrong + also_wrong) == (4, 0)
    rows = mtt.predict_table(run, table.drop("side"), influence=True)
    assert rows["site"].equals(table["site"])
    weighted = rows.group_by("site").agg((pl.col("influence on low 字") * pl.col("w")).sum())
    assert weighted[:, 1].abs().max() < 1e-3 * rows["influence on low 字"].abs().max()

    renamed = mtt.evaluate_table(run, table.with_columns(pl.col("side").replace("low 字", "new")))
    high = (found["side"] != "low 字").mean()
    assert renamed.figures["blend"]["accuracy"] == pytest.approx(high)
    with pytest.raises(ValueError, match="holds 'new', but the run's classes are"):
        mtt.evaluate_table(run, table.with_columns(side=pl.lit("new")))
    assert re.search("never met.*'new'.*36 of these groups", " ".join(renamed.notes))


@pytest.mark.slow
def test_a_measure_on_the_same_points_is_reweighted(tmp_path):
    before, after = histograms()
    result = mtt.fit_table(
        before, **AGES, target_table=after, out=tmp_path, steps=200, holdout=0.1, **SMALL
    )
    test = rows_of(before, tmp_path, "test")
    found, truth = mtt.predict_table(tmp_path, test), mtt.read_table(after, **AGES)
    assert found.columns == ["land", "age", "people"]
    model, ages = mtt.load(tmp_path), [0, 10, 20, 30, 40]
    assert isinstance(model, mtt.Reweighting)

    def w1(table):
        pairs = ((mu.weights, truth[key].weights[::-1]) for key, mu in table.items())
        return np.mean([wasserstein_distance(ages, ages, *pair) for pair in pairs])

    predicted, given = mtt.read_table(found, **AGES), mtt.read_table(test, **AGES)
    assert result.figures["blend"]["W1"] == pytest.approx(w1(predicted), abs=1e-5)
    assert result.figures["no change"]["W1"] == pytest.approx(w1(given), abs=1e-5)
    assert w1(predicted) < 0.1 * w1(given)
    assert_close(
        jax.jit(jax.vmap(model))(mtt.stack(given.values())).weights.ravel(), found["people"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("loss", [None, "energy"])
def test_a_measure_on_other_points_is_pushed_forward(loss, tmp_path):
    before = clouds().with_columns(y=pl.col("w") * 50).drop("w")
    after = before.with_columns(x=10_000 - pl.col("x"), y=pl.col("y") + 1000)
    columns = {"group": "site", "points": ["x", "y"], "loss": loss, "holdout": 0.1}
    result = mtt.fit_table(before, **columns, target_table=after, out=tmp_path, steps=100, **SMALL)
    assert isinstance(mtt.load(tmp_path), mtt.Pushforward)
    assert result.figures["transformer"]["W2"] < 0.3 * result.figures["mean target"]["W2"]
    found = mtt.predict_table(tmp_path, before)
    assert found.columns == ["site", "x", "y", "weight"]
    assert_close(found.group_by("site").sum()["weight"], np.ones(40), 1e-12)


@pytest.mark.slow
def test_groups_of_very_different_sizes_share_their_programs(tmp_path):
    rng = np.random.default_rng(0)
    sizes, means = np.geomspace(1, 100_000, 30).astype(int), rng.uniform(10, 20, 30)
    owners = np.repeat(np.arange(30), sizes)
    x = means[owners] + 0.1 * rng.normal(size=len(owners))
    table = pl.DataFrame({"g": owners, "x": x, "mean": means[owners]})
    settings = {"label": "mean", "steps": 30, "max_atoms": 32}
    with compilations() as names:
        mtt.fit_table(table, group="g", points="x", out=tmp_path, **settings, **SMALL)
        found = mtt.predict_table(tmp_path, table)
    assert np.abs(found["mean"].to_numpy() - means).mean() < 0.3
    assert sum("_step" in name for name in names) == 2  # one for each kind of network
    assert 0 < sum("answers" in name for name in names) <= 30


def test_subsamples_are_fresh_and_have_the_measure_as_their_mean():
    weights = np.r_[1, 3, np.arange(10.0)]
    frame = pl.DataFrame({"g": [0, 0, *[1] * 10], "x": np.arange(12), "w": weights})
    groups = mtt.read_table(frame, group="g", points="x", weight="w")
    rows, shares = groups.sample(np.tile([0, 1], 4000), 4, np.random.default_rng(0))
    assert (rows[0, :2].tolist(), shares[0].tolist()) == ([0, 1], [0.25, 0.75, 0, 0])
    mean = np.bincount(rows[1::2].ravel(), shares[1::2].ravel()) / 4000
    assert not mean[:3].any()
    assert_close(mean[2:], np.arange(10) / 45, 0.006)


def test_a_large_group_gets_a_prediction_at_every_row():
    """The map adds the context's mean, and each row's own point shows where its answer went."""
    x = np.random.default_rng(0).permutation(np.linspace(0, 2, 9003))
    groups = mtt.read_table(
        pl.DataFrame({"g": [0] * 3 + [1] * 9000, "x": x}), group="g", points="x"
    )
    zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
    network = mtt.Attention.from_weights(zero, zero, one, one)
    added = at_atoms(network, groups, 2048, Layout())[:, 0] - x
    assert_close(added[:3], np.full(3, x[:3].mean()))
    assert_close(added[3:], np.full(9000, added[3]))
    assert added[3] == pytest.approx(x[3:].mean(), abs=1e-5)


def test_a_group_that_is_a_little_too_large_is_drawn_by_regions():
    """A plain subsample of 2,048 would miss the mean by about 0.01."""
    x = np.random.default_rng(0).uniform(0, 2, 5000)
    groups = mtt.read_table(pl.DataFrame({"g": [0] * 5000, "x": x}), group="g", points="x")
    zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
    network = mtt.Attention.from_weights(zero, zero, one, one)
    assert_close(at_atoms(network, groups, 2048, Layout())[:, 0], x + x.mean(), 1e-5)


@pytest.mark.parametrize(
    ("labels", "classify", "classes"),
    [
        (["b", "a"] * 4, None, ("a", "b")),
        ([1, 0] * 4, None, ("0", "1")),
        ([1.0, 0.0] * 4, None, ("0", "1")),
        (["1.0", "0.0"] * 4, True, ("0", "1")),
        (["True", "FALSE"] * 4, None, ("false", "true")),
        ([True, False] * 4, None, ("false", "true")),
        ([1, 0] * 4, False, None),
        ([0.5, 1] * 4, None, None),
        (list(range(8)), None, None),
        (["1", "NA"] * 4, True, ("1", "NA")),
    ],
)
def test_a_label_is_a_number_or_a_class(labels, classify, classes):
    table = pl.DataFrame({"g": range(8), "x": range(8), "y": labels}, strict=False)
    question = Question(Columns(("g",), ("x",), None), "label", ("y",))
    assert read_data(question, table, None, classify, []).question.classes == classes


def test_a_saved_run_still_opens_and_predicts_the_same():
    before, after = histograms()
    expected = pl.read_csv(SAVED_RUN.parent / "predictions.csv")
    assert_close(mtt.predict_table(SAVED_RUN, before)["people"], expected["people"])
    again = mtt.evaluate_table(SAVED_RUN, rows_of(before, SAVED_RUN, "test"), target_table=after)
    for name, figures in json.loads((SAVED_RUN / "results.json").read_text())["figures"].items():
        assert {x: again.figures[name][x] for x in figures} == pytest.approx(figures, abs=1e-4)
    assert isinstance(mtt.load(SAVED_RUN / "checkpoint"), mtt.Reweighting)


@pytest.mark.parametrize("value", [None, "water"])
def test_the_controls_own_column_of_a_condition_is_passed_over(value):
    control, after = treated()
    control = control.with_columns(drug=pl.lit(value, pl.String))
    question = Question(
        Columns(("kind",), ("a", "b"), None), "measure", (), None, (Condition("drug"),)
    )
    data = read_data(question, control, after, None, [])
    assert data.given.tolist() == [[1, 0], [0, 1]] * 7
    assert data.families.tolist() == np.arange(7).repeat(2).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_a_holdout_has_each_class_in_its_proportion(seed):
    families = np.random.default_rng(seed).permutation(40)
    data = SimpleNamespace(families=np.arange(40), y=1 * (np.arange(40) < 10))
    assert data.y[_with_classes_in_turn(families, data)[:8]].sum() == 2
