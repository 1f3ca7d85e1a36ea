"""What augmentation to apply. This module imports no JAX, so that a command's `--help` stays instant."""

import math
from dataclasses import dataclass
from typing import Literal

from jaxvision.errors import InputError, unknown

_CROPS = ("none", "random", "resized")
_LARGEST = {"min_area": 1, "shift": 1024, "rotate": 180, "hflip": 1, "vflip": 1, "hue": 0.5, "erase": 1}
_LARGEST |= {"randaugment": 30}


@dataclass(frozen=True)
class Augment:
    """Random changes to training images, made on the device. Each is off by default."""

    crop: Literal["none", "random", "resized"] = "none"
    """random: move the centre crop about; resized: take a window of random area and shape."""
    min_area: float = 0.08
    """The smallest share of the image that a resized crop keeps."""
    shift: int = 0
    """Move by up to this many pixels, counted before a small image is enlarged."""
    rotate: float = 0.0
    """Turn by up to this many degrees."""
    hflip: float = 0.0
    """The probability of swapping left and right."""
    vflip: float = 0.0
    """The probability of swapping top and bottom."""
    brightness: float = 0.0
    """Scale brightness by a factor within this distance of 1."""
    contrast: float = 0.0
    """Scale contrast by a factor within this distance of 1."""
    saturation: float = 0.0
    """Scale saturation by a factor within this distance of 1."""
    hue: float = 0.0
    """Move hue by up to this share of the colour wheel, at most 0.5."""
    erase: float = 0.0
    """The probability of blanking a rectangle."""
    mixup: float = 0.0
    """Blend pairs of images, by a weight drawn from Beta(mixup, mixup)."""
    cutmix: float = 0.0
    """Paste a patch of another image, its area drawn from Beta(cutmix, cutmix). With mixup, each batch gets one."""
    randaugment: int = 0
    """RandAugment's magnitude, up to 30: each image gets two of its fourteen operations. 9 is usual."""

    def __post_init__(self) -> None:
        if self.crop not in _CROPS:
            raise unknown("crop", self.crop, _CROPS)
        for name, value in vars(self).items():
            kind, largest = int if name in ("shift", "randaugment") else int | float, _LARGEST.get(name, 100)
            if name != "crop" and not (isinstance(value, kind) and math.isfinite(value) and 0 <= value <= largest):
                raise InputError(f"The augmentation's {name} must be from 0 to {largest}, not {value!r}.")
