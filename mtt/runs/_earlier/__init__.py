"""Runs of the formats 1 to 3, which had one network from a recipe, and baselines beside it."""

from mtt.runs._earlier._baselines import SavedBaselines
from mtt.runs._earlier._recipe import Recipe
from mtt.runs._earlier._recognising import may_be_its_data
from mtt.runs._earlier._resuming import resume

__all__ = ["Recipe", "SavedBaselines", "may_be_its_data", "resume"]
