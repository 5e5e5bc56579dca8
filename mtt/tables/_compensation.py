"""Whether to apply a table's spillover matrix, and what to do if it has none."""

from typing import Literal

import numpy as np

from mtt._util import describe, warn

# A run that was trained on compensated values also takes tables that were compensated elsewhere.
Compensation = bool | Literal["where possible"]

FLAG = "compensate=True (in the command, --compensate)"


def checked_compensation(compensate: object) -> bool:
    """From a user's argument."""
    if not isinstance(compensate, bool | np.bool_):
        raise ValueError(
            "compensate is True or False, as each FCS file brings its own matrix, got "
            f"{describe(compensate)}."
        )
    return bool(compensate)


def lacks_matrix(table: str, compensate: Compensation) -> None:
    """Refuse to compensate a table that has no spillover matrix."""
    if compensate is True:
        raise ValueError(
            f"{table} has no spillover matrix to apply, which only an FCS file can hold. If its "
            f"values need no compensation, leave out {FLAG}."
        )
    if compensate:
        warn(
            f"{table} has no spillover matrix. The run was trained on compensated values, and "
            "takes these to be compensated already."
        )
