import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxvision.data.dataset import hold_out
from jaxvision.data.decode import load_images
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.sources import open_dataset
from jaxvision.errors import InputError

SMALL = Preprocess(8, (0,) * 3, (1,) * 3)


def arrays(labels):
    return np.random.default_rng(0).integers(0, 256, (len(labels), 4, 4), np.uint8), labels


def test_a_csv_file_and_class_folders_cannot_be_told_apart(pets, tmp_path):
    flat = tmp_path / "flat"
    flat.mkdir()
    files = sorted(pets.glob("*/*"))
    for file in files:
        shutil.copy(file, flat)
    (flat / "labels.csv").write_text("".join(f"{file.name},{file.parent.name}\n" for file in files))
    one, other = open_dataset(pets), open_dataset(str(flat))
    assert one.fingerprint == other.fingerprint
    assert one.held_out and one.class_names == ("cat", "dog") and one.split("val").labels.tolist() == [0, 1]
    np.testing.assert_array_equal(one.split("train").images(SMALL), other.split("train").images(SMALL))


def test_one_mapping_serves_every_split_and_clutter_is_no_class(tmp_path, save_image):
    names = ["Training/1/a", "Training/2/a", "Training/10/deep/a", "valid/1/a", "valid/2/a", "test/2/a"]
    for number, name in enumerate([*names, "Training/.ipynb_checkpoints/a", "Training/1/._a", "__MACOSX/1/a"]):
        save_image(tmp_path / f"unpacked/{name}.png", number)
    data = open_dataset(tmp_path)
    assert data.class_names == ("1", "10", "2") and not data.held_out
    assert {name: split.labels.tolist() for name, split in data.splits.items()} == {
        "train": [0, 1, 2],
        "val": [0, 2],
        "test": [2],
    }
    save_image(tmp_path / "unpacked/valid/3/a.png")
    with pytest.raises(InputError, match="no training image for the labels '3'"):
        open_dataset(tmp_path)


def test_classes_whose_names_contain_a_splits_name_are_classes(tmp_path, save_image):
    for name in ("bullet train/old/a", "test tube/a", "train/a", "truck/a"):
        save_image(tmp_path / f"{name}.png")
    assert open_dataset(tmp_path).class_names == ("bullet train", "test tube", "train", "truck")


def test_labels_are_matched_to_a_models_classes_by_name(pets):
    assert set(open_dataset(pets, class_names=["dog", "emu", "cat"]).split("all").labels[:10]) == {2}
    assert open_dataset(arrays(["cafe\u0301"]), class_names=["tea", "café"]).split("train").labels.tolist() == [1]
    with pytest.raises(InputError, match="'dog', which are not among"):
        open_dataset(pets, class_names=["cat", "emu"])
    with pytest.raises(InputError, match="have no names"):
        open_dataset(pets, class_names=2)
    with pytest.raises(InputError, match="Several classes are called 'cat'"):
        open_dataset(pets, class_names=["cat", "dog", "cat"])


def test_only_the_numbers_that_occur_are_classes():
    data = open_dataset(arrays([200002, 100001, 9]))
    assert data.class_names == ("9", "100001", "200002") and data.split("all").labels.tolist() == [2, 1, 0]


def test_the_same_bytes_in_another_shape_are_other_images():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 48 * 64), np.uint8)
    for shape in (2, 64, 48), (2, 48, 64):
        data = open_dataset((pixels.reshape(shape), [0, 1]), val_fraction=0)
        np.testing.assert_array_equal(data.split("train").images(SMALL), load_images(pixels.reshape(shape), SMALL))


def test_numbers_are_class_numbers():
    assert open_dataset(arrays(["10", "2"]), class_names=11).split("all").labels.tolist() == [10, 2]
    assert open_dataset(arrays([2, 0]), class_names=["a", "b", "c"]).split("all").labels.tolist() == [2, 0]
    assert open_dataset(arrays(list(map(str, range(12))))).split("all").labels.tolist() == list(range(12))


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 3)), min_size=1, max_size=80), st.floats(0.01, 0.99))
def test_holding_out_is_stratified_keeps_copies_together_and_ignores_order(pairs, fraction):
    digests = np.array([4 * image + label for image, label in pairs], np.uint64)
    labels = (digests % 4).astype(int)
    held = hold_out(digests, labels, fraction)
    assert not set(digests[held]) & set(digests[~held])
    assert (hold_out(digests[::-1], labels[::-1], fraction) == held[::-1]).all()
    for label in set(labels):
        total, taken = len(set(digests[labels == label])), len(set(digests[held & (labels == label)]))
        assert abs(taken - fraction * total) <= 1 and min(1, total - 1) <= taken < total


def test_saved_membership_keeps_training_images_out_however_the_folder_changes(pets, tmp_path, save_image):
    first = open_dataset(pets, val_fraction=0.3)
    first.save_membership(tmp_path / "membership.npy")
    trained, held = set(first.split("train").digests), set(first.split("val").digests)
    for file in list(pets.glob("*/*")):
        file.rename(file.with_name(f"renamed {file.name}"))
    for number in range(5):
        save_image(pets / f"cat/new {number}.png", 100 + number)
    later = set(open_dataset(pets, membership=tmp_path / "membership.npy").split("val").digests)
    assert not later & trained and later >= held and len(later) == len(held) + 5
    for junk in (b"", b"junk", (tmp_path / "membership.npy").read_bytes()[:-3]):
        (tmp_path / "junk.npy").write_bytes(junk)
        with pytest.raises(InputError, match="not a record of training images"):
            open_dataset(pets, membership=tmp_path / "junk.npy")


def test_an_open_data_set_keeps_its_splits_when_given_class_names(pets):
    first = open_dataset(pets, val_fraction=0.5)
    again = open_dataset(first, class_names=["dog", "cat"])
    assert again.split("val").names == first.split("val").names
    assert (again.split("val").labels == 1 - first.split("val").labels).all()
    assert open_dataset(again).fingerprint == again.fingerprint != first.fingerprint


def test_one_class_is_only_for_a_model_that_knows_others(tmp_path, save_image):
    save_image(tmp_path / "only/a.png")
    with pytest.raises(InputError, match="one class only, 'only'"):
        open_dataset(tmp_path)
    data = open_dataset(tmp_path, class_names=["other", "only"])
    assert data.split("train").labels.tolist() == [1] and list(data.splits) == ["train"]
    with pytest.raises(InputError, match="no 'val' images"):
        data.split("val")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("./nowhere", "does not exist"),
        ("", "does not exist"),
        ("digits,train=train[:5%]", "takes no train="),
        (__file__, "neither a folder, a table nor an archive"),
        ((np.zeros((2, 4, 4)), [0, 1]), "must be uint8"),
        ((np.zeros((2, 3, 8, 8), np.uint8), [0, 1]), "channels come last"),
        ((np.zeros((2, 4, 4), np.uint8), [0]), "one for each image"),
        (arrays([0.0, 1.0]), "integers or strings"),
        (arrays(["a", None]), "label of image 1 is None"),
        (arrays(["a", float("nan")]), "label of image 1 is nan"),
        (arrays([0, -1]), "from -1 to 0"),
        (arrays([0, 10**12]), "class numbers run"),
        ({"valid": arrays([0])}, "Did you mean 'val'"),
        (7, "a pair"),
    ],
)
def test_mistakes_are_named(data, message):
    with pytest.raises(InputError, match=message):
        open_dataset(data)


@pytest.mark.parametrize("names", [[], ["a.png"], ["train/a.png", "test/b.png"]])
def test_unlabelled_images_are_not_given_labels(tmp_path, save_image, names):
    for name in names:
        save_image(tmp_path / name)
    with pytest.raises(InputError, match="a folder for each class"):
        open_dataset(tmp_path)


def test_the_example_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text("utf-8")
    exec(manual.partition("```python\n")[2].partition("```")[0], names := {})
    assert names["images"].shape == (1295, 8, 8, 1) and names["inputs"].shape == (64, 32, 32, 1)
