"""Runs of the formats 1 to 3, which had one network from a recipe, and baselines beside it."""

from mtt.runs._earlier._baselines import SavedBaselines
from mtt.runs._earlier._recipe import Recipe
from mtt.runs._earlier._resuming import resume

__all__ = ["Recipe", "SavedBaselines", "resume"]
