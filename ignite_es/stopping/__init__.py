"""The stopper, its controller and its features: torch, but no Ignite."""
