from functools import partial

import jax
import numpy as np
import pytest
from PIL import Image

from jaxvision.data import augment, colour, geometry, randaugment
from jaxvision.data.augment import canvas, make_transform
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.settings import Augment
from jaxvision.errors import InputError

IMAGES = np.random.default_rng(0).random((4, 13, 17, 3), np.float32)
IMAGES[:, :2] = IMAGES[:, :2, :, :1]  # grey pixels have no hue
IMAGES[:, 2, :, 0] = IMAGES[:, 2, :, 1]
BOXES = np.array([[0, 0, 13, 17], [2, 3, 5, 4], [1, 7, 12, 10], [12, 16, 1, 1]])


@pytest.fixture(scope="module")
def torchvision():
    """Applies one of torchvision's functions to each image, with that image's own arguments."""
    torch, functional = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2.functional")

    def apply(name, arguments, images=IMAGES, **options):
        tensors = torch.tensor(images).permute(0, 3, 1, 2)
        results = [getattr(functional, name)(x, *each, **options) for x, each in zip(tensors, arguments, strict=True)]
        return torch.stack(results).permute(0, 2, 3, 1).numpy()

    return apply


def same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("size", [6, 40])
@pytest.mark.parametrize(("interpolation", "code"), [("bilinear", 2), ("bicubic", 3)])
def test_resize_and_resized_crop(torchvision, size, interpolation, code):
    resize = jax.jit(partial(geometry.resize, size=size, interpolation=interpolation))
    same(resize(IMAGES), torchvision("resize", [([size, size], code)] * 4))
    same(
        resize(IMAGES, boxes=BOXES), torchvision("resized_crop", [(*box, [size, size], code) for box in BOXES.tolist()])
    )


@pytest.mark.parametrize("interpolation", geometry.FILTERS)
@pytest.mark.parametrize("size", [5, 27, 37])
def test_every_filter_is_pillows(interpolation, size):
    # No target pixel lies midway between two source pixels, where rounding would decide which is the nearest.
    image = IMAGES[0, :, :, 0]
    theirs = Image.fromarray(image).resize((size, size), Image.Resampling[interpolation.upper()])
    same(
        jax.jit(geometry.resize, static_argnums=(1, 2))(image[None, ..., None], size, interpolation)[0, ..., 0], theirs
    )


def test_crop_shift_flip_and_erase(torchvision):
    corners = np.array([[0, 0], [5, 9], [1, 2], [3, 0]])
    ours = jax.jit(geometry.crop, static_argnums=(2, 3))(IMAGES, corners, 8, 8)
    same(ours, torchvision("crop", [(*corner, 8, 8) for corner in corners.tolist()]))
    offsets = np.array([[0, 0], [-2, 2], [1, -2], [2, 1]])
    ours = jax.jit(geometry.shift, static_argnums=2)(IMAGES, offsets, 2)
    same(ours, torchvision("affine", [(0, [right, down], 1, 0) for down, right in offsets.tolist()]))
    for axis, name in ((1, "vertical_flip"), (2, "horizontal_flip")):
        ours = jax.jit(geometry.flip, static_argnums=2)(IMAGES, np.arange(4) < 2, axis)
        same(ours, np.concatenate([torchvision(name, [()] * 4)[:2], IMAGES[2:]]))
    same(jax.jit(geometry.fill)(IMAGES, BOXES, 0), torchvision("erase", [(*box, 0) for box in BOXES.tolist()]))


def test_rotate(torchvision):
    degrees = [0.0, 12.5, -40.0, 170.0]
    ours = jax.jit(geometry.rotate)(IMAGES, np.float32(degrees))
    same(ours, torchvision("rotate", [(angle, 2) for angle in degrees]))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_colour(torchvision, name, channels):
    amounts, images = [-0.5, -0.1, 0.0, 0.3] if name == "hue" else [0.0, 0.8, 1.0, 1.7], IMAGES[..., :channels]
    ours = jax.jit(getattr(colour, f"adjust_{name}"))(np.moveaxis(images, -1, 0), np.float32(amounts))
    same(np.moveaxis(ours, 0, -1), torchvision(f"adjust_{name}", [(amount,) for amount in amounts], images))


def test_grey_to_three_channels_and_normalise(torchvision):
    preprocess, grey = Preprocess.imagenet(), IMAGES[..., :1]
    repeated = torchvision("grayscale_to_rgb", [()] * 4, grey)
    same(
        jax.jit(preprocess.normalise)(grey), torchvision("normalize", [(preprocess.mean, preprocess.std)] * 4, repeated)
    )


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixup_and_cutmix(name):
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    theirs = getattr(v2, name)(num_classes=4)
    theirs.make_params = lambda _: {"lam": 0.3, "box": (3, 2, 7, 7), "lam_adjusted": 1 - 20 / (13 * 17)}
    images, targets = theirs(torch.tensor(IMAGES).permute(0, 3, 1, 2), torch.arange(4))
    amount = np.float32(0.3) if name == "MixUp" else np.array([2, 3, 5, 4])
    ours = jax.jit(getattr(augment, name.lower()))(IMAGES, np.eye(4, dtype=np.float32), amount)
    same(ours[0], images.permute(0, 2, 3, 1))
    same(ours[1], targets)


def test_resized_crops_are_distributed_as_torchvisions():
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    torch.manual_seed(0)
    crop, image = v2.RandomResizedCrop(8), torch.zeros(1, 100, 100)
    theirs = np.array([list(crop.make_params([image]).values()) for _ in range(3000)])
    draws = np.random.default_rng(0).random((22, 3000), np.float32)
    ours = np.asarray(jax.jit(lambda d: augment._boxes(iter(d), 100, (0.08, 1), 4 / 3, 100))(draws))
    assert (ours[:, :2] + ours[:, 2:] <= 100).all()
    np.testing.assert_allclose([ours.mean(0), ours.std(0)], [theirs.mean(0), theirs.std(0)], atol=1.5)


def run(settings, preprocess, images, seed=0):
    return jax.jit(make_transform(settings, preprocess, 3))(jax.random.key(seed), images, np.arange(len(images)) % 3)


def test_with_everything_off_training_sees_what_evaluation_sees():
    preprocess, images = Preprocess(20, (0.4,) * 3, (0.2,) * 3, crop=13, pad=1), np.uint8(IMAGES[:, :, :13] * 255)
    np.testing.assert_array_equal(run(Augment(), preprocess, images)[0], jax.jit(preprocess)(images))


def test_each_image_gets_its_own_shift_and_flip_and_all_occur():
    images = np.zeros((900, 9, 9, 1), np.uint8)
    images[:, 4, 1] = 255
    out = np.asarray(run(Augment(shift=1, hflip=0.25), Preprocess(9, (0,), (1,)), images)[0])
    _, rows, columns, _ = np.nonzero(out)
    assert set(zip(rows, columns, strict=True)) == {(y, x) for y in (3, 4, 5) for x in (0, 1, 2, 6, 7, 8)}
    assert 0.2 < (columns > 4).mean() < 0.3


def test_a_random_crop_reaches_every_offset():
    preprocess, settings = Preprocess(2, (0,), (1,), resize=4), Augment(crop="random")
    assert canvas(settings, preprocess).side == 4
    images = np.tile(np.arange(16, dtype=np.uint8).reshape(4, 4, 1), (200, 1, 1, 1))
    assert set(np.rint(np.asarray(run(settings, preprocess, images)[0])[:, 0, 0, 0] * 255)) == {
        0,
        1,
        2,
        4,
        5,
        6,
        8,
        9,
        10,
    }
    with pytest.raises(InputError, match="needs a margin"):
        make_transform(settings, Preprocess(2, (0,), (1,)), 3)


def test_mixed_labels_follow_the_mixed_pixels():
    images = np.broadcast_to(np.eye(3, dtype=np.uint8)[:, None, None] * 255, (3, 16, 16, 3))
    transform = make_transform(Augment(mixup=1, cutmix=1), Preprocess(16, (0,) * 3, (1,) * 3), 3)
    keys = jax.random.split(jax.random.key(0), 40)
    mixed, targets = map(np.asarray, jax.jit(jax.vmap(transform, (0, None, None)))(keys, images, np.arange(3)))
    same(mixed.mean((2, 3), np.float64), targets)
    assert 10 < np.isin(mixed.round(4), (0, 1)).all((1, 2, 3, 4)).sum() < 30  # the batches that were cut, not blended


def test_everything_together_depends_on_the_key_alone():
    settings = Augment("resized", 0.3, 2, 10, 0.5, 0.5, 0.2, 0.2, 0.2, 0.2, 0.5)
    transform = jax.jit(make_transform(settings, Preprocess.imagenet(16, 20), 3))
    images = np.random.default_rng(0).integers(0, 256, (4, 20, 20, 3), np.uint8)
    first, again, other = (np.asarray(transform(jax.random.key(s), images, np.zeros(4, int))[0]) for s in (0, 0, 1))
    assert first.shape == (4, 16, 16, 3) and first.dtype == np.float32 and np.isfinite(first).all()
    assert (first == again).all() and (first != other).any((1, 2, 3)).all()


@pytest.mark.parametrize("wrong", [{"hue": 0.6}, {"hflip": -1}, {"shift": 0.1}, {"crop": "centre"}, {"mixup": np.nan}])
def test_settings_out_of_range_are_refused(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Augment(**wrong)


@pytest.mark.parametrize("magnitude", [9, 25])
def test_each_operation_of_randaugment_is_torchvisions(magnitude):
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    image = np.random.default_rng(0).integers(20, 200, (24, 31, 3)).astype(np.float32) / 255
    chosen, signs = np.arange(28) // 2, np.resize([1, -1], 28)
    ours = jax.jit(randaugment.apply, static_argnums=3)(np.stack([image] * 28), chosen, signs, magnitude)
    theirs, tensor = v2.RandAugment(), torch.tensor(image).permute(2, 0, 1)
    assert tuple(theirs._AUGMENTATION_SPACE) == randaugment.OPERATIONS
    for result, number, sign in zip(ours, chosen, signs, strict=True):
        amounts, is_signed = theirs._AUGMENTATION_SPACE[name := randaugment.OPERATIONS[number]]
        amount = 0 if (table := amounts(31, 24, 31)) is None else float(table[magnitude]) * (sign if is_signed else 1)
        source = (255 * tensor).round().byte() if name in ("Posterize", "Equalize") else tensor
        how = v2.InterpolationMode.BILINEAR, {torch.Tensor: None}
        wanted = theirs._apply_image_or_video_transform(source, name, amount, *how)
        wanted = wanted.permute(1, 2, 0) / (255 if wanted.dtype == torch.uint8 else 1)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-5, err_msg=name)


def test_randaugment_changes_most_images_inside_the_step():
    preprocess = Preprocess(16, (0,) * 3, (1,) * 3)
    images = np.random.default_rng(0).integers(20, 200, (32, 16, 16, 3), np.uint8)
    transform = jax.jit(make_transform(Augment(randaugment=9), preprocess, 2))
    changed, _ = transform(jax.random.key(0), images, np.zeros(32, int))
    assert 0 <= changed.min() <= changed.max() <= 1
    assert (abs(changed - images / 255).max((1, 2, 3)) > 0.01).sum() >= 28
