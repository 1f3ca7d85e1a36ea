"""Chooses how to compute a convolution, from its shapes, its dtype and the back end."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jaxtyping import Array, Float

from jaxvision.backend import FEW_CHANNELS, fence, platform, row_major
from jaxvision.layers.lowerings import batch_last, im2col, winograd
from jaxvision.layers.lowerings.matmul import add_bias, project
from jaxvision.layers.lowerings.windows import Windows

Images = Float[Array, "batch h w c"]
Kernel = Float[Array, "size size c k"]
Bias = Float[Array, " k"] | None


def plain(x: Images, kernel: Kernel, bias: Bias, stride: int, padding: int) -> Float[Array, "batch h2 w2 k"]:
    """`lax`'s own convolution: cuDNN on a GPU, and the oracle for every other form."""
    return add_bias(im2col.lax_convolve(x, kernel, stride, padding), bias)


@partial(jax.jit, static_argnums=(3, 4))
def fastest(x: Images, kernel: Kernel, bias: Bias, stride: int, padding: int) -> Float[Array, "batch h2 w2 k"]:
    """The same function as `plain`, by the quickest route."""
    size, _, inputs, outputs = kernel.shape
    windows = Windows.sliding(x.shape, size, stride, padding)
    cpu, thin = platform() == "cpu", max(inputs, outputs) < FEW_CHANNELS
    if size == 1 and not padding and (cpu or stride == 1):
        return project(lax.slice(x, (0,) * 4, x.shape, (1, stride, stride, 1)), kernel[0, 0], bias, fast=True)
    if size > 1 and not padding and (size == stride or x.shape[1:3] == (size, size)):  # windows that do not overlap
        return fastest(*_space_to_depth(x, kernel, windows._replace(step=size)), bias, 1, 0)
    if size > stride > (2 if cpu else 1) and inputs < 8:  # a strided first layer
        return fastest(*_space_to_depth(x, kernel, windows), bias, 1, 0)
    if not cpu and not thin:
        # cuDNN wants kernels in an order of its own, which would otherwise spread to the optimiser's state.
        return plain(x, row_major(kernel.astype(x.dtype)), bias, stride, padding)

    if cpu and thin and stride == 1 and len(x) >= 8:
        bias = jnp.zeros(outputs, kernel.dtype) if bias is None else bias
        return batch_last.convolve(x.astype(kernel.dtype), kernel, bias, windows).astype(x.dtype)
    if tile := _winograd_tile(x, kernel, windows):
        y = winograd.convolve(x.astype(kernel.dtype), kernel, windows, tile)
    else:
        y = im2col.convolve(x, kernel, windows)
    return add_bias(y, bias).astype(x.dtype)


def _winograd_tile(x: Images, kernel: Kernel, windows: Windows) -> int | None:
    """The cheapest tile, or None if im2col is cheaper than any.

    Costs count float32 multiplications. Timings of single layers put a copied value at 40, a transformed one at 70.
    """
    size, _, inputs, outputs = kernel.shape
    if windows.step > 1 or min(inputs, outputs) < FEW_CHANNELS:
        return None

    def cost(tile: int | None) -> float:
        if tile is None:  # 16-bit products run twice as fast, but are too coarse for Winograd's transforms
            copies = len(x) * math.prod(windows.grid) * size**2 * inputs
            return copies * (outputs + 40) * min(x.dtype.itemsize / 4, 1)
        tiles = len(x) * math.prod(windows.tiled(tile)[0].grid)
        products, transforms = tiles * inputs * outputs, tiles * (inputs + outputs) + inputs * outputs
        return (tile + size - 1) ** 2 * (products + 70 * transforms)

    return min([None, *range(2, winograd.LARGEST_SPAN - size + 2)], key=cost)


def _space_to_depth(x: Images, kernel: Kernel, windows: Windows) -> tuple[Array, Array]:
    """The operands of an equal convolution with stride 1 and no padding: blocks of pixels become channels."""
    step, padding = windows.step, windows.padding
    size = -(-windows.size // step)
    ends = [(n + size - 1) * step - length - padding for n, length in zip(windows.grid, windows.image, strict=True)]
    x = lax.pad(fence(x), jnp.zeros((), x.dtype), [(0, 0, 0), *[(padding, end, 0) for end in ends], (0, 0, 0)])
    kernel = jnp.pad(kernel, [(0, size * step - windows.size)] * 2 + [(0, 0)] * 2)
    return (
        rearrange(x, "b (h i) (w j) c -> b h w (i j c)", i=step, j=step),
        rearrange(kernel, "(h i) (w j) c k -> h w (i j c) k", i=step, j=step),
    )
