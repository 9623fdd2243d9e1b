"""Data sources: one batch interface over tensors, loaders and graphs."""
