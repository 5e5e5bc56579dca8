"""Reads a cytometer's FCS files, of the versions 2.0 to 3.2 in list mode, as one table.

A file has a HEADER of offsets, a TEXT segment of keywords and a DATA segment of events. mtt has its
own reader because flowio reads neither FCS 3.2 nor integers of 24 bits, and shifts the keywords
after an empty value.
"""

from mtt.tables._fcs._files import find_fcs_files
from mtt.tables._fcs._header import is_fcs
from mtt.tables._fcs._reader import read_fcs
from mtt.tables._fcs._sample_sheet import SAMPLE_SHEET

__all__ = ["SAMPLE_SHEET", "find_fcs_files", "is_fcs", "read_fcs"]
