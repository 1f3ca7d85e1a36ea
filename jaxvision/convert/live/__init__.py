"""Converting a live PyTorch module."""
