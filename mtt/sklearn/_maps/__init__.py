"""The in-context maps that a fitted estimator is made of, and their values on whole groups."""
