"""The run directory: its files, checkpoints and settings, and resuming from them."""
