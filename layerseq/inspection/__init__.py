"""Looks inside a model: `summary`, `explain` and `first_nonfinite`."""
