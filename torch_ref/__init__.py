"""The same models in plain PyTorch."""
