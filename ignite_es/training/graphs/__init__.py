"""CUDA graphs of the training step."""
