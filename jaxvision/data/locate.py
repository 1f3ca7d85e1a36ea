"""Finds the image files that a CSV file's cells name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxvision.data.decode import SUFFIXES, entries
from jaxvision.errors import InputError

_SPLIT_WORDS = {"train": "train|training|trn", "val": "val|valid|validation|dev", "test": "test|testing"}
_SUBFOLDERS = 40  # how many, beyond those named after a split, are tried as the home of the images


def split_named(name: str, *, exactly: bool = False) -> str | None:
    """The split that a name such as `Training`, `val_images` or `labels-test` stands for."""
    words = [name.lower()] if exactly else re.split("[-_. ]", name.lower())
    found = [split for split, known in _SPLIT_WORDS.items() if set(words) & set(known.split("|"))]
    return found[0] if len(found) == 1 else None


def is_image_name(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


@dataclass(frozen=True)
class Place:
    """Where a column's paths start, and how many of their leading folders belong to another machine or are doubled.

    One place serves a whole split. Searching for each file by itself could take `val/1.jpg` for a lost `train/1.jpg`.
    """

    root: str
    drop: int = 0

    def path(self, cell: str) -> str:
        parts = cell.replace("\\", "/").split("/")
        if self.drop == 0 and parts[0] == "":
            return "/".join(parts)
        return "/".join([self.root, *(part for part in parts[min(self.drop, len(parts) - 1) :] if part != ".")])


class Locator:
    """Looks files up in the folder of a CSV file, listing each subfolder once."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._listings: dict[str, dict[str, list[str]]] = {}
        children = [entry.path for entry in entries(folder) if entry.is_dir()]
        below = [f"{child}/{name}" for child in children[:_SUBFOLDERS] for name in ("train", "val", "valid", "test")]
        named = [child for child in children if split_named(Path(child).name)]
        below += [f"{child}/{name}" for child in named for name in ("images", Path(child).name)]
        self._roots = list(
            dict.fromkeys([self._folder, *named, *children[:_SUBFOLDERS], *filter(os.path.isdir, below)])
        )

    def find(self, place: Place, cell: str, label: str = "") -> list[str]:
        """The files that `cell` may mean: as written, with an ending added, in other case, or in its label's folder."""
        for prefix in ("", f"/{label}") if label else ("",):
            folder, _, name = Place(place.root + prefix, place.drop).path(cell).rpartition("/")
            if names := self._listing(folder).get(_plain(name)):
                exact = [n for n in names if n == name] or [n for n in names if n.rpartition(".")[0] == name]
                return [f"{folder}/{found}" for found in exact or names]
        return []

    def places(self, sample: Sequence[tuple[str, str]], split: str | None) -> list[Place]:
        """The places that fit some (cell, label) pairs best: one, unless they are found nowhere or are ambiguous."""
        depth = min(16, max(len(re.findall(r"[/\\]", cell)) for cell, _ in sample))
        scores: dict[tuple, tuple[tuple, Place]] = {}  # places that lead to the same files count once
        for place in (Place(root, drop) for drop in range(depth + 1) for root in self._roots):
            files = tuple(tuple(self.find(place, *pair)) for pair in sample)
            if hits := sum(map(bool, files)):
                owners = set(map(split_named, place.root[len(self._folder) :].split("/"))) - {None}
                # The fullest match of the path wins, and then a split's own folder, even if it has lost files.
                rank = (-place.drop, split in owners, hits, place.root == self._folder)
                scores.setdefault(files, (rank, place))
        best = max((rank for rank, _ in scores.values()), default=None)
        return [place for rank, place in scores.values() if rank == best]

    def place(self, source: Path, sample: Sequence[tuple[str, str]], split: str | None) -> Place:
        """The one place for these cells of the file `source`."""
        found = self.places(sample, split)
        if len(found) != 1:
            where = " and in ".join(place.root for place in found[:2]) or f"nowhere in or just below {self._folder}"
            raise InputError(
                f"{source} names images, such as {sample[0][0]!r:.100}, that are {'in ' if found else ''}{where}. "
                "Give each image's path from the CSV file's folder."
            )
        return found[0]

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict(list)
            try:
                names = [entry.name for entry in entries(folder or "/") if not entry.is_dir()]
            except (OSError, ValueError):  # most folders that are tried do not exist
                names = []
            for name in names:
                if is_image_name(name):
                    listing[_plain(name.rpartition(".")[0])].append(name)
                if is_image_name(name) or "." not in name:
                    listing[_plain(name)].append(name)
        return self._listings[folder]


def _plain(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()
