"""Pooling and flattening."""

from functools import partial, reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, repeat
from jaxtyping import Array, Float, Int8

from jaxvision.backend import FEW_CHANNELS, fence, is_ampere_or_later, platform
from jaxvision.layers.lowerings import choose
from jaxvision.layers.lowerings.taps import Sides, Taps, pair
from jaxvision.layers.lowerings.windows import Windows, take
from jaxvision.layers.resample import Maps, Weights, resample

LARGEST_WINDOW = 11  # of the quick forms, which number a window's places in int8


def max_pool(x: Maps, size: Sides, *, stride: Sides, padding: Sides = 0, ceil: bool = False) -> Maps:
    """`torch.nn.MaxPool2d`. At a tie the gradient goes to the first maximum, row by row."""
    sides = list(zip(x.shape[1:3], pair(size), pair(stride), pair(padding), strict=True))
    edges = [(side[3], max(_starts(*side, ceil)[-1] + side[1] - side[0], side[3])) for side in sides]
    is_square = sides[0][1:] == sides[1][1:] and sides[0][1] <= LARGEST_WINDOW
    if not (is_square and choose(fast=True, plain=False)):
        return nn.max_pool(x, pair(size), pair(stride), edges)
    if any(after > before for before, after in edges):
        x = jnp.pad(x, [(0, 0), *((0, after - before) for before, after in edges), (0, 0)], constant_values=-jnp.inf)
    return _window_max(x, Windows.sliding(x.shape, *sides[0][1:]))


def avg_pool(
    x: Maps,
    size: Sides,
    *,
    stride: Sides | None = None,
    padding: Sides = 0,
    ceil: bool = False,
    count_padding: bool = True,
) -> Maps:
    """`torch.nn.AvgPool2d`. By default, windows lie side by side and leftover rows and columns are dropped."""
    if isinstance(size, int) and size <= LARGEST_WINDOW and (stride or size, padding, ceil) == (size, 0, False):
        if choose(fast=True, plain=False):
            return _window_mean(x, Windows.sliding(x.shape, size, size, 0))
        return nn.avg_pool(x, (size, size), (size, size))

    def means(length: int, size: int, stride: int, padding: int) -> Weights:
        starts, position = np.array(_starts(length, size, stride, padding, ceil))[:, None], np.arange(length)
        inside = (starts <= position) & (position < starts + size)
        return inside / (np.minimum(size, length + padding - starts) if count_padding else inside.sum(1)[:, None])

    return resample(x, *map(means, x.shape[1:3], pair(size), pair(stride or size), pair(padding)))


def _starts(length: int, size: int, stride: int, padding: int, ceil: bool) -> range:
    """Where each window begins. With `ceil` the last may overhang, but never begins past the image."""
    return range(-padding, min(length + padding - size + (stride if ceil else 1), length), stride)


def _places(x: Float[Array, "batch h w c"], windows: Windows) -> list[Float[Array, "batch h2 w2 c"]]:
    x = jnp.pad(x, [(0, 0), *[(windows.padding,) * 2] * 2, (0, 0)], constant_values=-jnp.inf)
    return Taps(pair(windows.size), pair(windows.step)).of(x)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _window_max(x: Float[Array, "batch h w c"], windows: Windows) -> Float[Array, "batch h2 w2 c"]:
    return reduce(jnp.maximum, _places(x, windows))


@partial(jax.jit, static_argnums=1)
def _max_forward(x: Array, windows: Windows) -> tuple[Array, Int8[Array, "batch h2 w2 c"]]:
    best = _window_max(x, windows)
    best = fence(best) if x.shape[-1] >= FEW_CHANNELS else best
    winner = jnp.zeros(best.shape, jnp.int8)
    for place, value in reversed(list(enumerate(_places(x, windows)))):
        winner = jnp.where(value == best, place, winner)
    return best, winner


@partial(jax.jit, static_argnums=0)
def _max_backward(windows: Windows, winner: Array, g: Array) -> tuple[Array]:
    """Each pixel asks the windows that cover it whether it won, which needs no scatter."""
    if platform() == "gpu" and not (g.dtype.itemsize == 2 and is_ampere_or_later()):
        # cuDNN has the channels first here, and XLA would transpose around every gather. Padding takes any order.
        blank = jnp.zeros((len(g), *windows.image, g.shape[-1]), g.dtype)
        _, spread = jax.vjp(partial(_places, windows=windows), blank)
        return spread([jnp.where(winner == place, g, 0) for place in range(windows.size**2)])
    winner, g = fence((winner, g))
    shares = (
        jnp.where(take(winner, window.clip(0)) == place.astype(np.int8)[None, ..., None], take(g, window.clip(0)), 0)
        for place, window in windows.covers()
    )
    return (reduce(jnp.add, shares),)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _window_mean(x: Float[Array, "batch h w c"], windows: Windows) -> Float[Array, "batch h2 w2 c"]:
    return reduce(jnp.add, _places(x, windows)) / windows.size**2


def _mean_backward(windows: Windows, _: None, g: Array) -> tuple[Array]:
    g = g / windows.size**2
    if platform() == "cpu" and g.shape[-1] >= FEW_CHANNELS:  # a gather copies whole pixels
        return (take(fence(g), next(windows.covers())[1]),)
    g = repeat(g, "b h w c -> b (h i) (w j) c", i=windows.size, j=windows.size)
    return (jnp.pad(g, [(0, 0), *[(0, length % windows.size) for length in windows.image], (0, 0)]),)


_window_max.defvjp(_max_forward, _max_backward)
_window_mean.defvjp(lambda x, windows: (_window_mean(x, windows), None), _mean_backward)


def adaptive_avg_pool(x: Maps, size: Sides) -> Maps:
    """`torch.nn.AdaptiveAvgPool2d(size)`, whose windows are uneven, overlap, and can enlarge a map."""
    return x if x.shape[1:3] == pair(size) else resample(x, *map(_window_means, x.shape[1:3], pair(size)))


def _window_means(length: int, size: int) -> Float[np.ndarray, "size length"]:
    window, position = np.ogrid[:size, :length]
    inside = (window * length // size <= position) & (position * size < (window + 1) * length)
    return inside / inside.sum(1, keepdims=True)


def flatten(x: Float[Array, "batch h w c"]) -> Float[Array, "batch features"]:
    """Flattens in PyTorch's order, channel by channel, so that dense kernels convert by a plain transpose."""
    return rearrange(x, "b h w c -> b (c h w)")
