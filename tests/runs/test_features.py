"""Features in tables, estimators and runs."""

import pickle

import numpy as np
import polars as pl
import pytest
from flax import nnx

import mtt
from mtt.cli import main

COLUMNS = {"group": "well", "points": ["x", "y"], "features": "charge"}


def particles(seed, moved):
    """A field drives the two charges through each other."""
    rng = np.random.default_rng(seed)
    charge = np.tile([0.1, 0.7], 6 * 24)
    x, y = 0.3 * rng.normal(size=(2, len(charge)))
    x += np.where(charge < 0.5, -1, 1) * (-1 if moved else 1)
    return pl.DataFrame({"well": np.arange(len(x)) // 48, "charge": charge, "x": x, "y": y})


def networks(model):
    return [
        part for _, part in nnx.iter_modules(model) if isinstance(part, mtt.GeometricTransformer)
    ]


def test_a_table_puts_its_features_after_the_places(tmp_path):
    frame = particles(0, False)
    table = mtt.read_table(frame, **COLUMNS)
    np.testing.assert_allclose(table["0",].points, frame["x", "y", "charge"][:48], atol=1e-6)
    assert pickle.loads(pickle.dumps(table)).columns.space == 2
    with pytest.raises(ValueError, match="'x'"):
        mtt.read_table(frame, points=["x", "y"], features="x")
    with pytest.raises(ValueError, match="arcsinh might be meant for the places or"):
        mtt.read_table(frame, **COLUMNS, arcsinh=5)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_a_run_carries_the_features_and_moves_each_species_its_own_way(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = particles(0, False)
    before.write_csv("before.csv")
    particles(1, True).write_csv("after.csv")
    flags = "--group well --points x y --features charge --steps 150 --width 16 --depth 1 --folds 2"
    for _ in range(2):  # the second call finds the run finished
        assert main(f"fit before.csv {flags} --target-table after.csv --out run".split()) == 0
    assert {network.space for network in networks(mtt.load("run"))} == {2}
    for method in ("blend", "transformer", "mean shift"):
        predicted = mtt.predict_table("run", "before.csv", method=method)
        assert predicted["charge"].equals(before["charge"])
        if method != "mean shift":
            means = predicted.group_by("charge").agg(pl.mean("x")).sort("charge")["x"]
            np.testing.assert_allclose(means, [1, -1], atol=0.25)


def test_an_estimator_takes_the_places_of_a_table(tmp_path):
    table = mtt.read_table(
        particles(0, False).with_columns(pl.col("y") + pl.col("well")), **COLUMNS
    )
    regressor = mtt.sklearn.MeasureRegressor(steps=2, width=4, depth=1, folds=2)
    regressor.fit(table, np.arange(6.0))
    mtt.save(regressor, tmp_path)
    assert {network.space for network in networks(mtt.load(tmp_path).model_)} == {2}
    with pytest.raises(ValueError, match="space=4 counts the leading columns"):
        regressor.set_params(space=4).fit(table, np.arange(6.0))
