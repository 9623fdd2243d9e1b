"""The stopper in other libraries. Each module imports its own, which is an optional extra."""
