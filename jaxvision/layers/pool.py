"""Pooling and flattening."""

from functools import partial, reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, repeat
from jax import lax
from jaxtyping import Array, Float, Int8

from jaxvision.backend import FEW_CHANNELS, PRECISION, fence, is_ampere_or_later, platform
from jaxvision.layers.lowerings import choose
from jaxvision.layers.lowerings.windows import Windows, take


def max_pool(
    x: Float[Array, "batch h w c"], size: int, *, stride: int, padding: int = 0
) -> Float[Array, "batch h2 w2 c"]:
    """`torch.nn.MaxPool2d`. At a tie the gradient goes to the first maximum, row by row."""
    if choose(fast=True, plain=False):
        return _window_max(x, Windows.sliding(x.shape, size, stride, padding))
    return nn.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2)


def avg_pool(x: Float[Array, "batch h w c"], size: int) -> Float[Array, "batch h2 w2 c"]:
    """`torch.nn.AvgPool2d(size)`: windows side by side, with leftover rows and columns dropped."""
    if choose(fast=True, plain=False):
        return _window_mean(x, Windows.sliding(x.shape, size, size, 0))
    return nn.avg_pool(x, (size, size), (size, size))


def _places(x: Float[Array, "batch h w c"], windows: Windows) -> list[Float[Array, "batch h2 w2 c"]]:
    """What all windows hold at their first place, at their second, and so on."""
    x = jnp.pad(x, [(0, 0), *[(windows.padding,) * 2] * 2, (0, 0)], constant_values=-jnp.inf)
    rows, columns = ((n - 1) * windows.step + 1 for n in windows.grid)
    return [
        lax.slice(x, (0, i, j, 0), (len(x), i + rows, j + columns, x.shape[-1]), (1, windows.step, windows.step, 1))
        for i, j in np.ndindex(windows.size, windows.size)
    ]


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
    g = repeat(g / windows.size**2, "b h w c -> b (h i) (w j) c", i=windows.size, j=windows.size)
    return (jnp.pad(g, [(0, 0), *[(0, length % windows.size) for length in windows.image], (0, 0)]),)


_window_max.defvjp(_max_forward, _max_backward)
_window_mean.defvjp(lambda x, windows: (_window_mean(x, windows), None), _mean_backward)


def adaptive_avg_pool(x: Float[Array, "batch h w c"], size: int) -> Float[Array, "batch size size c"]:
    """`torch.nn.AdaptiveAvgPool2d(size)`, whose windows are uneven, overlap, and can enlarge a map."""
    if x.shape[1:3] == (size, size):
        return x
    rows, columns = (jnp.asarray(_window_means(n, size), x.dtype) for n in x.shape[1:3])
    return jnp.einsum("bhwc,ih,jw->bijc", x, rows, columns, precision=PRECISION)


def _window_means(length: int, size: int) -> Float[np.ndarray, "size length"]:
    window, position = np.ogrid[:size, :length]
    inside = (window * length // size <= position) & (position * size < (window + 1) * length)
    return inside / inside.sum(1, keepdims=True)


def flatten(x: Float[Array, "batch h w c"]) -> Float[Array, "batch features"]:
    """Flattens in PyTorch's order, channel by channel, so that dense kernels convert by a plain transpose."""
    return rearrange(x, "b h w c -> b (c h w)")
