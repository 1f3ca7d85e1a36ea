"""Draws the random amounts by which `geometry` and `colour` change a training batch."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxvision.backend import fence
from jaxvision.data import colour, geometry, randaugment
from jaxvision.data.geometry import Boxes, Images, Pixels
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.settings import Augment
from jaxvision.errors import InputError

Draws = Iterator[Float[Array, " batch"]]  # each is uniform from 0 to 1
Targets = Float[Array, "batch classes"]
_ATTEMPTS = 10  # at a box that fits, as in torchvision


def canvas(augment: Augment, preprocess: Preprocess) -> Preprocess:
    """What the host should deliver for training: with a random crop, the whole centre square, uncropped."""
    if augment.crop == "none" or preprocess.resize is None:
        return preprocess
    return replace(preprocess, crop=int(np.min(preprocess.resize)))


def make_transform(
    augment: Augment, preprocess: Preprocess, num_classes: int
) -> Callable[[PRNGKeyArray, Pixels, Array], tuple[Images, Array]]:
    """The train step's `transform(key, images, labels)`, for uint8 images made by `canvas(augment, preprocess)`.

    With everything off it equals `preprocess`. With mixup or cutmix, the labels become probabilities.
    """
    if augment.crop == "random" and canvas(augment, preprocess).side == preprocess.side:
        raise InputError(
            f"A random crop needs a margin, but images are brought straight to {preprocess.side} pixels. "
            "Resize to more than that, or use a shift or a resized crop."
        )
    boxes = (augment.crop == "resized") + bool(augment.erase)
    needed = 12 + boxes * (2 * _ATTEMPTS + 2) + 4 * bool(augment.randaugment)

    def transform(key: PRNGKeyArray, images: Pixels, labels: Array) -> tuple[Images, Array]:
        # Every call of the generator compiles to a loop of its own, so one call draws for all.
        draws = iter(jax.random.uniform(key, (needed, len(images)), jnp.float32))
        images = _move(augment, preprocess.side, draws, images).astype(jnp.float32) / 255
        if augment.crop == "resized":
            side = images.shape[1]
            images = preprocess.enlarge(images, _boxes(draws, side, (augment.min_area, 1), 4 / 3, otherwise=side))
        if augment.rotate:
            images = geometry.rotate(images, _between(draws, -augment.rotate, augment.rotate))
        for _ in range(2 * bool(augment.randaugment)):
            operations = (len(randaugment.OPERATIONS) * next(draws)).astype(jnp.int32)
            images = randaugment.apply(images, operations, jnp.where(next(draws) < 0.5, -1, 1), augment.randaugment)
        images = preprocess.normalise(preprocess.enlarge(_jitter(augment, draws, images)))
        if augment.erase:
            chosen = next(draws)[:, None] < augment.erase
            images = geometry.fill(images, chosen * _boxes(draws, preprocess.size, (0.02, 0.33), 3.3, otherwise=0), 0)
        if augment.mixup or augment.cutmix:
            targets = jax.nn.one_hot(labels, num_classes, dtype=images.dtype) if labels.ndim == 1 else labels
            return _mix(augment, jax.random.fold_in(key, 1), images, targets)
        return images, labels

    return transform


def mixup(images: Images, targets: Targets, weight: Float[Array, ""]) -> tuple[Images, Targets]:
    """Keeps `weight` of each example and takes the rest from the one before it."""
    return _with_previous(images, weight), _with_previous(targets, weight)


def cutmix(images: Images, targets: Targets, box: Int[Array, " 4"]) -> tuple[Images, Targets]:
    """Takes the box (top, left, height, width) from the example before, and the labels in proportion."""
    weight = 1 - (box[2] * box[3]).astype(targets.dtype) / (images.shape[1] * images.shape[2])
    return geometry.fill(images, box[None], jnp.roll(images, 1, 0)), _with_previous(targets, weight)


def _with_previous(batch: Array, weight: Array) -> Array:
    return weight * batch + (1 - weight) * jnp.roll(batch, 1, 0)


def _between(draws: Draws, low: float, high: float) -> Float[Array, " batch"]:
    return low + (high - low) * next(draws)


def _corners(draws: Draws, largest: int | Array) -> Int[Array, "batch 2"]:
    return (jnp.stack([next(draws), next(draws)], 1) * (largest + 1)).astype(jnp.int32)


def _move(augment: Augment, side: int, draws: Draws, images: Pixels) -> Pixels:
    """The changes that only copy pixels, made while these are still bytes, and fenced so that they vectorise."""
    if augment.crop != "random" and not (augment.shift or augment.vflip or augment.hflip):
        return images
    corners, offsets = _corners(draws, images.shape[1] - side), _corners(draws, 2 * augment.shift) - augment.shift
    corners, offsets, vertical, horizontal = fence((corners, offsets, next(draws), next(draws)))
    if augment.crop == "random":
        images = geometry.crop(images, corners, side, side)
    if augment.shift:
        images = geometry.shift(images, offsets, augment.shift)
    if augment.vflip:
        images = geometry.flip(images, vertical < augment.vflip, 1)
    if augment.hflip:
        images = geometry.flip(images, horizontal < augment.hflip, 2)
    return fence(images)


def _jitter(augment: Augment, draws: Draws, images: Images) -> Images:
    planes = jnp.moveaxis(images, -1, 0)
    for adjust, reach in (
        (colour.adjust_brightness, augment.brightness),
        (colour.adjust_contrast, augment.contrast),
        (colour.adjust_saturation, augment.saturation),
    ):
        if reach:
            planes = adjust(planes, _between(draws, max(0, 1 - reach), 1 + reach))
    if augment.hue:
        planes = colour.adjust_hue(planes, _between(draws, -augment.hue, augment.hue))
    return jnp.moveaxis(planes, 0, -1)


def _boxes(draws: Draws, side: int, area: tuple[float, float], ratio: float, otherwise: int) -> Boxes:
    """The first of some random boxes that fits a square image; if none does, one of side `otherwise`."""
    areas = jnp.stack([_between(draws, *area) for _ in range(_ATTEMPTS)])
    ratios = ratio ** jnp.stack([_between(draws, -1, 1) for _ in range(_ATTEMPTS)])
    shapes = jnp.round(side * jnp.sqrt(jnp.stack([areas / ratios, areas * ratios], -1)))
    fits = ((shapes >= 1) & (shapes <= side)).all(-1, keepdims=True)
    shapes = jnp.where(fits.any(0), jnp.take_along_axis(shapes, fits.argmax(0)[None], 0)[0], otherwise)
    return jnp.concatenate([_corners(draws, side - shapes), shapes.astype(jnp.int32)], 1)


def _mix(augment: Augment, key: PRNGKeyArray, images: Images, targets: Targets) -> tuple[Images, Targets]:
    weight_key, key = jax.random.split(key)
    draws, side = jax.random.uniform(key, (3,), jnp.float32), images.shape[1]
    cut = draws[0] < 0.5 if augment.mixup and augment.cutmix else jnp.bool_(augment.cutmix > 0)
    alpha = jnp.where(cut, augment.cutmix, augment.mixup)
    weight = jax.random.beta(weight_key, alpha, alpha, dtype=jnp.float32)
    centre, reach = (draws[1:] * side).astype(jnp.int32), (jnp.sqrt(1 - weight) * side / 2).astype(jnp.int32)
    start, stop = jnp.maximum(centre - reach, 0), jnp.minimum(centre + reach, side)
    box = jnp.concatenate([start, stop - start])
    # Whichever was not chosen changes nothing: an empty box, or a weight of 1.
    return mixup(*cutmix(images, targets, jnp.where(cut, box, 0)), jnp.where(cut, 1, weight))
