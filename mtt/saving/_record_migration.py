"""Brings the fields of a pickled record, such as a result or an estimator, up to date."""

from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]
Make = Callable[[str, int, Fields], Any]  # makes another record from its name, version and fields

# For a record's name and version, the step to the next version. Without one, the fields stay.
MIGRATIONS: dict[tuple[str, int], Callable[[Fields, Make], Fields]] = {}
