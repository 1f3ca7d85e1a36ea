"""Picks the preprocessing for a training run. It is saved with the model, so every later use sees the same pixels."""

from dataclasses import replace

import numpy as np
from jaxtyping import Int
from PIL import Image

from jaxvision.data.augment import canvas
from jaxvision.data.cache import Rows
from jaxvision.data.dataset import Dataset, Split
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.settings import Augment

_NONE = Augment()
_SAMPLE = 200


def choose_preprocess(
    dataset: Dataset,
    *,
    size: int,
    channels: int,
    augment: Augment = _NONE,
    resize: int | tuple[int, int] | None = None,
    interpolation: str = "bilinear",
) -> Preprocess:
    """For a model that learns from scratch: sizes that suit the images, and the training split's own statistics.

    Photographs are resized by their shorter side, to 8/7 of `size` if crops are random, unless `resize` says otherwise.
    Small images fare as in `adapt_preprocess`, except that a gap of 2 or 4 pixels is padded, as LeNet does MNIST.
    """
    train = dataset.split("train")
    resize = resize or (size if augment.crop == "none" else size * 8 // 7)
    side = _largest_side(train)
    preprocess = Preprocess(size, (0,) * channels, (1,) * channels, resize, interpolation=interpolation)
    preprocess = _for_side(preprocess, side, augment)
    if size - side in (2, 4) and preprocess.side == side:
        preprocess = replace(preprocess, pad=(size - side) // 2)
    mean, std = np.broadcast_to(channel_statistics(train.images(canvas(augment, preprocess))), (2, channels))
    return replace(preprocess, mean=tuple(mean), std=tuple(np.where(std < 1e-4, 1, std)))  # a blank channel has none


def adapt_preprocess(preprocess: Preprocess, dataset: Dataset, augment: Augment = _NONE) -> Preprocess:
    """Pretrained weights' preprocessing, changed only if the images are no larger than the model's input.

    Such images stay at their own size on the host, and the device enlarges them. They are used whole, unless a random
    crop needs its margin.
    """
    return _for_side(preprocess, _largest_side(dataset.split("train")), augment)


def channel_statistics(images: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and standard deviation over all pixels, from 0 to 1. Exact: it counts the 256 values."""
    _, height, width, channels = images.shape
    counts = np.zeros((channels, 256), np.int64)
    chunk = 1 + 2**22 // (height * width)
    for start in range(0, len(images), chunk):
        strip = images[start : start + chunk].reshape(-1, width, channels)
        counts += np.reshape(Image.fromarray(strip[..., 0] if channels == 1 else strip).histogram(), counts.shape)
    return histogram_statistics(counts)


def histogram_statistics(counts: Int[np.ndarray, "channels 256"]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation, from 0 to 1, of pixels with these counts."""
    shares, values = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
    mean = shares @ values
    return mean, np.sqrt((shares * (values - mean[:, None]) ** 2).sum(1))


def _for_side(preprocess: Preprocess, side: int, augment: Augment) -> Preprocess:
    if preprocess.side < min(side, preprocess.inner):  # the weights were last trained on smaller images than these
        preprocess = replace(preprocess, resize=preprocess.inner, crop=None)
    margin = canvas(augment, preprocess).side / preprocess.side
    if augment.crop == "random" and margin == 1:  # the weights were trained without one
        margin = 8 / 7
        wider = max(preprocess.side * 8 // 7, preprocess.side + 1)
        preprocess = replace(preprocess, resize=wider if isinstance(preprocess.resize, int) else (wider, wider))
    if side > preprocess.inner or side > canvas(augment, preprocess).side:
        return preprocess
    if augment.crop == "random":
        return replace(preprocess, resize=(side, side), crop=max(1, min(round(side / margin), side - 1)))
    return replace(preprocess, resize=None, crop=side)


def _largest_side(split: Split) -> int:
    return max(split.peek(_SAMPLE, lambda header: max(header.size), decode=False), default=1)
