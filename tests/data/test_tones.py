"""Bit depth, transparency and shape never hide an image's content."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jaxvision.data.choose import adapt_preprocess, choose_preprocess, refuse_blank
from jaxvision.data.decode import load_image
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.sources import open_dataset
from jaxvision.errors import InputError

RAMP = np.arange(256).reshape(16, 16)
GREY, COLOUR = Preprocess(16, (0,), (1,)), Preprocess(16, (0,) * 3, (1,) * 3)


def encoded(pixels, kind="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def deep_colour_png(pixels):
    """Pillow cannot write one."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, {3: 2, 4: 6}[pixels.shape[2]], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def data_set(folder, files):
    for number, content in enumerate(files):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        (folder / "ab"[number % 2] / f"{number}.png").write_bytes(content)
    return open_dataset(folder, val_fraction=0)


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize(("kind", "dtype"), [("PNG", np.uint16), ("TIFF", np.uint16), ("TIFF", np.int32)])
def test_one_white_level_serves_the_data_set(tmp_path, bits, kind, dtype):
    bright, dark = (encoded((values << bits - 8).astype(dtype), kind) for values in (RAMP, RAMP // 4))
    data = data_set(tmp_path, [bright, dark])
    for preprocess in choose_preprocess(data, size=16, channels=1), adapt_preprocess(GREY, data):
        assert preprocess.levels == (0, 2**bits - 1)
        np.testing.assert_array_equal(data.split("train").images(preprocess)[:][..., 0], [RAMP, RAMP // 4])
        np.testing.assert_array_equal(load_image(dark, Preprocess.from_json(preprocess.to_json()))[..., 0], RAMP // 4)
    np.testing.assert_array_equal(load_image(bright, GREY)[..., 0], RAMP)


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_deep_colour_keeps_its_low_bytes(bits, channels):
    colour = np.stack([RAMP, RAMP.T, 255 - RAMP], -1)
    pixels = np.dstack([colour << bits - 8, np.full((16, 16), 65535)])[..., :channels]
    np.testing.assert_array_equal(load_image(deep_colour_png(pixels), COLOUR), colour)


@given(st.integers(-70_000, 70_000), st.integers(1, 3000))
def test_any_range_of_values_keeps_its_contrast(offset, step):
    shown = load_image(encoded((offset + step * RAMP).astype(np.int32), "TIFF"), GREY).ravel().astype(int)
    assert len(set(shown)) >= 64 and (np.diff(shown) >= 0).all()


def test_a_hot_pixel_darkens_nothing():
    pixels = np.tile(RAMP, (4, 4)).astype(np.uint16)
    pixels[0, 0] = 65535
    np.testing.assert_array_equal(load_image(encoded(pixels), Preprocess(64, (0,), (1,)))[1:, :, 0], pixels[1:])


def test_white_is_zero_at_any_depth():
    def marked(pixels):
        content = encoded(pixels, "TIFF")
        return content.replace(struct.pack("<HHIH", 262, 3, 1, 1), struct.pack("<HHIH", 262, 3, 1, 0))

    for pixels in RAMP.astype(np.uint8), (RAMP * 257).astype(np.uint16):
        np.testing.assert_array_equal(load_image(marked(pixels), GREY)[..., 0], 255 - RAMP)


@pytest.mark.parametrize(("inks", "background"), [((0, 0), 255), ((255, 255), 0), ((0, 255), 128)])
def test_the_background_shows_the_shapes(tmp_path, inks, background):
    masks = RAMP < 64, RAMP.T < 64
    files = [
        encoded(np.dstack([np.full((16, 16, 3), i), 255 * m]).astype(np.uint8))
        for i, m in zip(inks, masks, strict=True)
    ]
    data = data_set(tmp_path, files)
    preprocess = choose_preprocess(data, size=16, channels=3)
    for file, ink, mask in zip(files, inks, masks, strict=True):
        np.testing.assert_array_equal(load_image(file, preprocess)[..., 0], np.where(mask, ink, background))
        assert np.ptp(load_image(file, COLOUR)) == 255


def test_a_model_saved_without_these_fields_sees_what_it_always_saw():
    saved = Preprocess.from_json({"size": 16, "mean": [0], "std": [1]})
    assert not load_image(encoded(RAMP.astype(np.uint16)), saved).any()
    assert (load_image(encoded(np.dstack([np.full((16, 16, 3), 255), RAMP]).astype(np.uint8)), saved) == 255).all()


def test_blank_training_images_stop(tmp_path):
    unseen = [encoded(np.dstack([RAMP + n] * 3 + [0 * RAMP]).astype(np.uint8)) for n in range(4)]
    data = data_set(tmp_path, [*unseen, encoded(RAMP.astype(np.uint8))])
    with pytest.raises(InputError, match=r"80% of the training images .* are blank .*\.png"):
        refuse_blank(data, choose_preprocess(data, size=16, channels=3))


def test_the_ends_of_a_long_image_are_seen():
    pixels = np.zeros((2, 32, 128, 3), np.uint8)
    pixels[0, :, :8] = pixels[1, :, -8:] = 255
    data = open_dataset((pixels, [0, 1]), val_fraction=0)
    for preprocess in choose_preprocess(data, size=32, channels=3), adapt_preprocess(Preprocess.imagenet(32, 36), data):
        shown = data.split("train").images(preprocess)[:]
        assert shown[0, 0, 0, 0] == shown[1, 0, -1, 0] == 255
