"""Resizing maps. Like average pools, it is one matrix for the rows and one for the columns."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxvision.backend import PRECISION
from jaxvision.layers.lowerings.taps import Sides, pair

Maps = Float[Array, "batch h w c"]
Weights = Float[np.ndarray, "outputs inputs"]
Method = Literal["nearest", "nearest-exact", "bilinear", "bicubic"]


def resample(x: Maps, rows: Weights, columns: Weights) -> Maps:
    """Each output pixel is a weighted sum of input pixels."""
    matrices = jnp.asarray(rows, x.dtype), jnp.asarray(columns, x.dtype)
    return jnp.einsum("bhwc,ih,jw->bijc", x, *matrices, precision=PRECISION)


def resize(
    x: Maps,
    size: Sides | None = None,
    *,
    scale: float | tuple[float, float] | None = None,
    method: Method = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Maps:
    """`torch.nn.functional.interpolate`, to a `size` or by a `scale`. `jax.image.resize` has other filters."""
    lengths, factors = x.shape[1:3], scale if isinstance(scale, tuple) else (scale or 0,) * 2
    sizes = pair(size) if size else [int(length * factor) for length, factor in zip(lengths, factors, strict=True)]
    rows, columns = (
        _weights(old, new, 1 / factor if factor else old / new, method, align_corners, antialias)
        for old, new, factor in zip(lengths, sizes, factors, strict=True)
    )
    if method.startswith("nearest"):
        return x[:, rows.argmax(1)][:, :, columns.argmax(1)]
    return resample(x, rows, columns)


def _weights(old: int, new: int, step: float, method: Method, align_corners: bool, antialias: bool) -> Weights:
    outputs, inputs = np.arange(new)[:, None], np.arange(old)
    if method.startswith("nearest"):  # PyTorch finds the place in float32
        places = (outputs + (method == "nearest-exact") / 2).astype(np.float32) * np.float32(step)
        return (inputs == np.minimum(np.floor(places), old - 1)).astype(float)
    step = (old - 1) / max(new - 1, 1) if align_corners else step
    centres = step * outputs if align_corners and not antialias else step * (outputs + 0.5) - 0.5
    if antialias:
        weights = _filter(np.abs(inputs - centres) / max(step, 1), method, -0.5)
        return weights / weights.sum(1, keepdims=True)
    weights, neighbours = np.zeros((new, old)), np.floor(centres).astype(int) + np.arange(-1, 3)
    np.add.at(weights, (outputs, neighbours.clip(0, old - 1)), _filter(np.abs(neighbours - centres), method, -0.75))
    return weights


def _filter(distance: np.ndarray, method: Method, a: float) -> np.ndarray:
    """A triangle, or Keys' cubic with the slope `a` at a distance of one."""
    if method == "bilinear":
        return np.maximum(1 - distance, 0)
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
    return np.select([distance <= 1, distance < 2], [near, far])
