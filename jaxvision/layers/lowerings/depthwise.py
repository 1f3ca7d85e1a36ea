"""Depthwise convolution as a sum of shifted copies, which XLA fuses into one loop. Its own is 100 times slower."""

import itertools
import math
import operator
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxvision.backend import fence, wide
from jaxvision.layers.lowerings.taps import Pair, Taps
from jaxvision.layers.lowerings.windows import Table, flat, take

MOST_GATHERED = 9  # taps. With more, a padded copy costs less than checking each tap against the edges.
RUN = 8  # pixels whose share of the kernel's gradient is added up before it is stored


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve(
    x: Float[Array, "batch h w c"], kernel: Float[Array, "rows columns c"], taps: Taps, padding: Pair
) -> Float[Array, "batch h2 w2 c"]:
    """Each channel by its own filter. The sum has the kernel's dtype."""
    x, weights = fence((x, kernel.reshape(-1, 1, 1, 1, kernel.shape[-1])))
    if len(weights) > MOST_GATHERED:
        places = taps.of(fence(jnp.pad(x, [(0, 0), *((side, side) for side in padding), (0, 0)])))
    else:
        places = [take(x, table) for table in _pixels(x.shape[1:3], taps, padding)]
    products = (place.astype(kernel.dtype) * weights[n] for n, place in enumerate(places))
    return fence(reduce(operator.add, products).astype(x.dtype))


def _lines(image: tuple[int, ...], taps: Taps, padding: Pair) -> list[Table]:
    """For rows and for columns, [tap, output]: the line of the image that is read."""
    return [
        np.arange(size)[:, None] * gap + np.arange(-side, length + side - span + 1, step)
        for length, size, step, gap, span, side in zip(image, *taps, taps.span, padding, strict=True)
    ]


def _pixels(image: tuple[int, ...], taps: Taps, padding: Pair) -> Table:
    """[tap, *outputs]: the pixel that is read."""
    rows, columns = _lines(image, taps, padding)
    pixels = flat(rows[:, None, :, None], columns[None, :, None, :], image)
    return pixels.reshape(-1, *pixels.shape[2:])


def _readers(lines: Table, length: int) -> list[tuple[Table, Table]]:
    """The inverse of `lines`: a tap and an output for each line, or -1. One such pair for each layer of overlap."""
    taps, outputs = np.nonzero((lines >= 0) & (lines < length))
    layers, depth = np.full((len(lines), 2, length), -1), np.zeros(length, int)
    for tap, output in zip(taps, outputs, strict=True):
        line = lines[tap, output]
        layers[depth[line], :, line] = tap, output
        depth[line] += 1
    return [(tap, output) for tap, output in layers[: max(depth.max(), 1)]]


def _input_gradient(g: Array, kernel: Array, image: tuple[int, ...], taps: Taps, padding: Pair) -> Array:
    rest = taps.span[0] - 1 - padding[0], taps.span[1] - 1 - padding[1]
    if taps.stride == (1, 1) and min(rest) >= 0:
        return convolve(g, kernel[::-1, ::-1], taps, rest)
    products = []
    for (tap_row, row), (tap_column, column) in itertools.product(*map(_readers, _lines(image, taps, padding), image)):
        weights = take(kernel[None], flat(tap_row[:, None], tap_column, taps.size).clip(0))
        products.append(take(g, flat(row[:, None], column, g.shape[1:3])).astype(kernel.dtype) * weights)
    return fence(reduce(operator.add, products).astype(g.dtype))


def _kernel_gradient(x: Array, g: Array, taps: Taps, padding: Pair) -> Array:
    """A reduction stores its operand first, so runs of pixels are added by hand, while they are in the cache."""
    count, dtype = math.prod(g.shape[1:3]), wide(x.dtype)
    runs = math.ceil(count / RUN)
    outputs = np.arange(math.ceil(count / runs) * runs).reshape(runs, -1).T  # [place in its run, run]
    inputs = np.pad(_pixels(x.shape[1:3], taps, padding).reshape(-1, count).T, [(0, runs), (0, 0)], constant_values=-1)
    outputs, inputs = np.broadcast_arrays(outputs[..., None] % count, inputs[outputs])
    products = (take(x, a).astype(dtype) * take(g, b).astype(dtype) for a, b in zip(inputs, outputs, strict=True))
    return fence(reduce(operator.add, products)).sum((0, 1)).reshape(*taps.size, -1)


def _forward(x: Array, kernel: Array, taps: Taps, padding: Pair) -> tuple[Array, tuple[Array, Array]]:
    return convolve(x, kernel, taps, padding), (x, kernel)


def _backward(taps: Taps, padding: Pair, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    (x, kernel), g = fence((saved, g))
    return _input_gradient(g, kernel, x.shape[1:3], taps, padding), _kernel_gradient(x, g, taps, padding)


convolve.defvjp(_forward, _backward)
