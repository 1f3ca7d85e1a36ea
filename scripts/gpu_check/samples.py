"""Made-up data sets, so that the checks need no download. They are easy on purpose: a sound run learns them."""

import gzip
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image


def colour_table(folder: Path, train: int, val: int, classes: int = 10) -> Path:
    """32-pixel JPEGs in the CSV layout. Each class is noise around a colour of its own."""
    random = np.random.default_rng(0)
    colours = 40 + 85 * np.array(np.unravel_index(np.arange(classes) * 11 % 27, (3, 3, 3))).T
    for split, count in {"train": train, "val": val}.items():
        (folder / f"{split}_images").mkdir(parents=True)
        rows = [f"{number}.jpg,colour{number % classes}" for number in range(count)]
        (folder / f"{split}.csv").write_text("\n".join(["image,label", *rows]))
        for number in range(count):
            pixels = colours[number % classes] + random.integers(-40, 41, (32, 32, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{split}_images" / f"{number}.jpg")
    return folder


def grey_idx(folder: Path, train: int, test: int) -> Path:
    """MNIST's four files. Each class is a pattern of its own, under noise."""
    random = np.random.default_rng(0)
    patterns = random.integers(2, size=(10, 4, 4), dtype=np.uint8).repeat(7, 1).repeat(7, 2) * np.uint8(190)
    folder.mkdir(parents=True)
    for split, count in {"train": train, "t10k": test}.items():
        labels = np.arange(count) % 10
        _write_idx(folder / f"{split}-labels-idx1-ubyte.gz", labels)
        noise = random.integers(64, size=(count, 28, 28), dtype=np.uint8)
        _write_idx(folder / f"{split}-images-idx3-ubyte.gz", patterns[labels] + noise)
    return folder


def _write_idx(path: Path, array: UInt8[np.ndarray, "n 28 28"] | Int[np.ndarray, " n"]) -> None:
    head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(head + array.astype(np.uint8).tobytes(), 1))
