"""How an image becomes a model's input. It travels with the weights."""

from dataclasses import MISSING, dataclass, field, fields, replace
from numbers import Real
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jaxvision.data import geometry
from jaxvision.data.geometry import FILTERS
from jaxvision.errors import InputError, unknown

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MAX_SIDE = 4096
UNSTATED: dict[str, Any] = {"levels": (0, 65535), "background": 255}  # what a saved model without these keys was shown


@dataclass(frozen=True)
class Preprocess:
    """How an image becomes a model's input: `(resized and cropped pixels / 255 - mean) / std`.

    On the host, Pillow resizes and centre-crops. On the device, calling this enlarges, pads and normalises.
    torchvision's `Resize(256), CenterCrop(224), ToTensor(), Normalize(mean, std)` is
    `Preprocess(224, mean, std, resize=256)`. The fields are described below.

    Examples:
        >>> preprocess = jv.Preprocess(32, mean=(0.5,), std=(0.25,), crop=8)  # 8 pixels until the device
        >>> inputs = preprocess(np.full((1, 8, 8, 1), 255, np.uint8))
        >>> inputs.shape, float(inputs.max())
        ((1, 32, 32, 1), 2.0)
    """

    size: int  # the side of what the model sees
    mean: tuple[float, ...]  # per channel, on a scale from 0 to 1
    std: tuple[float, ...]
    resize: int | tuple[int, int] | None = None  # the shorter side, or exactly (height, width); None: (crop, crop)
    crop: int | None = None  # the side of what the host delivers; None: size - 2 * pad
    interpolation: str = "bilinear"  # Pillow's filter
    pad: int = 0  # a black border added on the device
    crop_rounding: Literal["even", "down"] = "even"  # of the crop's offset: torchvision and timm, or transformers
    # For images of over 8 bits and transparent ones. None: chosen for each image. `==` leaves these two out.
    levels: tuple[int, int] | None = field(default=None, compare=False)  # the values of black and white
    background: int | None = field(default=None, compare=False)  # the grey under transparent pixels

    def __post_init__(self) -> None:
        # Lists become tuples, so that a value read from JSON is equal to the original and can key a compilation.
        for name in ("mean", "std"):
            object.__setattr__(self, name, _numbers(name, getattr(self, name)))
        for name in ("resize", "levels"):
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))
        if len(self.mean) != len(self.std) or min(self.std) < 1e-6:
            raise InputError(f"Preprocessing needs a positive std for each mean, not {self.std} for {self.mean}.")
        _check_side("size", self.size, 1, MAX_SIDE)
        _check_side("pad", self.pad, 0, (self.size - 1) // 2)
        _check_side("crop", self.side, 1, MAX_SIDE)
        if self.resize is not None:
            for side in self.resize if isinstance(self.resize, tuple) and len(self.resize) == 2 else [self.resize]:
                _check_side("resize", side, self.side, 2 * MAX_SIDE)
        if not isinstance(self.interpolation, str) or self.interpolation not in FILTERS:
            raise unknown("interpolation", self.interpolation, FILTERS)
        if self.crop_rounding not in ("even", "down"):
            raise unknown("crop rounding", self.crop_rounding, ("even", "down"))
        if self.background is not None:
            _check_side("background", self.background, 0, 255)
        if self.levels is not None:
            black, white = self.levels if isinstance(self.levels, tuple) and len(self.levels) == 2 else (None, 0)
            _check_side("levels", black, -(2**31), 2**32)
            _check_side("levels", white, (black or 0) + 1, 2**32)

    @classmethod
    def imagenet(cls, size: int = 224, resize: int = 256, interpolation: str = "bilinear") -> Self:
        """What torchvision's first ImageNet weights expect."""
        return cls(size, IMAGENET_MEAN, IMAGENET_STD, resize, interpolation=interpolation)

    @classmethod
    def from_json(cls, saved: Any) -> Self:
        """The inverse of `to_json`."""
        known = [part.name for part in fields(cls)]
        needed = [part.name for part in fields(cls) if part.default is MISSING]
        if not isinstance(saved, dict) or not set(needed) <= saved.keys() <= set(known):
            raise InputError(f"Preprocessing must have {', '.join(needed)} and nothing but {', '.join(known)}.")
        return cls(**UNSTATED | saved)

    def to_json(self) -> dict[str, Any]:
        """The fields, as plain values."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}

    @property
    def channels(self) -> int:
        """How many channels the model sees."""
        return len(self.mean)

    @property
    def inner(self) -> int:
        """The side of the picture inside the border."""
        return self.size - 2 * self.pad

    @property
    def side(self) -> int:
        """The side of what the host delivers."""
        return self.inner if self.crop is None else self.crop

    def in_one_step(self) -> Self:
        """The same share of the image, brought straight to the model's size on the host, as other libraries do."""
        scaled = np.array(self.resize or (self.side, self.side)) * self.inner // self.side
        return replace(self, resize=scaled.tolist(), crop=None)

    def __call__(self, images: UInt8[Array, "batch crop crop c"]) -> Float[Array, "batch size size channels"]:
        """The model's input. Grey images may come with one channel, whatever the model takes."""
        shapes = [(self.side, self.side, channels) for channels in (self.channels, 1)]
        if images.dtype != np.uint8 or images.shape[1:] not in shapes:
            raise InputError(
                f"Preprocessing takes uint8 images of shape [batch, {self.side}, {self.side}, {self.channels}], not "
                f"{images.dtype} of shape {list(images.shape)}. jaxvision.data.decode.load_images makes them."
            )
        return self.normalise(self.enlarge(jnp.asarray(images, jnp.float32) / 255))

    def enlarge(self, images: geometry.Images, boxes: geometry.Boxes | None = None) -> geometry.Images:
        """Brings images with values from 0 to 1, or a box of each, to the side `inner`."""
        if boxes is None and images.shape[1:3] == (self.inner, self.inner):
            return images
        return jnp.clip(geometry.resize(images, self.inner, self.interpolation, boxes), 0, 1)

    def normalise(self, images: geometry.Images) -> Float[Array, "batch size size channels"]:
        """Adds the border and standardises each channel; grey is repeated for a colour model."""
        mean, std = (np.array(values, images.dtype)[None, None, None] for values in (self.mean, self.std))
        return (geometry.pad(images, self.pad) - mean) / std


def _numbers(name: str, values: Any) -> tuple[float, ...]:
    listed = isinstance(values, list | tuple) or getattr(values, "ndim", None) == 1
    if not (listed and len(values) and all(isinstance(value, Real) and abs(value) < 1e6 for value in values)):  # type: ignore[operator]
        raise InputError(f"The preprocessing's {name} must list one number for each channel, not {values!r:.80}.")
    return tuple(map(float, values))


def _check_side(name: str, value: Any, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise InputError(f"The preprocessing's {name} must be a whole number from {least} to {most}: {value!r:.80}.")
