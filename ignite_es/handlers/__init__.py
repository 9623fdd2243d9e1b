"""The stopper on Ignite's engines."""
