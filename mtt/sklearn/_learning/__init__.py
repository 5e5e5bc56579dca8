"""Fits every method on folds of the groups, and blends them by their out-of-fold predictions."""
