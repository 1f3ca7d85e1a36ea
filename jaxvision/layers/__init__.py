"""Layers with PyTorch's semantics: all that a model file imports.

A layer computes in its input's dtype and keeps its weights in at least float32. It picks one of `lowerings` by shape,
dtype and back end, or is the plain `lax` operation inside a model with `fast=False`.
"""

from jaxvision.layers.activation import gelu, relu
from jaxvision.layers.attention import SelfAttention
from jaxvision.layers.conv import Conv, ConvNorm
from jaxvision.layers.dense import Dense
from jaxvision.layers.dropout import drop_path, dropout
from jaxvision.layers.norm import BatchNorm, LayerNorm, local_response_norm
from jaxvision.layers.pool import adaptive_avg_pool, avg_pool, flatten, max_pool

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvNorm",
    "Dense",
    "LayerNorm",
    "SelfAttention",
    "adaptive_avg_pool",
    "avg_pool",
    "drop_path",
    "dropout",
    "flatten",
    "gelu",
    "local_response_norm",
    "max_pool",
    "relu",
]
