"""The packages that only pretrained models need."""

import importlib
from types import ModuleType


def require(package: str, purpose: str) -> ModuleType:
    """Import a package of the extra `pretrained`, or say how to install it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the package {package}. Install it with: pip install 'mtt[pretrained]'"
        ) from error
