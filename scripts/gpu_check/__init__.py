"""Proves the GPU path on a real card: parity, the commands, and speed."""
