"""One AnnData in, and genes out."""

import re

import anndata
import jax
import numpy as np
import polars as pl
import pytest
from cell_data import DOWN, NAMES, ROLES, TINY, UP, as_zarr, cells, matrix, rows, texts_in_pictures
from scipy import sparse

import mtt
from mtt.cli import main
from mtt.runs import _populations
from mtt.sklearn._maps import _moved

ALL = cells()
NEW = rows(ALL, type="<i>T4").copy()
CONTROL = rows(NEW, condition="ctrl").copy()
STIM = {"condition": "stim"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It is trained on four types. The fifth is in the table too, but only untreated."""
    folder = tmp_path_factory.mktemp("genes")
    known = ALL[(ALL.obs["type"] != "<i>T4") | (ALL.obs["condition"] == "ctrl")]
    mtt.fit_table(known, **ROLES, out=folder, progress=False, **TINY)
    return folder


def test_an_anndata_comes_back_with_each_treatment_in_obs(run):
    before = NEW.copy()
    found = mtt.predict_table(run, NEW)
    assert (before.X != NEW.X).nnz == 0
    assert NEW.obs.equals(before.obs)

    assert found.obs["condition"].tolist() == ["=off"] * 60 + ["stim"] * 60
    assert found.obs_names[:60].equals(CONTROL.obs_names)
    assert found.obs_names.is_unique
    assert (found.obs["weight"] == 70).all()
    assert found.var.equals(NEW.var)
    assert sparse.issparse(found.X)
    assert found.X.min() == 0
    both = anndata.concat({"real": NEW, "predicted": found}, label="source", index_unique="-")
    assert both.shape == (300, len(NAMES))

    for condition, genes in {"stim": UP, "=off": DOWN}.items():
        ours, true = (matrix(rows(x, condition=condition)).mean(0) for x in (found, NEW))
        effect = true - matrix(CONTROL).mean(0)
        assert np.linalg.norm((ours - true)[genes]) < 0.25 * np.linalg.norm(effect[genes])


def test_each_cell_keeps_its_own_expression(run):
    ours, own = matrix(mtt.predict_table(run, NEW, given=STIM))[:, 60:], matrix(CONTROL)[:, 60:]
    assert np.corrcoef((ours - ours.mean(0)).ravel(), (own - own.mean(0)).ravel())[0, 1] > 0.95
    unchanged = mtt.predict_table(run, NEW, given=STIM, method="no change")
    np.testing.assert_allclose(matrix(unchanged), matrix(CONTROL), atol=1e-4)


def test_the_correlation_is_of_the_effects_on_the_genes_that_change_most(run):
    scores = mtt.evaluate_table(run, NEW)
    before, true = matrix(CONTROL).mean(0), matrix(rows(NEW, **STIM)).mean(0)
    top = np.argsort(-abs(true - before))[:50]
    for method in ("blend", "mean shift", "column transport"):
        ours = matrix(mtt.predict_table(run, NEW, given=STIM, method=method)).mean(0)
        expected = np.corrcoef((ours - before)[top], (true - before)[top])[0, 1]
        found = scores.by_group["<i>T4, stim"][method]["effect correlation"]
        assert found == pytest.approx(expected, abs=1e-4)
    assert scores.figures["no change"]["effect correlation"] == 0
    assert scores.figures["blend"]["energy"] < scores.figures["no change"]["energy"] / 10
    assert sum(scores.shares.values()) == pytest.approx(1)


@pytest.mark.parametrize("form", ["shuffled genes", "dense", "csc", "no condition", "zarr", "csv"])
def test_the_form_of_the_table_changes_no_prediction(form, run, tmp_path):
    expected, table = matrix(mtt.predict_table(run, NEW, given=STIM)), NEW.copy()
    if form == "shuffled genes":
        extra = anndata.AnnData(table.X[:, :2], var={"var_names": ["new1", "new2"]}, obs=table.obs)
        table = anndata.concat([extra, table[:, ::-1]], axis=1, merge="same")
    elif form in ("dense", "csc"):
        table.X = table.X.toarray() if form == "dense" else table.X.tocsc()
    elif form == "no condition":
        table = anndata.AnnData(CONTROL.X, CONTROL.obs[["type"]], CONTROL.var)
    elif form == "zarr":
        table = as_zarr(table, tmp_path / "cells.zarr")
    else:
        NEW.obs.join(NEW.to_df()).drop(columns="weight").to_csv(table := tmp_path / "cells.csv")
    mtt.predict_table(run, table, given=STIM, out=tmp_path / "out.h5ad")
    found = anndata.read_h5ad(tmp_path / "out.h5ad")
    assert list(found.var_names) == NAMES
    assert set(found.obs["condition"]) == {"stim"}
    np.testing.assert_allclose(matrix(found), expected, atol=1e-4)


def test_the_loaded_model_takes_genes_and_predicts_the_same(run):
    model, mu = mtt.load(run).given([0, 1]), mtt.Measure(matrix(CONTROL))
    expected = matrix(mtt.predict_table(run, NEW, given=STIM))
    nu, queried = jax.jit(lambda model: (model(mu), model.body(mu, mu.points[:5])))(model)
    np.testing.assert_allclose(nu.points, expected, atol=1e-3)
    np.testing.assert_allclose(queried, expected[:5], atol=1e-3)


def test_the_command_writes_blocks_and_never_fills_the_matrix(run, tmp_path, monkeypatch, capsys):
    ALL.write_h5ad(source := tmp_path / "all.h5ad")
    contents, expected = source.read_bytes(), mtt.predict_table(run, ALL)
    monkeypatch.setattr(_moved, "_BLOCK", 5000)
    monkeypatch.setattr(_moved, "_CACHED", 5000)
    sizes = []
    for kind in (sparse.csr_array, sparse.csc_array, sparse.csr_matrix):

        def toarray(x, *arguments, original=kind.toarray, **options):
            sizes.append(np.prod(x.shape))
            return original(x, *arguments, **options)

        monkeypatch.setattr(kind, "toarray", toarray)
    out = tmp_path / "out.h5ad"
    assert main(["predict", str(run), str(source), "--out", str(out), "--quiet"]) == 0
    assert 0 < max(sizes) <= 5000
    assert capsys.readouterr() == ("", "")
    assert source.read_bytes() == contents
    found = anndata.read_h5ad(out)
    assert found.obs.to_dict() == expected.obs.to_dict()
    assert abs(found.X - expected.X).max() < 1e-4


def test_a_frame_has_the_same_genes_unless_they_are_too_many(run, tmp_path, monkeypatch):
    NEW.write_h5ad(source := tmp_path / "new.h5ad")
    frame = mtt.predict_table(run, source, given=STIM, out=tmp_path / "out.parquet")
    assert frame.columns == ["type", "condition", *NAMES, "weight"]
    assert pl.read_parquet(tmp_path / "out.parquet").equals(frame)
    expected = matrix(mtt.predict_table(run, NEW, given=STIM))
    np.testing.assert_allclose(frame[:, 2:-1].to_numpy(), expected, atol=1e-5)
    monkeypatch.setattr(_populations, "_MOST_IN_A_FRAME", 1000)
    with pytest.raises(ValueError, match=r"too many for a frame.*\.h5ad"):
        mtt.predict_table(run, source, out=tmp_path / "out.csv")


def with_x(x):
    return anndata.AnnData(x, NEW.obs, NEW.var)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (with_x(NEW.layers["counts"]), "look like raw counts"),
        (NEW[:, 8:], r"no column '<b>\$IFIT\$1', and lacks 'G1', .* and 2 more too"),
        (rows(NEW, **STIM), "no row with the control 'ctrl': 'condition' holds 'stim'"),
        (ALL[~ALL.obs_names.isin(CONTROL.obs_names)], "no control rows.* for '<i>T4'"),
        (
            with_x(sparse.csr_matrix(matrix(NEW) + np.where(np.eye(180, 520, 3), np.nan, 0))),
            "row 1, column 'G3'",
        ),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(table, message, run, tmp_path):
    with pytest.raises(ValueError, match=message):
        mtt.predict_table(run, table, out=tmp_path / "out.h5ad")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change", [np.expm1, np.zeros_like, lambda x: (x - x.mean(0)) / (x.std(0) + 0.1)]
)
def test_another_transform_gets_a_warning(change, run):
    with pytest.warns(UserWarning, match="transformed in the same way"):
        mtt.predict_table(run, with_x(change(1.5 * matrix(NEW))), given=STIM, method="mean shift")


def test_the_report_leads_with_the_result_and_keeps_names_as_text(run):
    page = (run / "report.html").read_text(encoding="utf-8")
    assert re.findall("<h[12]>(.*?)</h", page.replace("&#x27;", "'")) == [
        "For groups that it never saw, mtt predicts the response clearly better than assuming no "
        "change.",
        "Each group's scores",
        "Predicted against true effects",
        "The markers that respond",
        "All methods",
        "Settings",
    ]
    assert "<th>&lt;i&gt;T0, =off</th>" in page
    assert "have no treated rows, and are not used: &#x27;&lt;i&gt;T4" in page
    assert not re.search("<i>|<b>|http", page)
    texts = texts_in_pictures(page)
    drawn = [j for j, name in enumerate(NAMES) if name in texts]
    assert len(drawn) >= 12
    assert max(drawn) < 60  # only those that respond
    assert "<i>T0, stim" in texts


@pytest.mark.slow
@pytest.mark.parametrize("sick_cells", [10, 50])
def test_genes_give_labels_and_each_cells_influence(sick_cells, tmp_path):
    """Of the 50 cells of a sick sample, a few respond, or else all do."""
    data = cells(1, 1100, ("ctrl", "stim"))
    control, responding = (rows(data, condition=x) for x in ("ctrl", "stim"))
    samples, places = np.divmod(np.arange(1200), 50)
    responds = (samples % 2 == 0) & (places < sick_cells)
    data = anndata.concat([control[: (~responds).sum()], responding[: responds.sum()]])
    data.obs["sample"] = np.r_[samples[~responds], samples[responds]]
    data.obs["state"] = np.where(data.obs["sample"] % 2, "healthy", "sick")
    roles = {"group": "sample", "points": "X", "label": "state", "components": 2}
    scores = mtt.fit_table(data, **roles, out=tmp_path, progress=False, **TINY)
    assert scores.figures["ridge regression"]["accuracy"] == pytest.approx(1)

    found = mtt.predict_table(tmp_path, data, influence=True, keep="condition")
    assert found.columns == ["sample", "condition", "state", "influence on sick"]
    means = dict(found.group_by("condition").agg(pl.mean("influence on sick")).rows())
    assert means["stim"] > 0 > means["ctrl"] or sick_cells == 50
    texts = texts_in_pictures((tmp_path / "report.html").read_text(encoding="utf-8"))
    drawn = [j for j, name in enumerate(NAMES) if name in texts]
    assert len(drawn) == 12
    assert set(drawn) <= set(UP)
