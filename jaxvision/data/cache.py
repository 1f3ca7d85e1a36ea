"""Rows that are costly to make, such as decoded images, kept on disk under 64-bit keys.

A store is two files that only ever grow: the rows, and their keys. A key is written once its row is safely on disk, so
an interrupted run loses a few hundred rows and corrupts nothing, and a run that is reading is never disturbed.
"""

import errno
import hashlib
import logging
import math
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from jaxtyping import Int, UInt64

from jaxvision.errors import InputError
from jaxvision.files import cache_folder

log = logging.getLogger(__name__)
Keys = UInt64[np.ndarray, " n"]
_COMMIT_ROWS = 256
_REPORT_SECONDS = 5


def digest(data: Any) -> bytes:
    """Eight bytes that stand for the bytes of `data`."""
    return hashlib.sha256(data).digest()[:8]


def as_keys(digests: Iterable[bytes]) -> Keys:
    """Digests as an array."""
    return np.frombuffer(b"".join(digests), "<u8")


class DiskArray:
    """A read-only uint8 array in a file. Indexing the first axis reads those rows, and `np.asarray` reads all.

    The pages of a memory map would count towards the process's memory; these reads leave nothing behind.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, path: Path, places: Int[np.ndarray, " n"], row_shape: tuple[int, ...]) -> None:
        self.shape = (len(places), *row_shape)
        self.nbytes = math.prod(self.shape)
        self._offsets = places * math.prod(row_shape)
        self._path, self._file, self._turn = path, path.open("rb"), threading.Lock()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        offsets = self._offsets[index]
        # On a CPU, JAX adopts memory that starts at a multiple of 64, and copies any other.
        spare = np.empty(offsets.size * math.prod(self.shape[1:]) + 64, np.uint8)
        rows = spare[-spare.ctypes.data % 64 :][: len(spare) - 64].reshape(-1, *self.shape[1:])
        # Rows that lie side by side in the file are read at once.
        starts = np.flatnonzero(np.diff(offsets.ravel(), prepend=offsets.ravel()[:1]) != math.prod(self.shape[1:]))
        with self._turn:
            for start, stop in pairwise([*starts.tolist(), len(rows)]):
                self._file.seek(offsets.flat[start])
                if self._file.readinto(rows[start:stop].data) != rows[start:stop].nbytes:
                    raise InputError(f"{self._path} was cut short while in use. Run the command again to rebuild it.")
        return rows.reshape(*offsets.shape, *self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


Rows = np.ndarray | DiskArray


def cached_rows(
    name: str,
    row_shape: tuple[int, ...],
    keys: Keys,
    make: Callable[[Int[np.ndarray, " missing"]], Iterable[bytes]],
    in_use: Keys,
) -> DiskArray:
    """The row for each key, from the store called `name`.

    Args:
        make: yields the rows that the store lacks, given their positions in `keys`.
        in_use: every key that is still of use. A store that holds mostly others starts afresh.
    """
    size = math.prod(row_shape)
    stem = cache_folder("images") / digest(ascii((name, row_shape)).encode()).hex()
    row_path, key_path = stem.with_suffix(".rows"), stem.with_suffix(".keys")
    try:
        stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # copies of images that may be private
        with FileLock(stem.with_suffix(".lock")):
            known = _recover(row_path, key_path, size, in_use)
            first = np.sort(np.unique(keys, return_index=True)[1])
            missing = first[~np.isin(keys[first], known)]
            if len(missing) * size > shutil.disk_usage(stem.parent).free:
                raise OSError(errno.ENOSPC, f"it needs {len(missing) * size / 1e9:.1f} GB, which is more than is free")
            if len(missing):
                _append(row_path, key_path, keys[missing], make(missing))
            known = np.concatenate([known, keys[missing]])
            order = known.argsort()
            return DiskArray(row_path, order[np.searchsorted(known[order], keys)], row_shape)
    except OSError as error:
        raise InputError(
            f"Cannot write the image cache in {stem.parent}: {error.strerror}. Set JAXVISION_CACHE to another folder."
        ) from error


def _recover(row_path: Path, key_path: Path, size: int, in_use: Keys) -> Keys:
    """The keys whose rows are whole, once whatever an interruption left has been cut off."""
    row_path.touch()
    key_path.touch()
    known = np.fromfile(key_path, "<u8", min(key_path.stat().st_size // 8, row_path.stat().st_size // size))
    if np.isin(known, in_use).sum() < len(known) / 2:
        known = known[:0]
        row_path.unlink()  # whoever has it open keeps the old file
        row_path.touch()
    os.truncate(key_path, known.nbytes)
    os.truncate(row_path, len(known) * size)
    return known


def _append(row_path: Path, key_path: Path, keys: Keys, rows: Iterable[bytes]) -> None:
    with row_path.open("ab") as row_file, key_path.open("ab") as key_file, ThreadPoolExecutor(1) as background:

        def commit(count: int) -> None:
            row_file.flush()
            os.fsync(row_file.fileno())
            key_file.write(keys[(key_file.tell() - start) // 8 : count].tobytes())
            key_file.flush()

        start, written, reported = key_file.tell(), 0, time.monotonic()
        committing = background.submit(commit, 0)  # so that decoding never waits for the disk
        try:
            for row in rows:
                row_file.write(row)
                written += 1
                if written % _COMMIT_ROWS == 0 and committing.done():
                    committing.result()
                    committing = background.submit(commit, written)
                if time.monotonic() > reported + _REPORT_SECONDS:
                    reported = time.monotonic()
                    log.info("Read %s of %s images", f"{written:,}", f"{len(keys):,}")
        finally:
            committing.result()
            commit(written)
