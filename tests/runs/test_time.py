"""Runs on a table of snapshots: `fit --time`, `predict --at` and `evaluate`."""

import shutil

import numpy as np
import polars as pl
import pytest

import mtt
from mtt.cli import main
from mtt.runs._question import Timing, question_of
from mtt.runs._time import read_courses
from mtt.tables import Columns

RNG = np.random.default_rng(0)
TIME = "<b>day$"
ROWS = [
    {"dish": dish, TIME: day, "x": RNG.normal(day, 0.2), "y": RNG.normal(), "total": 5.0 * size}
    for dish in ("=A", "B")
    for day, size in [(0.0, 10), (1.0, 20), (2.0, 40)]
    for _ in range(size)
]
TABLE = pl.DataFrame(ROWS).sample(fraction=1, shuffle=True, seed=0).with_row_index("id")
FIT = ["fit", "table.csv", "--group", "dish", "--points", "x", "y", "--time", TIME, "--out", "run"]
FIT += ["--steps", "3", "--width", "4", "--heads", "1"]
SETTINGS = {"group": "dish", "points": ["x", "y"], "time": TIME, "steps": 3, "width": 4, "heads": 1}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    mtt.fit_table(TABLE, **SETTINGS, mass_from_counts=True, out=out, progress=False)
    return out


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.write_csv("table.csv")
    return shutil.copytree(trained, tmp_path / "run")


def test_predictions_are_the_estimators_for_each_populations_first_rows(run):
    arguments = ["--at", "0.5", "2", "--keep", "id", "--out", "later.parquet"]
    assert main(["predict", "run", "table.csv", *arguments]) == 0
    later, first = pl.read_parquet("later.parquet"), TABLE.filter(pl.col(TIME) == 0)
    assert later.columns == ["dish", TIME, "x", "y", "weight", "relative mass", "id"]
    assert later["id"].cast(int).to_list() == 2 * first["id"].to_list()
    assert later["dish"].to_list() == 2 * first["dish"].to_list()

    dynamics, x = mtt.load(run), first.filter(dish="B").select("y", "x")
    ours = later.filter(pl.col(TIME) == 2, dish="B")
    (mu,) = dynamics.predict(x, [2])
    np.testing.assert_allclose(ours.select("x", "y"), mu.points, atol=1e-5)
    np.testing.assert_allclose(ours["weight"], mu.weights, atol=1e-6)
    np.testing.assert_allclose(ours["relative mass"], dynamics.predict_mass(x, [2])[0], rtol=1e-5)
    with pytest.raises(ValueError, match="has no column '<b>day"):  # no start is guessed
        mtt.predict_table(run, first.rename({TIME: "timepoint"}), at=2)


def test_a_table_of_later_rows_starts_at_their_time(run):
    rows = TABLE.filter(pl.col(TIME) >= 1)
    later = mtt.predict_table(run, rows, at=[1, 2], method="transport interpolation")
    np.testing.assert_array_equal(later["x"][:40], rows.filter(pl.col(TIME) == 1)["x"])
    np.testing.assert_allclose(later["relative mass"], np.repeat([1, 2], 40))
    with pytest.raises(ValueError, match=r"of (=A|B) is from the time 1.*only followed forwards"):
        mtt.predict_table(run, rows, at=0.5)


def test_the_report_draws_the_paths_and_the_growth_and_keeps_text_as_text(run):
    page = (run / "report.html").read_text("utf-8")
    assert "<h2>The paths</h2>" in page
    assert "<h2>The growth</h2>" in page
    assert "&lt;b&gt;day$" in page
    assert "<b>" not in page


def test_evaluate_scores_each_later_snapshot(run):
    scores = mtt.evaluate_table(run, TABLE)
    assert sorted(scores.by_group) == ["=A at 1", "=A at 2", "B at 1", "B at 2"]
    assert scores.figures["no change"]["mass error"] == pytest.approx((0.5 + 0.75) / 2)
    assert "not held out" in scores.notes[-1]


def test_a_run_is_kept_resumed_and_told_from_another(run, capsys):
    before = mtt.predict_table(run, TABLE, at=1.5, method="transformer")
    assert main([*FIT, "--mass-from-counts"]) == 0
    assert "Nothing changed" in capsys.readouterr().out
    assert main([*FIT, "--mass", "total"]) == 1
    assert "other columns" in capsys.readouterr().err
    (run / "results.json").unlink()
    assert main([*FIT, "--mass-from-counts"]) == 0
    assert "Resuming" in capsys.readouterr().out
    after = mtt.predict_table(run, TABLE, at=1.5, method="transformer")
    np.testing.assert_allclose(after["x"], before["x"], atol=1e-5)
    TABLE.with_columns(pl.col(TIME) * 2).write_csv("table.csv")
    assert main([*FIT, "--mass-from-counts"]) == 1
    assert "other data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("weight", "timing", "masses"),
    [
        (None, Timing(TIME), None),
        (None, Timing(TIME, "total"), [1, 2, 4]),
        ("total", Timing(TIME, from_counts=True), [1, 4, 16]),
    ],
)
def test_masses_come_only_from_where_the_user_says(weight, timing, masses):
    question = question_of(Columns.of((), "x", weight), *[None] * 6, timing=timing)
    (course,) = read_courses(question, TABLE).courses.each
    if masses is None:
        assert course.log_masses is None
    else:
        np.testing.assert_allclose(np.exp(course.log_masses - course.log_masses[0]), masses)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE.filter((pl.col(TIME) == 0) | (pl.col("dish") != "B")), {}, "B is seen at a single"),
        (TABLE.with_columns(pl.col(TIME) + pl.col("y")), {}, "Round the times"),
        (
            TABLE.with_columns(pl.format("day {}", TIME).alias(TIME)),
            {},
            "'day .*not a finite number",
        ),
        (TABLE.with_columns(total=0), {"mass": "total"}, "'total'.*mass must be positive"),
        (TABLE, {"mass": "id"}, "total of a population at one time"),
        (TABLE, {"mass": "total", "mass_from_counts": True}, "at most one source"),
        (TABLE, {"mass": "x"}, "'x'"),
        (TABLE, {"holdout": 0.2, "given": "total"}, "does not take --holdout, --given"),
        (TABLE, {"label": "total"}, "exactly one of"),
        (TABLE, {"time": None, "mass": "total"}, "--time"),
        (TABLE, {"folds": 4}, "cannot be 4 folds"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(table, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        mtt.fit_table(table, **SETTINGS | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_predicting_needs_times_and_warns_beyond_the_last(run, capsys):
    command = ["predict", "run", "table.csv", "--out", "later.csv"]
    assert main(command) == 1
    assert "--at" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="beyond the last time of training, 2"):
        mtt.predict_table(run, TABLE, at=3)


def test_the_example_is_a_time_course_whose_mass_triples(tmp_path):
    file = tmp_path / "days.csv"
    assert main(["example", "--days", "--out", str(file)]) == 0
    columns, timing = Columns.of((), ["maturity", "marker"], None), Timing("day", "total")
    (course,) = read_courses(question_of(columns, *[None] * 6, timing=timing), file).courses.each
    assert course.times.tolist() == [0, 1, 2, 4, 6]
    assert np.exp(np.ptp(course.log_masses)) == pytest.approx(3, abs=0.5)
