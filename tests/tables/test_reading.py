"""Files as people save them read as the clean one does, and all others get a message."""

import bz2
import contextlib
import gzip
import lzma
import tracemalloc
from datetime import UTC, datetime, time
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from table_files import workbook, zipped
from xopen import xopen

import mtt
from mtt.tables import _raw_table, _unpack, read_columns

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
FROM_R = """"land" "year" "age" "people" "note"
"1" "Côte" "007" 2.5 1200 "a 5\\" disk"
"2" "NA" "1950" -1 0.5 ""
"3" "Côte" "007" 10 3600 NA
"""
ALIGNED = """People by land, year and age people
  land   year    age   people
  Côte    007    2.5     1200

  NA     1950     -1      0.5
  Côte    007     10     3600
"""
ROWS = [["land", "year", "age", "people"], *zip(*FRAME.values(), strict=True)]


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
        "".join(f'"C:\\",{line},5"\n' for line in CLEAN.splitlines()),
        FROM_R,
        "\n".join(
            f"{i or ''}\t{x}".lstrip() for i, x in enumerate(CLEAN.replace(",", "\t").splitlines())
        ),
        ALIGNED,
        ALIGNED.replace(".", ",").encode("cp1252"),
        *(mark + CLEAN.replace(",", " ") for mark in ("", "# ", "//")),
        "".join(f'{line}\t"Big" cell\t"open\n' for line in CLEAN.replace(",", "\t").splitlines()),
        *(codec.compress(EUROPEAN.encode("cp1252")) for codec in (gzip, bz2, lzma)),
        zipped({"census/a.csv": CLEAN, "__MACOSX/census/._a.csv": "junk"}),
        workbook(ROWS),
        workbook([["Notes"]], [[], [None, "Census"], *([None, *row] for row in ROWS)]),
        workbook([line.split(";") for line in EUROPEAN.split()]),
    ],
    ids=lambda data: ascii(data[:30]) if isinstance(data, str) else "bytes",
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


def test_an_optional_column_is_read_if_the_table_has_it(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN, encoding="utf-8")
    for source in (tmp_path / "a.csv", pl.DataFrame(FRAME)):
        table = read_columns(source, ["age"], optional=["Year", "absent", "AGE"], others=True)
        assert (list(table.columns), list(table.others)) == (["age", "Year"], ["land", "people"])
        assert table.text("Year").to_list() == FRAME["year"]


@pytest.mark.parametrize("key", ["€5", "ÄÖÜ", "°C", "東京"])
def test_valid_utf_8_is_never_taken_for_another_encoding(key, read):
    table = read(f'{key},x,note\n{key},1.00,5" disk\n', group=key, points="x", weight=None)
    assert list(table) == [(key,)]


def test_rows_keep_their_numbers_in_a_long_file(read):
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
        (CLEAN.encode() + b"\x81,1,1,1", "not text in one of the encodings"),
        (CLEAN.replace("NA", '"N"A'), "row 3: a quote is out of place or never closed"),
        (
            "land,year,age,people\na,1,old,1\n",
            "column 'age': .* the whole column is text. Leave it out",
        ),
        (gzip.compress(CLEAN.encode())[:-9], "compressed file that is damaged"),
        (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "holds 2 files: 'a.csv', 'b.csv'"),
        (zipped({"[Content_Types].xml": "", "word/document.xml": ""}), "not a workbook that can"),
        ("land,year,age,people\na,1,2,5,1\nb,1,3,5,1\n", "decimal comma. Or, if each row begins"),
        ("land year age people\na 1 2 3\nb 1 2\n", "row 3 has 3 cells, but the header has 4"),
        ("land  year  x  people\na  1  2  3\n", "Its columns are 'land', 'year', 'x', 'people'"),
        ("land\tyear\tage\tpeople\tz\na\t1\t2\t1.200\t2,5\n", "'1.200' could be 1.2 or 1200"),
        ("land;year;age;people;z\na;1;2;1,200;2.5\n", "'1,200' could be 1200 or 1.2"),
        ("country,1950,1955\nNew Zealand,NA,NA\n", "Its columns are 'country', '1950', '1955'"),
        (workbook([*ROWS, ["a", "1", None, 1]]), "row 5, column 'age': .* or holds an error"),
        (
            '"Title\n' + CLEAN + "a,1,1,1\n" * 300 + 'a,1,1,1"\n' + "a,1,1,1\n" * 2,
            "no column 'land'",
        ),
        ("", "is empty"),
        ("land,year,age,people\n\n", "a header, but no rows"),
        (b"PK\x03\x04...", "a workbook"),
        (b"PAR1...", "not a whole Parquet file"),
    ],
    ids=lambda value: ascii(value[:30]) if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_is_named(data, message, read):
    with pytest.raises(ValueError, match=message):
        read(data)


def test_three_decimals_are_read_as_the_delimiter_suggests(read):
    for text in ("land;year;age;people\na;1;1,250;1\n", "land,year,age,people\na,1,1.250,1\n"):
        assert read(text)["a", "1"].points.tolist() == [[1.25]]


@pytest.mark.parametrize("twin", ["Co\u0302te", "Cô\u200bte", "CÔTE", "Côte."])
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


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_BYTES"])
def test_a_table_past_the_limit_is_refused(limit, read, monkeypatch):
    monkeypatch.setattr(_raw_table, limit, 2)
    with pytest.raises(ValueError, match="is too large"):
        read(CLEAN)


def test_the_limit_holds_once_unpacked_and_costs_little_memory(read, monkeypatch):
    monkeypatch.setattr(_unpack, "_MAX_BUFFERED_BYTES", 2**20)
    long_row = CLEAN + " " * 60_000_000
    packed = gzip.compress(long_row.encode(), 1), zipped({"a.csv": long_row})
    assert contents(read(gzip.compress((CLEAN + " " * 2**21).encode()))) == EXPECTED
    monkeypatch.setattr(_raw_table, "MAX_BYTES", 50_000_000)
    for data in packed:
        tracemalloc.start()
        with pytest.raises(ValueError, match="is too large"):
            read(data)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 20_000_000


def test_the_contents_decide_the_compression_and_not_the_name(tmp_path):
    with xopen(tmp_path / "a.csv.zst", "wb", threads=0) as file:
        file.write(CLEAN.encode())
    (tmp_path / "b.csv.gz").write_text(CLEAN, encoding="utf-8")  # as a browser leaves it
    for name in ("a.csv.zst", "b.csv.gz"):
        assert contents(mtt.read_table(tmp_path / name, **COLUMNS)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message", "expected"),
    [
        ('"g"\t"x"\t"y"\n"1"\t"7"\t1.5\t9\n', None, {"7": [1.5]}),
        (
            "g  x\nNew Zealand  1\nSouth Africa  2\n",
            None,
            {"New Zealand": [1], "South Africa": [2]},
        ),
        ("g\tx\nAAC\t7\t1.5\nAAG\t7\t2.5\n", "row name.*lacks its name", {"7": [1.5, 2.5]}),
        (
            "g\tx\tnote\n1\t7\t1.5\t\n2\t7\t2.5\t\n",
            "trailing delimiter.*row names",
            {"1": [7], "2": [7]},
        ),
        ("g,x,note\na,1,5,\na,2,5,\n", "trailing delimiter.*decimal comma", {"a": [1, 2]}),
        ("g\tx\n1990\t7\t1.5\n1991\t7\t2.5\n", "row name.*lacks its name", {"7": [1.5, 2.5]}),
        ("g   x   y\nRoom 5   2\na   1   2\n", "'Room 5'.*one cell", {"Room": [5], "a": [1]}),
        ("g   x   y\n7 -1.5   2\n7   1   2\n", None, {"7": [-1.5, 1]}),
        ("g,x,note\na,1,\na,2,5,\n", "row 3 has 4 cells.*decimal comma", {"a": [1, 2]}),
        ("g,x\na,1\na,2\nTotal,3\n", "'Total' is read as a group", {"a": [1, 2], "Total": [3]}),
    ],
)
def test_a_file_with_two_readings_names_both(text, message, expected, read):
    with pytest.warns(UserWarning, match=message) if message else contextlib.nullcontext():
        table = read(text, group="g", points="x", weight=None)
    assert {key: mu.points.ravel().tolist() for (key,), mu in table.items()} == expected


def test_two_encodings_in_one_file_get_a_warning(read):
    with pytest.warns(UserWarning, match="not all in one of the encodings"):
        read(CLEAN.encode() + "é,1,1,1".encode("cp1252"))


def test_a_workbook_keeps_its_digits_and_names_its_rows_and_sheets(read):
    columns = {"group": "g", "points": ["x", "y"], "weight": None}
    rows = [["g", "x", "y"], [7, 1.5e-12, "2,5"], [7, 1.234, "1,250"]]
    expected = np.float32([[1.5e-12, 2.5], [1.234, 1.25]])
    np.testing.assert_array_equal(read(workbook(rows), **columns)["7",].points, expected)
    with pytest.raises(ValueError, match=r"row 6, column 'y': '1\.5' has another decimal mark"):
        read(workbook([[], *rows, [], [7, 1, "1.5"], [7, 1, "0,5"]]), **columns)
    with pytest.warns(UserWarning, match="'Sheet1', 'Sheet2' all have these columns"):
        read(workbook(rows, rows), **columns)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([["88,5", "2"], ["20.456,25", "1.200"]], [[88.5, 2], [20456.25, 1200]]),
        ([["88.5", "2"], ["20,456.25", "1,200"]], [[88.5, 2], [20456.25, 1200]]),
        ([["0,5", "1.234"], [1.234, 1.234]], [[0.5, 1234], [1.234, 1.234]]),
        ([["0,5", "2.5"], ["1.200", "1.200"]], [[0.5, 2.5], [1200, 1.2]]),
        ([["1.200", 2.5]], [[1.2, 2.5]]),
        ([["1.200", "2", "2,5"]], "'1.200' could be 1.2 or 1200"),
    ],
)
def test_a_workbooks_text_is_read_as_a_text_files_and_its_numbers_stay(rows, expected, read):
    data = workbook([["x", "y", "unused"], *rows])
    columns = {"group": (), "points": ["x", "y"], "weight": None}
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            read(data, **columns)
    else:
        np.testing.assert_array_equal(read(data, **columns)[()].points, np.float32(expected))


def saved_as(kind, text):
    """The same rows in another kind of file."""
    if kind == "workbook":
        return workbook([line.split(",") for line in text.splitlines()])
    return text.replace(",", kind)


@pytest.mark.parametrize("kind", [",", "\t", "workbook"])
@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("TRACK,POS\nTrack,Position\n,(micron)\n0,1.5\n0,2.5\n", "rows 2 to 3 have"),
        ("Run\nTRACK,POS\n-,1/s\n\n0,1.5\n0,2.5\n", "row 3 has"),
        ("LABEL,TRACK,POS\nLabel,Track ID,X\nLabel,Track,X\n,,µm\nID7,0,1.5\nID8,0,2.5", "2 to 4"),
    ],
)
def test_rows_of_units_are_passed_over_with_a_note(text, note, kind, read):
    columns = {"group": "track", "points": "pos", "weight": None}
    with pytest.warns(UserWarning, match=f"{note}.* no number, as names or units"):
        assert contents(read(saved_as(kind, text), **columns)) == [
            (("0",), [[1.5], [2.5]], [0.5, 0.5])
        ]
    row = len(text.splitlines())
    with pytest.warns(UserWarning, match="units"), pytest.raises(ValueError, match=f"row {row}, "):
        read(saved_as(kind, text.replace("2.5", "far")), **columns)


@pytest.mark.parametrize(
    "text",
    ["g,x\na,old\nb,1", "g,x\n1,old\n1,1", *(f"x\n{x}\n1" for x in ("NA", "inf", "<0.1", "5%"))],
)
def test_a_mistake_in_the_first_row_is_not_taken_for_a_unit(text, read):
    with pytest.raises(ValueError, match="row 2, column 'x'"):
        read(text, group=(), points="x", weight=None)


BANDS = "land,band,x\na,young,1\na,old,2\na,Total,3\nb,young,4\nb,TOTAL,4\n"


@pytest.mark.parametrize("kind", [",", "workbook", "pandas", "polars"])
@pytest.mark.parametrize(
    ("text", "group", "message"),
    [
        ("g,x\na,1\na,2\nTotal,1\nTotal,2\n", "g", "'Total' is read as a group"),
        (BANDS.replace("TOTAL", "Total"), ["land", "band"], "'band': 'Total' is read as a group"),
        (BANDS, "land", "row [34], column 'band': a row called 'Total'.* 1 more"),
        ("g,sex,x\nTotal,Total,1\nTotal,Total,2\n", "g", None),
        (BANDS.replace("Total", "totally").replace("TOTAL", "summer"), "land", None),
    ],
)
def test_rows_that_may_sum_the_others_get_a_warning(text, group, message, kind, tmp_path):
    source = tmp_path / "table"
    source.write_bytes(saved_as(kind, text) if kind == "workbook" else text.encode())
    if kind in ("pandas", "polars"):
        source = {"pandas": pd, "polars": pl}[kind].read_csv(source)
    with pytest.warns(UserWarning, match=message) if message else contextlib.nullcontext():
        table = mtt.read_table(source, group=group, points="x")
    assert sum(mu.size for mu in table.values()) == len(text.splitlines()) - 1


@pytest.mark.parametrize(
    ("values", "keys"),
    [
        ([datetime(2020, 1, 31), datetime(2020, 2, 1)], ["2020-01-31", "2020-02-01"]),
        (
            [datetime(2020, 1, 31), datetime(2020, 1, 31, 10, 30, 0, 250_000)],
            ["2020-01-31", "2020-01-31 10:30:00.25"],
        ),
        ([datetime(2020, 1, 31, 10, tzinfo=UTC)], ["2020-01-31 10:00:00+00:00"]),
        ([time(0), time(10, 30)], ["00:00:00", "10:30:00"]),
        ([time(1, 2, 3, 100_000), time(1, 2, 3, 200_000)], ["01:02:03.1", "01:02:03.2"]),
        ([True, False], ["true", "false"]),
        ([1e-5, 0.5], ["0.00001", "0.5"]),
    ],
)
def test_one_value_gives_one_key(values, keys, tmp_path):
    data = {"g": values, "x": [1.0] * len(values)}
    pl.DataFrame(data).write_csv(tmp_path / "polars.csv")
    pl.DataFrame(data).write_parquet(tmp_path / "a.parquet")
    pd.DataFrame(data).to_csv(tmp_path / "pandas.csv")
    if not getattr(values[0], "tzinfo", None):  # which a workbook cannot hold
        (tmp_path / "a.xlsx").write_bytes(workbook([["g", "x"], *([g, 1] for g in values)]))
    for source in (*tmp_path.iterdir(), pd.DataFrame(data), pl.DataFrame(data)):
        table = mtt.read_table(source, group="g", points="x")
        assert [key for (key,) in table] == keys, source


def test_a_key_is_still_found_as_typed_and_spellings_never_merge_groups(read):
    columns = {"group": "g", "points": "x", "weight": None}
    assert read("g,x\nTrue,1\n", **columns)["True",].size == 1
    with pytest.warns(UserWarning, match="look alike"):
        assert len(read("g,x\n2020-01-31,1\n2020-01-31T00:00,2\n", **columns)) == 2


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
