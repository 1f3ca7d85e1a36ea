"""Convolution as one matrix product over copied windows."""

import math
import operator
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxvision.backend import PRECISION, fence, platform
from jaxvision.layers.lowerings.matmul import a_b, a_bt, at_b
from jaxvision.layers.lowerings.windows import Windows, gather


def lax_convolve(
    x: Float[Array, "batch h w c"], kernel: Float[Array, "size size c k"], stride: int, padding: int
) -> Float[Array, "batch h2 w2 k"]:
    """`lax`'s own convolution, in the dtype of `x`."""
    layout, pads = ("NHWC", "HWIO", "NHWC"), [(padding, padding)] * 2
    return jax.lax.conv_general_dilated(
        x, kernel.astype(x.dtype), (stride, stride), pads, dimension_numbers=layout, precision=PRECISION
    )


def _rows(x: Float[Array, "batch h w c"], windows: Windows) -> Float[Array, "batch_window place_c"]:
    """One window to a row. Each line of a window is one run of memory, so three channels copy quickly too."""
    x = fence(jnp.pad(x, [(0, 0), *[(windows.padding,) * 2] * 2, (0, 0)]))
    row, column, line = np.ogrid[: windows.grid[0], : windows.grid[1], : windows.size]
    starts = ((row * windows.step + line) * x.shape[2] + column * windows.step) * x.shape[3]
    run = windows.size * x.shape[3]
    return fence(gather(x.reshape(len(x), -1), [starts], run=run)).reshape(-1, windows.size * run)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(
    x: Float[Array, "batch h w c"], kernel: Float[Array, "size size c k"], windows: Windows
) -> Float[Array, "batch h2 w2 k"]:
    """Any convolution, with operands in the dtype of `x`."""
    if platform() == "cpu" and x.dtype.itemsize > 2 and len(x) * math.prod(windows.grid) >= 512:
        return lax_convolve(x, kernel, windows.step, windows.padding)  # only its gradients are slow, and it copies less
    y = a_b(_rows(x, windows), kernel.astype(x.dtype).reshape(-1, kernel.shape[-1]))
    return y.reshape(len(x), *windows.grid, -1)


def _forward(x: Array, kernel: Array, windows: Windows) -> tuple[Array, tuple[Array, Array]]:
    return convolve(x, kernel, windows), (x, kernel)


def _backward(windows: Windows, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    g = g.reshape(-1, g.shape[-1]).astype(x.dtype)
    rows = a_bt(g, kernel.astype(x.dtype).reshape(-1, g.shape[-1])).reshape(len(x), -1, windows.size**2, x.shape[-1])
    dx = reduce(operator.add, (gather(rows, [window, place]) for place, window in windows.covers()))
    x, g = fence((x, g))  # cuts the windows anew, instead of holding on to the forward pass's
    return dx.astype(x.dtype), at_b(_rows(x, windows), g).reshape(kernel.shape).astype(kernel.dtype)


convolve.defvjp(_forward, _backward)
