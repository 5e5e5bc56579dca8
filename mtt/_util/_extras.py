"""Imports the optional packages, which only some users need."""

import importlib
from types import ModuleType


class MissingExtra(ImportError):
    """An optional package is needed, and is not installed."""


def require(package: str, purpose: str, extra: str) -> ModuleType:
    """Import a package, or say how to install it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingExtra(
            f"{purpose} needs the package {package}. Install it with: pip install 'mtt[{extra}]'"
        ) from error
