"""Normalisation layers. Statistics are centred and in at least float32, since raw moments cancel."""

import math
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxvision.backend import fence, platform, wide
from jaxvision.errors import InputError
from jaxvision.layers.dense import dense
from jaxvision.layers.lowerings import batch_statistics, choose, folded_norm
from jaxvision.layers.lowerings.batch_statistics import Activation

Tokens = Float[Array, "*batch c"]
Channels = Float[Array, " c"]


class _Affine(nn.Module):
    """A norm with a scale and a bias for each channel."""

    _: KW_ONLY
    use_scale: bool = True
    use_bias: bool = True

    @nn.nowrap
    def weights(self, x: Tokens) -> tuple[Channels | None, Channels | None]:
        form = x.shape[-1:], wide(x.dtype)
        scale = self.param("scale", nn.initializers.ones, *form) if self.use_scale else None
        return scale, self.param("bias", nn.initializers.zeros, *form) if self.use_bias else None


def _or_neutral(x: Tokens, scale: Channels | None, bias: Channels | None) -> tuple[Channels, Channels]:
    dtype = wide(x.dtype)
    return (
        jnp.ones(x.shape[-1], dtype) if scale is None else scale.astype(dtype),
        jnp.zeros(x.shape[-1], dtype) if bias is None else bias.astype(dtype),
    )


def standardize(x: Float[Array, "*shape"], axis: int | tuple[int, ...], eps: float) -> Float[Array, "*shape"]:
    """To a mean of zero and a variance of one along `axis`."""
    y = x.astype(wide(x.dtype))
    return ((y - y.mean(axis, keepdims=True)) * lax.rsqrt(y.var(axis, keepdims=True) + eps)).astype(x.dtype)


def group_norm(x: Tokens, scale: Channels | None, bias: Channels | None, *, groups: int, eps: float = 1e-5) -> Tokens:
    """`torch.nn.functional.group_norm`, with the channels last."""
    scale, bias = (jnp.broadcast_to(weights, x.shape) for weights in _or_neutral(x, scale, bias))
    y = standardize(x.astype(scale.dtype).reshape(x.shape[0], -1, groups, x.shape[-1] // groups), (1, 3), eps)
    return (y.reshape(x.shape) * scale + bias).astype(x.dtype)


class GroupNorm(_Affine):
    """`torch.nn.GroupNorm`."""

    groups: int
    eps: float = 1e-5

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        return group_norm(x, *self.weights(x), groups=self.groups, eps=self.eps)


def layer_norm(x: Tokens, scale: Channels | None, bias: Channels | None, *, eps: float) -> Tokens:
    """`torch.nn.functional.layer_norm` over the last axis."""
    normalise = choose(_lean_layer_norm, _layer_norm) if platform() == "cpu" else _layer_norm
    return normalise(x, *_or_neutral(x, scale, bias), eps)


class LayerNorm(_Affine):
    """`torch.nn.LayerNorm` over the last axis."""

    eps: float

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        return layer_norm(x, *self.weights(x), eps=self.eps)


def layer_scale(x: Tokens, scale: Float[Array, "c *ones"]) -> Tokens:
    """Multiplies each channel by its own weight, which lets a residual branch start near zero."""
    return (x.astype(wide(x.dtype)) * jnp.broadcast_to(scale.ravel(), x.shape)).astype(x.dtype)


def _layer_norm(x: Tokens, scale: Channels, bias: Channels, eps: float) -> Tokens:
    return _layer_forward(x, scale, bias, eps)[0]


@partial(jax.jit, static_argnums=3)
def _layer_forward(x: Tokens, scale: Channels, bias: Channels, eps: float) -> tuple[Tokens, tuple[Array, ...]]:
    y = x.astype(scale.dtype)
    mean = y.mean(-1, keepdims=True)
    inverse = lax.rsqrt(jnp.square(y - mean).mean(-1, keepdims=True) + eps)
    y = (y - mean) * inverse * jnp.broadcast_to(scale, y.shape) + jnp.broadcast_to(bias, y.shape)
    return y.astype(x.dtype), (x, scale, mean, inverse)


@partial(jax.jit, static_argnums=0)
def _layer_backward(eps: float, saved: tuple[Array, ...], g: Array) -> tuple[Tokens, Channels, Channels]:
    """Keeps only the input, where automatic differentiation keeps three arrays of its size."""
    (x, scale, mean, inverse), g = fence((saved, g))
    g, normal, tokens = g.astype(scale.dtype), (x.astype(scale.dtype) - mean) * inverse, tuple(range(x.ndim - 1))
    both = fence(g * normal)
    scale = jnp.broadcast_to(scale, g.shape)
    shift, stretch = fence([(rows * scale).mean(-1, keepdims=True) for rows in (g, both)])
    dx = (g * scale - shift - normal * stretch) * inverse
    return dx.astype(x.dtype), both.sum(tokens), g.sum(tokens)


_lean_layer_norm = jax.custom_vjp(_layer_norm, nondiff_argnums=(3,))
_lean_layer_norm.defvjp(_layer_forward, _layer_backward)


def batch_norm(
    x: Tokens,
    scale: Channels | None,
    bias: Channels | None,
    running_mean: Channels,
    running_var: Channels,
    train: bool,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: Activation = None,
) -> tuple[Tokens, Channels, Channels]:
    """`torch.nn.functional.batch_norm` with the channels last, then `activation`; and the new running statistics."""
    maps, weights = x if x.ndim == 4 else x.reshape(x.shape[0], -1, 1, x.shape[-1]), _or_neutral(x, scale, bias)
    if not train:
        y = batch_statistics.normalise(maps, running_mean, running_var, *weights, eps).reshape(x.shape)
        return activation(y) if activation else y, running_mean, running_var
    if x.size == x.shape[-1]:
        raise InputError("BatchNorm cannot train on one value per channel. Use a larger batch.")
    y, mean, var = choose(batch_statistics.fused, batch_statistics.plain)(maps, *weights, eps, activation)
    return y.reshape(x.shape), *_moved(running_mean, running_var, mean, var, x, momentum)


def _moved(
    running_mean: Channels, running_var: Channels, mean: Channels, var: Channels, x: Tokens, momentum: float
) -> tuple[Channels, Channels]:
    """The running statistics, after the batch `x`."""
    count = math.prod(x.shape[:-1])
    unbiased = var * count / (count - 1)
    return running_mean + momentum * (mean - running_mean), running_var + momentum * (unbiased - running_var)


class BatchNorm(_Affine):
    """`torch.nn.BatchNorm2d` and `BatchNorm1d`. Unlike Flax's, its running variance is the unbiased one."""

    momentum: float = 0.1  # the weight of the new value, as in PyTorch
    eps: float = 1e-5
    activation: Activation = None  # applied to the output, which is quicker here than afterwards

    @nn.compact
    def __call__(self, x: Tokens, train: bool, kernel: Float[Array, "inputs c"] | None = None) -> Tokens:
        """With a `kernel` it normalises `x @ kernel`, by `folded_norm` in training."""
        like = x if kernel is None else kernel
        weights, train = self.weights(like), train and not self.is_initializing()
        mean = self.variable("batch_stats", "mean", jnp.zeros, like.shape[-1:], wide(x.dtype))
        var = self.variable("batch_stats", "var", jnp.ones, like.shape[-1:], wide(x.dtype))
        if kernel is not None and train:
            y, *moments = folded_norm.normalise(x, kernel, *_or_neutral(like, *weights), self.eps, self.activation)
            mean.value, var.value = _moved(mean.value, var.value, moments[0], moments[1], x, self.momentum)
            return y
        x = x if kernel is None else dense(x, kernel)
        form: dict[str, Any] = {"momentum": self.momentum, "eps": self.eps, "activation": self.activation}
        y, *statistics = batch_norm(x, *weights, mean.value, var.value, train, **form)
        if train:
            mean.value, var.value = statistics
        return y


def local_response_norm(x: Float[Array, "batch h w c"]) -> Float[Array, "batch h w c"]:
    """The AlexNet paper's `x / (2 + 1e-4 * s) ** 0.75`, where `s` sums squares over five adjacent channels.

    PyTorch divides alpha by the window, so this is `torch.nn.LocalResponseNorm(5, alpha=5e-4, k=2)`.
    """
    squares = jnp.pad(jnp.square(x.astype(wide(x.dtype))), [(0, 0)] * 3 + [(2, 2)])
    total = sum(squares[..., i : i + x.shape[-1]] for i in range(5))
    return x * ((2 + 1e-4 * total) ** -0.75).astype(x.dtype)
