"""Validation of a dataset, for `edgeseg data check` and before training."""
