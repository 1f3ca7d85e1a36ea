"""From a live PyTorch module to a program: trace, translate, merge the two modes, verify, and print as Flax."""
