"""Chooses how to compute a convolution that may be grouped, dilated or not square."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jaxtyping import Array, Float

from jaxvision.backend import PRECISION, fence, platform
from jaxvision.layers.lowerings import convolution, depthwise
from jaxvision.layers.lowerings.convolution import Bias, Images
from jaxvision.layers.lowerings.matmul import a_b, add_bias
from jaxvision.layers.lowerings.taps import Pair, Taps

Kernel = Float[Array, "rows columns c_per_group k"]
MOST_TAPS = 128  # each is a slice for XLA to compile


def plain(x: Images, kernel: Kernel, bias: Bias, taps: Taps, padding: Pair, groups: int) -> Images:
    """`lax`'s own convolution: cuDNN on a GPU, and the oracle for every other form."""
    y = lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        taps.stride,
        [(side, side) for side in padding],
        rhs_dilation=taps.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        precision=PRECISION,
    )
    return add_bias(y, bias)


def fastest(x: Images, kernel: Kernel, bias: Bias, taps: Taps, padding: Pair, groups: int) -> Images:
    """The same function as `plain`, by the quickest route."""
    if groups == 1 and taps.dilation == (1, 1) and all(a == b for a, b in (taps.size, taps.stride, padding)):
        return convolution.fastest(x, kernel, bias, taps.stride[0], padding[0])
    convolve = _by_taps if platform() == "cpu" and math.prod(taps.size) <= MOST_TAPS else plain
    return convolve(x, kernel, bias, taps, padding, groups)


@partial(jax.jit, static_argnums=(3, 4, 5))
def _by_taps(x: Images, kernel: Kernel, bias: Bias, taps: Taps, padding: Pair, groups: int) -> Images:
    if kernel.shape[2] == 1:
        x = jnp.repeat(x, kernel.shape[-1] // groups, -1) if kernel.shape[-1] > groups else x
        return add_bias(depthwise.convolve(x, kernel[:, :, 0], taps, padding), bias)
    x = jnp.pad(x, [(0, 0), *((side, side) for side in padding), (0, 0)])
    places = jnp.stack(taps.of(fence(x)), 3)
    rows = fence(rearrange(places, "b h w t (g c) -> g (b h w) (t c)", g=groups))
    y = a_b(rows, rearrange(kernel, "i j c (g k) -> g (i j c) k", g=groups).astype(x.dtype))
    return add_bias(y.swapaxes(0, 1).reshape(*places.shape[:3], -1), bias).astype(x.dtype)
