"""`open_dataset`: one way in for every kind of data."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from jaxvision.data import binary
from jaxvision.data.classes import number_classes
from jaxvision.data.dataset import SPLITS, Dataset, Split, hold_out, read_membership
from jaxvision.data.decode import unusable
from jaxvision.data.layouts import list_files
from jaxvision.data.layouts.reading import Options
from jaxvision.data.listing import Listing, list_arrays
from jaxvision.data.tfds.reader import list_tfds
from jaxvision.errors import InputError, unknown
from jaxvision.files import PathLike, expanded

log = logging.getLogger(__name__)
Arrays = tuple[Any, Any]  # images and labels
Data = PathLike | Arrays | Mapping[str, Arrays] | Dataset
_TFDS_NAME = r"[a-z][a-z0-9_]*(/[\w.-]+)?(:[\d.*]+)?"  # name/config:version


def open_dataset(
    data: Data,
    *,
    class_names: Sequence[str] | int | None = None,
    val_fraction: float | None = None,
    membership: PathLike | None = None,
    skip_broken: bool = False,
    **options: str | int | PathLike | None,
) -> Dataset:
    """Opens labelled images as splits. Nothing is decoded until `Split.images` asks for it.

    Args:
        data: "digits"; a folder, a table or an archive, as in "photos" or "photos,label=breed";
            a TensorFlow Datasets name, with slices if wanted, as in
            "cifar10,train=train[:10%],test=test"; uint8 images and their labels, as a pair or as
            `{"train": pair, "val": pair, "test": pair}`; or a `Dataset`, to which the other arguments are applied.
        class_names: a model's classes, to which labels are matched by name; or just their count, if they have no
            names, which only numbered labels can match. By default the training labels, sorted.
        val_fraction: the share of each class to hold out if there is no validation split. By default a tenth, up to
            about 5,000 images in all. No seed affects the choice.
        membership: a file from `Dataset.save_membership`. What is held out is then every image that it does not list.
        skip_broken: leave out missing and broken images, rather than refuse them.
        options: the same as may follow a path. `layout` is one of "folders", "table", "names" and "academic";
            `image`, `label` and `split` name a table's columns; `images` is the folder to look in; `encoding` is a
            table's; `train`, `val` and `test` say which values of the split column mean that split.

    Examples:
        >>> data = jv.open_dataset("digits")
        >>> {name: len(split) for name, split in data.splits.items()}
        {'train': 1295, 'val': 143, 'test': 359}
    """
    if val_fraction is not None and not 0 <= val_fraction < 1:
        raise InputError(f"The validation fraction must be at least 0 and below 1, not {val_fraction}.")
    if isinstance(data, Dataset) and class_names is None:
        class_names = data.matched_to
    name, listing = _read(data, {key: str(value) for key, value in options.items() if value is not None})
    names, labels = number_classes(name, listing, class_names)
    ends = np.cumsum([len(numbers) for numbers in labels.values()])
    splits = {
        split: Split(listing.pool, np.arange(end - len(numbers), end), numbers)
        for (split, numbers), end in zip(labels.items(), ends, strict=True)
    }
    held_out = "train" in splits and "val" not in splits
    if isinstance(data, Dataset) and val_fraction is None and membership is None:
        every, held_out = np.concatenate(list(labels.values())), data.held_out
        splits = {split: Split(listing.pool, part.rows, every[part.rows]) for split, part in data.splits.items()}
    elif held_out:
        train = splits["train"]
        if membership is not None:
            chosen = ~np.isin(train.digests, read_membership(membership))
        else:
            fraction = min(0.1, 5000 / len(train)) if val_fraction is None else val_fraction
            chosen = hold_out(train.digests, train.labels, fraction)
        splits |= {"train": train.select(~chosen), "val": train.select(chosen)}

    faults = listing.pool.faults() if skip_broken or (isinstance(data, Dataset) and data.skipped) else {}
    if faults:
        splits = {split: part.select(~np.isin(part.rows, list(faults))) for split, part in splits.items()}
        if not any(splits.values()):
            raise unusable(list(faults.values()), "No image is left. Check the paths.")
        log.warning("Skipping %d unusable of %d images. `jaxvision inspect` lists them.", len(faults), ends[-1])
    splits = {split: splits[split] for split in SPLITS if splits.get(split)}
    return Dataset(name, names, splits, held_out, tuple(faults.values()), listing, class_names)


def split_options(name: str) -> tuple[str, dict[str, str]]:
    """A data set's path or name, and the options after it. A whole that names a file has none."""
    first, *rest = [name] if os.path.exists(expanded(name)) else re.split(r"\s*,\s*(?=\w+\s*=)", name)  # noqa: PTH110
    return first, {key.strip(): value.strip() for key, _, value in (option.partition("=") for option in rest)}


def _read(data: Data, options: dict[str, str]) -> tuple[str, Listing]:
    is_named = isinstance(data, str | os.PathLike)
    name = (
        os.fspath(data) if isinstance(data, str | os.PathLike) else data.name if isinstance(data, Dataset) else "arrays"
    )
    first, written = split_options(name) if is_named else (name, {})
    options = written | options
    for option in options.keys() - vars(Options()).keys():
        raise unknown("data option", option, vars(Options()))
    if isinstance(data, str | os.PathLike):
        listing = _read_named(first, options, is_path=not isinstance(data, str))
    elif isinstance(data, Dataset):
        listing = data.listing
    else:
        pairs = data if isinstance(data, Mapping) else {"train": data}
        for split in pairs.keys() - set(SPLITS) or ([] if pairs else [""]):
            raise unknown("split", split, SPLITS)
        listing = list_arrays({split: _checked(split, pairs[split]) for split in SPLITS if split in pairs}, "arrays")
    if options:
        raise InputError(f"{first} takes no {min(options)}=. Slices are for TFDS, and other options for image files.")
    return name, listing


def _read_named(name: str, options: dict[str, str], is_path: bool) -> Listing:
    """Removes from `options` those that it uses."""
    path = expanded(name)
    if name == "digits" and not is_path:
        return binary.digits()
    prepared = (path / "dataset_info.json").is_file() and (path / "features.json").is_file()
    if prepared or (not is_path and not path.exists() and re.fullmatch(_TFDS_NAME, name)):
        slices = {split: options.pop(split) for split in SPLITS if split in options}
        return list_tfds(str(path.resolve()) if prepared else name, slices)
    if not name or not path.exists():
        raise InputError(f"{name or repr(name)} does not exist. Give a folder, a table, 'digits' or a TFDS name.")
    if path.is_dir() and "layout" not in options and (found := binary.find_binary(path)):
        return found
    return list_files(path, Options(**{key: options.pop(key) for key in list(options)}))


def _checked(split: str, pair: Any) -> tuple[np.ndarray, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"Data must be a name, a path or a pair (images, labels), not {type(pair).__name__}.")
    try:
        images, labels = np.asarray(pair[0]), np.asarray(pair[1])
    except ValueError as error:
        raise InputError(f"The {split} images differ in shape. Bring them to one, or save them as files.") from error
    images = images[..., None] if images.ndim == 3 else images
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3, 4) or images.size == 0:
        raise InputError(
            f"The {split} images are {images.dtype} of shape {list(images.shape)}. They must be uint8, from 0 to 255, "
            "of shape [n, height, width] or [n, height, width, 1, 3 or 4]: channels come last."
        )
    if labels.shape != images.shape[:1] or labels.dtype.kind not in "iubUO":
        raise InputError(
            f"The {split} labels are {labels.dtype} of shape {list(labels.shape)}. "
            f"They must be {len(images):,} integers or strings, one for each image."
        )
    if labels.dtype.kind in "UO":  # NumPy would spell a missing label as "nan"
        for number, label in enumerate(np.asarray(pair[1], object)):
            if not isinstance(label, str | Integral) or label == "":
                raise InputError(f"The {split} label of image {number} is {label!r:.60}. Label it or leave it out.")
    return images, labels.astype(np.int64) if labels.dtype.kind in "iub" else [str(label) for label in labels]
