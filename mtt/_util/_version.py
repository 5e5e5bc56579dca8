"""mtt's version, which the build reads here, and those of other packages."""

import importlib.metadata

__version__ = "0.2.0"


def version_of(package: str) -> str:
    """Return the version of a package, or "not installed"."""
    if package == "mtt":
        return __version__
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
