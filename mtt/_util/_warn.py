"""Warnings that name the user's line, however deep in mtt they arise."""

import sys
import warnings


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn from the nearest caller outside mtt and JAX."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("mtt.", "jax.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
