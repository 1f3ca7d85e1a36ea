"""torchvision's colour adjustments, each image by its own amount. Nothing here is random.

They take planes, `[channels, batch, height, width]` from 0 to 1, since a last axis of three defeats vector units.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Planes = Float[Array, "channels batch height width"]
Amounts = Float[Array, " batch"]


def _grey(planes: Planes) -> Float[Array, "1 batch height width"]:
    return planes if len(planes) == 1 else 0.2989 * planes[:1] + 0.587 * planes[1:2] + 0.114 * planes[2:]


def _blend(planes: Planes, other: Array | float, factors: Amounts) -> Planes:
    factors = factors[None, :, None, None]
    return jnp.clip(planes * factors + other * (1 - factors), 0, 1)


def adjust_brightness(planes: Planes, factors: Amounts) -> Planes:
    """0 gives black; 1 changes nothing."""
    return _blend(planes, 0.0, factors)


def adjust_contrast(planes: Planes, factors: Amounts) -> Planes:
    """0 gives the image's mean grey; 1 changes nothing."""
    return _blend(planes, _grey(planes).mean((2, 3), keepdims=True), factors)


def adjust_saturation(planes: Planes, factors: Amounts) -> Planes:
    """0 gives a grey image; 1 changes nothing."""
    return _blend(planes, _grey(planes), factors)


def adjust_hue(planes: Planes, turns: Amounts) -> Planes:
    """Moves each pixel round the colour wheel, keeping its largest and its smallest value."""
    if len(planes) == 1:
        return planes
    r, g, b = planes[:1], planes[1:2], planes[2:]
    value = jnp.maximum(jnp.maximum(r, g), b)
    chroma = value - jnp.minimum(jnp.minimum(r, g), b)
    hue = jnp.where(value == r, g - b, jnp.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma))
    hue = hue / jnp.maximum(6 * chroma, 1e-12) + turns[None, :, None, None]
    # A channel is full within a sixth of a turn of its own hue, and empty beyond a third.
    away = hue - jnp.arange(3, dtype=planes.dtype)[:, None, None, None] / 3
    return value - chroma * jnp.clip(6 * abs(away - jnp.floor(away + 0.5)) - 1, 0, 1)


def adjust_sharpness(planes: Planes, factors: Amounts) -> Planes:
    """0 blurs all but the outermost pixels; 1 changes nothing."""
    height, width = planes.shape[2:]
    if min(height, width) < 3:
        return planes
    around = sum(planes[..., i : height - 2 + i, j : width - 2 + j] for i in range(3) for j in range(3))
    return _blend(planes, planes.at[..., 1:-1, 1:-1].set((around + 4 * planes[..., 1:-1, 1:-1]) / 13), factors)


def posterize(planes: Planes, bits: int) -> Planes:
    """Keeps so many of each byte's leading bits."""
    return jnp.round(255 * planes) // 2 ** (8 - bits) * (2 ** (8 - bits) / 255)


def autocontrast(planes: Planes) -> Planes:
    """Stretches each channel to reach from 0 to 1, unless it is flat."""
    low, high = planes.min((2, 3), keepdims=True), planes.max((2, 3), keepdims=True)
    return jnp.where(high > low, (planes - low) / jnp.maximum(high - low, 1e-12), planes)


def equalize(planes: Planes) -> Planes:
    """Flattens each channel's histogram of bytes, by Pillow's rule."""

    def one(values: Array) -> Array:
        counts = jnp.bincount(values, length=256)
        step = (values.size - counts[values.max()]) // 255
        table = ((counts.cumsum() - counts + step // 2) // jnp.maximum(step, 1)).clip(0, 255)
        return jnp.where(step > 0, table[values], values)

    values = jnp.round(255 * planes).astype(jnp.int32).reshape(-1, planes.shape[2] * planes.shape[3])
    return jax.vmap(one)(values).reshape(planes.shape).astype(planes.dtype) / 255
