"""The simple methods, the columns that they read, and their forms in JAX."""

from dataclasses import replace

import jax
import numpy as np
import ot
import pytest
from estimator_problems import DRUGS, examples_of, predicted, simply, treated
from oracles import assert_close
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import rbf_kernel

import mtt
from mtt.sklearn import Schema, Settings, set_up
from mtt.sklearn._data._arguments import samples_of
from mtt.sklearn._data._importance import reduced
from mtt.sklearn._learning import _features, _fitting
from mtt.sklearn._learning._baselines import for_labels
from mtt.sklearn._maps._outputs import summaries
from mtt.sklearn._maps._regressors import directions
from mtt.sklearn._maps._summaries import Quantiles


def problem(kind):
    rng = np.random.default_rng(0)
    x = 50 + np.exp(2 * rng.normal(size=(14, 9, 2)))
    if kind == "label":
        return examples_of(x, np.log(x).mean((1, 2)), DRUGS)
    if kind == "classes":
        return examples_of(x, np.arange(14) % 3, np.arange(14) % 4)
    if kind == "rows":
        examples = examples_of(x, np.zeros(14), DRUGS)
        schema = Schema("rows", ("a", "b"), None, examples.schema.given)
        return examples._replace(schema=schema, y=list(np.log(x) - np.log(x).mean(1)[:, None]))
    if kind == "weights":
        return examples_of(*rng.integers(4, size=(2, 14, 30, 1)), DRUGS)
    return examples_of(*treated(), DRUGS, np.arange(14) // 2)


@pytest.mark.parametrize("kind", ["label", "classes", "rows", "weights", "places"])
def test_each_method_is_the_same_in_jax_after_a_save(kind, tmp_path):
    examples = problem(kind)
    predictor = simply(examples).predictor
    mtt.save(predictor.in_users_units(), tmp_path / "model")
    loaded = predictor.from_json(predictor.as_json(), mtt.load(tmp_path / "model"))
    assert loaded._replace(blend=None, covariates=None) == predictor._replace(
        blend=None, covariates=None
    )
    one = examples.take(np.array([3]))
    mu = mtt.Measure(
        np.r_[one.inputs.groups[0].points, [[np.nan] * one.inputs.dim]],
        [*one.inputs.groups[0].weights, 0],
    )
    maps = [*loaded.blend.members, loaded.blend]
    models = [loaded.coding.with_head(loaded._replace(blend=x).in_users_units()) for x in maps]

    @jax.jit
    def in_jax(models):
        conditioned = [model.given(one.given[0]) for model in models]
        assert "Tracer" not in str(jax.tree.structure(conditioned))
        return [model.push(mu).points if kind == "rows" else model(mu) for model in conditioned]

    on_host = predictor.predict_all(one, mtt.distributed.Layout())
    for found, expected in zip(in_jax(models), on_host.values(), strict=True):
        if isinstance(found, mtt.Measure):
            assert_close(found.points[:-1], expected.points, 1e-4)
            assert_close(found.weights[:-1], expected.shares, 1e-4)
        else:
            assert_close(found[:-1] if kind == "rows" else found[None], expected, 1e-3)


def test_the_shifts_are_those_of_each_condition():
    before, after = treated()
    examples = examples_of(before[2:], after[2:], DRUGS[2:], np.arange(12) // 2)
    learnt = simply(examples, scale="common")
    x, others = before[0].clip(95, 105), before[2::2]  # so that no image reaches the bounds
    nearest = np.linalg.norm(others.mean(1) - x.mean(0), axis=1).argmin()
    for drug, ends in [("shift", after[2::2]), ("widen", after[3::2])]:
        shifts = ends.mean(1) - others.mean(1)
        covariances = [np.mean([np.cov(z.T, ddof=0) for z in zs], 0) for zs in (others, ends)]
        linear, _ = ot.gaussian.bures_wasserstein_mapping(np.zeros(2), np.zeros(2), *covariances)
        expected = {
            "no change": x,
            "mean shift": x + shifts.mean(0),
            "nearest shift": x + shifts[nearest],
            "Gaussian transport": x.mean(0) + shifts.mean(0) + (x - x.mean(0)) @ linear,
        }
        for name, points in expected.items():
            assert_close(predicted(learnt, [x], drug, name).points, points, 1e-5)
        pooled = predicted(learnt, [before.reshape(-1, 2)], drug, "condition mean").points
        np.testing.assert_allclose(pooled.mean(0), ends.mean((0, 1)), atol=1.5)
        np.testing.assert_allclose(pooled.std(0), ends.std((0, 1)), rtol=0.1)


def test_a_number_that_does_not_matter_is_passed_over():
    before, after = treated()
    given = {"drug": DRUGS, "age": np.arange(14) // 2}
    plain, aged = (simply(examples_of(before, after, c, given["age"])) for c in (DRUGS, given))
    assert_close(
        predicted(aged, before, given, "Gaussian transport").points,
        predicted(plain, before, DRUGS, "Gaussian transport").points,
    )


def test_the_embedding_has_the_angles_of_the_exact_kernel_mean():
    x = np.random.default_rng(0).normal(size=(12, 9, 2))
    predictor = simply(examples_of(x, x.std((1, 2)))).predictor
    method = predictor.blend.members[predictor.methods.index("kernel machine")].members[0]
    summary = method.summary
    bags = [np.asarray(summary.warp(predictor.coding.x(bag))) for bag in x]
    inner = np.array(
        [[rbf_kernel(a, b, 1 / float(summary.width)).mean() for a in bags] for b in bags]
    )
    means = summaries(summary, samples_of(predictor.coding.x(x)))
    found = directions(means, method.regressor.whitening)
    assert_close(found @ found.T, inner / np.sqrt(np.outer(*2 * [inner.diagonal()])), 1e-3)


def test_abundances_are_the_shares_of_the_nearest_centres():
    x = np.random.default_rng(0).normal(size=(12, 30, 2))
    predictor = simply(examples_of(x, x.std((1, 2)))).predictor
    method = predictor.blend.members[predictor.methods.index("cluster abundances")]
    summary, scaled = method.members[0].summary, predictor.coding.x(x)
    cells = [cdist(summary.warp(bag), summary.centres).argmin(1) for bag in scaled]
    expected = [np.bincount(each, minlength=len(summary.centres)) / 30 for each in cells]
    assert_close(summaries(summary, samples_of(scaled)), expected)


def test_the_kernel_machine_sees_what_no_single_column_shows():
    rng, y = np.random.default_rng(0), np.arange(60) % 2
    first = rng.normal(size=(60, 40))
    x = np.dstack([first, (2 * y[:, None] - 1) * first + 0.3 * rng.normal(size=(60, 40))])
    learnt = simply(examples_of(x[20:], y[20:]))
    shares = learnt.predictor.named_shares
    assert shares["ridge regression"] + shares["random forest"] < 0.2
    for method in ("kernel machine", None):
        assert (predicted(learnt, x[:20], method=method).argmax(1) == y[:20]).all()


def test_held_out_groups_look_like_new_ones_to_the_kernel_machine():
    """Among many columns, a narrow kernel sees little but a group's own atoms."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 6, 20)), rng.normal(size=60)
    problem = set_up(examples_of(x[:30], y[:30]), Settings()).problem(mtt.distributed.Layout())
    narrowest = for_labels(problem)["kernel machine"](np.arange(15))[-1]
    new = problem.scored._replace(
        inputs=replace(samples_of(x[30:]), scale=problem.scored.inputs.scale)
    )
    held_out = problem.evaluator(narrowest, np.arange(15, 30))
    fresh = problem.evaluator_of(new)(narrowest, np.arange(30))
    assert 0.5 < held_out.std() / fresh.std() < 2


def test_a_forest_as_arrays_is_that_of_scikit_learn():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 4)).astype("f")
    model = RandomForestRegressor(5, random_state=0).fit(x[:200], rng.normal(size=(200, 2)))
    forest = _fitting._as_arrays([tree.tree_ for tree in model.estimators_])
    assert_close(forest(x[200:]), model.predict(x[200:]))


def test_the_quantiles_of_a_weighted_group_are_those_of_its_copies():
    rng = np.random.default_rng(0)
    x, copies = rng.normal(size=(7, 2)), np.array([1, 5, 0, 2, 4, 3, 5])
    warp = set_up(examples_of([x] * 4, np.arange(4.0)), Settings()).points.warp
    z = np.sort(warp(x).repeat(copies, 0), 0)
    slices = [part.mean(0) for part in np.split(z, [2, 7, 13, 18])]
    ends = [logsumexp(beta * z, 0, 1 / 20) / beta for beta in (-50, 50)]
    assert_close(Quantiles(warp)(x, copies / 20), np.hstack([*slices, *ends, z.mean(0), z.std(0)]))


@pytest.mark.parametrize("offset", [0, 1000])
def test_heavy_tailed_counts_among_noise_are_read_on_a_log_scale(offset):
    rng = np.random.default_rng(0)
    level = rng.normal(1, 1, 200)
    counts = rng.poisson(np.exp(level[:, None, None] + 2 * rng.normal(size=(200, 30, 2))))
    x = offset + np.dstack([counts, rng.normal(size=(200, 30, 6))])
    learnt = simply(examples_of(x[:100], level[:100]))
    assert r2_score(level[100:], predicted(learnt, x[100:])) > 0.85  # the mean of logs has 0.93


def test_each_part_of_a_population_moves_as_its_neighbours_did():
    """Only the cells on the right respond, and each group has another share of them."""
    rng = np.random.default_rng(0)
    sides = np.sort(rng.random((9, 100, 1)) < np.linspace(0.2, 0.8, 9)[:, None, None], axis=1)
    before, after = 8 * sides * [1, 0] + rng.normal(size=(2, 9, 100, 2))
    learnt = simply(examples_of(before[1:], (after + sides * [0, 6])[1:]))
    for method in ("neighbour transport", None):
        moves = predicted(learnt, before[:1], method=method).points - before[0]
        for side in (0, 1):
            np.testing.assert_allclose(
                moves[sides[0, :, 0] == side].mean(0), [0, 6 * side], atol=0.5
            )


def test_neighbours_are_found_in_the_bulk_of_a_heavy_tail():
    rng = np.random.default_rng(0)
    sides = rng.choice([-1, 1], (6, 100, 1))
    x = 2 * sides + 0.3 * rng.normal(size=(6, 100, 1))
    x[:, :2] *= 1000
    learnt = simply(examples_of(x[1:], (x + 3 * np.sign(x))[1:]))
    moves = predicted(learnt, x[:1], method="neighbour transport").points - x[0]
    np.testing.assert_allclose(moves[2:], 3 * sides[0, 2:], atol=0.1)


@pytest.mark.parametrize("atoms", [20, 21, 60])
def test_the_quantiles_have_their_slope_where_a_slice_ends_between_atoms(atoms):
    x = np.linspace(-1, 1, atoms)[:, None]
    warp = set_up(examples_of([x] * 4, np.arange(4.0)), Settings()).points.warp
    slopes = jax.grad(lambda w: Quantiles(warp)(x, w / w.sum())[2])(np.full(atoms, 1 / atoms))
    # The influence function of a trimmed mean is the winsorised value over the kept mass.
    np.testing.assert_allclose(slopes, x[:, 0].clip(-0.3, 0.3) / 0.3, atol=4 / atoms)


def test_a_forest_on_whole_numbers_takes_the_same_branches_in_jax():
    rng = np.random.default_rng(0)
    x = 1.0 * rng.poisson(rng.uniform(0.3, 4, (130, 1, 3)), (130, 6, 3))
    y = (x[..., 0].max(1) > 3) * (x[..., 1].min(1) > 0) + 0.1 * rng.normal(size=130)
    learnt = simply(examples_of(x[:100], y[:100]))
    predictor = learnt.predictor
    forest = predictor.blend.members[predictor.methods.index("random forest")]
    model = mtt.Readout(predictor._replace(blend=forest).in_users_units())
    found = jax.jit(jax.vmap(lambda points: model(mtt.Measure(points))))(x[100:])
    assert_close(found, predicted(learnt, x[100:], method="random forest"), 1e-4)


def test_a_fold_may_have_no_landmark(monkeypatch):
    monkeypatch.setattr(_features, "_LANDMARKS", 2)
    x = np.random.default_rng(0).normal(size=(100, 1, 2))
    learnt = simply(examples_of(x, x.mean((1, 2)), families=[0] * 97 + [1, 2, 3]))
    assert np.isfinite(learnt.predicted["kernel machine"]).all()


def test_whole_numbers_do_not_tie_the_blend_to_their_grid():
    x = np.random.default_rng(0).integers(39, size=(200, 8, 1))
    learnt = simply(examples_of(x[:100], x[:100].mean((1, 2))))
    assert_close(predicted(learnt, x[100:] + 0.25)[:, 0], x[100:].mean((1, 2)) + 0.25, 1e-3)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_heavy_tail_is_bent_and_is_no_code(unit):
    z = np.random.default_rng(0).normal(size=(50, 40, 2))
    setup = set_up(
        examples_of(unit * np.dstack([z[..., 0], np.exp(3 * z[..., 1])]), z[:, 0, 0]), Settings()
    )
    bent = setup.points.warp(setup.scaled().inputs.ragged().points)
    correlations = [np.corrcoef(bent[:, j], z[..., j].ravel())[0, 1] for j in range(2)]
    assert correlations[0] == pytest.approx(1)
    assert correlations[1] > 0.9
    assert not setup.doubts


def test_a_reduced_group_keeps_an_unusual_combination_and_its_means():
    x = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.95], [0.95, 1]], 100_000)
    x[77] = 1.5, -1.5  # which neither column shows
    ((points, weights),) = reduced(samples_of([x * [1, 1e6]]), 512)
    assert len(points) <= 512
    (weight,) = weights[points[:, 0] == 1.5]
    assert weight == pytest.approx(1e-5, rel=0.1)
    np.testing.assert_allclose(weights @ points[:, 0] ** 2, 1, rtol=0.2)


def test_a_large_group_is_summarised_whole():
    x = np.random.default_rng(0).normal(size=(12, 20_000, 1)).cumsum(1)
    learnt = simply(examples_of(x, x.std((1, 2))))
    assert_close(predicted(learnt, x, method="ridge regression")[:, 0], x.std((1, 2)), 1e-4)


@pytest.mark.parametrize("share", [0.05, 0.6])
def test_a_code_may_fill_most_of_a_column_and_then_is_no_stray(share):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 1, 1)) + 0.1 * rng.normal(size=(100, 60, 1))
    y = x.mean((1, 2))
    x[rng.random(x.shape) < share] = -9999
    learnt = simply(examples_of(x[:70], y[:70]))
    assert "holds -9999" in learnt.doubts[0]
    learnt.predictor.check(samples_of(x[:70]), np.empty((70, 0)))  # which would warn
    assert r2_score(y[70:], predicted(learnt, x[70:])) > 0.9


def test_a_cell_with_a_code_takes_no_part_in_a_shift():
    x = np.random.default_rng(0).normal(size=(6, 30, 2))
    y = x + 3
    x[0, 0, 0] = y[1, 0, 1] = 999999
    learnt = simply(examples_of(x, y))
    assert len(learnt.doubts) == 2
    np.testing.assert_allclose(predicted(learnt, x[2:3]).points, y[2], atol=0.2)
