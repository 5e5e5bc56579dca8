"""One manifest and one atomic folder, for models, checkpoints and runs."""

from mtt._util.registry import register
from mtt.saving._model import load, save

__all__ = ["load", "register", "save"]
