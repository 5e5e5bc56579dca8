"""Data one step away from the usual, on which an estimator must still be right."""

import numpy as np
import pandas as pd
import pytest
from estimator_problems import SMALL
from scipy.spatial.distance import cdist, pdist
from sklearn.metrics import log_loss, r2_score, roc_auc_score

from mtt.sklearn import MeasureClassifier, MeasureRegressor, MeasureTransport

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]


def test_coin_flips_teach_nothing_and_the_estimator_says_so():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 8, 2)), np.arange(300) % 2
    with pytest.warns(UserWarning, match="learnt nothing"):
        classifier = MeasureClassifier(steps=200, **SMALL).fit(x[:100], y[:100])
    assert classifier.comparison_.shares["commonest class"] == 1
    assert log_loss(y[100:], classifier.predict_proba(x[100:])) == pytest.approx(np.log(2), 0.01)


@pytest.mark.parametrize("atoms", [500, 20_000])
def test_one_atom_decides_however_large_its_group(atoms):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((60, atoms, 10), "f"), np.arange(60) % 2
    x[1::2, 7, 9] = 12
    classifier = MeasureClassifier(steps=150, **SMALL).fit(x[:40], y[:40])
    for method in ("pooling network", None):
        assert roc_auc_score(y[40:], classifier.decision_function(x[40:], method=method)) == 1


def test_a_few_cells_with_an_unusual_combination_of_usual_markers():
    rng = np.random.default_rng(0)
    types = 4 * np.kron(np.eye(3), [1, 1])
    x, y = (
        types[rng.integers(3, size=(60, 3000))] + rng.normal(size=(60, 3000, 6)),
        np.arange(60) % 2,
    )
    x[1::2, :15] = types[0] + types[1] + rng.normal(size=(30, 15, 6))
    classifier = MeasureClassifier(steps=200, **SMALL).fit(x[:40], y[:40])
    assert roc_auc_score(y[40:], classifier.decision_function(x[40:])) == 1


def test_the_largest_of_many_values():
    x = np.random.default_rng(0).exponential(size=(120, 2000, 1))
    regressor = MeasureRegressor(steps=400, **SMALL).fit(x[:100], x[:100].max((1, 2)))
    assert regressor.score(x[100:], x[100:].max((1, 2))) > 0.95


def test_a_code_for_a_missing_value_and_inputs_in_other_units():
    x = np.random.default_rng(0).normal(50, 10, (200, 8, 2))
    y = x[..., 0].mean(1)
    x[3, 2, 0] = 999999
    frames = [pd.DataFrame(bag, columns=["CD4", "CD8"]) for bag in x]
    with pytest.warns(UserWarning, match="'CD4' holds 999999, so far from its other values"):
        regressor = MeasureRegressor(steps=20, **SMALL).fit(frames[:150], y[:150])
    assert r2_score(y[150:], regressor.predict(frames[150:])) > 0.999
    with pytest.warns(UserWarning, match="'CD4' lies far outside.* 2 of the 2 groups"):
        regressor.predict([1000 * frame for frame in frames[-2:]])


def test_a_marker_keeps_its_spread_beside_a_column_in_huge_units():
    rng = np.random.default_rng(0)

    def cells(place):
        marker = place * rng.choice([-1, 1], (8, 200)) + rng.normal(size=(8, 200))
        return np.dstack([rng.normal(5e4, 1e4, (8, 200)), marker])

    transport = MeasureTransport(steps=400, **SMALL | {"width": 16}).fit(cells(2), cells(5))
    large, marker = np.vstack([nu.points for nu in transport.predict(cells(2))]).T
    assert np.abs(marker).mean() == pytest.approx(5, abs=0.4)
    assert np.abs(marker).std() == pytest.approx(1, abs=0.4)
    assert large.std() == pytest.approx(1e4, rel=0.15)


def test_no_method_makes_a_cell_that_could_not_exist():
    """Under arcsinh, a cell a little outside the range is millions outside it in counts."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(
        np.exp(rng.normal(1, 1, (2, 3, 200, 2)) + np.reshape([0, 0, 1, 0], (2, 1, 1, 2)))
    )
    counts[0, :, :, 1] *= rng.random((3, 200)) < 0.02  # so that a linear map must stretch a lot
    before, after = np.arcsinh(counts / 5)
    transport = MeasureTransport(steps=20, **SMALL | {"width": 16}).fit(before, after)
    for method in transport.comparison_.figures:
        found = 5 * np.sinh([nu.points for nu in transport.predict(before, method=method)])
        assert -1e-3 < found.min() <= found.max() < 1.001 * counts.max()


def test_populations_that_swap_places_and_change_their_unit():
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 5, (24, 1, 2))
    before, after = centres + rng.normal(size=(2, 24, 40, 2))
    transport = MeasureTransport(steps=100, **SMALL | {"width": 16})
    transport.fit(before[:20], -3 * after[:20])
    assert "mean shift" not in repr(transport.comparison_).partition("goes on from")[2]
    inner = np.abs(centres[20:, 0]).max(1).argmin() + 20
    (nu,) = transport.predict(before[inner, None])
    np.testing.assert_allclose(nu.mean(), -3 * centres[inner, 0], atol=2)
    np.testing.assert_allclose(np.std(nu.points, axis=0), 3, rtol=0.35)


def test_a_new_type_of_cell_responds_as_its_close_relative_did():
    """As among blood cells, two of the four known types are close, and a third is near the new."""
    rng = np.random.default_rng(0)
    centres, effects = rng.normal(size=(2, 3, 1, 30))[:, [0, 1, 2, 2, 0]]
    centres[3:] += 0.1 * rng.normal(size=(2, 1, 30))
    before, after = centres + rng.normal(size=(2, 5, 150, 30))
    after += 1 + 0.3 * effects + 0.3 * centres
    transport = MeasureTransport(steps=60, **SMALL | {"width": 16, "folds": 4})
    transport.fit(before[:4], after[:4])

    def energy(x):
        return 2 * cdist(x, after[4]).mean() - pdist(x).mean() - pdist(after[4]).mean()

    (nu,) = transport.predict(before[4:])
    assert energy(nu.points) < energy(before[4] + (after - before)[:4].mean((0, 1))) / 3
    assert np.std(nu.points, axis=0).mean() == pytest.approx(1, rel=0.1)
