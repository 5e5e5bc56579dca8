"""FCS files as instruments write them, alone and in folders."""

import contextlib
import gzip
import random
import re
import struct
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
from fcs_files import EVENTS, fcs_bytes, floats
from oracles import assert_close
from run_tables import SAVED_FLOW

import mtt
from mtt.tables import read_columns

REAL = Path(__file__).parents[3] / "shared" / "data" / "fcs"
needs_real_files = pytest.mark.skipif(not REAL.is_dir(), reason="needs ../shared/data/fcs")
FLAT = np.ravel(EVENTS).tolist()
DATA = struct.pack(">6f", *FLAT)
INTEGERS = {"$DATATYPE": "I"}


@pytest.fixture
def read(tmp_path):
    def read(data, points=("A", "B"), name="a.fcs", **options):
        """In float64."""
        (tmp_path / name).write_bytes(data)
        return mtt.read_table(tmp_path / name, points=points, **options).points

    return read


def warns(message):
    return pytest.warns(UserWarning, match=message) if message else contextlib.nullcontext()


def random_channel(rng, kind, mixed):
    """Its keywords, its stored bytes from the least significant one, and its true values."""
    gain = rng.choice([None, "", 1, 0.5, 3.67])
    decades, least = rng.choice([(0, 0), (0, 0), (4, 1), (4.5, 0.1), (3, 0)])
    words = {"G": gain, "E": f"{decades},{least}"}
    if kind != "I":
        stored = [rng.randint(-(2**20), 2**20) / 8 for _ in range(9)]
        code = {"F": "<f", "D": "<d"}[kind]
        words |= {"B": 8 * struct.calcsize(code), "R": rng.choice([1024, "NA", 0])}
        return words, [struct.pack(code, x) for x in stored], [x / (gain or 1) for x in stored]
    bits = 32 if mixed else rng.choice([8, 16, 24, 32, 40, 64])
    used = rng.randint(2, bits)
    span = rng.choice([2**used, 3 * 2 ** (used - 2)])
    stored = [rng.randrange(span) for _ in range(9)]
    flagged = [x + (rng.getrandbits(bits - used) << used) for x in stored]
    true = [
        (least or 1) * 10 ** (decades * x / span) if decades else x / (gain or 1) for x in stored
    ]
    return words | {"B": bits, "R": span}, [x.to_bytes(bits // 8, "little") for x in flagged], true


def random_file(seed):
    """A file in a random layout, the names of its channels, and their true values."""
    rng = random.Random(seed)
    version = rng.choice(["2.0", "3.0", "3.1", "3.2"])
    delimiter = rng.choice("|/\\\f*!\x1e")
    order = rng.choice(["1,2,3,4", "4,3,2,1", "1,2", "2,1", "4, 3, 2, 1 ", "3,4,1,2", "2,3,4,1"])
    mixed = order in ("3,4,1,2", "2,3,4,1")
    kinds = "IIF" if mixed else "IIFD"
    count, channels, usual = rng.randint(1, 9), rng.randint(1, 12), rng.choice(kinds)
    words = {"$BYTEORD": order, "$DATATYPE": usual, "$MODE": "L", "$PAR": channels}
    words |= {"$TOT": rng.choice([None, count]) if version == "2.0" else f"{count:<9}"}
    words |= {"$COM": f"{delimiter}a{2 * delimiter}b{delimiter}", "$OP": "", "NOTE": ""}
    names, stored, true = [], [], []
    for n in range(1, channels + 1):
        kind = rng.choice(kinds) if version == "3.2" else usual
        own, numbers, values = random_channel(rng, kind, mixed)
        marker = rng.choice([None, "", f"CD{n}", f"IFN-γ{delimiter}{n}"])
        own |= {"N": f"FL{n}", "S": marker, "DATATYPE": None if kind == usual else kind}
        words |= {f"$P{n}{key}": value for key, value in own.items()}
        names.append(rng.choice([marker or f"FL{n}", f"FL{n}"]))
        stored.append(numbers[:count])
        true.append(values[:count])

    def in_order(number):
        if mixed:
            return bytes(number[int(rank) - 1] for rank in order.split(","))
        return number if order.startswith("1") else number[::-1]

    data = b"".join(in_order(number) for event in zip(*stored, strict=True) for number in event)
    is_counted = words["$TOT"] is not None
    slack = rng.randrange(2) if is_counted or len(data) > count else 0
    padding = bytes(rng.choice([0, 0, 5, 200]) if is_counted and not slack else 0)
    case = rng.choice([str.upper, str.lower])
    words = {case(key): value for key, value in rng.sample(list(words.items()), len(words))}
    offsets = "header" if version == "2.0" else rng.choice(["both", "text", "first"])
    gap = rng.choice([0, 1, 300])
    file = fcs_bytes(words, data + padding, version, delimiter, offsets, gap, slack)
    return file, names, np.transpose(true)


def test_every_layout_gives_the_values_that_were_written(read):
    for seed in range(400):
        file, names, true = random_file(seed)
        np.testing.assert_allclose(read(file, names), true, rtol=1e-12, err_msg=f"seed {seed}")


def test_damaged_bytes_give_values_or_a_message_that_names_the_file(read):
    refused = 0
    for seed in range(400):
        file, names, _ = random_file(seed)
        rng, data = random.Random(seed), bytearray(file)
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(len(data))] = rng.choice(b"\0\xff09-, |/$" + data[58:59])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                found = read(bytes(data[: rng.choice([None, rng.randrange(len(data))])]), names)
            assert np.isfinite(found).all(), seed
        except ValueError as error:
            assert "a.fcs" in str(error), seed  # noqa: PT017
            refused += 1
    assert 200 < refused < 400


def with_text(old, new):
    """A file whose keywords break the rules, in a way that keeps their length."""
    file = floats(2 * np.array(EVENTS), keywords={"$DATE": "01-02-2020", "$P1G": 2, "$P2G": 2})
    assert old in file
    return file.replace(old, new)


def with_supplement():
    supplement = b"|$P1G|2|$P2G|2|$PAR|7|"
    places = {"$BEGINSTEXT": 900, "$ENDSTEXT": 899 + len(supplement)}
    return floats(2 * np.array(EVENTS), keywords=places).ljust(900) + supplement


PDP = b"".join(bytes(2) + x.to_bytes(2, "little") for x in FLAT)
MIXED = b"".join(struct.pack(">fI", *event) for event in EVENTS)
QUIRKS = {
    "float with decades": floats(keywords={"$P1E": "4,1", "$P2E": "4,1"}),
    "byte order with a space": floats(keywords={"$BYTEORD": "4,3,2,1 "}),
    "empty value before a gain": floats(np.multiply(EVENTS, [1, 2]), "AB", {"X": "", "$P2G": 2}),
    "mixed byte order": floats(keywords=INTEGERS | {"$BYTEORD": "3,4,1,2"}, data=PDP),
    "integer channel": floats(keywords={"$P2DATATYPE": "I"}, data=MIXED, version="3.2"),
    "padded events": floats(data=DATA + bytes(16)),
    "stale offset": floats(keywords={"$BEGINDATA": f"{212:09}"}),
    "stale offsets in a gap": floats(keywords={"$BEGINDATA": f"{300:09}"}, gap=200),
    "last offset one too high": floats(slack=1)[:-8],
    "range is NA": floats(keywords={"$P2R": "NA"}),
    "doubled unused name": floats(np.tile(EVENTS, 2), "ABTT"),
    "bad gain of an unused channel": floats(np.tile(EVENTS, 2), "ABCD", {"$P3G": "high"}),
    "a marker that is another's detector": floats(channels=["A", ("B", "A")]),
    "one delimiter in a value": with_text(b"01-02-2020", b"01-02|2020"),
    "two delimiters in a value": with_text(b"01-02-2020", b"01|02|2020"),
    "another code page": with_text(b"2020", b"\xaa\xb5\x81\xff"),
    "supplemental keywords": with_supplement(),
    "identity for a matrix": floats(keywords={"SPILL": "2,A,B,1,0,0,1"}),
    "names for a matrix": floats(keywords={"$SPILLOVER": "2,A,B"}),
    "compressed": gzip.compress(floats()),
}


@pytest.mark.parametrize("name", ["a.fcs", "a.001", "a.csv"])
@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_file_as_an_instrument_writes_it(quirk, name, read):
    assert read(QUIRKS[quirk], name=name).tolist() == EVENTS


def test_time_is_in_seconds_and_a_logarithmic_channel_has_no_gain(read):
    words = INTEGERS | {"$TIMESTEP": 0.5, "$P1G": 0.5, "$P2G": 8, "$P2E": "4,1", "$P2R": 1024}
    file = floats([[6, 512]], ["Time", "B"], words, struct.pack(">2I", 6, 512))
    assert read(file, ["time", "B"]).tolist() == [[3, 100]]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (floats(keywords={"$TOT": 5}), "claims 5 events, but holds only 3"),
        (floats(keywords={"$TOT": 2}), "claims 2 events of 8 bytes, but holds 24 bytes"),
        (floats()[:-9], "claims 3 events, but holds only 2"),
        (floats(keywords={"$TOT": None}, version="2.0")[:-20], "claims 3 events, but holds only 1"),
        (floats()[:100], "its keywords should fill bytes 58 to"),
        (b"", "does not begin with an FCS header"),
        (floats() + floats(), "two files were joined"),
        (floats([]), "holds no events"),
        (floats(version="4.0"), "the version FCS 4.0, which mtt does not read"),
        (floats(keywords={"$MODE": "U"}), "histograms"),
        (floats(keywords={"$DATATYPE": "A"}), "ASCII"),
        (floats(keywords={"$DATATYPE": "D"}), "$P1B is 32, but the type D has 64 bits"),
        (floats(keywords=INTEGERS | {"$P2B": 10}), "integers of 10 bits"),
        (floats(keywords={"$BYTEORD": "big"}), "the byte order 'big'"),
        (floats(keywords={"$BYTEORD": None}), "lacks the keyword $BYTEORD"),
        (floats(keywords={"$PAR": 10**12}), "lacks the keyword $P3B"),
        (floats(keywords={"$TOT": "many"}), "its $TOT is 'many'"),
        (floats(keywords={"$P2G": "-1"}), "its $P2G is '-1'"),
        (floats(keywords={"$P2G": 2, "$p2g": 4}), "gives $P2G as both '2' and '4'"),
        (floats(keywords=INTEGERS | {"$P1E": "4,1", "$P1R": "NA"}), "'A' has no range"),
        (floats(keywords={"$BEGINDATA": 400, "$ENDDATA": 423}, gap=300), "does not settle where"),
        (floats(channels="AA"), "2 columns that could be 'A'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_unsupported_file_is_named_with_the_cause(file, message, read):
    with pytest.raises(ValueError, match=rf"a\.fcs .*{re.escape(message)}"):
        read(file)


def test_a_false_number_of_events_is_refused_before_memory_is_taken(read):
    file = floats(keywords={"$TOT": 10**7, "$ENDDATA": 9 * 10**7}, offsets="text") + bytes(10**7)
    tracemalloc.start()
    with pytest.raises(ValueError, match="claims 10,000,000 events"):
        read(file)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**6


def test_of_several_data_sets_the_first_is_read_with_a_note(read):
    with warns("more than one data set, and only the first is read"):
        file = floats(keywords={"$NEXTDATA": 500}).ljust(500) + floats([[1, 2]])
        assert read(file).tolist() == EVENTS


SPILLOVER = np.array([[1, 0.25], [0.125, 1]])
THREE = [("A", "CD4"), ("B", "CD8"), "FSC"]


@pytest.mark.parametrize(
    "keywords",
    [
        *({name: "2,A,B,1,0.25,0.125,1"} for name in ("$SPILLOVER", "SPILL", "$SPILL", "$COMP")),
        {"$SPILLOVER": "2, B, A, 1, 0.125, 0.25, 1", "SPILL": "2,A,B,1,0,0,1"},
        {"$SPILLOVER": "2,CD4,CD8,1,0.25,0.125,1"},
        {"$SPILLOVER": "2,1,2,1,0.25,0.125,1"},
        {"$COMP": "3,1,0.25,0,0.125,1,0,0,0,1"},
    ],
    ids=str,
)
def test_compensation_recovers_each_dye_after_gains_and_before_arcsinh(keywords, read):
    measured = np.c_[EVENTS @ SPILLOVER, [7, 8, 9]]
    file = floats(measured * [1, 4, 1], THREE, keywords | {"$P2G": 4})
    found = read(file, ["FSC", "CD8"], compensate=True, arcsinh=150)
    assert_close(found, np.arcsinh(np.array([[7, 2002], [8, 4005], [9, 6009]]) / 150), 1e-12)
    with warns("has a spillover matrix, which was not applied.*--compensate"):
        assert read(file).tolist() == measured[:, :2].tolist()


def test_what_the_instrument_has_subtracted_is_not_subtracted_again(read):
    file = floats(keywords={"$COMP": "2,0,-0.1,-40,0"}, version="3.0")
    assert read(file).tolist() == read(file, compensate=True).tolist() == EVENTS


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ("2,A,B,1,1,1,1", "no inverse"),
        ("2,A,C,1,0.1,0,1", "no single channel 'C'"),
        ("2,A,B,1,0.1,0", "5 entries for 2 channels"),
        ("2,A,B,1,x,0,1", "not numbers"),
        ("2,1,-0.1,0,1", "names no channels"),
    ],
)
def test_a_matrix_that_cannot_be_applied_is_named(matrix, message, read):
    file = floats(keywords={"$SPILLOVER": matrix})
    with pytest.raises(ValueError, match=rf"a\.fcs has a spillover matrix.*{message}"):
        read(file, compensate=True)
    with warns(message):
        assert read(file).tolist() == EVENTS


def test_a_table_without_a_matrix_is_not_compensated_in_silence(read):
    for name, data in [("a.fcs", floats()), ("a.csv", b"A,B\n1,2\n")]:
        with pytest.raises(ValueError, match=f"{name} has no spillover matrix"):
            read(data, name=name, compensate=True)
    with pytest.raises(ValueError, match="compensate is True or False"):
        read(floats(), compensate=SPILLOVER)


X = np.arange(12.0).reshape(4, 3) ** 2
CHANNELS = ["FSC-A", ("Nd142Di", "CD19"), ("Nd145Di", "CD4")]


@pytest.fixture
def plate(tmp_path):
    (tmp_path / "A 1.fcs").write_bytes(floats(X, CHANNELS))
    (tmp_path / "B2.FCS").write_bytes(floats(1 + X[:2, ::-1], CHANNELS[::-1]))
    (tmp_path / "._A 1.fcs").write_bytes(b"from macOS")
    (tmp_path / "A 1.fcs.txt").write_text("FCS3.1 files of the plate")
    return tmp_path


def test_each_file_is_a_group_and_a_channel_has_two_names(plate):
    found = mtt.read_table(plate, group="file", points=["cd4", "Nd142Di", "FSC-A"], arcsinh=5)
    assert list(found) == [("A 1",), ("B2",)]
    assert_close(found["B2",].points, np.arcsinh((1 + X[:2, ::-1]) / 5))
    assert_close(mtt.read_table(plate / "A 1.fcs", points="CD19")[()].points, X[:, 1:2])


def test_files_in_a_folder_are_known_by_their_contents_and_never_share_a_name(plate):
    for name in ("tube.001", "tube.002", "c.LMD", "d"):
        (plate / name).write_bytes(floats(X, CHANNELS))
    (plate / "e.fcs.gz").write_bytes(gzip.compress(floats(X, CHANNELS)))
    found = mtt.read_table(plate, group="file", points="CD4")
    assert [name for (name,) in found] == ["A 1", "B2", "c", "d", "e", "tube.001", "tube.002"]
    (plate / "f.fcs").touch()
    with pytest.raises(ValueError, match=r"f\.fcs is not a whole FCS file"):
        mtt.read_table(plate, group="file", points="CD4")


def test_a_folder_needs_only_the_named_channels_in_every_file(plate):
    (plate / "C3.fcs").write_bytes(floats(X, ["Further", ("Nd145Di", ""), ("Nd142Di", "CD19")]))
    for points in (["CD4", "CD19"], ["Nd145Di", "Nd142Di"]):
        assert_close(mtt.read_table(plate, group="file", points=points)["C3",].points, X[:, 1:])
    with pytest.raises(ValueError, match=r"C3\.fcs has no column 'FSC-A'"):
        mtt.read_table(plate, group="file", points="FSC-A")
    kept = read_columns(plate, ["CD4"], others=True).others
    assert kept["Further"].to_list() == [None] * 6 + X[:, 0].tolist()


def test_a_name_never_means_two_markers_in_silence(plate):
    (plate / "C3.fcs").write_bytes(floats(X, [*CHANNELS[:2], ("Nd145Di", "CD8")]))
    with pytest.raises(ValueError, match=r"C3\.fcs has no column 'CD4'"):
        mtt.read_table(plate, group="file", points="CD4")
    with warns(r"is Nd145Di \(CD4\) in A 1.fcs, but Nd145Di \(CD8\) in C3.fcs"):
        mtt.read_table(plate, group="file", points="Nd145Di")


def test_a_value_that_is_not_finite_is_named_by_its_file_and_event(plate):
    (plate / "B2.FCS").write_bytes(floats([[1, 2, 3], [1, 2, np.inf]], CHANNELS))
    with pytest.raises(ValueError, match=r"B2\.FCS, event 2, column 'CD4': inf is not a finite"):
        mtt.read_table(plate, group="file", points="CD4")


def test_a_sample_sheet_adds_its_columns(plate):
    (plate / "samples.csv").write_text("File;drug;dose\nB2.fcs;none;1,250\nA 1;'=IL-2;2\n")
    found = mtt.read_table(plate, group="drug", points="dose")
    doses = {key: mu.points.ravel().tolist() for key, mu in found.items()}
    assert doses == {("=IL-2",): [2] * 4, ("none",): [1.25] * 2}
    assert list(mtt.read_table(plate / "B2.FCS", group="drug", points="CD4")) == [("none",)]


def test_a_sheets_first_row_is_not_taken_for_units(plate):
    (plate / "B2.FCS").rename(plate / "2b.fcs")
    (plate / "samples.csv").write_text("file,dose\nA 1,control\n2b,5\n")
    assert list(mtt.read_table(plate, group="dose", points="CD4")) == [("5",), ("control",)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("A 1,a", r"needs one row for B2\.FCS, and has 0"),
        ("A 1,a\nB2,b\nB2.fcs,c", r"needs one row for B2\.FCS, and has 2"),
        ("A 1,a\nB2,b\nC3.fcs,c", r"lists FCS files that are not in its folder: 'C3\.fcs'"),
        ("B2,\nA 1,a", r"samples\.csv, row 2, column 'donor': the cell is empty"),
    ],
)
def test_a_sample_sheet_must_match_its_folder(rows, message, plate):
    (plate / "samples.csv").write_text("file,donor\n" + rows)
    with pytest.raises(ValueError, match=message):
        mtt.read_table(plate, group="donor", points="CD4")


def test_predictions_never_replace_the_sample_sheet(plate):
    with pytest.raises(ValueError, match="which they need"):
        mtt.predict_table(SAVED_FLOW, plate, out=plate / "samples.csv")


@needs_real_files
@pytest.mark.parametrize(
    ("name", "channel", "count", "mean", "note"),
    [
        ("miltenyi_3.1.fcs", "GFP/FITC-A", 8129, 31.405, None),
        ("cytek_24_bits.fcs", "FSC", 23126, 461.01, None),
        ("coulter.lmd", "FL1 Log", 18110, 0.544, "more than one data set"),
        ("calibur_empty_values.fcs", "CD4 FITC", 13367, 15.015, None),
        ("fortessa.fcs", "FITC-A", 11585, 2.226, "spillover matrix, which was not applied"),
    ],
)
def test_real_cytometers(name, channel, count, mean, note):
    """The means are those of flowio 1.4, which cannot read the file of 24 bits."""
    with warns(note):
        found = mtt.read_table(REAL / name, points=channel).points
    assert (len(found), found.mean()) == (count, pytest.approx(mean, abs=0.005))
