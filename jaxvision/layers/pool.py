"""Pooling and flattening."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

from jaxvision.layers.backend import PRECISION


def max_pool(
    x: Float[Array, "batch h w c"], size: int, stride: int, padding: int = 0, *, fast: bool = True
) -> Float[Array, "batch h2 w2 c"]:
    """`torch.nn.MaxPool2d`. At a tie the gradient goes to the first maximum, row by row."""
    return nn.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2)


def avg_pool(x: Float[Array, "batch h w c"], size: int) -> Float[Array, "batch h2 w2 c"]:
    """`torch.nn.AvgPool2d(size)`: windows side by side, with leftover rows and columns dropped."""
    return nn.avg_pool(x, (size, size), (size, size))


def adaptive_avg_pool(x: Float[Array, "batch h w c"], size: int) -> Float[Array, "batch size size c"]:
    """`torch.nn.AdaptiveAvgPool2d(size)`, whose windows are uneven, overlap, and can enlarge a map."""
    if x.shape[1:3] == (size, size):
        return x
    rows, columns = (jnp.asarray(_window_means(n, size), x.dtype) for n in x.shape[1:3])
    return jnp.einsum("bhwc,ih,jw->bijc", x, rows, columns, precision=PRECISION)


def _window_means(length: int, size: int) -> Float[np.ndarray, "size length"]:
    window, position = np.ogrid[:size, :length]
    inside = (window * length // size <= position) & (position * size < (window + 1) * length)
    return inside / inside.sum(1, keepdims=True)


def flatten(x: Float[Array, "batch h w c"]) -> Float[Array, "batch features"]:
    """Flattens in PyTorch's order, channel by channel, so that dense kernels convert by a plain transpose."""
    return rearrange(x, "b h w c -> b (c h w)")
