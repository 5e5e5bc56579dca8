"""AnnData as a table."""

import sys
import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
from cell_data import as_zarr
from oracles import assert_close
from scipy import sparse

import mtt
from mtt.cli import main
from mtt.tables import read_columns

X = np.arange(12, dtype="f").reshape(4, 3) ** 2


def annotated(x=X):
    obs = pd.DataFrame({"donor": pd.Categorical(["NA", "007", "NA", "NA"])}, index=list("wxyz"))
    data = anndata.AnnData(x, obs, pd.DataFrame(index=["CD3", "CD4", "HLA/DR"]))
    data.obsm["X_pca"] = -X[:, :2]
    return data


@pytest.mark.parametrize("matrix", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("source", ["memory", "view", "file", "backed"])
def test_anndata_reads_from_obs_x_and_obsm(matrix, source, tmp_path):
    data = annotated(matrix(X))
    data.write_h5ad(path := tmp_path / "a.h5ad")
    table = {"memory": data, "view": data[:4], "file": path}.get(source)
    if source == "backed":
        table = anndata.read_h5ad(path, backed="r")
    found = mtt.read_table(table, group="donor", points=["hla/dr", "CD3", "X_pca2"])
    assert list(found) == [("NA",), ("007",)]
    assert_close(found["NA",].points, np.c_[X[:, 2], X[:, 0], -X[:, 1]][[0, 2, 3]])


def test_keeping_all_of_an_anndata_keeps_its_annotations():
    others = read_columns(annotated(), ["CD3"], others=True).others
    assert (list(others), others["obs_names"].to_list()) == (["obs_names", "donor"], list("wxyz"))


def test_measures_are_written_as_anndata(tmp_path):
    measures = mtt.read_table(annotated(), group="donor", points=["CD3", "HLA/DR"])
    mtt.write_table(measures, tmp_path / "a.h5ad")
    found = anndata.read_h5ad(tmp_path / "a.h5ad")
    assert_close(found[:, "HLA/DR"].X[:, 0], X[[0, 2, 3, 1], 2])
    assert found.obs["donor"].tolist() == ["NA", "NA", "NA", "007"]
    assert_close(found.obs["weight"], [1 / 3, 1 / 3, 1 / 3, 1])
    with pytest.raises(ValueError, match="cannot have a column 'a/b'"):
        mtt.write_table(measures, tmp_path / "a.h5ad", group="a/b")


@pytest.mark.parametrize("length", [0, 100, -9])
def test_a_file_that_is_cut_short_is_named(length, tmp_path):
    annotated().write_h5ad(path := tmp_path / "a.h5ad")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"a\.h5ad is not a whole"):
        mtt.read_table(path, points="CD4")


def test_a_file_is_known_by_its_contents(tmp_path):
    annotated().write_h5ad(path := tmp_path / "a.h5ad")
    found = mtt.read_table(path.rename(tmp_path / "download"), points="CD4")
    assert_close(found[()].points, X[:, 1:2])


def test_a_missing_extra_gets_one_message(tmp_path, monkeypatch, capsys):
    (tmp_path / "a.h5ad").touch()
    monkeypatch.setitem(sys.modules, "anndata", None)
    columns = ["--group", "file", "--points", "CD4", "--target", "CD19"]
    assert main(["fit", str(tmp_path / "a.h5ad"), *columns, "--out", str(tmp_path / "run")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "pip install 'mtt[anndata]'" in line


def many_genes(matrix):
    x = np.random.default_rng(0).poisson(0.3, (200, 500)).astype("f")
    data = anndata.AnnData(matrix(x), var=pd.DataFrame(index=[f"g{j}" for j in range(500)]))
    return x, data


def test_a_view_takes_no_more_memory_than_its_copy():
    x, data = many_genes(np.asarray)
    kept = np.arange(200) % 10 > 0
    peaks = []
    for table in (data[kept].copy(), data[kept]):
        tracemalloc.start()
        found = mtt.read_table(table, points=["g499", "g0"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert_close(found[()].points, x[kept][:, [499, 0]])
    assert peaks[1] < peaks[0] + 3 * x.nbytes


def test_many_genes_of_a_sparse_matrix_take_one_pass(monkeypatch):
    x, data = many_genes(sparse.csr_matrix)
    slices, index = [], sparse.csr_array.__getitem__
    monkeypatch.setattr(
        sparse.csr_array, "__getitem__", lambda *both: slices.append(1) or index(*both)
    )
    found = mtt.read_table(data, points=list(data.var_names[:0:-1]))
    assert len(slices) == 1
    np.testing.assert_array_equal(found[()].points, x[:, :0:-1])


@pytest.mark.parametrize("source", ["memory", "view", "file"])
def test_frames_and_sparse_arrays_in_obsm_and_a_named_index_are_columns(source, tmp_path):
    data = annotated()
    data.obs.index.name = "barcode"
    data.obsm["counts"] = sparse.csr_matrix(X + 1)
    data.obsm["protein"] = pd.DataFrame({"CD4": X[:, 0] + 2, "IgM": X[:, 1] + 3}, data.obs_names)
    data.write_h5ad(path := tmp_path / "a.h5ad")
    table = {"memory": data, "view": data[:4], "file": path}[source]
    points = ["counts3", "CD4", "protein_CD4", "IgM", "protein2"]
    found = mtt.read_table(table, group=["barcode", "obs_names"], points=points)
    assert list(found) == [(name, name) for name in "wxyz"]
    expected = X[:, [2, 1, 0, 1, 1]] + [1, 0, 2, 3, 3]
    assert_close(np.vstack([mu.points for mu in found.values()]), expected)


@pytest.mark.parametrize(
    ("points", "names", "expected", "matrix"),
    [
        ("X", ["CD3", "CD4", "HLA/DR"], X, "X"),
        ("counts", ["CD3", "CD4", "HLA/DR"], X + 1, "layers/counts"),
        ("layers/counts", ["CD3", "CD4", "HLA/DR"], X + 1, "layers/counts"),
        ("X_pca", ["X_pca1", "X_pca2"], -X[:, :2], "obsm/X_pca"),
        ("protein", ["protein_CD4", "IgM"], X[:, :2] + 2, "obsm/protein"),
        ("CD*", ["CD3", "CD4"], X[:, :2], "X"),
        (["hla*", "X_pca"], ["HLA/DR", "X_pca1", "X_pca2"], np.c_[X[:, 2], -X[:, :2]], None),
    ],
)
@pytest.mark.parametrize("source", ["memory", "zarr"])
def test_points_take_a_whole_matrix_or_a_pattern(points, names, expected, matrix, source, tmp_path):
    data = annotated(sparse.csr_matrix(X))
    data.obs["x"] = data.obs["CD4"] = data.obs["CD8 score"] = -1.0  # which are not what is meant
    data.layers["counts"] = X + 1
    data.obsm["protein"] = pd.DataFrame(X[:, :2] + 2, data.obs_names, ["CD4", "IgM"])
    if source == "zarr":
        data = as_zarr(data, tmp_path / "cells.zarr")
    found = mtt.read_table(data, points=points)
    assert (list(found.columns.points), found.columns.matrix) == (names, matrix)
    assert_close(found[()].points, expected)


def test_many_genes_stay_sparse_until_a_data_set_needs_them():
    x, data = many_genes(sparse.csc_matrix)
    data.obs["half"] = np.arange(200) % 2
    found = mtt.read_table(data, group="half", points="X", arcsinh=2)
    assert sparse.issparse(found.points)
    assert_close(found["1",].points, np.arcsinh(x[1::2] / 2))
    mtt.Dataset(found, np.zeros(2), holdout=0)
    assert "g4 and 495 more" in repr(found)


def test_genes_of_one_name_and_an_empty_folder_are_refused(tmp_path):
    data = annotated()
    data.var_names = ["CD3", "CD3", "CD4"]
    with pytest.raises(ValueError, match=r"one name: 'CD3'.*var_names_make_unique"):
        mtt.read_table(data, points="X")
    (tmp_path / "a.zarr").mkdir()
    with pytest.raises(ValueError, match=r"a\.zarr is not a whole AnnData"):
        mtt.read_table(tmp_path / "a.zarr", points="X")
