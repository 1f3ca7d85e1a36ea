"""Picks the preprocessing for a training run. It is saved with the model, so every later use sees the same pixels."""

from dataclasses import replace

import numpy as np
from jaxtyping import Int
from PIL import Image

from jaxvision.data.augment import canvas
from jaxvision.data.cache import Rows
from jaxvision.data.dataset import Dataset, Split
from jaxvision.data.decode import is_deep
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.settings import Augment
from jaxvision.data.tones import Stored, choose_background, choose_levels
from jaxvision.errors import InputError, some

_NONE = Augment()
_SAMPLE = 200
_MOST_BLANK = 0.02  # a large data set has a stray blank image or two, which do no harm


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

    The whole picture is resized to a square, of 8/7 of `size` if crops are random, unless `resize` says otherwise.
    Small images fare as in `adapt_preprocess`, except that a gap of 2 or 4 pixels is padded, as LeNet does MNIST.
    """
    train = dataset.split("train")
    resize = resize or (size, size)
    side = _largest_side(train)
    preprocess = Preprocess(size, (0,) * channels, (1,) * channels, resize, interpolation=interpolation)
    preprocess = _with_tones(_for_side(preprocess, side, augment), train)
    if size - side in (2, 4) and preprocess.side == side:
        preprocess = replace(preprocess, pad=(size - side) // 2)
    mean, std = np.broadcast_to(channel_statistics(train.images(canvas(augment, preprocess))), (2, channels))
    return replace(preprocess, mean=tuple(mean), std=tuple(np.where(std < 1e-4, 1, std)))  # a blank channel has none


def adapt_preprocess(
    preprocess: Preprocess, dataset: Dataset, augment: Augment = _NONE, resize: int | tuple[int, int] | None = None
) -> Preprocess:
    """Pretrained weights' statistics and filter, for the whole picture unless `resize` says otherwise.

    Images no larger than the model's input stay at their own size on the host, and the device enlarges them.
    """
    train = dataset.split("train")
    whole = replace(preprocess, resize=resize or (preprocess.inner, preprocess.inner), crop=None)
    return _with_tones(_for_side(whole, _largest_side(train), augment), train)


def refuse_blank(dataset: Dataset, preprocess: Preprocess) -> None:
    """Refuses training images that show the model one and the same flat colour under several labels."""
    train = dataset.split("train")
    sample = train.select(train.digests.argsort()[:: len(train) // _SAMPLE + 1])
    images = np.asarray(sample.images(preprocess))
    flat = np.flatnonzero((images == images[:, :1, :1]).all((1, 2, 3)))
    for colour in np.unique(images[flat, 0, 0], axis=0):
        alike = sample.select(flat[(images[flat, 0, 0] == colour).all(1)])
        if len(set(alike.labels.tolist())) > 1 and len(alike) >= _MOST_BLANK * len(sample):
            raise InputError(
                f"About {len(alike) / len(sample):.0%} of the training images of {dataset.name} are blank as the model "
                f"would see them, such as {some(alike.names[:3])}. Check them with `jaxvision inspect`, and remove "
                "them or save them anew. If --resize crops their content away, leave it out."
            )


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
    margin = canvas(augment, preprocess).side / preprocess.side
    if augment.crop == "random" and margin == 1:
        margin = 8 / 7
        wider = max(preprocess.side * 8 // 7, preprocess.side + 1)
        preprocess = replace(preprocess, resize=wider if isinstance(preprocess.resize, int) else (wider, wider))
    if side > preprocess.inner or side > canvas(augment, preprocess).side:
        return preprocess
    if augment.crop == "random":
        return replace(preprocess, resize=(side, side), crop=max(1, min(round(side / margin), side - 1)))
    return replace(preprocess, resize=None, crop=side)


def _with_tones(preprocess: Preprocess, train: Split) -> Preprocess:
    """One scale for all deep images, so that a dark one stays darker than a bright one, and one background."""
    levels = background = None
    if any(train.peek(_SAMPLE, is_deep, "header")):
        ranges = [found for found in train.peek(len(train), Stored.value_range, "stored") if found]
        levels = choose_levels(ranges) if ranges else None
    if any(train.peek(_SAMPLE, lambda header: header.has_transparency_data, "header")):
        contrasts = train.peek(_SAMPLE, lambda stored: stored.contrasts(levels), "stored")
        contrasts = [found for found in contrasts if found is not None]
        background = choose_background(contrasts) if contrasts else None  # type: ignore[arg-type]
    return replace(preprocess, levels=levels, background=background)


def _largest_side(split: Split) -> int:
    return max(split.peek(_SAMPLE, lambda header: max(header.size), "header"), default=1)
