"""Comparing a PyTorch module with a Flax one."""
