"""Very many columns: the components, the way back to the columns, and what they must not see."""

import pickle

import numpy as np
import pytest
from cell_data import TINY, UP, cells, matrix, rows
from scipy import optimize, sparse

import mtt
from mtt.sklearn import Atoms, Examples, Samples, Schema, Settings, Workspace, learn, set_up
from mtt.sklearn._learning._column_transport import _slopes
from mtt.sklearn._maps._reduction import ColumnTransport, bounded, cuts

DATA = cells(6, 50, ("ctrl", "stim"))
BEFORE, AFTER = (
    [rows(DATA, type=f"<i>T{i}", condition=condition).X for i in range(6)]
    for condition in ("ctrl", "stim")
)


def learnt(before, after, **settings):
    """Fit the simple methods alone, with each example as its own fold."""

    def samples(groups):
        groups = [sparse.csr_array(x) if sparse.issparse(x) else x for x in groups]
        atoms = [Atoms(x, np.full(x.shape[0], 1 / x.shape[0])) for x in groups]
        return Samples(atoms, range(len(atoms)))

    count = len(before)
    sides = samples(before), samples(after)
    examples = Examples(
        Schema("measure"), *sides, np.empty((count, 0)), np.arange(count), np.ones(count)
    )
    setup = set_up(examples, Settings(**{"components": 10} | settings))
    return learn(setup, Workspace(), with_networks=False)


def test_a_cut_keeps_the_mean_with_the_least_change():
    rng = np.random.default_rng(0)
    images = rng.normal(np.linspace(-0.5, 4, 10), 1, (200, 10))
    weights = rng.dirichlet(np.ones(200))
    has_floor = np.arange(10) != 2
    found = bounded(images, cuts(images, weights), has_floor)
    for j, x in enumerate(images.T):
        wanted, expected = weights @ x, 0 * x
        if wanted > 0:
            cut = optimize.brentq(lambda t, x=x, m=wanted: weights @ (x - t).clip(0) - m, -1, 9)
            expected = (x - cut).clip(0)
        np.testing.assert_allclose(found[:, j], expected if has_floor[j] else x, atol=1e-6)


def test_the_slopes_are_those_of_the_monotone_map_and_never_positive():
    x = np.random.default_rng(0).normal(size=(100, 4)) * [1, 1, 1, 0]
    y = x[::-1] * [0.25, 1, 3, 1] + 5
    weights = np.full(100, 0.01)
    np.testing.assert_allclose(
        _slopes(Atoms(x, weights), Atoms(y, weights)), [-0.75, 0, 0, 0], atol=1e-9
    )


def test_column_transport_weighs_the_examples_of_its_condition_by_distance():
    means, effects = np.array([[0.0], [3], [1], [1]]), np.array([[1.0], [2], [50], [70]])
    slopes, conditions = np.array([[-0.5], [0], [0], [0]]), np.array([[0.0], [0], [1], [0]])
    transport = ColumnTransport(
        means,
        effects,
        slopes,
        conditions,
        np.array([1, 1, 1, 0]),
        np.array([0, 4, 0, 0]),
        np.ones(1),
        2.0,
    )
    found = transport(np.array([[1.0], [1.0]]), np.array([[0.0], [1.0]]))
    np.testing.assert_allclose(found[:, 0], [(0.5 + 2 / 8) / (1 + 1 / 8), 50], rtol=1e-5)


def test_no_fold_sees_the_target_that_it_holds_out():
    """Components of all the examples would turn towards a response that only one of them has."""
    odd = AFTER[0].toarray()
    odd[:, 100:200] += 3
    found = [
        learnt(BEFORE[:4], [first, *AFTER[1:4]]) for first in (AFTER[0], sparse.csr_array(odd))
    ]
    usual, changed = (each.predicted["mean shift"] for each in found)
    np.testing.assert_allclose(changed[0].effect, usual[0].effect, atol=1e-5)
    assert (changed[1].effect - usual[1].effect)[100:200].min() > 0.5


def test_noise_gets_no_response():
    """The blend of the components takes noise for a small gain about one time in five."""
    noise = np.random.default_rng(0).normal(size=(4, 2, 6, 50, 520))
    fits = [learnt(list(before), list(after)) for before, after in noise]
    assert sum("learnt nothing" in "".join(found.doubts) for found in fits) >= 2
    predicted = [each for found in fits for each in found.predicted["blend"]]
    assert max(np.abs(each.effect).max() for each in predicted) < 0.25
    assert min(each.points().min() for each in predicted) < -2  # no floor here


def test_a_response_beyond_the_components_is_found():
    """It lies in one quiet column, and the two components follow loud ones."""
    before, after = np.random.default_rng(0).normal(size=(2, 6, 50, 520)) * np.r_[9, 9, [0.1] * 518]
    after[..., 7] += 2
    found = learnt(list(before), list(after), components=2, scale="common")
    assert not found.doubts
    assert found.predicted["blend"][0].effect[7] > 1.4
    assert abs(found.predicted["mean shift"][0].effect[7]) < 0.1


def test_a_column_in_other_units_does_not_take_the_components_over():
    rng = np.random.default_rng(0)

    def with_depths(groups):
        return [np.c_[rng.lognormal(8, 1, (50, 12)), x.toarray()] for x in groups]

    found = learnt(with_depths(BEFORE), with_depths(AFTER)).predicted["mean shift"][0]
    true = (AFTER[0].mean(0) - BEFORE[0].mean(0)).A1
    assert np.corrcoef(found.effect[12:][UP], true[UP])[0, 1] > 0.8


def test_a_single_population_gets_its_own_effect_in_every_column():
    found = learnt(BEFORE[:1], AFTER[:1])
    assert "So column transport predicts" in found.doubts[0]
    predictor, inputs = found.predictor, found.held_out.inputs
    (predicted,) = predictor.predict(inputs, np.empty((1, 0)), None, mtt.distributed.Layout())
    np.testing.assert_allclose(predicted.points().mean(0), AFTER[0].mean(0).A1, atol=2e-3)


def test_constant_columns_are_left_as_they_are():
    found = learnt([np.ones((5, 520))] * 2, [np.ones((5, 520))] * 2, head="flow")
    np.testing.assert_allclose(found.predicted["blend"][0].points(), 1, atol=1e-4)


@pytest.mark.slow
def test_the_estimator_takes_sparse_matrices_and_anndata_and_is_saved(tmp_path):
    def annotated(condition):
        return [rows(DATA, type=f"<i>T{i}", condition=condition) for i in range(5)]

    transport = mtt.sklearn.MeasureTransport(**TINY).fit(annotated("ctrl"), annotated("stim"))
    new = rows(DATA, type="<i>T5", condition="ctrl")
    (nu,) = transport.predict([new.copy()[:, np.arange(520)[::-1]]])
    true = AFTER[5].mean(0).A1
    assert abs(nu.mean() - true)[UP].mean() < abs(matrix(new).mean(0) - true)[UP].mean() / 4
    assert transport.score(BEFORE[5:], AFTER[5:]) > transport.score(BEFORE[5:], BEFORE[5:])

    mtt.save(transport, tmp_path / "saved")
    for again in (mtt.load(tmp_path / "saved"), pickle.loads(pickle.dumps(transport))):
        assert (again.n_features_in_, again.comparison_) == (520, transport.comparison_)
        np.testing.assert_allclose(again.predict(BEFORE[5:])[0].points, nu.points, atol=1e-5)
    with pytest.raises(ValueError, match="It lacks 'G519'"):
        transport.predict([new[:, :-1]])
    with pytest.raises(ValueError, match="fewer than the 520 columns"):
        transport.set_params(components=520).fit(BEFORE, AFTER)
