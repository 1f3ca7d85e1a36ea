"""The binary formats of the classic data sets, as published and as torchvision leaves them on disk."""

import gzip
import math
import os
import pickletools
import re
import zlib
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from jaxvision.data.dataset import hold_out
from jaxvision.data.listing import ArrayPool, Listing, list_arrays
from jaxvision.errors import InputError

MAX_BYTES = 4 << 30  # of one file, unpacked
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
STL10_CLASSES = ("airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck")
Examples = tuple[np.ndarray, np.ndarray]  # uint8 [n, height, width, channels], and class numbers
_AGAIN = "Download it again."
# Each format is known by the names of its files.
_IDX = r"(train|t10k)-(images|labels)[-.]idx[13]-ubyte(\.gz)?"
_STL10 = r"(train|test)_[Xy]\.bin"
_CIFAR10 = r"(data_batch_[1-5]|test_batch)(\.bin)?"
_KINDS = {_IDX: ("IDX", ()), _STL10: ("STL-10", STL10_CLASSES), _CIFAR10: ("CIFAR-10", CIFAR10_CLASSES)}
_TORCHVISION_FOLDERS = (
    *("", "raw", "MNIST/raw", "FashionMNIST/raw", "KMNIST/raw"),
    *("stl10_binary", "cifar-10-batches-py", "cifar-10-batches-bin"),
)


def digits() -> Listing:
    """scikit-learn's 1,797 digits of 8 x 8 pixels. A fixed fifth of each class is the test split."""
    # Importing scikit-learn takes longer than training on this, so its file is read directly.
    package = find_spec("sklearn")
    assert package is not None and package.origin is not None
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    images, labels = np.round(table[:, :-1] * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8, 1), table[:, -1]
    test = hold_out(ArrayPool(images).digests, labels, 0.2)
    return list_arrays({"train": (images[~test], labels[~test]), "test": (images[test], labels[test])}, "digits")


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """An IDX file of unsigned bytes, gzipped or not, whatever its name says."""
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            header = file.read(4 + 4 * dimensions)
            if header[:4] != bytes([0, 0, 8, dimensions]) or len(header) < 4 + 4 * dimensions:
                raise InputError(f"{path} is not an IDX file of {'labels' if dimensions == 1 else 'images'}. {_AGAIN}")
            shape = np.frombuffer(header[4:], ">u4").tolist()
            size, body = math.prod(shape), bytearray()
            if not 0 < size <= MAX_BYTES:
                raise InputError(f"{path} declares {size:,} bytes; the limits are 1 and {MAX_BYTES:,}. {_AGAIN}")
            # Memory follows what the file holds, not what its header claims.
            while len(body) <= size and (chunk := file.read(1 << 20)):
                body += chunk
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is truncated or damaged: {error}. {_AGAIN}") from error
    if len(body) != size:
        fault = f"truncated: it holds {len(body):,} of" if len(body) < size else "longer than"
        raise InputError(f"{path} is {fault} the {size:,} bytes that its header declares. {_AGAIN}")
    return np.frombuffer(body, np.uint8).reshape(shape)


def read_mnist(images: Path, labels: Path) -> Examples:
    """A pair of IDX files."""
    return _paired(read_idx(images, 3)[..., None], read_idx(labels, 1), images, labels)


def read_stl10(images: Path, labels: Path) -> Examples:
    """STL-10 stores each channel column by column, and counts its classes from 1."""
    numbers = _labels(_records(labels, 1)[:, 0].astype(np.int32), labels, first=1)
    return _paired(_records(images, 3 * 96 * 96).reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1), numbers, images, labels)


def read_cifar10(batches: Iterable[Path]) -> Examples:
    """CIFAR-10's batches: `.bin` files, or the pickles that torchvision downloads."""
    images, labels = [], []
    for path in batches:
        records = _records(path, 1 + 3 * 32 * 32) if path.suffix == ".bin" else _unpickle_records(path)
        images.append(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        labels.append(_labels(records[:, 0], path, first=0))
    return np.concatenate(images), np.concatenate(labels)


def find_binary(folder: Path) -> Listing | None:
    """The data set in `folder` or in torchvision's subfolder of it, if there is one."""
    places = [place for name in _TORCHVISION_FOLDERS if (place := folder / name).is_dir() and _format(place)]
    if len(places) > 1:
        raise InputError(f"{folder} holds several data sets. Name one: {', '.join(map(str, places))}.")
    if not places:
        return None
    layout, names = _KINDS[_format(places[0])]
    return list_arrays(read_folder(places[0]), f"{layout}, in {places[0]}", names)


def read_folder(folder: Path) -> dict[str, Examples]:
    """The splits whose files are in `folder`, which holds one of these formats."""
    if _format(folder) == _STL10:
        present = [split for split in ("train", "test") if any(folder.glob(f"{split}_[Xy].bin"))]
        return {split: read_stl10(folder / f"{split}_X.bin", folder / f"{split}_y.bin") for split in present}
    if _format(folder) == _CIFAR10:
        suffix = ".bin" if any(folder.glob("*_batch*.bin")) else ""
        stems = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
        batches = {split: [folder / (stem + suffix) for stem in names] for split, names in stems.items()}
        return {split: read_cifar10(paths) for split, paths in batches.items() if any(map(Path.exists, paths))}
    # Some archives unpack each file into a folder of the same name.
    paths = [path / path.name if path.is_dir() else path for path in sorted(folder.iterdir())]
    files = {match.group(1, 2): path for path in paths if (match := re.fullmatch(_IDX, path.name)) and path.exists()}
    splits = {}
    for split, stem in (("train", "train"), ("test", "t10k")):
        images, labels = files.get((stem, "images")), files.get((stem, "labels"))
        if images and labels:
            splits[split] = read_mnist(images, labels)
        elif images or labels or not files:
            absent = f"{stem}-labels-idx1-ubyte" if images else f"{stem}-images-idx3-ubyte"
            raise InputError(f"{folder} lacks the file {absent}. Put it there, gzipped or not.")
    return splits


def _format(folder: Path) -> str:
    names = os.listdir(folder)  # noqa: PTH208  (it may hold a million images)
    return next((kind for kind in _KINDS if any(map(re.compile(kind).fullmatch, names))), "")


def _records(path: Path, size: int) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"{path.parent} lacks the file {path.name}. {_AGAIN}")
    held = path.stat().st_size
    if held > MAX_BYTES:
        raise InputError(f"{path} has {held:,} bytes; the limit is {MAX_BYTES:,}. {_AGAIN}")
    if held == 0 or held % size:
        raise InputError(f"{path} is truncated: its {held:,} bytes are not whole records of {size:,}. {_AGAIN}")
    return np.fromfile(path, np.uint8).reshape(-1, size)


def _unpickle_records(path: Path) -> np.ndarray:
    """Picks the labels and the pixels out of a pickle's instructions, none of which is run."""
    labels: list[int] = []
    pixels, key = b"", None
    data = _records(path, 1).tobytes()
    try:
        for opcode, value, _ in pickletools.genops(data):
            if isinstance(value, str | bytes):
                value = value.encode("latin-1") if isinstance(value, str) else value
                pixels, key = max(pixels, value, key=len), value
            elif key == b"labels" and opcode.name.startswith("BININT"):
                labels.append(value)  # type: ignore[arg-type]
        return np.column_stack([np.array(labels, np.uint8), np.frombuffer(pixels, np.uint8).reshape(len(labels), 3072)])
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} is truncated or is not a batch of CIFAR-10. {_AGAIN}") from error


def _labels(labels: np.ndarray, path: Path, first: int) -> np.ndarray:
    if len(labels) == 0 or labels.min() < first or labels.max() > first + 9:
        raise InputError(f"{path} does not hold labels from {first} to {first + 9}. {_AGAIN}")
    return labels - first


def _paired(images: np.ndarray, labels: np.ndarray, image_path: Path, label_path: Path) -> Examples:
    if len(images) != len(labels):
        raise InputError(
            f"{image_path} has {len(images):,} images, but {label_path} has {len(labels):,} labels. "
            "One is truncated or belongs to another split; download both again."
        )
    return images, labels
