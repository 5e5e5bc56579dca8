"""Files as people save them read as the clean one does, and all others get a message."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import mtt
from mtt.tables import _cells

CLEAN = "land,year,age,people\nCôte,007,2.5,1200\nNA,1950,-1,0.5\nCôte,007,10,3600\n"
COLUMNS = {"group": ["land", "year"], "points": ["age"], "weight": "people"}
EXPECTED = [(("Côte", "007"), [[2.5], [10]], [0.25, 0.75]), (("NA", "1950"), [[-1]], [1])]
FRAME = {
    "land": ["Côte", "NA", "Côte"],
    "year": ["007", "1950", "007"],
    "age": [2.5, -1.0, 10.0],
    "people": [1200.0, 0.5, 3600.0],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def contents(table):
    return [(key, mu.points.tolist(), mu.weights.tolist()) for key, mu in table.items()]


@pytest.fixture
def read(tmp_path):
    def read(data, **columns):
        path = tmp_path / "table [1].csv"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return mtt.read_table(path, **COLUMNS | columns)

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.rstrip(),
        *(CLEAN.encode(x) for x in ("utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,,,\n", ",\n", "\n \n")),
        *(CLEAN.replace(",", delimiter) for delimiter in ("\t", ";", "|", " , ")),
        EUROPEAN,
        EUROPEAN.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
        EUROPEAN.replace("1200", "1.200").replace("3600", "3 600,0"),
        '"Census" of 1950\n' + CLEAN,
        "sep=;\n" + EUROPEAN,
        CLEAN.replace("1200", '"1,200"').replace("-1", "−1"),
        CLEAN.replace("2.5", '"2,5"').replace("0.5", '"0,5"'),
        CLEAN.replace("3600", "+3.6E3").replace("NA", '"NA"'),
        'People, by age; "thousands"\n\nage\n' + CLEAN,
        CLEAN.replace("land,year,age,people", " Land,YEAR ,\u00a0Age,people  "),
        "".join(f'"a,\nb",{line},5" disk\n' for line in CLEAN.splitlines()),
    ],
)
def test_a_file_as_people_save_it(data, read):
    assert contents(read(data)) == EXPECTED


def test_frames_parquet_and_arrays(tmp_path):
    pl.DataFrame(FRAME).write_parquet(tmp_path / "a[1].parquet")
    np.savez(tmp_path / "a.npz", **FRAME)
    categories = pd.DataFrame(FRAME).astype({"land": "category", "age": "Float64"})
    frames = pl.DataFrame(FRAME), pl.LazyFrame(FRAME), categories.set_index("year")
    for source in (*frames, pd.DataFrame(FRAME), tmp_path / "a[1].parquet", tmp_path / "a.npz"):
        assert contents(mtt.read_table(source, **COLUMNS)) == EXPECTED


def test_the_mapping(read):
    table = read(CLEAN, group=(), weight=None)
    assert list(table) == [()]
    assert table[()].points[:, 0].tolist() == [2.5, -1, 10]
    numbered = mtt.read_table(pl.DataFrame({"g": [7, 3], "x": [1, 2]}), group="g", points="x")
    assert list(numbered) == [("7",), ("3",)]
    assert (7,) not in numbered
    with pytest.raises(KeyError, match="tuples of text"):
        numbered[7]


def test_an_exact_name_goes_before_one_in_another_case(read):
    assert read("x,X\n1,2\n", group=(), points=["X", "x"], weight=None)[()].points.tolist() == [
        [2, 1]
    ]


def test_rows_keep_their_numbers_across_chunks(read):
    text = "Title\n" + CLEAN + "\nNA,1950,3,1\n" * 9000
    assert read(text)["NA", "1950"].size == 9001
    with pytest.raises(ValueError, match="row 18006, column 'age': 'old' is not a finite number"):
        read(text + "NA,1950,old,1\n")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.replace("age", "years"), "no column 'age'. Its columns are 'land', 'year', 'years'"),
        ("Title\n" + EUROPEAN.replace("age", "x"), "Its columns are 'land', 'year', 'x', 'people'"),
        ("land,year,Age,AGE,people\na,1,1,1,1", "2 columns that could be 'age': numbers 3 and 4"),
        (CLEAN.replace("-1", ""), "row 3, column 'age': the cell is empty"),
        (CLEAN.replace("NA", " "), "row 3, column 'land': the cell is empty"),
        *(
            (CLEAN.replace("-1", x), f"row 3, column 'age': '{x}' is not")
            for x in ("NaN", "inf", "1_0", "5%")
        ),
        (CLEAN.replace("-1", "1e39"), "row 3, column 'age': the number is too large"),
        (CLEAN.replace("3600", "-2"), "row 4, column 'people': the weight -2 is negative"),
        (CLEAN.replace("0.5", "0"), r"row 3.*all weights of the group \('NA', '1950'\) are zero"),
        (CLEAN.replace("2.5", "2,5"), "row 2 has 5 cells, but the header has 4"),
        (CLEAN + "Source: a census\n", "row 5 has 1 cell, but the header has 4"),
        (CLEAN.replace("NA", '"NA'), "row 3: a quote is out of place or never closed"),
        (EUROPEAN.replace("-1", "-1.5"), "row 3, column 'age': '-1.5' has another decimal mark"),
        ("land;year;age;people\na;1;2;1.200\n", "'1.200' could be 1.2 or 1200"),
        ("land\tyear\tage\tpeople\na\t1\t2\t1,200\n", "'1,200' could be 1200 or 1.2"),
        (CLEAN.encode() + "é,1,1,1".encode("cp1252"), "not all in one of the encodings"),
        ("land\tyear\tage\tpeople\tz\na\t1\t2\t1.200\t2,5\n", "'1.200' could be 1.2 or 1200"),
        ("land;year;age;people;z\na;1;2;1,200;2.5\n", "'1,200' could be 1200 or 1.2"),
        ("country,1950,1955\nNew Zealand,NA,NA\n", "Its columns are 'country', '1950', '1955'"),
        ("", "is empty"),
        ("land,year,age,people\n\n", "a header, but no rows"),
        (b"PK\x03\x04...", "a workbook"),
        (b"PAR1...", "not a whole Parquet file"),
    ],
)
def test_what_cannot_be_read_is_named(data, message, read):
    with pytest.raises(ValueError, match=message):
        read(data)


def test_three_decimals_are_read_as_the_delimiter_suggests(read):
    for text in ("land;year;age;people\na;1;1,250;1\n", "land,year,age,people\na,1,1.250,1\n"):
        assert read(text)["a", "1"].points.tolist() == [[1.25]]


@pytest.mark.parametrize("twin", ["Co\u0302te", "Cô\u200bte"])
def test_keys_that_only_look_alike_get_a_warning(twin, read):
    with pytest.warns(UserWarning, match="look alike") as caught:
        assert len(read(CLEAN.replace("Côte", twin, 1))) == 3
    assert "tests" in Path(caught.pop(UserWarning).filename).parts  # and not a line of mtt


def test_rows_between_stray_quotes_are_not_dropped_in_silence(read):
    with pytest.warns(UserWarning, match="row 2: a quoted cell holds lines that look like rows"):
        read('land,year,age,people,note\na,1,1,1,"big\na,1,2,1,ok\na,1,3,1,5"\n')


def test_names_that_polars_takes_for_patterns(tmp_path):
    columns = {"group": "^a.*$", "points": "*"}
    mtt.write_table(
        mtt.read_table(pl.DataFrame({"^a.*$": ["k"], "*": [1]}), **columns), tmp_path / "a.csv"
    )
    assert contents(mtt.read_table(tmp_path / "a.csv", **columns)) == [(("k",), [[1]], [1])]


def test_data_above_the_header_is_not_dropped_in_silence(read):
    with pytest.warns(UserWarning, match="row 1 looks like data"):
        read("NA,1950,3,1\n" + CLEAN)


@pytest.mark.parametrize("frame", [pl.DataFrame, pd.DataFrame])
@pytest.mark.parametrize(("column", "values"), [("age", [1, None, 3]), ("land", ["a", None, "b"])])
def test_a_frames_missing_value_is_named(frame, column, values):
    with pytest.raises(ValueError, match=f"row 2, column '{column}': the cell is empty"):
        mtt.read_table(frame(FRAME | {column: values}), **COLUMNS)


@pytest.mark.parametrize("limit", ["MOST_ROWS", "MOST_BYTES"])
def test_a_table_past_the_limit_is_refused(limit, read, monkeypatch):
    monkeypatch.setattr(_cells, limit, 2)
    with pytest.raises(ValueError, match="is too large"):
        read(CLEAN)


def test_bad_arguments(read, tmp_path):
    with pytest.raises(ValueError, match="'age' is named twice"):
        read(CLEAN, weight="age")
    with pytest.raises(ValueError, match="points must be the names"):
        read(CLEAN, points=[2])
    with pytest.raises(FileNotFoundError, match="does not exist"):
        mtt.read_table(tmp_path / "absent.csv", points="x")


def test_measures_from_npz(tmp_path):
    path = tmp_path / "mu.npz"
    np.savez(path, points=np.arange(4).reshape(2, 2, 1), weights=[[1, 3], [1, 0]], times=np.eye(2))
    assert mtt.Measure.from_npz(path).mean().tolist() == [[0.75], [2]]
    with pytest.raises(ValueError, match=r"Measure\.from_npz"):
        mtt.read_table(path, points="x")
    np.savez(path, points=[[1]], weight=[1])
    with pytest.raises(ValueError, match="it holds points, weight"):
        mtt.Measure.from_npz(path)
    np.savez(path, points=np.array([None]))
    for _ in ("pickled", "truncated"):
        with pytest.raises(ValueError, match="file of plain arrays"):
            mtt.Measure.from_npz(path)
        path.write_bytes(path.read_bytes()[:-30])
