"""Layers with PyTorch's semantics: all that a model file imports.

A layer computes in its input's dtype and keeps its weights in at least float32. It picks one of `lowerings` by shape,
dtype and back end, or is the plain `lax` operation inside a model with `fast=False`.
"""

from jaxvision.layers.activation import absolute, clamp, gelu, leaky_relu, relu, softplus
from jaxvision.layers.attention import SelfAttention, attend
from jaxvision.layers.conv import Conv, ConvNorm, ConvTranspose, conv, conv_transpose
from jaxvision.layers.dense import Dense, dense
from jaxvision.layers.dropout import drop_path, dropout, noise
from jaxvision.layers.norm import (
    BatchNorm,
    GroupNorm,
    LayerNorm,
    batch_norm,
    group_norm,
    layer_norm,
    layer_scale,
    local_response_norm,
    standardize,
)
from jaxvision.layers.pool import adaptive_avg_pool, avg_pool, flatten, max_pool
from jaxvision.layers.reductions import deviation, first_max, length
from jaxvision.layers.resample import resize

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvNorm",
    "ConvTranspose",
    "Dense",
    "GroupNorm",
    "LayerNorm",
    "SelfAttention",
    "absolute",
    "adaptive_avg_pool",
    "attend",
    "avg_pool",
    "batch_norm",
    "clamp",
    "conv",
    "conv_transpose",
    "dense",
    "deviation",
    "drop_path",
    "dropout",
    "first_max",
    "flatten",
    "gelu",
    "group_norm",
    "layer_norm",
    "layer_scale",
    "leaky_relu",
    "length",
    "local_response_norm",
    "max_pool",
    "noise",
    "relu",
    "resize",
    "softplus",
    "standardize",
]
