"""One walk over a data set's folder, from which every layout answers."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from jaxvision.data.decode import SUFFIXES, entries
from jaxvision.errors import InputError
from jaxvision.files import is_run_folder

MAX_FILES = 20_000_000
TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".jsonl", ".json", ".parquet")
ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")
# Not read, but they may hold labels or a split, and so cannot be passed over unseen.
OTHER_DATA = (".xls", ".ods", ".mat", ".npy", ".npz", ".pkl", ".h5", ".arrow", ".7z", ".rar", ".csv.gz")
_OF_A_RUN = re.compile(r"checkpoints|(train|config|result)\.json|metrics\.jsonl|membership\.npy")
_OUR_PLOTS = re.compile(r"(curves|samples|confusion|predictions|.*-explained)\.png")


@dataclass
class Tree:
    """Paths have forward slashes, and come in sorted order. What jaxvision itself wrote is not among them."""

    root: str
    images: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # tables, archives and other data
    children: dict[str, list[str]] = field(default_factory=dict)  # of every folder
    spans: dict[str, slice] = field(default_factory=dict)  # the part of `images` under each folder
    closed: list[str] = field(default_factory=list)  # folders that may not be listed

    def count(self, folder: str) -> int:
        return self.spans[folder].stop - self.spans[folder].start

    def filled(self, folder: str) -> list[str]:
        """The subfolders that hold images, at any depth."""
        return [child for child in self.children[folder] if self.count(child)]

    def short(self, path: str) -> str:
        """For a message."""
        return path.removeprefix(f"{self.root}/")


def walk(root: Path) -> Tree:
    """Links are followed, but not in a circle."""
    tree = Tree(root.as_posix())

    def visit(folder: str, above: tuple[str, ...]) -> None:
        start, tree.children[folder] = len(tree.images), []
        inside = entries(folder)
        if any(entry.name == "train.json" for entry in inside) and is_run_folder(Path(folder)):
            inside = [entry for entry in inside if not _OF_A_RUN.fullmatch(entry.name)]
        for entry in inside:
            path, name = f"{folder}/{entry.name}", entry.name.lower()
            if entry.is_dir():
                real = os.path.realpath(path) if entry.is_symlink() else f"{above[-1]}/{entry.name}"
                if not os.access(path, os.R_OK | os.X_OK):
                    tree.closed.append(path)
                elif real not in above:
                    tree.children[folder].append(path)
                    visit(path, (*above, real))
            elif name.endswith(SUFFIXES):
                if not (name.endswith(".png") and _OUR_PLOTS.fullmatch(name) and _is_a_plot(path)):
                    tree.images.append(path)
            elif name.endswith(TABLES + ARCHIVES + OTHER_DATA) and not name.startswith("~$") and entry.is_file():
                tree.files.append(path)
        tree.spans[folder] = slice(start, len(tree.images))
        if len(tree.images) + len(tree.spans) > MAX_FILES:
            raise InputError(f"{root} holds over {MAX_FILES:,} images and folders. Name a folder inside it.")

    visit(tree.root, (os.path.realpath(root),))
    return tree


def _is_a_plot(path: str) -> bool:
    with Path(path).open("rb") as file:
        return b"Software\0Matplotlib" in file.read(200)
