"""Reads FCS files as one table, with a row for each event."""

import collections
import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
from jaxtyping import Float

from mtt._util import warn
from mtt.tables._column_names import normalize
from mtt.tables._cytometry import Compensation, report_missing_spillover
from mtt.tables._fcs._channels import Channel, scale_values
from mtt.tables._fcs._dataset import Dataset, parse_dataset
from mtt.tables._fcs._files import find_fcs_files, open_contents, sample_names
from mtt.tables._fcs._header import Contents, FCSError
from mtt.tables._fcs._panel import channel_names, fill_blank_markers, warn_of_panel_mismatch
from mtt.tables._fcs._sample_sheet import FILE, SAMPLE_SHEET, match_rows
from mtt.tables._fcs._spillover import Spillover, parse_spillover, uncompensated_notes
from mtt.tables._raw_table import RawTable, check_size
from mtt.tables._selection import Selection


def read_fcs(
    path: Path,
    selection: Selection,
    compensate: Compensation,
    read_sheet: Callable[..., RawTable],
    unpacked: bytes | None = None,
) -> RawTable:
    """Read an FCS file, or a folder of them.

    The table's columns are those of a sample sheet beside the files, `file`, and the channels.

    Args:
        path: The file or the folder.
        selection: The columns to read.
        compensate: Whether to apply each file's spillover matrix.
        read_sheet: `read_columns`, which reads the sample sheet.
        unpacked: The file's contents if they were read already, as a pipe can be only once.
    """
    files = find_fcs_files(path) if unpacked is None else [path]
    check_size(str(path), size=sum(file.stat().st_size for file in files))
    datasets, spillovers = _parse_datasets(files, unpacked, compensate)
    totals = [dataset.total for dataset in datasets]
    check_size(str(path), sum(totals))

    names = sample_names(files)
    sheet = RawTable(SAMPLE_SHEET, {})
    sheet_path = files[0].with_name(SAMPLE_SHEET)
    if sheet_path.is_file():
        sheet = match_rows(read_sheet(sheet_path, [FILE], others=True), files, names, path.is_dir())
    annotations = sheet.others | {FILE: pl.Series(values=names)}
    panels = fill_blank_markers([dataset.channels for dataset in datasets])
    meanings: dict[str, dict[Path, Channel]] = collections.defaultdict(dict)

    def read_file(index: int) -> RawTable:
        file, panel = files[index], panels[index]
        header = [*annotations, *channel_names(panel, [*selection.required, *selection.optional])]
        positions = selection.locate(header, str(file))
        for name, position in positions.named.items():
            if position >= len(annotations):
                meanings[name][file] = panel[position - len(annotations)]
        read_channel = _channel_reader(
            datasets[index], unpacked or open_contents(file), spillovers[index]
        )

        def read(position: int) -> pl.Series:
            if position < len(annotations):
                return annotations[header[position]].new_from_index(index, totals[index])
            return pl.Series(values=read_channel(position - len(annotations)))

        # A value that is not finite is reported later, with its event.
        with _prefix_errors(file), np.errstate(all="ignore"):
            return positions.table(str(file), map(read, positions.all))

    parts = list(map(read_file, range(len(files))))
    for name, channels in meanings.items():
        warn_of_panel_mismatch(name, channels)
    used_annotations = [
        {
            name: cells.head(1).to_list()
            for name, cells in part.columns.items()
            if name not in meanings
        }
        for part in parts
    ]
    return RawTable(
        str(path),
        _concatenate([part.columns for part in parts], totals),
        _concatenate([part.others for part in parts], totals),
        {
            pattern: tuple(dict.fromkeys(x for part in parts for x in part.expansions[pattern]))
            for pattern in parts[0].expansions
        },
        delimiter=sheet.delimiter,  # which, with the marks, tells how to parse the sheet's numbers
        decimal_marks=sheet.decimal_marks,
        describe_row=functools.partial(
            _describe_event, files if path.is_dir() else [], totals, sheet
        ),
        checksum=functools.cache(lambda: _checksum(files, unpacked, repr(used_annotations))),
    )


def _checksum(files: list[Path], unpacked: bytes | None, annotations: str) -> str:
    """Return a checksum of the files' contents, and of the cells that the sample sheet gave."""
    total = hashlib.sha256(annotations.encode())
    for file in files:
        total.update(unpacked or open_contents(file))
    return total.hexdigest()


@contextlib.contextmanager
def _prefix_errors(file: Path) -> Iterator[None]:
    """Turn an `FCSError` into a `ValueError` that names the file."""
    try:
        yield
    except FCSError as cause:
        raise ValueError(f"{file} {cause}") from None


def _parse_datasets(
    files: list[Path], unpacked: bytes | None, compensate: Compensation
) -> tuple[list[Dataset], list[Spillover | None]]:
    """Return each file's data set and the matrix to apply, and give each warning only once."""
    datasets, spillovers = [], []
    noted = collections.defaultdict(list)
    for file in files:
        with _prefix_errors(file):
            dataset = parse_dataset(unpacked or open_contents(file))
            keywords, channels = dataset.keywords, dataset.channels
            spillovers.append(parse_spillover(keywords, channels) if compensate else None)
        datasets.append(dataset)
        for note in dataset.notes + ([] if compensate else uncompensated_notes(keywords, channels)):
            noted[note].append(file)

    without = [file for file, matrix in zip(files, spillovers, strict=True) if matrix is None]
    if without:
        report_missing_spillover(_describe_files(without), compensate)
    for note, concerned in noted.items():
        warn(f"{_describe_files(concerned)} {note}")
    return datasets, spillovers


def _describe_files(files: list[Path]) -> str:
    """Name the first of some files for a message, and count the rest."""
    return f"{files[0]} (and {len(files) - 1:,} more)" if files[1:] else str(files[0])


def _channel_reader(
    dataset: Dataset, contents: Contents, spillover: Spillover | None
) -> Callable[[int], Float[np.ndarray, " n"]]:
    """Return a function that decodes one channel, so that unused channels cost nothing."""
    events = dataset.events(contents)

    def measured(position: int) -> Float[np.ndarray, " n"]:
        return scale_values(events, dataset.channels[position], dataset.keywords)

    if spillover is None:
        return measured

    @functools.cache
    def compensated() -> Float[np.ndarray, "k n"]:
        return spillover.compensate(np.stack(list(map(measured, spillover.positions))))

    def values(position: int) -> Float[np.ndarray, " n"]:
        if position in spillover.positions:
            return compensated()[spillover.positions.index(position)].copy()
        return measured(position)

    return values


def _concatenate(parts: list[dict[str, pl.Series]], totals: list[int]) -> dict[str, pl.Series]:
    """Concatenate the files' columns. A column that a file lacks is null in its rows."""
    examples = {name: column for part in parts for name, column in part.items()}
    return {
        name: pl.concat(
            part[name] if name in part else example.clear(total)
            for part, total in zip(parts, totals, strict=True)
        )
        for name, example in examples.items()
    }


def _describe_event(
    files: list[Path], totals: list[int], sheet: RawTable, row: int, column: str
) -> str:
    """Say which event of which file a row is, or which row of the sample sheet gave its cell."""
    ends = np.cumsum(totals)
    index = int(ends.searchsorted(row))
    if normalize(column) in map(normalize, sheet.others):
        return f"{SAMPLE_SHEET}, {sheet.location(index, column)}"
    event = f"event {row - ends[index] + totals[index]}"
    return f"{files[index].name}, {event}" if files else event
