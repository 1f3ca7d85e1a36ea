"""jaxvision beside PyTorch at its best. Run `python -m scripts.benchmark --help` in the checkout."""
