"""Input that has no density gets a message that names the cause."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import mtt

X = np.random.default_rng(0).normal(size=(250, 2))
A, B = X.T


def with_entry(value):
    x = X.copy()
    x[7, 1] = value
    return x


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        (with_entry(np.nan), {}, "NaN in row 7, column 1"),
        (with_entry(-np.inf), {}, "-inf in row 7, column 1"),
        (pl.DataFrame({"a": A, "b": [None, *B[1:]]}, strict=False), {}, "NaN in row 0, column 'b'"),
        (
            pd.DataFrame({"a": A, "city": "Oslo"}),
            {},
            "Column 'city' of sample must be real numbers",
        ),
        (pd.DataFrame(X, columns=["a", "a"]), {}, "several columns named 'a'"),
        (pl.DataFrame({"a": [True, None] * 9}), {}, "NaN in row 1, column 'a'"),
        (pd.Series(pd.date_range("2020", periods=9)), {}, "dates or times. Convert them"),
        (X[:3], {}, "dimension 2 needs at least 4 points, got 3"),
        ([], {}, "at least 3 points, got 0"),
        (X.T, {}, "250 columns.* at most 16 dimensions.* transpose"),
        (np.ones((100, 17)), {}, "17 columns.* at most 16 dimensions"),
        (np.ones((4, 5, 2)), {}, r"must have shape \(n, d\)"),
        (np.c_[A, np.full(250, 0.1)], {}, "column 1 is constant"),
        (np.c_[A, B, A], {}, "column 2 is a duplicate.* of column 0"),
        (
            pl.DataFrame({"C": A, "F": 1.8 * A + 32}),
            {},
            "column 'F' is a duplicate.* of column 'C'",
        ),
        (
            np.float32(np.c_[A, B, A + B]),
            {},
            "column 2 is a linear function of column 0 and column 1",
        ),
        (1e-60 * X, {}, "spread of column 0 .* Change its unit"),
        (X, {"weights": -np.ones(250)}, "non-negative"),
        (X, {"weights": np.ones(3)}, r"250 rows, so weights must have shape \(250,\)"),
        (X, {"weights": np.r_[1e6, np.ones(249)]}, "weights are so uneven"),
        (mtt.Measure(X), {"weights": np.ones(250)}, "has its own weights"),
        (X, {"draws": 2}, "at least 4 points, but draws is 2"),
        (X, {"draws": np.nan}, "draws must be a positive number"),
        (X, {"bounds": (0, None)}, r"column 1, which is outside the bounds \(0, inf\)"),
        (X, {"bounds": (9, -9)}, "need low < high"),
        (X, {"bounds": [(-9, 9)] * 3}, "one for each of the 2 columns"),
        (X, {"bounds": 0}, "one pair"),
        (pl.DataFrame({"a": A}), {"bounds": {"b": (0, 1)}}, "names 'b', but the columns are 'a'"),
        (X, {"network": "mine"}, "must be an mtt.DensityNetwork"),
        (X, {"anchors": 3}, "anchors must be a whole number of at least 16"),
    ],
)
def test_a_bad_sample_is_refused(sample, options, message):
    with pytest.raises(ValueError, match=message):
        mtt.density(sample, **options)


def test_shapes_are_checked_under_jit_too():
    with pytest.raises(ValueError, match="at most 16 dimensions"):
        jax.jit(mtt.density)(np.ones((100, 17)))


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        (X.T, r"x must have shape \(m, 2\)"),
        (with_entry(np.nan), "NaN in row 7, column 'b'"),
        (pd.DataFrame({"a": A, "c": B}), "x lacks 'b'"),
    ],
)
def test_bad_queries_are_refused(queries, message):
    with pytest.raises(ValueError, match=message):
        mtt.density(pd.DataFrame({"a": A, "b": B})).log_prob(queries)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (A, B[:-1], "250 and 249 rows"),
        (with_entry(np.nan), A + B**2, r"NaN in row 7, column 'x\[1\]'"),
        (A, np.zeros(250), "column 'y' is constant"),
        (A, np.exp(A), "column 'y' is a monotone function of column 'x'"),
        (np.ones((250, 9)), np.ones((250, 8)), "at most 16 dimensions"),
    ],
)
def test_bad_pairs_are_refused(x, y, message):
    with pytest.raises(ValueError, match=message):
        mtt.mutual_information(x, y)
