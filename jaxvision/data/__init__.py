"""Data sources, decoding and batching; preprocessing and augmentation as pure JAX functions."""
