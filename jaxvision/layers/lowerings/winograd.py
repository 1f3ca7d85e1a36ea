"""Winograd convolution (Lavin and Gray, 2016), with each transform as one matrix product.

A tile of t x t outputs costs (t + size - 1)^2 multiplications per pair of channels, not (t * size)^2.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxvision.backend import PRECISION
from jaxvision.layers.lowerings.matmul import a_b, a_bt, at_b
from jaxvision.layers.lowerings.windows import Windows, cut, paste

Matrix = Float[np.ndarray, "rows columns"]
LARGEST_SPAN = 8  # of a tile's input. In float32, spans 6, 7 and 8 err by about 2e-6, 6e-6 and 1e-5; 9 by 1e-4.


@cache
def _transforms(tile: int, size: int) -> tuple[Matrix, Matrix, Matrix]:
    """The matrices for the image, the kernel and the output, by Toom-Cook evaluation and interpolation.

    The points are the tangents of evenly spaced angles, infinity among them, which keeps every span well conditioned.
    """
    span = tile + size - 1
    angles = np.pi * np.arange(span)[:, None] / span

    def evaluate(terms: int) -> Matrix:
        powers = np.arange(terms)
        return np.cos(angles) ** powers[::-1] * np.sin(angles) ** powers

    image, kernel, output = np.linalg.inv(evaluate(span)).T, evaluate(size), evaluate(tile).T
    return np.kron(image, image), np.kron(kernel, kernel), np.kron(output, output)


def _mix(matrix: Matrix, x: Float[Array, "columns *rest c"]) -> Float[Array, "rows flat c"]:
    x = x.reshape(matrix.shape[1], -1, x.shape[-1])
    return jnp.tensordot(jnp.asarray(matrix, x.dtype), x, 1, precision=PRECISION)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve(
    x: Float[Array, "batch h w c"], kernel: Float[Array, "size size c k"], windows: Windows, tile: int
) -> Float[Array, "batch h2 w2 k"]:
    """A convolution of stride 1."""
    return _forward(x, kernel, windows, tile)[0]


def _forward(x: Array, kernel: Array, windows: Windows, tile: int) -> tuple[Array, tuple[Array, Array]]:
    reads, writes = windows.tiled(tile)
    to_image, to_kernel, to_output = _transforms(tile, windows.size)
    v, u = _mix(to_image, cut(x, reads)), _mix(to_kernel, kernel)
    tiles = _mix(to_output, a_b(v, u))
    return paste(tiles.reshape(tile**2, len(x), -1, tiles.shape[-1]), writes), (v, u)


def _backward(windows: Windows, tile: int, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    v, u = saved
    reads, writes = windows.tiled(tile)
    to_image, to_kernel, to_output = _transforms(tile, windows.size)
    m = _mix(to_output.T, cut(g, writes))
    dx = paste(_mix(to_image.T, a_bt(m, u)).reshape(len(u), len(g), -1, u.shape[1]), reads)
    return dx, _mix(to_kernel.T, at_b(v, m)).reshape(windows.size, windows.size, *u.shape[1:])


convolve.defvjp(_forward, _backward)
