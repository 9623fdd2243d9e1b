"""Log parsing, replay, comparison and plots."""
