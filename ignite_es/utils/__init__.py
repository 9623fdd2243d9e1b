"""Utilities for file I/O, distributed communication and function inspection."""
