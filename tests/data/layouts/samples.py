"""Small data sets on disk, and what `open_dataset` makes of them."""

import io
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from jaxvision.data.sources import open_dataset


def picture(seed):
    """A PNG file's bytes, which depend on the text `seed` alone."""
    pixels = np.random.default_rng(zlib.crc32(str(seed).encode())).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(root, files):
    """`files` maps each path to text, to bytes, or to None for an image of its own."""
    for name, content in files.items():
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(name) if content is None else content.encode() if type(content) is str else content)
    return root


def images(*names):
    return dict.fromkeys(names)


def table(header, rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [header.split(",")] * bool(header) + list(rows))


def read(source, **options):
    """Each example as (the file's content, its label, its split), sorted."""
    data = open_dataset(source, val_fraction=0, **options)
    return sorted(
        (Path(name).read_bytes(), data.class_names[label], split)
        for split, part in data.splits.items()
        for name, label in zip(part.names, part.labels, strict=True)
    )


def expected(examples):
    """The same for (path, label, split) triples."""
    return sorted((picture(path), str(label), split) for path, label, split in examples)
