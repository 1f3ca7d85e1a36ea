import json
from dataclasses import fields, replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxvision.data.augment import canvas
from jaxvision.data.choose import adapt_preprocess, channel_statistics, choose_preprocess
from jaxvision.data.decode import load_images
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.settings import Augment
from jaxvision.data.sources import open_dataset
from jaxvision.errors import InputError


def noise(*shape, val_fraction=None):
    images = np.random.default_rng(0).integers(0, 256, (6, *shape), np.uint8)
    return open_dataset((images, np.arange(6) % 2), val_fraction=val_fraction)


def test_grey_is_padded_with_black_repeated_and_normalised():
    out = jax.jit(Preprocess(4, (0.5, 0.25, 0), (0.5, 0.25, 2), pad=1))(np.full((1, 2, 2, 1), 255, np.uint8))
    assert out.shape == (1, 4, 4, 3)
    assert out[0, 0, 0].tolist() == [-1, -1, 0]
    np.testing.assert_allclose(out[0, 1, 1], [1, 3, 0.5], 1e-6)


@pytest.mark.parametrize("images", [np.zeros((1, 224, 224, 3), np.float32), np.zeros((1, 256, 256, 3), np.uint8)])
def test_floats_and_other_sizes_are_refused(images):
    with pytest.raises(InputError, match=r"uint8 images of shape \[batch, 224, 224, 3\]"):
        Preprocess.imagenet()(images)


def test_json_round_trip():
    original = Preprocess(32, (0.1,), (0.3,), (30, 40), 28, "bicubic", 2, "down")
    restored = Preprocess.from_json(json.loads(json.dumps(original.to_json())))
    assert restored == original and hash(restored) == hash(original)


@settings(max_examples=200)
@given(
    st.sampled_from([field.name for field in fields(Preprocess)] + ["other"]),
    st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=3),
)
def test_any_json_gives_a_usable_value_or_a_clear_error(name, value):
    try:
        preprocess = Preprocess.from_json(Preprocess.imagenet().to_json() | {name: value})
    except InputError:
        return
    assert 0 < preprocess.side <= 4096 and np.isfinite(preprocess.mean + preprocess.std).all()


def test_statistics_are_over_all_pixels_not_a_mean_of_each_image():
    images = np.random.default_rng(0).integers(0, 50, (70, 256, 256, 3), np.uint8)
    images[::2, ..., 1] += 200
    mean, std = channel_statistics(images)
    planes = [images[..., channel] / 255 for channel in range(3)]
    np.testing.assert_allclose([mean, std], [[p.mean() for p in planes], [p.std() for p in planes]], 1e-12)


def test_statistics_come_from_the_training_split_alone():
    dark, light = np.full((2, 8, 8), 51, np.uint8), np.full((2, 8, 8), 255, np.uint8)
    data = open_dataset({"train": (dark, [0, 1]), "val": (light, [0, 1]), "test": (light, [0, 1])})
    preprocess = choose_preprocess(data, size=8, channels=3)
    assert preprocess.mean == (0.2,) * 3
    assert preprocess.std == (1,) * 3  # rather than a division by zero


@pytest.mark.parametrize(
    ("shape", "size", "crop", "side", "pad", "stored"),
    [
        ((28, 28), 32, "none", 28, 2, 28),
        ((28, 28), 227, "none", 28, 0, 28),
        ((32, 32, 3), 32, "none", 32, 0, 32),
        ((32, 32, 3), 224, "random", 28, 0, 32),
        ((96, 96, 3), 224, "resized", 96, 0, 96),
        ((90, 120, 3), 56, "none", 56, 0, 56),
        ((90, 120, 3), 56, "random", 56, 0, 64),
    ],
)
def test_small_images_stay_small(shape, size, crop, side, pad, stored):
    data, augment = noise(*shape), Augment(crop=crop)
    preprocess = choose_preprocess(data, size=size, channels=3, augment=augment)
    assert (preprocess.size, preprocess.side, preprocess.pad) == (size, side, pad)
    assert data.split("train").images(canvas(augment, preprocess)).shape[1:3] == (stored, stored)


def test_pretrained_preprocessing_takes_the_whole_picture_and_keeps_small_ones_small():
    theirs = Preprocess.imagenet(interpolation="bicubic")
    assert adapt_preprocess(theirs, noise(300, 400, 3)) == replace(theirs, resize=(224, 224))
    adapted = adapt_preprocess(theirs, noise(96, 96, 3))
    assert adapted == Preprocess(224, theirs.mean, theirs.std, crop=96, interpolation="bicubic")
    # Fine-tuning that model again, on photographs, must not squeeze them through 96 pixels.
    assert adapt_preprocess(adapted, noise(300, 400, 3)).side == 224


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3), (9, 14, 3), (40, 30), (8, 8, 4)])
@pytest.mark.parametrize("channels", [1, 3])
def test_training_and_prediction_see_the_same_pixels(shape, channels):
    data = noise(*shape, val_fraction=0)
    preprocess = choose_preprocess(data, size=16, channels=channels)
    predicted = load_images(list(data.listing.pool.images), preprocess)
    np.testing.assert_array_equal(np.broadcast_to(data.split("train").images(preprocess), predicted.shape), predicted)
