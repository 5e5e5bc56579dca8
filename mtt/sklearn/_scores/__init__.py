"""Scores each method's predictions, and says which is ahead."""
