"""Patterns that stand for several columns."""

import polars as pl
import pytest
from fcs_files import stained

import mtt

TABLE = pl.DataFrame(
    {
        "CD id": ["a", "b"],
        "CD3 [Cd]": [1, 2],
        "cd notes": ["x", "y"],
        "CD4": [3, 4],
        "w*": [5, 6],
        "w2": [7, 8],
    }
)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ("CD*", ("CD3 [Cd]", "CD4")),
        (["CD4", "CD*"], ("CD4", "CD3 [Cd]")),
        ("cd?", ("CD4",)),
        ("*[Cd]", ("CD3 [Cd]",)),
        ("w*", ("w*",)),
    ],
)
def test_a_pattern_takes_the_columns_that_have_no_other_role(points, expected, suffix, tmp_path):
    path = tmp_path / f"cells{suffix}"
    if suffix == ".csv":
        path.write_text("A title\n\n" + TABLE.write_csv(separator=";"))
    else:
        (TABLE.write_parquet if suffix == ".parquet" else TABLE.write_excel)(path)
    found = mtt.read_table(path, group="CD id", points=points)
    assert found.columns.points == expected
    assert found["b",].points.tolist() == [[TABLE[name][1] for name in expected]]


def test_patterns_name_features_and_channels(tmp_path):
    found = mtt.read_table(TABLE, group="CD id", points="CD*", features="w?")
    assert (found.columns.space, found.columns.features) == (2, ("w*", "w2"))
    stained(tmp_path / "plate")
    plate = mtt.read_table(tmp_path / "plate", group="file", points="?", compensate=True)
    assert plate.columns.points == ("A", "B")


def test_a_pattern_that_fits_nothing_is_named():
    with pytest.raises(ValueError, match=r"no column that fits 'IL\*'. Its columns are 'CD id'"):
        mtt.read_table(TABLE, points="IL*")
