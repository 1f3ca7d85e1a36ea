import io
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxvision.data.decode import BadImage, find_images, load_image, load_images, with_image
from jaxvision.data.pixel_limit import MAX_PIXELS, pillow_allows
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError


def plain(side, **options):
    return Preprocess(side, (0, 0, 0), (1, 1, 1), **options)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def open_image(picture):
    return with_image(picture, Image.Image.copy)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@settings(max_examples=60)
@given(
    st.integers(1, 90),
    st.integers(1, 90),
    st.sampled_from([16, 19, 22, (16, 16), (21, 30)]),
    st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos"]),
)
def test_resize_and_crop_equal_torchvision_to_the_bit(width, height, resize, interpolation):
    transforms = pytest.importorskip("torchvision.transforms")
    image = noise(width, height)
    theirs = transforms.CenterCrop(16)(transforms.Resize(resize, transforms.InterpolationMode(interpolation))(image))
    np.testing.assert_array_equal(load_image(image, plain(16, resize=resize, interpolation=interpolation)), theirs)


@pytest.mark.parametrize(("rounding", "left"), [("even", 60), ("down", 59)])
def test_crop_offset(rounding, left):
    image = noise(343, 224)
    ours = load_image(image, plain(224, resize=224, crop_rounding=rounding))
    np.testing.assert_array_equal(ours, np.asarray(image)[:, left : left + 224])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    stored = np.asarray(Image.open(io.BytesIO(encoded(noise(4, 2), kind))))
    turned = stored.transpose(1, 0, 2) if orientation > 4 else stored
    axes = {2: 1, 3: (0, 1), 4: 0, 6: 1, 7: (0, 1), 8: 0}.get(orientation, ())
    np.testing.assert_array_equal(open_image(encoded(noise(4, 2), kind, exif=exif)), np.flip(turned, axes))


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_damaged_exif_is_upright(kind):
    assert open_image(encoded(noise(4, 2), kind, exif=b"Exif\0\0junk junk junk")).size == (4, 2)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled(kind):
    data = encoded(Image.fromarray(np.array([[0, 256, 32768, 65535]], np.uint16)), kind)
    assert np.asarray(open_image(data)).tolist() == [[0, 1, 128, 255]]


def test_content_decides_the_format_and_the_mode(tmp_path):
    (tmp_path / "cmyk.png").write_bytes(encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"))
    (tmp_path / "grey.JPEG").write_bytes(encoded(Image.new("L", (8, 8), 7)))
    assert load_images(find_images([tmp_path]), plain(1))[:, 0, 0].tolist() == [[255, 0, 0], [7, 7, 7]]


def test_conversion_comes_before_resizing():
    assert load_image(encoded(Image.new("RGBA", (2, 2), (255, 0, 0, 0))), plain(1)).ravel().tolist() == [255] * 3
    pair = Image.fromarray(np.array([[0, 255]], np.uint8)).convert("P")
    assert load_image(encoded(pair), plain(1)).ravel().tolist() == [128] * 3


def test_every_unusable_file_is_named_with_its_cause(tmp_path):
    whole = encoded(noise(64, 64), "JPEG")
    contents = {"cut": whole[: len(whole) // 2], "empty": b"", "page": b"<html>", "phone": b"\0\0\0\x18ftypheic" * 2}
    for name, data in (contents | {"good": whole}).items():
        (tmp_path / f"{name}.jpg").write_bytes(data)
    with pytest.raises(InputError, match="5 images") as error:
        load_images([*find_images([tmp_path]), tmp_path / "gone.jpg"], plain(8))
    for line in (
        "cut.jpg: it is damaged",
        "empty.jpg: the file is empty",
        "page.jpg: it is not",
        "phone.jpg: it is damaged",
        "no such",
    ):
        assert line in str(error.value)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_a_200_megapixel_photograph_loads_and_pillow_gets_its_limit_back(recwarn, kind):
    limit = Image.MAX_IMAGE_PIXELS
    data = encoded(Image.new("L", (16320, 12240), 90), kind)
    assert (load_image(data, plain(8, resize=8, interpolation="nearest")) == 90).all()
    assert limit == Image.MAX_IMAGE_PIXELS and not recwarn


def test_pillows_limit_returns_when_the_last_reader_leaves():
    limit, first, second = Image.MAX_IMAGE_PIXELS, ExitStack(), ExitStack()
    for reader in first, second:
        reader.enter_context(pillow_allows())
    first.close()
    assert Image.MAX_IMAGE_PIXELS == MAX_PIXELS
    second.close()
    assert limit == Image.MAX_IMAGE_PIXELS


def test_a_jpeg_that_claims_too_many_pixels_is_told_the_limit():
    data = encoded(Image.new("L", (8, 8)), "JPEG")
    size = data.index(b"\xff\xc0") + 5
    with pytest.raises(BadImage, match="the limit is 256,000,000"):
        load_image(data[:size] + b"\xf0\x00" * 2 + data[size + 4 :], plain(8))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_huge_images_need_no_memory(tmp_path, png_claiming):
    (tmp_path / "huge.png").write_bytes(png_claiming(20_000, 20_000))
    Image.new("RGB", (60_000, 1), "red").save(tmp_path / "sliver.png")
    script = """
import resource
from jaxvision.data.decode import *
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 200_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
print(load_image("sliver.png", Preprocess.imagenet())[0, 0].tolist())
load_image("huge.png", Preprocess.imagenet())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[255, 0, 0]\n"
    assert "20000 x 20000 pixels; the limit is 256,000,000" in done.stderr


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150)
@given(st.sampled_from(["JPEG", "PNG", "GIF", "WEBP", "PPM"]), st.integers(0, 400), st.integers(0, 255), st.booleans())
def test_damaged_bytes_give_an_image_or_a_clear_error(kind, place, value, cut):
    data = bytearray(encoded(noise(9, 7), kind))
    data[place % len(data)] = value
    try:
        assert load_image(bytes(data[:place] if cut else data), plain(4)).shape == (4, 4, 3)
    except BadImage as error:
        assert str(error)


def test_find_images_skips_clutter_and_survives_a_circle_of_links(tmp_path, save_image):
    for name in ("b/1.png", "a.PNG", "b/._1.png", ".ipynb_checkpoints/2.png", "__MACOSX/3.png"):
        save_image(tmp_path / name)
    (tmp_path / "b/up").symlink_to(tmp_path)
    assert find_images([tmp_path]) == [tmp_path / "a.PNG", tmp_path / "b/1.png"]
    with pytest.raises(InputError, match="does not exist"):
        find_images([tmp_path / "nowhere"])


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_phones_heic_is_the_same_picture_as_its_png(tmp_path, orientation):
    import pillow_heif

    y, x = np.mgrid[:48, :64]
    image, exif = Image.fromarray(np.uint8(np.stack([4 * x, 5 * y, x + y], -1))), Image.Exif()
    exif[0x0112] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    pillow_heif.from_pillow(image).save(tmp_path / "a.HEIC", quality=95, exif=exif.tobytes())
    heic, png = load_images(find_images([tmp_path]), Preprocess(32, (0,) * 3, (1,) * 3)).astype(int)
    assert np.abs(heic - png).mean() < 2
