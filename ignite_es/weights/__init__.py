"""Capturing, restoring, saving and loading a model's weights."""
