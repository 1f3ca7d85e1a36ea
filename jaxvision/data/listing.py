"""All the images of a data set, by row, wherever they are kept. Splits are lists of rows."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt8

from jaxvision.data.cache import Keys, Rows, as_keys, cached_rows, digest
from jaxvision.data.decode import BadImage, Picture, in_threads, load_image, unusable, with_image
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError

RowNumbers = Int[np.ndarray, " n"]
_DECODER = 2  # part of each cache's name; raise it when decoding gives other pixels


class Pool(ABC):
    """Images that are decoded once, into the cache."""

    home: str  # names the cache

    @property
    @abstractmethod
    def digests(self) -> Keys:
        """A hash of each image's content. It keys the cache and decides what is held out."""

    @abstractmethod
    def picture(self, row: int) -> Picture:
        """The image, in any form that the decoder takes."""

    def name(self, row: int) -> str:
        """What to call the image in a report."""
        return f"image {row}"

    def describe(self, row: int, fault: BadImage) -> str:
        """One line that leads the user to an unusable image."""
        return f"{self.name(row)}: {fault}"

    def faults(self) -> dict[int, str]:
        """Decodes every image in full, and describes each that fails."""
        rows = range(len(self.digests))
        results = in_threads(lambda row: with_image(self.picture(row), lambda image: None), rows)
        return {row: self.describe(row, fault) for row, fault in enumerate(results) if fault is not None}

    def load(self, rows: RowNumbers, preprocess: Preprocess) -> Rows:
        """The images as the host delivers them. If one is unusable, the error lists all such in the pool."""
        fitting = preprocess.resize, preprocess.interpolation, preprocess.crop_rounding
        name = f"{self.home} {_DECODER} {fitting} {preprocess.levels} {preprocess.background}"
        shape = (preprocess.side, preprocess.side, preprocess.channels)
        return cached_rows(name, shape, self.digests[rows], lambda at: self._decode(rows[at], preprocess), self.digests)

    def _decode(self, rows: RowNumbers, preprocess: Preprocess) -> Iterator[bytes]:
        results = in_threads(lambda row: load_image(self.picture(row), preprocess).tobytes(), rows.tolist())
        for row, result in zip(rows, results, strict=True):
            if isinstance(result, BadImage):
                raise unusable(
                    list(self.faults().values()) or [self.describe(row, result)],
                    "Repair or remove them, or pass --skip-broken. `jaxvision inspect` lists them all.",
                )
            yield result


class ArrayPool(Pool):
    """Images in memory."""

    def __init__(self, images: UInt8[np.ndarray, "n height width channels"]) -> None:
        self.images = np.ascontiguousarray(images)

    @cached_property
    def digests(self) -> Keys:
        return as_keys(map(digest, self.images))

    def picture(self, row: int) -> Picture:
        return self.images[row]

    def faults(self) -> dict[int, str]:
        return {}

    def load(self, rows: RowNumbers, preprocess: Preprocess) -> Rows:
        side, (_, height, width, channels) = preprocess.side, self.images.shape
        unchanged = height == width == side and preprocess.resize in (None, side, (side, side))
        if unchanged and channels in (1, preprocess.channels):
            return self.images[rows]
        self.home = f"{digest(self.digests).hex()} {self.images.shape} {self.images.dtype}"
        return super().load(rows, preprocess)


class FilePool(Pool):
    """Image files. `origins` says where each was listed, such as a CSV file's row."""

    def __init__(self, home: Path, paths: Sequence[str], origins: Sequence[str] = ()) -> None:
        self.home, self.paths, self.origins = str(home.resolve()), paths, origins

    @cached_property
    def digests(self) -> Keys:
        # A file is read again only if its size or one of its times has changed.
        stamps = as_keys(map(stamp, self.paths))
        found = cached_rows(self.home, (8,), stamps, lambda at: (_file_digest(self.paths[i]) for i in at), stamps)
        return found[:].view("<u8")[:, 0]

    def picture(self, row: int) -> Picture:
        return self.paths[row]

    def name(self, row: int) -> str:
        return self.paths[row]

    def describe(self, row: int, fault: BadImage) -> str:
        return (f"{self.origins[row]}: " if self.origins else "") + super().describe(row, fault)


def stamp(path: str) -> bytes:
    """Changes whenever the file does, even if its modification time is put back."""
    try:
        status = os.stat(path)  # noqa: PTH116  (a Path for each of a million files is slow)
    except (OSError, ValueError):
        return digest(ascii(path).encode())
    return digest(ascii((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, path)).encode())


def _file_digest(path: str) -> bytes:
    """A file that cannot be read is known by its name. Decoding will say what is wrong with it."""
    try:
        if Path(path).is_file():
            with Path(path).open("rb", buffering=0) as file:
                return hashlib.file_digest(file, "sha256").digest()[:8]
    except OSError:
        pass
    return digest(ascii(path).encode())


@dataclass(frozen=True)
class Listing:
    """What a reader found: the images, and for each split its labels, in the order of the pool's rows.

    Labels are either text or, where the format numbers its classes, integers that may index `class_names`.
    """

    pool: Pool
    labels: Mapping[str, Sequence[str] | np.ndarray]
    class_names: Sequence[str] = field(default=())
    read_as: Sequence[str] = field(default=())  # lines for the user: the layout, and the files and columns used
    left_out: Sequence[str] = field(default=())


def list_arrays(
    splits: Mapping[str, tuple[np.ndarray, np.ndarray]], layout: str, class_names: Sequence[str] = ()
) -> Listing:
    """The listing for each split's uint8 `[n, height, width, channels]` images and their labels."""
    parts = [images for images, _ in splits.values()]
    if len({part.shape[1:] for part in parts}) > 1:
        shapes = ", ".join(f"{name} {list(images.shape[1:])}" for name, (images, _) in splits.items())
        raise InputError(f"The splits' images differ in shape ({shapes}). They must all have one.")
    pool = ArrayPool(parts[0] if len(parts) == 1 else np.concatenate(parts))
    return Listing(pool, {name: labels for name, (_, labels) in splits.items()}, class_names, [f"layout {layout}"])
