"""TFDS builders for MNIST, Fashion-MNIST, CIFAR-10 and STL-10 that need no TensorFlow.

The stock ones read files, encode arrays and write TFRecords with it. These yield PIL images to ArrayRecord files, under
the stock builders' keys, so that the order of examples, and hence a slice of a split, is the same.
"""

import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import tensorflow_datasets as tfds
from PIL import Image

from jaxvision.data import binary

_FASHION = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
_SHAPES_AND_CLASSES = {
    "mnist": ((28, 28, 1), tuple("0123456789")),
    "fashion_mnist": ((28, 28, 1), _FASHION),
    "cifar10": ((32, 32, 3), binary.CIFAR10_CLASSES),
    "stl10": ((96, 96, 3), binary.STL10_CLASSES),
}


def create_builder(dataset: str, downloads: Sequence[tuple[str, int, str]], data_dir: str) -> Any:
    """The builder that fetches `downloads`, each an address, a size and a SHA-256."""
    shape, classes = _SHAPES_AND_CLASSES[dataset]

    class Official(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        name = dataset
        VERSION = tfds.core.Version("1.0.0")
        url_infos = {  # noqa: RUF012
            url: tfds.download.checksums.UrlInfo(tfds.core.utils.Size(size), sha256, PurePosixPath(url).name)
            for url, size, sha256 in downloads
        }

        def _info(self) -> Any:
            features = {"image": tfds.features.Image(shape=shape), "label": tfds.features.ClassLabel(names=classes)}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
            )

        def _split_generators(self, manager: Any) -> dict[str, Iterator]:
            files = manager.download({info.filename: url for url, info in self.url_infos.items()})
            with tempfile.TemporaryDirectory(dir=data_dir, prefix=".partial-") as scratch:
                for name, path in files.items():
                    _unpack(name, Path(path), Path(scratch))
                splits = binary.read_folder(Path(scratch))
            return {split: self._generate_examples(*examples) for split, examples in splits.items()}

        def _generate_examples(self, images: Any, labels: Any) -> Iterator[tuple[int, dict[str, Any]]]:
            for key, (image, label) in enumerate(zip(images, labels, strict=True)):
                yield key, {"image": Image.fromarray(image.squeeze()), "label": int(label)}

    return Official(data_dir=data_dir, file_format="array_record")


def _unpack(name: str, download: Path, folder: Path) -> None:
    """Lays the files out flat, without STL-10's 2.8 GB of unlabelled images."""
    if not name.endswith(".tar.gz"):
        shutil.copyfile(download, folder / name)
        return
    with tarfile.open(download, "r|gz") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if member.isfile() and name.endswith(".bin") and not name.startswith("unlabeled"):
                with (folder / name).open("wb") as file:
                    shutil.copyfileobj(archive.extractfile(member), file)  # type: ignore[arg-type]
