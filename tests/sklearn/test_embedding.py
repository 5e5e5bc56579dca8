"""`MeasureEmbedding`, against POT."""

import itertools
import pickle

import numpy as np
import ot
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import mtt
from mtt.sklearn import MeasureEmbedding, _isometry
from mtt.sklearn._clouds import Clouds
from mtt.sklearn._data._arguments import samples_of

SMALL = {"n_components": 16, "steps": 200, "pairs": 900, "width": 8, "depth": 1, "max_atoms": 12}


def needles(count, seed):
    """Lopsided, and with one mean and one radius. Opposite ones have one covariance too."""
    rng = np.random.default_rng(seed)
    clouds = []
    for angle in rng.uniform(0, 2 * np.pi, count):
        along = np.linspace(0, 1, rng.integers(6, 13)) ** 6
        along = (along - along.mean()) / along.std()
        clouds.append(1e6 + 30 * np.outer(along, [np.cos(angle), np.sin(angle)]))
    return clouds


def exact(x, y):
    return ot.emd2([], [], ((x[:, None] - y) ** 2).sum(-1))


def squared_distance(u, v):
    return ((u - v) ** 2).sum()


X = needles(100, 0)


@pytest.fixture(scope="module")
def embedding():
    return MeasureEmbedding(**SMALL).fit(X)


@pytest.mark.slow
def test_distances_between_new_clouds_are_w2_in_their_units(embedding):
    new = needles(16, 1)
    true = np.array([exact(*pair) for pair in itertools.combinations(new, 2)])
    pairs = itertools.combinations(embedding.transform(new), 2)
    found = np.array([squared_distance(*pair) for pair in pairs])
    correlation = np.corrcoef(found, true)[0, 1]
    error = abs(found - true).mean() / true.mean()
    assert correlation > 0.95
    assert error < 0.2
    assert embedding.correlation_ == pytest.approx(correlation, abs=0.03)
    assert embedding.shape_correlation_ == pytest.approx(embedding.correlation_, abs=1e-4)
    assert embedding.relative_error_ == pytest.approx(error, rel=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-3, 1, 1e12])
def test_shifts_scalings_and_dirac_masses_are_exact(embedding, scale):
    x = np.random.default_rng(0).normal(size=(9, 2))
    clouds = [scale * y for y in (x, 3 * x + [5, -2], x[:1], x[1:2].repeat(3, 0))]
    vectors = embedding.transform(clouds)
    for i, j in itertools.combinations(range(4), 2):
        true = exact(clouds[i] / scale, clouds[j] / scale)
        found = squared_distance(vectors[i], vectors[j]) / scale**2
        assert found == pytest.approx(true, rel=1e-5)


@pytest.mark.slow
def test_it_reads_the_measure_and_not_its_list_of_atoms(embedding):
    x = np.random.default_rng(0).normal(size=(5, 2))
    weighted = mtt.Measure(np.r_[x, [[np.nan, 0]]], [2, 1, 1, 1, 1, 0])
    listed = np.r_[x[::-1], x[:1]]
    first, *others = embedding.transform([weighted, listed, np.tile(listed, (7, 1))])
    for other in others:
        np.testing.assert_allclose(other, first, rtol=0, atol=1e-4)


def test_the_figures_come_from_clouds_that_training_never_saw(monkeypatch):
    seen = {}

    def train(model, clouds, which, **_):
        seen["trained"] = set(which)
        return lambda clouds, which: np.ones((len(which), 14))

    def costs(self, pairs, _):
        seen["scored"] = set(pairs.ravel())
        return np.arange(len(pairs))

    monkeypatch.setattr(_isometry, "train", train)
    monkeypatch.setattr(Clouds, "costs", costs)
    MeasureEmbedding(**SMALL).fit(X)
    assert (len(seen["trained"]), len(seen["scored"])) == (90, 10)
    assert not seen["trained"] & seen["scored"]


def test_far_means_do_not_hide_an_untrained_network():
    rng = np.random.default_rng(0)
    apart = [x + rng.normal(0, 1000, 2) for x in X]
    untrained = MeasureEmbedding(**SMALL | {"steps": 1, "pairs": 1}).fit(apart)
    assert untrained.correlation_ > 0.999
    assert untrained.shape_correlation_ < 0.9


def test_the_parts_of_clouds_give_w2():
    rng = np.random.default_rng(0)
    x = [rng.normal(i, 1 + i, (3 + 2 * i, 3)) for i in range(4)] + [np.ones((1, 3))]
    clouds, pairs = (
        Clouds(samples_of(x).ragged()),
        np.array(list(itertools.combinations(range(5), 2))),
    )
    found = clouds.costs(pairs, clouds.shape_costs(pairs, 64))
    np.testing.assert_allclose(found, [exact(x[i], x[j]) for i, j in pairs], rtol=1e-5)


@pytest.mark.parametrize("dim", [2, 12])
def test_the_bias_of_compression_is_taken_out(dim):
    rng = np.random.default_rng(0)
    clouds = Clouds(samples_of(rng.normal(size=(12, 60, dim))).ragged())
    everyone = np.arange(12)
    shapes = [clouds.shape(i, 12) for i in everyone]
    bias = _isometry._compression_bias(clouds, everyone, shapes, rng)
    true = clouds.shape_costs(np.stack(np.triu_indices(12, 1), 1), 60)
    raw, mended = (_isometry._costs(shapes, everyone[None], b)[0] for b in (0, bias))
    raw, mended = (abs(x[np.triu_indices(12, 1)].mean() / true.mean() - 1) for x in (raw, mended))
    assert mended < 0.03 < raw


@pytest.mark.slow
def test_it_works_in_scikit_learns_tools(embedding):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(embedding)).transform(X[:3]), embedding.transform(X[:3])
    )
    assert len(embedding.get_feature_names_out()) == 16
    assert clone(embedding).get_params() == embedding.get_params()
    is_steep = [np.ptp(x[:, 1]) > np.ptp(x[:, 0]) for x in X]
    quick = clone(embedding).set_params(pairs=240, holdout=0)
    pipeline = make_pipeline(quick, KNeighborsClassifier(1))
    assert cross_val_score(pipeline, X, is_steep, cv=2).mean() > 0.9


@pytest.mark.slow
def test_dirac_masses_alone_in_many_dimensions():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(12, 1, 2)) @ rng.normal(size=(2, 20))
    embedding = MeasureEmbedding(**SMALL | {"steps": 2}).fit(points)
    assert embedding.relative_error_ < 1e-9
    assert np.isnan(embedding.shape_correlation_)


@pytest.mark.parametrize(
    ("settings", "count", "message"),
    [
        ({"n_components": 2}, 9, "n_components must be a whole number of at least 4"),
        ({"max_atoms": 1}, 9, "max_atoms must be a whole number of at least 2"),
        ({"pairs": 0}, 9, "pairs must be"),
        ({"width": 0}, 9, "width must be"),
        ({"holdout": 1}, 9, r"holdout must be a share in \[0, 1\), got 1"),
        ({}, 4, "X has 4 clouds, and holdout=0.1 sets 3 aside"),
    ],
)
def test_bad_settings_are_named(settings, count, message):
    with pytest.raises(ValueError, match=message):
        MeasureEmbedding(**settings).fit(X[:count])


@pytest.mark.slow
def test_bad_clouds_are_named(embedding):
    with pytest.raises(NotFittedError):
        MeasureEmbedding().transform(X)
    with pytest.raises(ValueError, match="X has 3 features, but MeasureEmbedding was fitted on 2"):
        embedding.transform([np.ones((4, 3))])
    with pytest.raises(ValueError, match=r"Row 1 of X\[0\] holds NaN"):
        embedding.transform([[[0, 0], [np.nan, 1]]])
