"""FCS files as one table, with a row for each event."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from jaxtyping import Float

from mtt._util import warn
from mtt.tables._cells import Cells, check_size, chosen
from mtt.tables._compensation import Compensation, lacks_matrix
from mtt.tables._fcs._channels import Channel, scale_values
from mtt.tables._fcs._data_set import DataSet, data_set_of
from mtt.tables._fcs._files import SHEET, contents_of, fcs_files, sample_names
from mtt.tables._fcs._header import Contents, Unreadable
from mtt.tables._fcs._panel import column_names, warn_of_two_meanings, with_markers
from mtt.tables._fcs._sheet import FILE, rows_of
from mtt.tables._fcs._spillover import Spillover, spillover_of, unapplied
from mtt.tables._names import Others, folded


def read_fcs(
    path: Path,
    wanted: Sequence[str],
    others: Others,
    compensate: Compensation,
    read_sheet: Callable[[Path], Cells],
    unpacked: bytes | None = None,
) -> Cells:
    """The columns are those of a sample sheet beside the files, `file`, and the channels.

    `unpacked` is what the path holds, if it has been read already, as a pipe can be only once.
    """
    files = fcs_files(path) if unpacked is None else [path]
    check_size(str(path), size=sum(file.stat().st_size for file in files))
    data_sets, spillovers = _checked(files, unpacked, compensate)
    totals = [data_set.total for data_set in data_sets]
    check_size(str(path), sum(totals))

    names = sample_names(files)
    sheet = Cells(SHEET, {})
    if files[0].with_name(SHEET).is_file():
        sheet = rows_of(read_sheet(files[0].with_name(SHEET)), files, names, path.is_dir())
    annotations = sheet.others | {FILE: pl.Series(values=names)}
    asked = [*wanted, *(others if isinstance(others, tuple) else ())]
    panels = with_markers([data_set.channels for data_set in data_sets])
    meanings: dict[str, dict[Path, Channel]] = collections.defaultdict(dict)

    def cells_of(index: int) -> Cells:
        file, panel = files[index], panels[index]
        header = [*annotations, *column_names(panel, asked)]

        def read(positions: list[int]) -> Iterator[pl.Series]:
            values = _reader(data_sets[index], unpacked or contents_of(file), spillovers[index])
            for place, position in enumerate(positions):
                number = position - len(annotations)
                if number < 0:
                    yield annotations[header[position]].new_from_index(index, totals[index])
                    continue
                if place < len(wanted):
                    meanings[wanted[place]][file] = panel[number]
                yield pl.Series(values=values(number))

        # A value that is not finite is named later, with its event.
        with _naming(file), np.errstate(all="ignore"):
            return chosen(header, wanted, str(file), others, read)

    parts = list(map(cells_of, range(len(files))))
    for name, channels in meanings.items():
        warn_of_two_meanings(name, channels)
    return Cells(
        str(path),
        _stacked([part.columns for part in parts], totals),
        delimiter=sheet.delimiter,  # which, with the marks, tells how to read the sheet's numbers
        marks=sheet.marks,
        others=_stacked([part.others for part in parts], totals),
        locator=functools.partial(_place, files if path.is_dir() else [], totals, sheet),
    )


@contextlib.contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except Unreadable as cause:
        raise ValueError(f"{file} {cause}") from None


def _checked(
    files: list[Path], unpacked: bytes | None, compensate: Compensation
) -> tuple[list[DataSet], list[Spillover | None]]:
    """Each file's data set, and the matrix to apply to it. A folder gets each note only once."""
    data_sets, spillovers = [], []
    noted = collections.defaultdict(list)
    for file in files:
        with _naming(file):
            data_set = data_set_of(unpacked or contents_of(file))
            keywords, channels = data_set.keywords, data_set.channels
            spillovers.append(spillover_of(keywords, channels) if compensate else None)
        data_sets.append(data_set)
        for note in data_set.notes + ([] if compensate else unapplied(keywords, channels)):
            noted[note].append(file)

    without = [file for file, matrix in zip(files, spillovers, strict=True) if matrix is None]
    if without:
        lacks_matrix(_first_of(without), compensate)
    for note, concerned in noted.items():
        warn(f"{_first_of(concerned)} {note}")
    return data_sets, spillovers


def _first_of(files: list[Path]) -> str:
    return f"{files[0]} (and {len(files) - 1:,} more)" if files[1:] else str(files[0])


def _reader(
    data_set: DataSet, contents: Contents, spillover: Spillover | None
) -> Callable[[int], Float[np.ndarray, " n"]]:
    """What reads a channel by its position. Only the channels that are needed are decoded."""
    events = data_set.events(contents)

    def measured(position: int) -> Float[np.ndarray, " n"]:
        return scale_values(events, data_set.channels[position], data_set.keywords)

    if spillover is None:
        return measured

    @functools.cache
    def compensated() -> Float[np.ndarray, "k n"]:
        return spillover.undone(np.stack(list(map(measured, spillover.positions))))

    def values(position: int) -> Float[np.ndarray, " n"]:
        if position in spillover.positions:
            return compensated()[spillover.positions.index(position)].copy()
        return measured(position)

    return values


def _stacked(parts: list[dict[str, pl.Series]], totals: list[int]) -> dict[str, pl.Series]:
    """The files' columns, one below another. One that a file lacks is empty in its rows."""
    examples = {name: column for part in parts for name, column in part.items()}
    return {
        name: pl.concat(
            part[name] if name in part else example.clear(total)
            for part, total in zip(parts, totals, strict=True)
        )
        for name, example in examples.items()
    }


def _place(files: list[Path], totals: list[int], sheet: Cells, row: int, column: str) -> str:
    """A row of the table is an event of a file, which a single file's message need not name."""
    ends = np.cumsum(totals)
    index = int(ends.searchsorted(row))
    if folded(column) in map(folded, sheet.others):
        return f"{SHEET}, row {sheet.row(index)}"
    event = f"event {row - ends[index] + totals[index]}"
    return f"{files[index].name}, {event}" if files else event
