"""Notes each example's label and where its image's bytes lie in a prepared data set's files."""

import hashlib
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from jaxvision.errors import InputError
from jaxvision.files import atomic

_ENTRY = np.dtype([(name, "<i8") for name in ("shard", "record", "start", "length", "label")] + [("digest", "<u8")])
_THEIR_SPLITS = {"train": ("train",), "val": ("validation", "val", "valid", "dev"), "test": ("test",)}


def write_index(builder: Any, slices: dict[str, str], path: Path) -> dict[str, Any]:
    """Writes one `_ENTRY` for each example, and returns the names of the files and classes and the splits' sizes."""
    info = builder.info
    image, label = _feature(info, tfds.features.Image), _feature(info, tfds.features.ClassLabel)
    kind = info.file_format.value if info.file_format else "tfrecord"
    if kind not in ("tfrecord", "array_record"):
        raise InputError(f"{builder.data_dir} is in {kind} format. Prepare it as array_record or tfrecord.")
    read = _array_records if kind == "array_record" else _tf_records
    shards: dict[str, int] = {}

    def entries(wanted: str) -> Iterator[tuple[int, ...]]:
        for part in _instructions(info, wanted):
            shard = shards.setdefault(part.filename, len(shards))
            for number, offset, record in read(part.filename, part.skip, part.skip + part.take):
                features = tf_example_pb2.Example.FromString(record).features.feature
                data = features[image].bytes_list.value[0]
                key = int.from_bytes(hashlib.sha256(data).digest()[:8], "little")
                yield shard, number, offset + record.index(data), len(data), features[label].int64_list.value[0], key

    splits = {}
    for split, names in _THEIR_SPLITS.items():
        wanted = slices.get(split) or next((name for name in names if name in info.splits), None)
        found = np.fromiter(entries(wanted) if wanted else (), _ENTRY)
        if len(found) and split not in slices and (found["label"] < 0).all():
            print(f"Leaving out the split {wanted!r} of {info.name}, which has no labels.", file=sys.stderr)
        elif len(found):
            splits[split] = found
    if not splits:
        raise InputError(
            f"{info.name} has the splits {', '.join(info.splits)}. Choose, as in '{info.name},train=SPLIT'."
        )
    index = np.concatenate(list(splits.values()))
    if len(np.unique(index[["shard", "record", "start"]])) < len(index):
        raise InputError(
            f"The splits chosen from {info.name} overlap. Keep them apart, as in "
            f"'{info.name},train=train[:90%],val=train[90%:]'."
        )
    with atomic(path) as draft:
        np.save(draft, index)
    sizes = {split: len(found) for split, found in splits.items()}
    return {"shards": list(shards), "sizes": sizes, "class_names": info.features[label].names}


def _feature(info: Any, kind: type) -> str:
    features = info.features.items() if isinstance(info.features, tfds.features.FeaturesDict) else ()
    found = [name for name, feature in features if isinstance(feature, kind)]
    found = [name for name in found if name in (info.supervised_keys or ())] or found
    found = [name for name in found if name in ("image", "label")] or found
    if len(found) != 1:
        raise InputError(f"{info.name} is not for image classification: it has {len(found)} {kind.__name__} features.")
    return found[0]


def _instructions(info: Any, wanted: str) -> list[Any]:
    try:
        return info.splits[wanted].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        raise InputError(
            f"{wanted!r} selects nothing from {info.name}, whose splits are {', '.join(info.splits)}. "
            "A slice looks like train[:10%] or train[500:]."
        ) from error


def _array_records(path: str, start: int, stop: int) -> Iterator[tuple[int, int, bytes]]:
    from array_record.python.array_record_module import ArrayRecordReader  # it has no build for Windows

    reader = ArrayRecordReader(path)
    for first in range(start, stop, 256):
        for number, record in enumerate(reader.read(first, min(first + 256, stop)), first):
            yield number, 0, record


def _tf_records(path: str, start: int, stop: int) -> Iterator[tuple[int, int, bytes]]:
    """TFDS reads these only with TensorFlow. Each is 8 bytes of length, 4 of checksum, the data and 4 of checksum."""
    size = Path(path).stat().st_size
    with Path(path).open("rb") as file:

        def places() -> Iterator[tuple[int, int]]:
            offset = 0
            while True:
                file.seek(offset)
                length = int.from_bytes(file.read(12)[:8], "little")
                if offset + length + 16 > size:
                    raise InputError(f"{path} is truncated. Delete its folder and prepare the data set again.")
                yield offset + 12, length
                offset += length + 16

        for offset, length in islice(places(), start, stop):
            yield -1, offset, file.read(length)
