"""Tests whether a map of your own obeys the laws of in-context maps, and has a symmetry."""

from mtt.testing._laws import LawError, check_map

__all__ = ["LawError", "check_map"]
