"""A folder of the user's own images: labelled by CSV files, or sorted into a folder for each class."""

import logging
from collections.abc import Mapping
from pathlib import Path

from jaxvision.data.dataset import SPLITS
from jaxvision.data.decode import entries, walk_images
from jaxvision.data.locate import is_image_name, split_named
from jaxvision.data.pools import FilePool, Listing
from jaxvision.data.tables import Example, NoLabels, read_table
from jaxvision.errors import InputError

log = logging.getLogger(__name__)
Examples = dict[str, list[Example]]
_LAYOUTS = "Expected are a folder for each class, or a CSV file of file names and labels, or MNIST's IDX files."


def list_files(path: Path, encoding: str | None = None) -> Listing:
    """The examples in a folder, or in one CSV file."""
    found = _from_folder(path, encoding) if path.is_dir() else read_table(path, split_named(path.stem), encoding)
    splits = {split: found[split] for split in SPLITS if split in found}
    paths, _, origins = zip(*(example for examples in splits.values() for example in examples), strict=True)
    labels = {split: [example.label for example in examples] for split, examples in splits.items()}
    return Listing(FilePool(path, paths, origins if any(origins) else ()), labels)


def _from_folder(folder: Path, encoding: str | None) -> Examples:
    inside = entries(folder)
    subfolders = [Path(entry.path) for entry in inside if entry.is_dir()]
    tables = [Path(e.path) for e in inside if e.name.lower().endswith((".csv", ".tsv")) and e.is_file()]
    listed, passed_over = _from_tables([table for table in tables if "submission" not in table.name.lower()], encoding)
    by_split = {sub: split for sub in subfolders if (split := split_named(sub.name)) and _has_subfolders(sub)}
    if len(by_split) == 1 and len(subfolders) > 2 and not split_named(min(by_split).name, exactly=True):
        by_split = {}  # a class, such as "bullet train"
    if passed_over and not listed and not by_split and sum(not split_named(sub.name) for sub in subfolders) < 2:
        raise passed_over[0]  # the folders are hardly classes, so the labels were meant to be in this file
    for reason in passed_over:
        log.warning("Not used: %s", reason)
    if listed:
        return listed

    if by_split:
        _ignored(
            [sub for sub in subfolders if sub not in by_split], "that are not a split with a folder for each class"
        )
        return _merge({sub: {split: _from_classes(sub)} for sub, split in by_split.items()})
    if subfolders and all(split_named(sub.name, exactly=True) for sub in subfolders):
        raise InputError(f"The images in {subfolders[0]} have no labels. {_LAYOUTS}")
    if len(subfolders) == 1 and not subfolders[0].is_symlink() and not _has_images(subfolders[0]):
        return _from_folder(subfolders[0], encoding)  # as an archive unpacks
    return {"train": _from_classes(folder)}


def _from_tables(tables: list[Path], encoding: str | None) -> tuple[Examples, list[NoLabels]]:
    """Files named after splits come first: beside them, a file of all labels would list every image twice."""
    found, passed_over = {}, []
    named = [table for table in tables if split_named(table.stem)]
    for table in named if any(split_named(table.stem) == "train" for table in named) else tables:
        try:
            found[table] = read_table(table, split_named(table.stem), encoding)
        except NoLabels as reason:
            if split_named(table.stem) in ("train", "val"):
                raise
            passed_over.append(reason)
    return _merge(found), passed_over


def _merge(parts: Mapping[Path, Examples]) -> Examples:
    sources: dict[str, Path] = {}
    for source, examples in parts.items():
        for split in examples:
            if sources.setdefault(split, source) != source:
                raise InputError(f"Both {sources[split]} and {source} could be the {split} split. Name or keep one.")
    return {split: parts[source][split] for split, source in sources.items()}


def _from_classes(folder: Path) -> list[Example]:
    inside = entries(folder)
    if [entry.name for entry in inside] == [folder.name] and not _has_images(folder / folder.name):
        folder, inside = folder / folder.name, entries(folder / folder.name)  # as an archive unpacks
    classes = {Path(entry.path): list(walk_images(entry.path)) for entry in inside if entry.is_dir()}
    if not any(classes.values()):
        raise InputError(f"{folder} holds no labelled images. {_LAYOUTS}")
    _ignored([sub for sub, paths in classes.items() if not paths], "that hold no images")
    _ignored([Path(e.path) for e in inside if is_image_name(e.name) and not e.is_dir()], "that are in no class folder")
    return [Example(path, sub.name) for sub, paths in classes.items() for path in paths]


def _has_subfolders(folder: Path) -> bool:
    return any(entry.is_dir() for entry in entries(folder))


def _has_images(folder: Path) -> bool:
    """Whether images lie directly in `folder`, with no CSV file to label them."""
    names = [entry.name.lower() for entry in entries(folder)]
    return any(map(is_image_name, names)) and not any(name.endswith((".csv", ".tsv")) for name in names)


def _ignored(paths: list[Path], why: str) -> None:
    if paths:
        log.warning("Leaving out entries %s: %s%s", why, paths[0], f" and {len(paths) - 1} more" * (len(paths) > 1))
