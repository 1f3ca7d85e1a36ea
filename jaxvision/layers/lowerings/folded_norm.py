"""A widening 1x1 convolution and its BatchNorm, in training, as one matrix product.

The output's mean and variance follow from the input's mean and covariance, and the input is the smaller array. So the
norm folds into the kernel, as it does for inference, and the wide array before the norm is never written or read.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxvision.backend import PRECISION, platform, row_major

Rows = Float[Array, "pixels c"]
Kernel = Float[Array, "c k"]
Channels = Float[Array, " k"]
_dot = partial(jnp.matmul, precision=PRECISION)


def pays(pixels: int, inputs: int, outputs: int, dtype: DTypeLike) -> bool:
    """It trades passes over memory for arithmetic, of which only a GPU in 16 bits has enough to spare."""
    return platform() == "gpu" and jnp.dtype(dtype).itemsize == 2 and outputs >= 2 * inputs and pixels >= 64 * inputs


@partial(jax.jit, static_argnums=4)
def normalise(
    x: Float[Array, "batch h w c"], kernel: Kernel, scale: Channels, bias: Channels, eps: float
) -> tuple[Float[Array, "batch h w k"], Channels, Channels]:
    """The normalised `x @ kernel`, and the mean and variance before the norm, which carry no gradient."""
    # A shift changes only the mean. After this one, raw moments do not cancel.
    guess = lax.stop_gradient(x[:, x.shape[1] // 2, x.shape[2] // 2]).mean(0, keepdims=True)
    y, mean, var = _normalise(row_major(x).reshape(-1, x.shape[-1]) - guess, kernel, scale, bias, eps)
    mean += (guess.T.astype(kernel.dtype) * kernel).sum(0)
    return row_major(y.reshape(*x.shape[:-1], -1)), lax.stop_gradient(mean), var


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _normalise(x: Rows, kernel: Kernel, scale: Channels, bias: Channels, eps: float) -> tuple[Array, ...]:
    return _forward(x, kernel, scale, bias, eps)[0]


def _forward(x: Rows, kernel: Kernel, scale: Channels, bias: Channels, eps: float) -> tuple[Any, tuple[Array, ...]]:
    centre = x.astype(kernel.dtype).mean(0)[:, None]
    covariance = _dot(x.T, x, preferred_element_type=kernel.dtype) / len(x) - centre * centre.T
    with_output = _dot(covariance, kernel)  # the covariance of each input with each output
    var = jnp.maximum((kernel * with_output).sum(0), 0)
    inverse = lax.rsqrt(var + eps)
    folded = (kernel * (scale * inverse)[None]).astype(x.dtype)
    y = _dot(x, folded) + (bias - (centre * folded.astype(kernel.dtype)).sum(0)).astype(x.dtype)[None]
    return (y, (centre * kernel).sum(0), var), (x, kernel, scale, centre, with_output, inverse, folded)


def _backward(eps: float, saved: tuple[Array, ...], grads: tuple[Array, ...]) -> tuple[Array, ...]:
    (x, kernel, scale, centre, with_output, inverse, folded), g = saved, grads[0]
    d_bias = g.astype(kernel.dtype).sum(0)
    d_folded = _dot(x.T, g, preferred_element_type=kernel.dtype) - centre * d_bias[None]
    d_scale = (d_folded * kernel).sum(0) * inverse
    shrink = (d_scale * scale * inverse**2)[None]  # minus twice the variance's gradient
    d_kernel = d_folded * (scale * inverse)[None] - with_output * shrink
    # What reaches the input through the statistics is affine in it.
    slope = _dot((kernel * shrink / -len(x)).astype(x.dtype), kernel.T.astype(x.dtype))
    shift = (folded.astype(kernel.dtype) * d_bias[None]).sum(1) / len(x) + (centre * slope.astype(kernel.dtype)).sum(0)
    return _dot(g, folded.T) + (_dot(x, slope) + (-shift).astype(x.dtype)[None]), d_kernel, d_scale, d_bias


_normalise.defvjp(_forward, _backward)
