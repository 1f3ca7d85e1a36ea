import gzip
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def save_image():
    """Writes a noise image that depends only on `seed`, in the format that its name asks for, and returns it."""

    def save(path, seed=0, size=(12, 10)):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
        Image.fromarray(pixels).save(path)
        return pixels

    return save


@pytest.fixture
def pets(tmp_path, save_image):
    """A folder for each of two classes, with ten images in each."""
    for number in range(20):
        save_image(tmp_path / "my pets 猫" / ("cat", "dog")[number % 2] / f"{number:02}.png", number)
    return tmp_path / "my pets 猫"


@pytest.fixture(scope="session")
def idx_bytes():
    return lambda array: bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


@pytest.fixture(scope="session")
def official(idx_bytes):
    """`official(name)` gives (train and test examples, files by path) for a small data set in the official format."""

    def make(name):
        rng = np.random.default_rng(0)
        shape = {"cifar10": (32, 32, 3), "stl10": (96, 96, 3)}.get(name, (28, 28, 1))
        splits = {
            split: (rng.integers(0, 256, (count, *shape), np.uint8), rng.permutation(count).astype(np.uint8) % 10)
            for split, count in (("train", 20), ("test", 10))
        }
        files = {}
        for split, (images, labels) in splits.items():
            if name == "stl10":
                files[f"stl10_binary/{split}_X.bin"] = b"".join(x[..., c].T.tobytes() for x in images for c in range(3))
                files[f"stl10_binary/{split}_y.bin"] = (labels + 1).tobytes()
                files["stl10_binary/unlabeled_X.bin"] = b"never read"
            elif name == "cifar10":
                records = np.column_stack([labels, images.transpose(0, 3, 1, 2).reshape(len(labels), -1)])
                stems = [f"data_batch_{n}" for n in range(1, 6)] if split == "train" else ["test_batch"]
                for stem, part in zip(stems, np.split(records, len(stems)), strict=True):
                    files[f"cifar-10-batches-bin/{stem}.bin"] = part.tobytes()
            else:
                stem = "t10k" if split == "test" else split
                files[f"{stem}-images-idx3-ubyte.gz"] = gzip.compress(idx_bytes(images[..., 0]))
                files[f"{stem}-labels-idx1-ubyte.gz"] = gzip.compress(idx_bytes(labels))
        return splits, files

    return make


@pytest.fixture(scope="session")
def png_claiming():
    """A tiny PNG file whose header declares this width and height."""

    def make(width, height):
        Image.new("RGB", (1, 1)).save(buffer := io.BytesIO(), "PNG")
        data = buffer.getvalue()
        header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
        return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]

    return make
