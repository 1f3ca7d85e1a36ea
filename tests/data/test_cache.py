import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxvision.data import cache as store
from jaxvision.data import listing
from jaxvision.data.decode import load_image, load_images
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.sources import open_dataset
from jaxvision.errors import InputError

SMALL = Preprocess(8, (0,) * 3, (1,) * 3)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXVISION_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/images"


@pytest.fixture
def decoded(monkeypatch):
    """The files that the data set has decoded."""
    files = []
    monkeypatch.setattr(listing, "load_image", lambda file, how: files.append(file) or load_image(file, how))
    return files


def checked(folder, preprocess=SMALL):
    split = open_dataset(folder).split("all")
    images = split.images(preprocess)
    np.testing.assert_array_equal(images, load_images(split.names, preprocess))
    return images


def test_only_new_and_changed_files_are_decoded_again(pets, decoded, save_image):
    before = set(pets.rglob("*"))
    checked(pets)
    checked(pets)
    assert len(decoded) == 20 and set(pets.rglob("*")) == before
    changed, status = pets / "cat/00.png", (pets / "cat/00.png").stat()
    save_image(pets / "new.png", 50)
    (pets / "new.png").replace(changed)
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` and unzip do
    save_image(pets / "dog/new.png", 51)
    (pets / "dog/01.png").rename(pets / "cat/moved.png")
    checked(pets)
    assert sorted(decoded[20:]) == [str(changed), str(pets / "dog/new.png")]


def test_each_setting_has_its_own_pixels(pets):
    for options in (
        {},
        {"resize": 8},
        {"interpolation": "bicubic"},
        {"resize": 11},
        {"resize": 11, "crop_rounding": "down"},
    ):
        checked(pets, Preprocess(8, (0,), (1,), **options))


def test_an_interrupted_run_keeps_its_work(pets, decoded, monkeypatch):
    def interrupted(self, rows, preprocess, whole=listing.Pool._decode):
        yield from whole(self, rows[:12], preprocess)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(listing.Pool, "_decode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            checked(pets)
    checked(pets)
    assert len(decoded) == 20


@pytest.mark.parametrize("ending", ["rows", "keys"])
def test_a_torn_or_lost_file_is_repaired(pets, cache, ending):
    checked(pets)
    for file in cache.glob(f"*.{ending}"):
        os.truncate(file, file.stat().st_size // 2 + 3)
    checked(pets)
    for file in cache.glob(f"*.{ending}"):
        file.unlink()
    checked(pets)


def test_stale_rows_are_dropped_without_disturbing_a_reader(pets, cache, save_image):
    reader = checked(pets)
    old, size = np.asarray(reader), sum(file.stat().st_size for file in cache.iterdir())
    for number, file in enumerate(pets.glob("*/*")):
        save_image(file, 100 + number, (13, 10))
    checked(pets)
    assert sum(file.stat().st_size for file in cache.iterdir()) == size
    np.testing.assert_array_equal(reader, old)
    np.testing.assert_array_equal(reader[np.array([3, 0, 3])], old[[3, 0, 3]])
    np.testing.assert_array_equal(reader[-1], old[-1])


def test_rows_are_committed_along_the_way_under_their_own_keys(monkeypatch):
    monkeypatch.setattr(store, "_COMMIT_ROWS", 3)
    keys = np.random.default_rng(0).permutation(5000).astype("<u8")
    for wanted in (keys[:2000], keys):
        store.cached_rows(
            "numbers", (8,), wanted, lambda at, wanted=wanted: (key.tobytes() for key in wanted[at]), keys
        )
    assert store.cached_rows("numbers", (8,), keys, None, keys)[:].tobytes() == keys.tobytes()


def test_runs_that_start_together_decode_once(pets, decoded):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(checked, [pets] * 3))
    assert len(decoded) == 20


def test_a_cache_that_cannot_be_written_names_the_remedy(pets, monkeypatch):
    monkeypatch.setenv("JAXVISION_CACHE", str(pets / "cat/00.png"))
    with pytest.raises(InputError, match="Set JAXVISION_CACHE"):
        checked(pets)
