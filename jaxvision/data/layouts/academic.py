"""Well-known data sets that spread their labels over files of their own design. Each becomes ordinary tables."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxvision.data.layouts.folders import Sorting
from jaxvision.data.layouts.names import label_in_name
from jaxvision.data.layouts.reading import Options, Reading
from jaxvision.data.layouts.rows import read_sheets
from jaxvision.data.layouts.tables import join
from jaxvision.data.layouts.words import folder_of, name_of
from jaxvision.errors import InputError

Triples = Iterable[tuple[str, str, str]]  # an image's path from the folder of the files, its label and its split


def _lines(path: Path) -> list[list[str]]:
    return [" ".join(row).split() for row in read_sheets(path, None)[""].values()]


def _matlab(path: Path) -> Any:
    from scipy.io import loadmat

    return loadmat(path, squeeze_me=True)


def _birds(home: Path) -> Triples:
    """Caltech-UCSD Birds and NABirds."""
    trained = {number: flag == "1" for number, flag in _lines(home / "train_test_split.txt")}
    for number, path in _lines(home / "images.txt"):
        yield f"images/{path}", folder_of(path), "train" if trained[number] else "test"


def _pets(home: Path) -> Triples:
    """Oxford-IIIT Pet."""
    for file, split in ("trainval.txt", "train"), ("test.txt", "test"):
        for name, *_ in _lines(home / file):
            yield f"images/{name}.jpg", label_in_name(f"{name}.jpg"), split


def _flowers(home: Path) -> Triples:
    """Oxford Flowers 102, whose classes count from 1."""
    labels, sets = _matlab(home / "imagelabels.mat")["labels"], _matlab(home / "setid.mat")
    for key, split in ("trnid", "train"), ("valid", "val"), ("tstid", "test"):
        for number in sets[key].tolist():
            yield f"image_{number:05}.jpg", str(labels[number - 1] - 1), split


def _dogs(home: Path) -> Triples:
    """Stanford Dogs."""
    for split in ("train", "test"):
        for path in _matlab(home / f"{split}_list.mat")["file_list"].tolist():
            yield path, folder_of(path), split


def _textures(home: Path) -> Triples:
    """Describable Textures, in the first of its ten divisions."""
    for split in ("train", "val", "test"):
        for (path,) in _lines(home / f"{split}1.txt"):
            yield path, folder_of(path), split


def _aircraft(home: Path) -> Triples:
    """FGVC-Aircraft, by variant."""
    for split in ("train", "val", "test"):
        for name, *variant in _lines(home / f"images_variant_{split}.txt"):
            yield f"{name}.jpg", "_".join(variant), split


# Each is known by these files in one folder.
KNOWN: dict[tuple[str, ...], Callable[[Path], Triples]] = {
    ("images.txt", "image_class_labels.txt", "train_test_split.txt"): _birds,
    ("trainval.txt", "test.txt", "list.txt"): _pets,
    ("imagelabels.mat", "setid.mat"): _flowers,
    ("train_list.mat", "test_list.mat"): _dogs,
    ("train1.txt", "val1.txt", "test1.txt", "labels_joint_anno.txt"): _textures,
    ("images_variant_train.txt", "images_variant_val.txt", "images_variant_test.txt"): _aircraft,
}


def read_academic(sorting: Sorting, options: Options) -> Reading | None:
    files = set(sorting.tree.files)
    for names, read in KNOWN.items():
        for home in (folder_of(path) for path in sorting.tree.files if name_of(path) == names[0]):
            if all(f"{home}/{name}" in files for name in names):
                try:
                    rows = [["image", "label", "split"], *map(list, read(Path(home)))]
                except Exception as error:  # SciPy raises anything for a damaged file
                    raise InputError(
                        f"{home} looks like {read.__doc__} But its files cannot be read so ({error!r:.200}). "
                        "Download them again, or pass layout=table or layout=folders."
                    ) from error
                reading = join([(f"{home}/{names[0]}", dict(enumerate(rows)))], sorting, Options(layout="table"))
                return reading and Reading(reading.examples, [f"{read.__doc__} From {', '.join(names)}"])
    return None
