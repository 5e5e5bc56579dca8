"""The figures, the baselines and the verdict, on predictions that are known in advance."""

from dataclasses import replace

import numpy as np
import ot
import polars as pl
import pytest
from oracles import assert_close
from run_tables import clouds, treated
from scipy import stats
from scipy.spatial.distance import cdist, pdist
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

from mtt.runs import _kernel_machine
from mtt.runs._baselines import baselines, fit_baselines
from mtt.runs._plan import choose
from mtt.runs._question import question_of
from mtt.runs._reading import read_data
from mtt.runs._request import Request
from mtt.runs._scoring import compare
from mtt.runs._split import split_of
from mtt.runs._verdict import _paired_interval, judged
from mtt.tables._groups import Columns


def examples(table, group, points, label=None, targets=None, given=None, related=None):
    question = question_of(
        Columns.of(group, points, None), None, label, targets, given, related, None
    )
    data = read_data(question, table, targets, None, [])
    return data, choose(data, Request(), [])


def test_a_prediction_with_too_little_spread_is_not_called_a_win():
    rng = np.random.default_rng(0)
    markers = [f"m{j}" for j in range(24)]
    before, after = (
        pl.DataFrame(rng.normal(shift, 1, (8 * 64, 24)), markers).with_columns(
            g=np.arange(512) // 64
        )
        for shift in (0, 1)
    )
    data, plan = examples(before, "g", markers, targets=after)
    x = data.inputs.points
    narrow, right, far = (replace(data.inputs, points=z) for z in (1 + 0.65 * x, 1 + x, x))

    scores = compare(data, plan, {"transformer": narrow, "mean shift": right}, [])
    ours, theirs = scores.figures.values()
    assert ours["W2"] < theirs["W2"]  # which is why W₂ must not decide
    assert scores.verdict == "loss"
    assert ours["spread"] == pytest.approx(0.65, abs=0.02)
    pairs = zip(narrow.split(narrow.points), data.y.split(data.y.points), strict=True)
    energies = [2 * cdist(x, y).mean() - pdist(x).mean() - pdist(y).mean() for x, y in pairs]
    assert ours["energy"] == pytest.approx(np.mean(energies), abs=1e-5)
    assert abs(scores.floor["energy"]) < 0.05 < ours["energy"]
    assert "two true samples" in repr(scores)

    # It is no win even where all the baselines are worse, though the right spread then is.
    scores = compare(data, plan, {"transformer": narrow, "no change": far}, [])
    assert scores.verdict == "no clear difference"
    assert "0.65 of the true spread" in repr(scores)
    assert compare(data, plan, {"transformer": right, "no change": far}, []).verdict == "win"


def test_the_interval_is_students_and_repeats_within_a_family_do_not_narrow_it():
    differences = np.random.default_rng(0).normal(0.3, 1, 9)
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert_close(_paired_interval(differences, np.arange(9))[1:], expected, 1e-9)
    assert_close(_paired_interval(differences.repeat(5), np.arange(45) // 5)[1:], expected, 1e-9)


@pytest.mark.parametrize(
    ("leads", "families", "verdict"),
    [
        ([1, 1.1, 0.9], [0, 1, 2], "win"),
        ([-1, -1.1, -0.9], [0, 1, 2], "loss"),
        ([3, 0.1, -0.1], [0, 1, 2], "no clear difference"),
        ([1, 1, 1], [0, 1, 2], "no clear difference"),
        ([0, 0, 0], [0, 1, 2], "no clear difference"),
        ([1, 1.1, 0.9], [4, 4, 4], "no clear difference"),
    ],
)
def test_a_win_needs_an_interval_against_every_baseline(leads, families, verdict):
    errors = {"transformer": np.zeros(3), "weak": np.array([9, 9.1, 8.9]), "close": np.array(leads)}
    assert judged({k: {"W1": v} for k, v in errors.items()}, np.array(families), None)[0] == verdict


@pytest.mark.parametrize(("count", "verdict"), [(5, "no clear difference"), (6, "win")])
def test_rights_and_wrongs_must_pass_the_sign_test(count, verdict):
    errors = {"transformer": np.zeros(20), "other": 1.0 * (np.arange(20) < count)}
    assert (
        judged({k: {"accuracy": v} for k, v in errors.items()}, np.arange(20), None)[0] == verdict
    )


def test_a_law_on_a_grid_gets_no_correction_for_samples():
    rng = np.random.default_rng(0)
    before, after = (
        pl.DataFrame(rng.integers(3, size=(600, 2)), ["a", "b"]).with_columns(
            g=np.arange(600) // 60
        )
        for _ in range(2)
    )
    data, plan = examples(before, "g", ["a", "b"], targets=after)
    law = baselines(fit_baselines(data, plan), plan, data)["mean target"]
    x, a = law.points[law.span(0)], law.shares[law.span(0)]
    expected = [
        2 * a @ cdist(x, y).mean(1) - a @ cdist(x, x) @ a - pdist(y).mean()
        for y in data.y.split(data.y.points)
    ]
    found = compare(data, plan, {"transformer": law, "no change": data.inputs}, []).figures
    assert found["transformer"]["energy"] == pytest.approx(np.mean(expected), abs=1e-5)


@pytest.mark.parametrize("value", [None, "water"])
def test_the_controls_own_column_of_a_condition_is_passed_over(value):
    control, after = treated()
    control = control.with_columns(drug=pl.lit(value, pl.String))
    data, _ = examples(control, "kind", ["a", "b"], targets=after, given="drug")
    assert data.given.tolist() == [[1, 0], [0, 1]] * 7


def test_a_number_that_does_not_matter_leaves_the_pooled_shifts_as_strong():
    control, after = treated()
    control = control.with_columns(age=pl.col("kind").rank("dense"))

    def shifts(given):
        data, plan = examples(control, "kind", ["a", "b"], targets=after, given=given)
        return baselines(
            fit_baselines(data.part(data.keys[1:]), plan), plan, data.take(np.arange(2))
        )

    plain, aged = shifts("drug"), shifts(["age", "drug"])
    for name in ("mean shift", "nearest shift", "Gaussian transport"):
        assert_close(aged["pooled " + name].points, plain[name].points, 1e-9)


def test_the_shifts_are_those_of_each_condition():
    control, after = treated()
    data, plan = examples(control, "kind", ["a", "b"], targets=after, given="drug")
    train, test = data.part(data.keys[1:]), data.part(data.keys[:1])
    found = baselines(fit_baselines(train, plan), plan, test)

    def cells(table, i, **conditions):
        return table.filter(kind=f"t{i}", **conditions)["a", "b"].to_numpy()

    x, others = cells(control, 0), [cells(control, i) for i in range(1, 7)]
    nearest = np.argmin([np.linalg.norm(z.mean(0) - x.mean(0)) for z in others])
    for example, drug in enumerate(["<i>shift", "=widen"]):
        ends = [cells(after, i, drug=drug) for i in range(1, 7)]
        shifts = np.mean(ends, 1) - np.mean(others, 1)
        covariances = [np.mean([np.cov(z.T, ddof=0) for z in zs], 0) for zs in (others, ends)]
        linear, _ = ot.gaussian.bures_wasserstein_mapping(np.zeros(2), np.zeros(2), *covariances)
        expected = {
            "mean shift": x + shifts.mean(0),
            "nearest shift": x + shifts[nearest],
            "Gaussian transport": x.mean(0) + shifts.mean(0) + (x - x.mean(0)) @ linear,
        }
        for name, points in expected.items():
            assert_close(found[name].points[found[name].span(example)], points, 1e-6)


def test_the_kernel_machine_is_kernel_ridge_on_mean_embeddings():
    data, plan = examples(clouds(), "site", "x", label="mean")
    fitted = fit_baselines(data, plan)
    bags = data.inputs.split(plan.x(data.inputs.points))
    inner = np.array(
        [[rbf_kernel(x, y, float(fitted["atom_gamma"])).mean() for x in bags] for y in bags]
    )
    gram = np.exp(
        -fitted["group_gamma"] * (inner.diagonal() + inner.diagonal()[:, None] - 2 * inner)
    )
    found = baselines(fitted, plan, data)["kernel machine"] - data.y.mean()
    fits = [
        KernelRidge(penalty, kernel="precomputed").fit(gram, data.y - data.y.mean()).predict(gram)
        for penalty in _kernel_machine._PENALTIES
    ]
    assert min(np.abs(found - fit).max() for fit in fits) < 1e-3 * data.y.std()


def test_the_kernel_machine_sees_what_moments_miss_and_the_auc_says_so():
    """Two peaks or one, with the same mean and deviation."""
    rng = np.random.default_rng(0)
    owners = np.arange(60 * 40) // 40
    x = np.where(owners % 2, rng.choice([-1, 1], 2400), 0) + 0.2 * rng.normal(size=2400)
    table = pl.DataFrame({"g": owners, "x": x, "peaks": np.array(["one", "two"])[owners % 2]})
    table = table.with_columns(((pl.col("x") - pl.mean("x")) / pl.std("x")).over("g"))
    data, plan = examples(table, "g", "x", label="peaks")
    test = data.take(np.arange(20))
    found = baselines(fit_baselines(data.take(np.arange(20, 60)), plan), plan, test)
    guesses = rng.normal(size=20)
    figures = compare(test, plan, {"transformer": np.c_[-guesses, guesses]} | found, []).figures
    assert figures["kernel machine"] == pytest.approx({"accuracy": 1, "AUC": 1})
    assert figures["ridge regression"]["accuracy"] < 0.8
    assert figures["transformer"]["AUC"] == pytest.approx(
        (guesses[1::2, None] > guesses[::2]).mean()
    )


@pytest.mark.parametrize("settings", [{}, {"folds": 3}, {"holdout": 0.2}])
def test_related_groups_stay_together(settings):
    donor = pl.format("d{}", pl.col("site").cast(int) % 10)
    spelled = pl.when(pl.col("site") < "020").then(donor.str.to_uppercase()).otherwise(donor)
    table = clouds().with_columns(donor=spelled)
    data, _ = examples(table, "site", "x", label="mean", related="donor")
    split, folds = split_of(data, Request(**settings))
    parts = folds or list(split.values())
    donors = [{int(site) % 10 for (site,) in part} for part in parts]
    assert (len(parts), sum(map(len, donors)), sum(map(len, parts))) == (
        3 if settings else 5,
        10,
        40,
    )


def test_the_head_is_a_flow_unless_the_groups_swap_places():
    control, _ = treated()
    heads = [
        examples(
            control, "kind", ["a", "b"], targets=control.with_columns(pl.col("a", "b") * sign + 1)
        )[1].head
        for sign in (1, -1)
    ]
    assert heads == ["flow", "pushforward"]


def test_folds_share_the_classes_evenly_and_many_groups_get_none():
    data, _ = examples(clouds(), "site", "x", label="side")
    counts = [np.bincount(data.part(keys).y) for keys in split_of(data, Request())[1]]
    assert np.ptp(counts, axis=0).max() <= 1
    split, folds = split_of(examples(clouds(300), "site", "x", label="side")[0], Request())
    assert (len(split["test"]), folds) == (30, [])
