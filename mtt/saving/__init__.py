"""One manifest and one atomic folder, for models, checkpoints and runs."""

from mtt.saving._model import load, save

__all__ = ["load", "save"]
