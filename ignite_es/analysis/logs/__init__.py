"""Parsers for the training logs of `fit` and of other tools."""
