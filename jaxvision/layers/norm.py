"""Normalisation layers. Statistics take two passes in at least float32, since one pass cancels."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxvision.errors import InputError
from jaxvision.layers.backend import wide


class LayerNorm(nn.Module):
    """`torch.nn.LayerNorm` over the last axis."""

    eps: float

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:], wide(x.dtype))
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:], wide(x.dtype))
        y = x.astype(wide(x.dtype))
        y = y - y.mean(-1, keepdims=True)
        y = y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps)
        return (y * jnp.broadcast_to(scale, y.shape) + jnp.broadcast_to(bias, y.shape)).astype(x.dtype)


class BatchNorm(nn.Module):
    """`torch.nn.BatchNorm2d`. Unlike Flax's, its running variance is the unbiased one."""

    momentum: float = 0.1  # the weight of the new value, as in PyTorch
    eps: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w c"], train: bool) -> Float[Array, "batch h w c"]:
        shape, dtype = x.shape[-1:], wide(x.dtype)
        scale = self.param("scale", nn.initializers.ones, shape, dtype)
        bias = self.param("bias", nn.initializers.zeros, shape, dtype)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape, dtype)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape, dtype)
        y = x.astype(dtype)
        mean, var = running_mean.value, running_var.value
        if train and not self.is_initializing():
            count = math.prod(x.shape[:-1])
            if count == 1:
                raise InputError("BatchNorm cannot train on one value per channel. Use a larger batch.")
            mean = y.mean((0, 1, 2))
            var = jnp.square(y - mean[None, None, None]).mean((0, 1, 2))
            running_mean.value += self.momentum * (mean - running_mean.value)
            running_var.value += self.momentum * (var * count / (count - 1) - running_var.value)
        gain = scale * lax.rsqrt(var + self.eps)
        return ((y - mean[None, None, None]) * gain[None, None, None] + bias[None, None, None]).astype(x.dtype)


def local_response_norm(x: Float[Array, "batch h w c"]) -> Float[Array, "batch h w c"]:
    """The AlexNet paper's `x / (2 + 1e-4 * s) ** 0.75`, where `s` sums squares over five adjacent channels.

    PyTorch divides alpha by the window, so this is `torch.nn.LocalResponseNorm(5, alpha=5e-4, k=2)`.
    """
    squares = jnp.pad(jnp.square(x.astype(wide(x.dtype))), [(0, 0)] * 3 + [(2, 2)])
    total = sum(squares[..., i : i + x.shape[-1]] for i in range(5))
    return x * ((2 + 1e-4 * total) ** -0.75).astype(x.dtype)
