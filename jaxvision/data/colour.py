"""torchvision's colour adjustments, each image by its own amount. Nothing here is random.

They take planes, `[channels, batch, height, width]` from 0 to 1, since a last axis of three defeats vector units.
"""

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
