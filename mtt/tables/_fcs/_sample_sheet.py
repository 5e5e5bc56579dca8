"""The sample sheet, which gives each FCS file of a folder a donor, a treatment or a label."""

import collections
from pathlib import Path

import numpy as np

from mtt._util import listed
from mtt.tables._fcs._files import SUFFIX
from mtt.tables._raw_table import RawTable

SAMPLE_SHEET = "samples.csv"
FILE = "file"  # the column that holds each file's name


def match_rows(
    sheet: RawTable, files: list[Path], names: list[str], is_whole_folder: bool
) -> RawTable:
    """Return the sheet's row for each file, which it may name with or without the suffix."""
    listed_names = sheet.text(FILE).to_list()
    owners = dict(zip(names, files, strict=True)) | {file.name: file for file in files}
    rows = collections.defaultdict(list)
    for row, name in enumerate(listed_names):
        rows[owners.get(name) or owners.get(SUFFIX.sub("", name))].append(row)

    for file in files:
        if len(rows[file]) != 1:
            raise ValueError(
                f"{sheet.name} needs one row for {file.name}, and has {len(rows[file])}."
            )
    absent = [listed_names[row] for row in rows[None]]
    if absent and is_whole_folder:
        raise ValueError(
            f"{sheet.name} lists FCS files that are not in its folder: {listed(absent, 5)}. Add "
            "those files, or remove their rows."
        )
    return sheet.take(np.array([rows[file][0] for file in files]))
