"""The two options for cytometry, `arcsinh` and `compensate`."""

from typing import Literal

import numpy as np

from mtt._util import check_positive, describe, warn

# A run that was trained on compensated values also takes tables that were compensated elsewhere.
Compensation = bool | Literal["where possible"]

COMPENSATE_OPTION = "compensate=True (in the command, --compensate)"


def check_cytometry_options(arcsinh: float | None, compensate: object) -> tuple[float | None, bool]:
    """Check a user's `arcsinh` and `compensate`, and return them as plain Python values."""
    if isinstance(arcsinh, bool):
        raise ValueError(f"arcsinh is the cofactor, such as 5 or 150, got {arcsinh}.")
    if arcsinh is not None:
        check_positive(arcsinh=arcsinh)
        arcsinh = float(arcsinh)
    if not isinstance(compensate, bool | np.bool_):
        raise ValueError(
            "compensate is True or False, as each FCS file brings its own matrix, got "
            f"{describe(compensate)}."
        )
    return arcsinh, bool(compensate)


def report_missing_spillover(table: str, compensate: Compensation) -> None:
    """Raise or warn if compensation is asked of a table that has no spillover matrix."""
    if compensate is True:
        raise ValueError(
            f"{table} has no spillover matrix to apply, which only an FCS file can hold. If its "
            f"values need no compensation, leave out {COMPENSATE_OPTION}."
        )
    if compensate:
        warn(
            f"{table} has no spillover matrix. The run was trained on compensated values, and "
            "takes these to be compensated already."
        )
