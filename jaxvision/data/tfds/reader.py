"""Opens a TFDS data set through an index of where each image's bytes lie.

A child process downloads, prepares and indexes it, once. So this process imports neither TFDS nor TensorFlow, which
would claim the GPU, and a data set that was used before opens at once.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from jaxvision.data.cache import Keys, digest
from jaxvision.data.decode import BadImage
from jaxvision.data.listing import Listing, Pool, stamp
from jaxvision.data.tfds.downloads import DOWNLOADS
from jaxvision.errors import InputError
from jaxvision.files import atomic, cache_folder


def list_tfds(name: str, slices: Mapping[str, str]) -> Listing:
    """The data set with this TFDS name, or in this prepared folder. `slices` says what each of our splits holds."""
    home = cache_folder("tfds").absolute()
    theirs = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser().absolute()
    request = {"name": name, "slices": dict(slices), "folders": [str(theirs), str(home)]}
    stem = home / "indexes" / digest(json.dumps(request, sort_keys=True).encode()).hex()
    about_path, index_path = stem.with_suffix(".json"), stem.with_suffix(".npy")
    stem.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(stem.with_suffix(".lock")):
        about = json.loads(about_path.read_text()) if about_path.exists() and index_path.exists() else None
        if about is None or about["stamps"] != _stamps(about):
            about = _run_child(request | {"downloads": DOWNLOADS.get(name), "index": str(index_path)}, stem)
            with atomic(about_path) as draft:
                draft.write_text(json.dumps(about | {"stamps": _stamps(about)}))
        index = np.load(index_path)
    parts = np.split(index["label"], np.cumsum(list(about["sizes"].values()))[:-1])
    pool = RecordPool(str(stem), about["shards"], index)
    read_as = ["layout TensorFlow Datasets", *(f"{split} is {part}" for split, part in slices.items())]
    return Listing(pool, dict(zip(about["sizes"], parts, strict=True)), about["class_names"], read_as)


def _stamps(about: dict[str, Any]) -> list[str]:
    return [stamp(shard).hex() for shard in about["shards"]]


def _run_child(request: dict[str, Any], stem: Path) -> dict[str, Any]:
    answer = stem.with_suffix(".answer")
    answer.unlink(missing_ok=True)
    # -P keeps a file in the working folder from standing in for a library. Progress belongs on standard error.
    command = [sys.executable, "-P", "-m", "jaxvision.data.tfds.child", json.dumps(request), str(answer)]
    quiet = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "3"}
    status = subprocess.run(command, env=os.environ | quiet, stdin=subprocess.DEVNULL, stdout=2, check=False).returncode
    if not answer.exists():
        raise InputError(f"Preparing {request['name']} ended with status {status}. Check the free memory and disk.")
    about = json.loads(answer.read_text())
    answer.unlink()
    if "error" in about:
        raise InputError(about["error"])
    return about


class RecordPool(Pool):
    """Encoded images inside ArrayRecord or TFRecord files."""

    def __init__(self, home: str, shards: list[str], index: np.ndarray) -> None:
        self.home, self._shards, self._index = home, shards, index
        self._turn = threading.Lock()
        self._reader = lru_cache(64)(_array_record_reader)

    @property
    def digests(self) -> Keys:
        return np.ascontiguousarray(self._index["digest"])

    def picture(self, row: int) -> bytes:
        shard, record, start, length = self._index[row].item()[:4]
        if record < 0:  # in a TFRecord file, `start` counts from the beginning
            return np.fromfile(self._shards[shard], np.uint8, length, offset=start).tobytes()
        try:
            with self._turn:
                return self._reader(self._shards[shard]).read([record])[0][start : start + length]
        except RuntimeError as error:
            raise BadImage(f"{self._shards[shard]} is damaged ({error})") from error


def _array_record_reader(path: str) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    return ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")  # its settings for random access
