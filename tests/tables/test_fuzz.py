"""Random tables in random dialects. Python's `csv` writes most of them, and mtt must agree."""

import bz2
import csv
import gzip
import io
import lzma
import random
import warnings

import numpy as np
import pytest
from table_files import workbook, zipped

import mtt
from mtt.tables import _groups

WORDS = ["a", "NA", "007", "Côte", "€5", "“q”", "ß", "µg", "7.0", "it's", "ÄÖÜ"]
PHRASES = ["New Zealand", "a,b", "a;b", 'a "b" c', '5"', "x|y", "C:\\"]
STRAYS = ['"Big" cell', '5" disk', '"open', 'a"b']
ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
TITLES = ["Table 1", "x by g", '"Census" of 1950', "In € per head; g, 2020", ""]
PACKERS = [bytes, bytes, gzip.compress, bz2.compress, lzma.compress, lambda x: zipped({"a": x})]


def draw(seed):
    """A file, and the numbers in each of its groups."""
    rng = random.Random(seed)
    style = rng.choice(["csv", "csv", "stray", "R", "aligned", "workbook"])
    delimiter = rng.choice({"R": " \t;,", "aligned": " "}.get(style, ",;\t|"))
    words = WORDS + {"stray": [], "aligned": PHRASES[:1], "R": PHRASES[:-1]}.get(style, PHRASES)
    notes = {"stray": STRAYS, "csv": [*words, "", "two\nlines"]}.get(style, words)
    mark = rng.choice(".,") if delimiter != "," or style == "csv" else "."
    keys = rng.sample(words, 3)
    names = rng.sample(["g", "x", "note", "other"], 4)
    rows, expected = [], {}
    for _ in range(rng.randint(1, 12)):
        key, x = rng.choice(keys), rng.randint(-9999, 9999) / 4
        expected.setdefault((key,), []).append(x)
        text = f"{x:.2f}".replace(".", mark)
        number = x if style == "workbook" and mark == "." else text
        cells = {"g": key, "x": number, "note": rng.choice(notes), "other": rng.choice(WORDS)}
        rows.append([cells[name] for name in names])
    titles = rng.sample(TITLES, rng.randrange(3))
    if style == "workbook":
        return workbook([*([title] for title in titles), names, *rows]), expected

    lines = titles + write(style, names, rows, delimiter, rng)
    end = rng.choice(["\n", "\r\n", "\r"])
    text = end.join(lines) + end * rng.randrange(3)
    return rng.choice(PACKERS)(text.encode(rng.choice(ENCODINGS))), expected


def write(style, names, rows, delimiter, rng):
    if style == "stray":
        return [delimiter.join(row) for row in (names, *rows)]
    if style == "aligned":
        align = rng.choice("<>")
        return ["".join(f"{cell:{align}14}" for cell in row) for row in (names, *rows)]
    if style == "R":

        def quoted(cell, name=None):
            return cell if name == "x" else '"' + cell.replace('"', '\\"') + '"'

        body = [[f'"{i}"', *map(quoted, row, names)] for i, row in enumerate(rows, 1)]
        return [delimiter.join(row) for row in (map(quoted, names), *body)]
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])

    def line(row):
        file = io.StringIO()
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerow(row)
        return file.getvalue().removesuffix("\r\n")

    return [line(row) for row in (names, *rows)]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "table").write_bytes(data)
        table = mtt.read_table(tmp_path / "table", group="g", points="x")
        return {key: np.ravel(mu.points).tolist() for key, mu in table.items()}

    return read


def test_every_dialect_gives_the_same_measures(read, monkeypatch):
    for seed in range(300):
        monkeypatch.setattr(_groups, "_SLICE_ROWS", [1, 5, 100][seed % 3])
        data, expected = draw(seed)
        assert read(data) == expected, seed


def test_a_row_that_gains_or_loses_a_cell_is_never_misread_in_silence(read):
    refused = 0
    for seed in range(150):
        rng = random.Random(seed)
        delimiter = rng.choice([",", ";", "\t", " ", "   "])
        rows = [[str(rng.randint(1, 3)), str(x), rng.choice(["5", "b"])] for x in range(4)]
        expected = {}
        for key, x, _ in rows:
            expected.setdefault((key,), []).append(float(x))
        for row in rng.sample(rows, rng.randint(1, 3)):
            if rng.random() < 0.5:
                row.insert(rng.randrange(4), rng.choice(["", "9"]))
            else:
                del row[rng.randrange(3)]
        text = "\n".join(map(delimiter.join, [["g", "x", "note"], *rows]))
        try:
            with warnings.catch_warnings(action="error"):
                assert read(text.encode()) == expected, seed
        except (ValueError, UserWarning):
            refused += 1
    assert 100 < refused < 150


def test_damaged_bytes_give_measures_or_a_value_error(read):
    for seed in range(200):
        rng = random.Random(seed)
        data = bytearray(draw(seed)[0])
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice(b'\0"\n\\ ,\xff\x81')
        try:
            with warnings.catch_warnings(action="ignore"):
                assert read(bytes(data[: rng.choice([None, len(data) // 2])]))
        except ValueError as error:
            assert "table" in str(error), seed  # noqa: PT017
