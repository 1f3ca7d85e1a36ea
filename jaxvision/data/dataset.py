"""A data set as training and evaluation see it, whatever it was read from."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxvision.data.cache import Keys, Rows, digest
from jaxvision.data.decode import BadImage, Form, in_threads, with_image
from jaxvision.data.listing import Listing, Pool, RowNumbers
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError, some
from jaxvision.files import PathLike, atomic
from jaxvision.reports.notebook import html_table

log = logging.getLogger(__name__)
SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a pool of images, and their class numbers."""

    pool: Pool = field(repr=False)
    rows: RowNumbers = field(repr=False)
    labels: Int[np.ndarray, " n"]

    def __len__(self) -> int:
        return len(self.rows)

    def images(self, preprocess: Preprocess) -> Rows:
        """uint8 `[n, side, side, channels]`, ready for `preprocess`; grey arrays keep their one channel.

        Files are decoded once, into the cache, and come as a `DiskArray`, which `np.asarray` brings into memory.
        If an image is missing or broken, one `InputError` lists every such image of the data set.
        """
        return self.pool.load(self.rows, preprocess)

    @property
    def names(self) -> list[str]:
        """Each image's path or, if it is not a file, its number."""
        return [self.pool.name(row) for row in self.rows.tolist()]

    @property
    def digests(self) -> Keys:
        """A hash of each image's content."""
        return self.pool.digests[self.rows]

    def select(self, which: np.ndarray | slice) -> "Split":
        """The examples that a mask, a slice or an array of indices picks."""
        return replace(self, rows=self.rows[which], labels=self.labels[which])

    def by_turns(self, count: int) -> "Split":
        """`count` examples in their own order: the first of each class, then the second of each, and so on."""
        return self.select(np.sort(_ranks(self.labels).argsort(kind="stable")[:count]))

    def peek[Result](self, count: int, use: Callable[[Any], Result], form: Form = "shown") -> list[Result]:
        """`use` of each sound image among `count`, which depend on the images' content alone."""
        rows = self.rows[self.digests.argsort()[:count]].tolist()
        results = in_threads(lambda row: with_image(self.pool.picture(row), use, form), rows)
        return [result for result in results if not isinstance(result, BadImage)]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled images in splits. `open_dataset` makes one."""

    name: str
    class_names: tuple[str, ...]
    splits: Mapping[str, Split]  # those of "train", "val" and "test" that have images
    held_out: bool  # whether "val" was taken out of the training images
    skipped: tuple[str, ...]  # a line for each unusable image that was left out
    listing: Listing = field(repr=False)
    matched_to: Sequence[str] | int | None = field(repr=False)  # the `class_names` that it was opened with

    def split(self, name: str) -> Split:
        """A split by name. "all" joins them."""
        if name == "all" and self.splits:
            parts = self.splits.values()
            rows, labels = np.concatenate([p.rows for p in parts]), np.concatenate([p.labels for p in parts])
            return Split(self.listing.pool, rows, labels).select(rows.argsort())
        if name not in self.splits:
            raise InputError(f"{self.name} has no {name!r} images. Its splits are: {', '.join(self.splits)}.")
        return self.splits[name]

    @property
    def reading(self) -> list[str]:
        """How the data was read, in a few lines."""
        listing, counts = self.listing, [f"{len(split):,} {name}" for name, split in self.splits.items()]
        held = "; val is held out of the training images" * (self.held_out and "val" in self.splits)
        return [
            f"{self.name}: {'; '.join(listing.read_as)}",
            f"splits: {', '.join(counts)}{held}",
            f"{len(self.class_names):,} classes: {some(self.class_names)}",
            *(f"left out, {line}" for line in listing.left_out),
        ]

    def _repr_html_(self) -> str:
        counts = [np.bincount(split.labels, minlength=len(self.class_names)) for split in self.splits.values()]
        rows = [[name, *(f"{n:,}" for n in row)] for name, *row in zip(self.class_names, *counts, strict=True)]
        return html_table([["class", *self.splits], *rows], notes=self.reading)

    def without(self, trained: Keys) -> "Dataset":
        """Drops from the validation and test splits every image with one of these digests."""
        splits = dict(self.splits)
        for name in (name for name in ("val", "test") if name in splits):
            seen = np.isin(splits[name].digests, trained)
            if seen.any():
                share = f"{seen.sum():,} of the {len(seen):,} {name} images"
                log.warning("Not scoring %s: they are copies of images that the model trains on.", share)
                splits[name] = splits[name].select(~seen)
        return replace(self, splits={name: split for name, split in splits.items() if len(split)})

    @cached_property
    def fingerprint(self) -> str:
        """Changes if an image, a label, a class name or the order does, but not if the data set is moved."""
        parts = [(name, digest(split.digests), digest(split.labels)) for name, split in self.splits.items()]
        return digest(ascii((self.class_names, parts)).encode()).hex()

    def save_membership(self, path: PathLike) -> None:
        """Records which images are for training, by content, for `open_dataset(..., membership=path)`."""
        write_membership(path, self.split("train").digests)


def write_membership(path: PathLike, digests: Keys) -> None:
    with atomic(Path(path)) as draft, draft.open("wb") as file:
        np.save(file, np.unique(digests))


def read_membership(path: PathLike) -> Keys:
    """The digests that `Dataset.save_membership` wrote."""
    try:
        saved = np.lib.format.open_memmap(path, mode="r")  # checks the header against the size of the file
        if saved.dtype != np.uint64 or saved.ndim != 1:
            raise ValueError("it holds another kind of array")
    except ValueError as error:
        raise InputError(f"{path} is not a record of training images: {error}. Restore it from a copy.") from error
    return np.array(saved)


def hold_out(digests: Keys, labels: np.ndarray, fraction: float) -> Bool[np.ndarray, " n"]:
    """Marks `fraction` of each class: at least one image, but never the last.

    The images with the lowest digests are taken. So the choice depends on no seed, file name or order, copies of an
    image land on the same side, and adding images moves few others.
    """
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    _, classes, counts = np.unique(labels[first], return_inverse=True, return_counts=True)
    quota = np.minimum(np.maximum(np.round(counts * fraction), fraction > 0), counts - 1)
    return (_ranks(classes) < quota[classes])[inverse]


def _ranks(labels: np.ndarray) -> Int[np.ndarray, " n"]:
    """How many earlier examples have the same label."""
    order = labels.argsort(kind="stable")
    return (np.arange(len(labels)) - np.searchsorted(labels[order], labels[order]))[order.argsort()]
