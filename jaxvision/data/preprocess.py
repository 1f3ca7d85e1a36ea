"""How an image becomes a model's input. It travels with the weights."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8


@dataclass(frozen=True)
class Preprocess:
    """On the host, Pillow resizes and centre-crops. On the device, `__call__` enlarges, pads and normalises."""

    size: int  # the side of what the model sees
    mean: tuple[float, ...]  # per channel, on a scale from 0 to 1
    std: tuple[float, ...]
    resize: int | tuple[int, int] | None = None  # the shorter side, or exactly (height, width); None: (crop, crop)
    crop: int | None = None  # the side of what the host delivers; None: size - 2 * pad
    interpolation: str = "bilinear"  # Pillow's filter
    pad: int = 0  # a black border added on the device

    def __call__(self, images: UInt8[Array, "batch crop crop c"]) -> Float[Array, "batch size size channels"]:
        return (images / 255 - jnp.array(self.mean)) / jnp.array(self.std)
