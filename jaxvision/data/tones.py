"""Brings deep and transparent images to opaque 8 bits, in a way that keeps their content in sight."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image

BACKGROUNDS = (255, 0, 128)  # in order of preference
_LEAST_CONTRAST = 32  # grey levels, on average, between what is drawn and its background
Range = tuple[int, int, int]  # the lowest value, the highest but for a few hot pixels, and the highest


@dataclass(frozen=True)
class Stored:
    """An image as its file has it. Pillow keeps only 8 bits of deep colour, so deep pixels come apart from it."""

    image: Image.Image
    deep: Int[np.ndarray, "height width *channels"] | None = None

    def value_range(self) -> Range | None:
        """None for an image of 8 bits."""
        if self.deep is None:
            return None
        values = self.deep[..., :3] if self.deep.ndim == 3 else self.deep
        return int(values.min()), int(np.quantile(values, 0.999, method="higher")), int(values.max())

    def contrasts(self, levels: tuple[int, int] | None) -> Float[np.ndarray, " backgrounds"] | None:
        """How well the image stands out from each of `BACKGROUNDS`. None if nothing or everything is transparent."""
        return _contrasts(self._eight_bit(levels))

    def shown(self, levels: tuple[int, int] | None = None, background: int | None = None) -> Image.Image:
        """As L or RGB. What is None is chosen from this image alone."""
        image = self._eight_bit(levels)
        if not image.has_transparency_data:
            return image if image.mode in ("L", "RGB") else image.convert("RGB")
        image = image.convert("RGBA")
        if background is None:
            contrasts = _contrasts(image)
            background = BACKGROUNDS[0] if contrasts is None else choose_background([contrasts])
        page = Image.new("RGB", image.size, (background,) * 3)
        page.paste(image, mask=image)
        return page

    def _eight_bit(self, levels: tuple[int, int] | None) -> Image.Image:
        if self.deep is None:
            return self.image
        pixels = _scaled(self.deep, *(levels or choose_levels([self.value_range() or (0, 0, 0)])))
        if pixels.shape[2:] == (4,):
            opaque = int(self.deep[..., 3].max())
            pixels[..., 3] = _scaled(self.deep[..., 3], *choose_levels([(0, opaque, opaque)]))
        return Image.fromarray(pixels)


def choose_levels(ranges: Sequence[Range]) -> tuple[int, int]:
    """Black and white for these images: those of the fewest bits that hold them, unless they use little of that."""
    lows, usual, highs = zip(*ranges, strict=True)
    low, high = min(lows), max(highs)
    if 0 < 4 * (max(usual) - low) < high - low:  # a few hot pixels would leave the rest dark
        high = max(usual)
    white = max(255, 2 ** high.bit_length() - 1)
    return (low, high) if low < high and (low < 0 or (white > 255 and 4 * (high - low) < white)) else (0, white)


def choose_background(contrasts: Sequence[Float[np.ndarray, " backgrounds"]]) -> int:
    """The first grey on which nearly all these images show, or else the best."""
    worst = np.quantile(contrasts, 0.02, axis=0, method="lower")
    return BACKGROUNDS[int(np.minimum(worst, _LEAST_CONTRAST).argmax())]


def _scaled(values: Int[np.ndarray, "*shape"], black: int, white: int) -> UInt8[np.ndarray, "*shape"]:
    exact = np.int32 if max(-black, white) < 1 << 22 else np.int64
    shifted = np.maximum(values.astype(np.int64 if values.itemsize > 2 else exact), black) - black
    return np.minimum(shifted * 256 // (white - black + 1), 255).astype(np.uint8)


def _contrasts(image: Image.Image) -> Float[np.ndarray, " backgrounds"] | None:
    if not image.has_transparency_data:
        return None
    step = max(image.size) // 512 + 1
    pixels = np.asarray(image.convert("RGBA"))[::step, ::step].reshape(-1, 4).astype(np.float32)
    if pixels[:, 3].min() == 255 or not pixels[:, 3].any():
        return None
    return np.array([np.average(abs(pixels[:, :3] - grey).mean(1), weights=pixels[:, 3]) for grey in BACKGROUNDS])
