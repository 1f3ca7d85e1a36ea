"""Convolution for a handful of channels, too few to fill a vector register. The batch fills it instead.

Swapping the batch and channel axes costs nothing between two such layers, since XLA fuses the swap out of one and
into the next with the pooling and activation between them.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxvision.backend import PRECISION, fence
from jaxvision.layers.lowerings.matmul import a_b, a_bt
from jaxvision.layers.lowerings.windows import Windows, cut, paste

TILE = 2  # outputs are computed 2x2 at a time, which cuts the copying about threefold for a few idle multiplications


def _spread(kernel: Float[Array, "size size c k"]) -> Float[Array, "tile_k span_c"]:
    """The matrix that maps what a tile reads to what it writes."""
    size = len(kernel)
    output, place, tap = np.ogrid[:TILE, : size + TILE - 1, :size]
    line = (place == output + tap).astype(kernel.dtype)
    square = np.einsum("api,bqj->abpqij", line, line).reshape(TILE**2, -1, size, size)
    return jnp.einsum("tpij,ijck->tkpc", square, kernel, precision=PRECISION).reshape(TILE**2 * kernel.shape[-1], -1)


def _columns(x: Float[Array, "batch h w c"], windows: Windows) -> Float[Array, "place_c window_batch"]:
    return cut(x.swapaxes(0, 3), windows).reshape(windows.size**2 * x.shape[3], -1)


def _images(x: Float[Array, "place_c window_batch"], windows: Windows) -> Float[Array, "c h w batch"]:
    places = windows.size**2
    return fence(paste(x.reshape(places, len(x) // places, windows.grid[0] * windows.grid[1], -1), windows))


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def convolve(
    x: Float[Array, "batch h w c"], kernel: Float[Array, "size size c k"], bias: Float[Array, " k"], windows: Windows
) -> Float[Array, "batch h2 w2 k"]:
    """A convolution of stride 1, plus a bias, whose gradient would otherwise need the axes swapped back."""
    return _forward(x, kernel, bias, windows)[0]


def _forward(x: Array, kernel: Array, bias: Array, windows: Windows) -> tuple[Array, tuple[Array, Array]]:
    reads, writes = windows.tiled(TILE)
    columns = _columns(x, reads)
    y = _images(a_b(_spread(kernel), columns), writes) + bias[:, None, None, None]
    return y.swapaxes(0, 3), (columns, kernel)


def _backward(windows: Windows, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array, Array]:
    columns, kernel = saved
    reads, writes = windows.tiled(TILE)
    matrix, gather_taps = jax.vjp(_spread, kernel)
    g = _columns(g, writes)
    dx = _images(a_b(fence(matrix.T), g), reads).swapaxes(0, 3)
    return dx, gather_taps(fence(a_bt(columns, g)).T)[0], g.sum(1).reshape(TILE**2, -1).sum(0)


convolve.defvjp(_forward, _backward)
