"""The examples that an estimator learns from, and their units."""
