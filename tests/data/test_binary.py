import gzip
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxvision.data import binary
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.sources import open_dataset
from jaxvision.errors import InputError


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def examples(folder, name, side):
    split = open_dataset(folder, val_fraction=0).split(name)
    return np.asarray(split.images(Preprocess(side, (0,) * 3, (1,) * 3))), split.labels


def test_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    data, theirs = open_dataset("digits"), load_digits()
    assert {name: len(split) for name, split in data.splits.items()} == {"train": 1295, "val": 143, "test": 359}
    pixels, labels = data.split("all").images(Preprocess(8, (0,), (1,))), data.split("all").labels
    ours = np.column_stack([np.rint(pixels.reshape(-1, 64) / 255 * 16), labels])
    assert sorted(ours.tolist()) == sorted(np.column_stack([theirs.data, theirs.target]).tolist())


@pytest.mark.parametrize("name", ["mnist", "cifar10", "stl10"])
def test_official_files(tmp_path, official, name):
    splits, files = official(name)
    write(tmp_path, files)
    for split, (images, labels) in splits.items():
        np.testing.assert_equal(examples(tmp_path, split, images.shape[1]), (images, labels))


def test_torchvisions_folders_read_as_torchvision_reads_them(tmp_path, official, monkeypatch):
    datasets = pytest.importorskip("torchvision.datasets")
    for kind in (datasets.STL10, datasets.CIFAR10):
        monkeypatch.setattr(kind, "_check_integrity", lambda self: True)  # the official checksums
    monkeypatch.setattr(datasets.CIFAR10, "_load_meta", lambda self: None)
    write(tmp_path / "m/MNIST/raw", {name[:-3]: gzip.decompress(data) for name, data in official("mnist")[1].items()})
    write(tmp_path / "s", official("stl10")[1])
    for name, data in official("cifar10")[1].items():
        records = np.frombuffer(data, np.uint8).reshape(-1, 3073)
        batch = {
            "batch_label": "x",
            "labels": records[:, 0].tolist(),
            "data": records[:, 1:].copy(),
            "filenames": ["a"],
        }
        write(tmp_path / "c", {name.replace("-bin", "-py")[:-4]: pickle.dumps(batch, protocol=2)})
    for split in ("train", "test"):
        for folder, theirs in (
            ("m", datasets.MNIST(tmp_path / "m", split == "train")),
            ("s", datasets.STL10(tmp_path / "s", split)),
            ("c", datasets.CIFAR10(tmp_path / "c", split == "train")),
        ):
            images, labels = examples(tmp_path / folder, split, theirs[0][0].width)
            np.testing.assert_array_equal(images.squeeze(), [np.asarray(image) for image, _ in theirs])
            assert labels.tolist() == [label for _, label in theirs]


def test_a_python_2_pickle_is_read_and_no_pickle_is_run(tmp_path):
    pixels = bytes(range(256)) * 24
    data = b"\x80\x02}(U\x04dataT" + struct.pack("<I", len(pixels)) + pixels + b"U\x06labels]q\x07(K\x06K\x09eu."
    (tmp_path / "test_batch").write_bytes(data)
    images, labels = binary.read_cifar10([tmp_path / "test_batch"])
    assert labels.tolist() == [6, 9] and images.transpose(0, 3, 1, 2).tobytes() == pixels
    (tmp_path / "test_batch").write_bytes(f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode())
    with pytest.raises(InputError, match="test_batch"):
        open_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda data: data[:-40], "truncated or damaged"),
        ("train-images-idx3-ubyte.gz", lambda data: gzip.decompress(data)[:-1], "truncated: it holds 15,679 of the"),
        ("train-images-idx3-ubyte.gz", lambda data: gzip.decompress(data) + b"x", "longer than"),
        ("train-images-idx3-ubyte.gz", lambda data: b"<html>Forbidden</html>", "not an IDX file of images"),
        ("t10k-labels-idx1-ubyte.gz", lambda data: b"\0\0\x08\x01\0\0\0\x01\x07", "has 1 labels"),
        ("stl10_binary/train_X.bin", lambda data: data[:-1], "truncated"),
        ("stl10_binary/test_y.bin", lambda data: b"\0" + data[1:], "labels from 1 to 10"),
    ],
)
def test_damage_is_named(tmp_path, official, name, damage, message):
    files = official("stl10" if "stl10" in name else "mnist")[1]
    write(tmp_path, files | {name: damage(files[name])})
    with pytest.raises(InputError, match=message) as error:
        open_dataset(tmp_path)
    assert name in str(error.value)


@pytest.mark.parametrize(("name", "lost"), [("mnist", "t10k-labels"), ("cifar10", "batch_3"), ("stl10", "train_y")])
def test_a_lost_file_is_named(tmp_path, official, name, lost):
    write(tmp_path, {path: data for path, data in official(name)[1].items() if lost not in path})
    with pytest.raises(InputError, match=lost):
        open_dataset(tmp_path)


@pytest.mark.parametrize("count", [5_000_000, 2**32 - 1])
def test_a_lying_header_allocates_nothing(tmp_path, count):
    (tmp_path / "x").write_bytes(b"\0\0\x08\x03" + struct.pack(">3I", count, 28, 28))
    tracemalloc.start()
    with pytest.raises(InputError, match="declares"):
        binary.read_idx(tmp_path / "x", 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


@settings(max_examples=150)
@given(st.sampled_from(["mnist", "stl10", "cifar10"]), st.data())
def test_any_bytes_give_a_data_set_or_a_clear_error(tmp_path_factory, official, name, draw):
    folder, files = tmp_path_factory.getbasetemp() / f"fuzz-{name}", official(name)[1]
    victim = draw.draw(st.sampled_from(sorted(files)))
    data = gzip.decompress(files[victim]) if name == "mnist" and draw.draw(st.booleans()) else files[victim]
    start = draw.draw(st.integers(0, 20))
    data = (
        data[:start] + draw.draw(st.binary(max_size=4)) + data[start + draw.draw(st.sampled_from([0, 1, 4, 10**6])) :]
    )
    write(folder, files | {victim: data})
    try:
        assert len(open_dataset(folder).split("all")) > 0
    except InputError as error:
        assert str(folder) in str(error) or "differ in shape" in str(error)


@pytest.mark.real_data
def test_mnist(real_data):
    data = open_dataset(real_data / "mnist")
    assert len(data.split("train")) + len(data.split("val")) == 60_000
    assert data.split("test").labels[:5].tolist() == [7, 2, 1, 0, 4] and len(data.split("test")) == 10_000
