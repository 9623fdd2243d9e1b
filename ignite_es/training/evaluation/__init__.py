"""Evaluation on the validation and test sets: dataset-level loss, metrics and the validation schedule."""
