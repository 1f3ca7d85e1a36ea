"""Normalisation layers. Statistics are centred and in at least float32, since raw moments cancel."""

import math
from dataclasses import KW_ONLY
from functools import partial, reduce
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxvision.backend import fence, platform, wide
from jaxvision.errors import InputError
from jaxvision.layers.lowerings import choose

Maps = Float[Array, "batch h w c"]
Tokens = Float[Array, "*batch c"]
Channels = Float[Array, " c"]
PIXELS = (0, 1, 2)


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
) -> tuple[Tokens, Channels, Channels]:
    """`torch.nn.functional.batch_norm` with the channels last, and the new running statistics."""
    maps, weights = x if x.ndim == 4 else x.reshape(x.shape[0], -1, 1, x.shape[-1]), _or_neutral(x, scale, bias)
    if not train:
        return _normalise(maps, running_mean, running_var, *weights, eps).reshape(x.shape), running_mean, running_var
    count = math.prod(x.shape[:-1])
    if count == 1:
        raise InputError("BatchNorm cannot train on one value per channel. Use a larger batch.")
    y, mean, var = choose(_fused_batch_norm, _batch_norm)(maps, *weights, eps)
    running_mean = running_mean + momentum * (mean - running_mean)
    return y.reshape(x.shape), running_mean, running_var + momentum * (var * count / (count - 1) - running_var)


class BatchNorm(_Affine):
    """`torch.nn.BatchNorm2d` and `BatchNorm1d`. Unlike Flax's, its running variance is the unbiased one."""

    momentum: float = 0.1  # the weight of the new value, as in PyTorch
    eps: float = 1e-5

    @nn.compact
    def __call__(self, x: Tokens, train: bool) -> Tokens:
        weights, train = self.weights(x), train and not self.is_initializing()
        mean = self.variable("batch_stats", "mean", jnp.zeros, x.shape[-1:], wide(x.dtype))
        var = self.variable("batch_stats", "var", jnp.ones, x.shape[-1:], wide(x.dtype))
        y, *statistics = batch_norm(x, *weights, mean.value, var.value, train, momentum=self.momentum, eps=self.eps)
        if train:
            mean.value, var.value = statistics
        return y


def _each(values: Channels) -> Float[Array, "1 1 1 c"]:
    return values[None, None, None]


def _normalise(x: Maps, mean: Channels, var: Channels, scale: Channels, bias: Channels, eps: float) -> Maps:
    y = (x.astype(wide(x.dtype)) - _each(mean)) * _each(scale * lax.rsqrt(var + eps)) + _each(bias)
    return y.astype(x.dtype)


def _batch_norm(x: Maps, scale: Channels, bias: Channels, eps: float) -> tuple[Maps, Channels, Channels]:
    y = x.astype(scale.dtype)
    mean, var = y.mean(PIXELS), y.var(PIXELS)
    return _normalise(x, mean, var, scale, bias, eps), mean, var


def _total(x: Maps) -> Channels:
    """The sum over pixels. A CPU stores a reduction's operand first, so adding rows by hand makes that smaller."""
    if platform() == "cpu":
        rows = next(n for n in range(8, 0, -1) if x.shape[1] % n == 0)
        x = x.reshape(len(x), -1, rows, *x.shape[2:])
        x = fence(reduce(jnp.add, (x[:, :, row] for row in range(rows))))
    return x.sum(PIXELS)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _fused_batch_norm(x: Maps, scale: Channels, bias: Channels, eps: float) -> tuple[Maps, Channels, Channels]:
    """One pass for the statistics and one for the gradient's sums. The statistics carry no gradient of their own."""
    # Moments about the mean of one pixel from each image, which lies near enough to the true mean not to cancel.
    y = x.astype(scale.dtype)
    guess = y[:, x.shape[1] // 2, x.shape[2] // 2].mean(0)
    y, count = y - _each(guess), math.prod(x.shape[:-1])
    offset, square = (_total(moment) / count for moment in (y, jnp.square(y)))
    mean, var = guess + offset, jnp.maximum(square - jnp.square(offset), 0)
    return _normalise(x, mean, var, scale, bias, eps), mean, var


def _fused_forward(x: Maps, scale: Channels, bias: Channels, eps: float) -> tuple[Any, tuple[Array, ...]]:
    y, mean, var = _fused_batch_norm(x, scale, bias, eps)
    return (y, mean, var), (x, scale, mean, lax.rsqrt(var + eps))


def _fused_backward(eps: float, saved: tuple[Array, ...], grads: tuple[Array, ...]) -> tuple[Maps, Channels, Channels]:
    x, scale, mean, inverse = saved
    x, g = fence((x, grads[0]))  # centres `x` anew, instead of holding on to the forward pass's copy
    g, centred, count = g.astype(scale.dtype), x.astype(scale.dtype) - _each(mean), math.prod(x.shape[:-1])
    d_scale, d_bias = _total(g * centred) * inverse, g.sum(PIXELS)
    dx = (g - _each(d_bias / count) - centred * _each(d_scale * inverse / count)) * _each(scale * inverse)
    return dx.astype(x.dtype), d_scale, d_bias


_fused_batch_norm.defvjp(_fused_forward, _fused_backward)


def local_response_norm(x: Float[Array, "batch h w c"]) -> Float[Array, "batch h w c"]:
    """The AlexNet paper's `x / (2 + 1e-4 * s) ** 0.75`, where `s` sums squares over five adjacent channels.

    PyTorch divides alpha by the window, so this is `torch.nn.LocalResponseNorm(5, alpha=5e-4, k=2)`.
    """
    squares = jnp.pad(jnp.square(x.astype(wide(x.dtype))), [(0, 0)] * 3 + [(2, 2)])
    total = sum(squares[..., i : i + x.shape[-1]] for i in range(5))
    return x * ((2 + 1e-4 * total) ** -0.75).astype(x.dtype)
