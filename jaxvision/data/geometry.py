"""Moves the pixels of a batch, each image by its own amount. Nothing here is random.

Resizing is two matrix products, which every back end does well, and cropping copies whole windows.
Only a warp looks pixels up one by one.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

Pixels = Shaped[Array, "batch height width channels"]
Images = Float[Array, "batch height width channels"]
Boxes = Shaped[Array, "#batch 4"]  # top, left, height, width


def _cubic(x: Array) -> Array:
    return jnp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, jnp.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0))


# Pillow's filters, as functions of the signed distance from a pixel's centre.
FILTERS: dict[str, Callable[[Array], Array]] = {
    "nearest": lambda x: 1.0 * ((x > -0.5) & (x <= 0.5)),
    "box": lambda x: 1.0 * ((x > -0.5) & (x <= 0.5)),
    "bilinear": lambda x: jnp.maximum(1 - abs(x), 0),
    "hamming": lambda x: (abs(x) < 1) * jnp.sinc(x) * (0.54 + 0.46 * jnp.cos(jnp.pi * x)),
    "bicubic": lambda x: _cubic(abs(x)),
    "lanczos": lambda x: (abs(x) < 3) * jnp.sinc(x) * jnp.sinc(x / 3),
}


def resize(images: Images, size: int, interpolation: str = "bilinear", boxes: Boxes | None = None) -> Images:
    """torchvision's antialiased `resize` to a square or, with `boxes`, its `resized_crop`."""
    _, height, width, _ = images.shape
    top, left, tall, wide = jnp.asarray([[0, 0, height, width]] if boxes is None else boxes, images.dtype).T

    def weights(start: Array, length: Array, pixels: int) -> Float[Array, "#batch size pixels"]:
        start, length = start[:, None, None], length[:, None, None]
        source = jnp.arange(pixels, dtype=images.dtype)[None, None, :] + 0.5 - start
        target = (jnp.arange(size, dtype=images.dtype)[None, :, None] + 0.5) * length / size
        blur = 1 if interpolation == "nearest" else jnp.maximum(length / size, 1)
        taps = FILTERS[interpolation]((source - target) / blur) * ((source > 0) & (source < length))
        return taps / taps.sum(-1, keepdims=True)

    rows, columns = weights(top, tall, height), weights(left, wide, width)
    each = "b"
    if boxes is None:
        rows, columns, each = rows[0], columns[0], ""
    # TF32 would cost a grey level, and with it the agreement between a GPU and a CPU.
    images = jnp.einsum(f"bhwc,{each}xw->bhcx", images, columns, precision="highest")
    return jnp.einsum(f"{each}yh,bhcx->byxc", rows, images, precision="highest")


def crop(images: Pixels, corners: Int[Array, "batch 2"], height: int, width: int) -> Pixels:
    """The window of each image that starts at its (top, left) corner."""
    count, _, _, channels = images.shape
    # Rows of width x channels values make longer runs to copy than pixels do.
    rows = images.reshape(count, images.shape[1], -1)
    window = jax.vmap(lambda x, at: jax.lax.dynamic_slice(x, (at[0], at[1] * channels), (height, width * channels)))
    return window(rows, corners).reshape(count, height, width, channels)


def pad(images: Pixels, border: int) -> Pixels:
    """Adds a black border."""
    return jnp.pad(images, ((0, 0), (border, border), (border, border), (0, 0)))


def shift(images: Pixels, offsets: Int[Array, "batch 2"], limit: int) -> Pixels:
    """Moves each image (down, right) by whole pixels, at most `limit`, over black."""
    return crop(pad(images, limit), limit - offsets, *images.shape[1:3])


def flip(images: Pixels, chosen: Bool[Array, " batch"], axis: int) -> Pixels:
    """Mirrors the chosen images: top to bottom for axis 1, left to right for axis 2."""
    return jnp.where(chosen[:, None, None, None], jnp.flip(images, axis), images)


def rotate(images: Images, degrees: Float[Array, " batch"]) -> Images:
    """Turns each image anticlockwise about its centre, bilinearly, over black."""
    cos, sin = jnp.cos(jnp.deg2rad(degrees)), jnp.sin(jnp.deg2rad(degrees))
    return warp(images, jnp.stack([cos, sin, 0 * cos], 1), jnp.stack([-sin, cos, 0 * cos], 1))


def warp(images: Images, rows: Float[Array, "batch 3"], columns: Float[Array, "batch 3"]) -> Images:
    """The pixel at (y, x) from the centre is read at `rows @ (y, x, 1)` and `columns @ (y, x, 1)`, bilinearly."""
    count, height, width, channels = images.shape
    y = jnp.arange(height, dtype=images.dtype)[None, :, None] - (height - 1) / 2
    x = jnp.arange(width, dtype=images.dtype)[None, None, :] - (width - 1) / 2
    # Positions count from a black border, two pixels wide, into which all that lies outside is clipped.
    row, column = (
        jnp.clip(by_y * y + by_x * x + (offset + (length + 3) / 2), 0, length + 2)
        for (by_y, by_x, offset), length in ((rows.T[..., None, None], height), (columns.T[..., None, None], width))
    )
    top, left = row.astype(jnp.int32), column.astype(jnp.int32)
    down, right = (row % 1)[..., None], (column % 1)[..., None]
    pixels, stride = pad(images, 2).reshape(-1, channels), width + 4
    first = (jnp.arange(count)[:, None, None] * (height + 4) + top) * stride + left
    a, b, c, d = (pixels.at[first + step].get(mode="promise_in_bounds") for step in (0, 1, stride, stride + 1))
    return (a + (b - a) * right) * (1 - down) + (c + (d - c) * right) * down


def fill(images: Pixels, boxes: Boxes, values: Pixels | float) -> Pixels:
    """Takes what lies inside each image's box from `values`: 0 to erase, other images for CutMix."""
    top, left, tall, wide = boxes.T[:, :, None, None, None]
    y, x = jnp.arange(images.shape[1])[None, :, None, None], jnp.arange(images.shape[2])[None, None, :, None]
    return jnp.where((y >= top) & (y < top + tall) & (x >= left) & (x < left + wide), values, images)
