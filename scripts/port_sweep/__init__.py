"""Ports every torchvision classifier, a member of each timm family, and some of transformers' models."""
