"""BatchNorm in training, with the activation after it, in few passes over memory. Only its input is stored."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxvision.backend import fence, platform, wide
from jaxvision.layers.lowerings import lowered

Maps = Float[Array, "batch h w c"]
Channels = Float[Array, " c"]
Activation = Callable[[Array], Array] | None  # of each value alone
PIXELS = (0, 1, 2)


def _each(values: Channels) -> Float[Array, "1 1 1 c"]:
    return values[None, None, None]


def normalise(x: Maps, mean: Channels, var: Channels, scale: Channels, bias: Channels, eps: float) -> Maps:
    """By the given statistics."""
    y = (x.astype(wide(x.dtype)) - _each(mean)) * _each(scale * lax.rsqrt(var + eps)) + _each(bias)
    return y.astype(x.dtype)


def plain(x: Maps, scale: Channels, bias: Channels, eps: float, activation: Activation) -> tuple[Maps, ...]:
    """The output, and the batch's mean and variance."""
    y = x.astype(scale.dtype)
    mean, var = y.mean(PIXELS), y.var(PIXELS)
    y = normalise(x, mean, var, scale, bias, eps)
    return activation(y) if activation else y, mean, var


def slope_times(activation: Activation, x: Array, g: Array) -> Array:
    """An activation's gradient, from its input alone."""
    with lowered(False):
        return jax.vjp(activation, x)[1](g)[0] if activation else g


def _moments(weights: Maps, x: Maps) -> tuple[Channels, Channels]:
    """The means over pixels of `weights` and of `weights * x`.

    A CPU stores a reduction's operand first, so one loop adds up a few rows of both by hand.
    """
    rows = next(n for n in range(8, 0, -1) if x.shape[1] % n == 0)
    if platform() != "cpu" or rows == 1:
        return weights.mean(PIXELS), (weights * x).mean(PIXELS)
    is_first = np.array([True, False]).reshape(1, 1, 1, 2, 1)
    a, b = (part.reshape(len(x), -1, rows, x.shape[2], 1, x.shape[3]) for part in (weights, x))
    terms = (a[:, :, row] * jnp.where(is_first, 1, b[:, :, row]) for row in range(rows))
    first, second = fence(reduce(operator.add, terms)).sum(PIXELS) / math.prod(x.shape[:-1])
    return first, second


@partial(jax.jit, static_argnums=(3, 4))
def _forward(x: Maps, scale: Channels, bias: Channels, eps: float, activation: Activation) -> tuple[Any, Any]:
    # Moments about the mean of one pixel from each image, which lies near enough to the true mean not to cancel.
    y = x.astype(scale.dtype)
    guess = y[:, x.shape[1] // 2, x.shape[2] // 2].mean(0)
    offset, square = _moments(y - _each(guess), y - _each(guess))
    mean, var = guess + offset, jnp.maximum(square - jnp.square(offset), 0)
    y = normalise(x, mean, var, scale, bias, eps)
    if activation:
        with lowered(False):
            y = fence(activation(y))
    return (y, mean, var), (x, mean, var, scale, bias)


@partial(jax.jit, static_argnums=(0, 1))
def _backward(eps: float, activation: Activation, saved: tuple[Array, ...], grads: tuple[Array, ...]) -> Any:
    (x, mean, var, scale, bias), g = fence((saved, grads[0]))  # or XLA holds on to the forward pass's results
    g = slope_times(activation, normalise(x, mean, var, scale, bias, eps), g)
    g, centred, count = g.astype(scale.dtype), x.astype(scale.dtype) - _each(mean), math.prod(x.shape[:-1])
    (shift, stretch), inverse = _moments(g, centred), lax.rsqrt(var + eps)
    dx = (g - _each(shift) - centred * _each(stretch * inverse**2)) * _each(scale * inverse)
    return dx.astype(x.dtype), count * stretch * inverse, count * shift


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def fused(x: Maps, scale: Channels, bias: Channels, eps: float, activation: Activation) -> tuple[Maps, ...]:
    """The same as `plain`, but that the statistics carry no gradient of their own."""
    return _forward(x, scale, bias, eps, activation)[0]


fused.defvjp(_forward, _backward)
