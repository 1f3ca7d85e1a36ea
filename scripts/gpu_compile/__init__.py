"""Compiles the product's programs for NVIDIA cards on a machine that has none."""
