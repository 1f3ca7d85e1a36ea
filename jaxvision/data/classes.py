"""Turns the labels that a reader found into class numbers."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jaxvision.data.imagenet import wordnet_numbers
from jaxvision.data.listing import Listing
from jaxvision.errors import InputError, nearest, some

log = logging.getLogger(__name__)
MAX_CLASSES = 1_000_000
Numbered = tuple[tuple[str, ...], dict[str, np.ndarray]]


def number_classes(name: str, listing: Listing, wanted: Sequence[str] | int | None) -> Numbered:
    """The class names, and each split's int32 labels. See `open_dataset` for `wanted`."""
    numbered = all(isinstance(labels, np.ndarray) for labels in listing.labels.values())
    own, labels = _from_numbers(name, listing) if numbered else _from_text(name, listing, strict=wanted is None)
    if wanted is None:
        taught = labels.get("train", np.concatenate(list(labels.values())))
        if taught.min() == taught.max():
            raise InputError(
                f"{name} has one class only, {_quoted([own[taught[0]]])}, so there is nothing to tell apart. Give it "
                "two classes or more, or name the folder that holds them. "
                f"It was read as: {'; '.join(listing.read_as)}."
            )
        return own, labels
    used = np.unique(np.concatenate(list(labels.values()))).tolist()
    names = tuple(map(str, range(wanted) if isinstance(wanted, int) else wanted))
    counts = Counter(map(_composed, names))
    index = {_composed(label): number for number, label in enumerate(names)}
    ids = wordnet_numbers(names)
    index = {label: ids[label[:9]] for label in own if label[:9] in ids} | index  # as in n01440764-tench too
    absent = [own[number] for number in used if own[number] not in index]
    numerals = all(_is_numeral(own[number]) and int(own[number]) < len(names) for number in used)

    if not absent:
        if twice := [own[number] for number in used if counts[own[number]] > 1]:
            raise InputError(f"Several classes are called {_quoted(twice)}. Label {name} by class number instead.")
        table = [index.get(label, -1) for label in own]
    elif isinstance(wanted, int) and len(listing.class_names) == wanted:
        return own, labels
    elif numerals and not any(map(_is_numeral, names)):
        log.warning("The labels of %s are not names of classes, so they are read as class numbers.", name)
        table = [int(label) if _is_numeral(label) else -1 for label in own]
    elif isinstance(wanted, int):
        raise InputError(
            f"{name} has the labels {_quoted(absent)}, but the model's {wanted} classes have no names. "
            "Give their names, in the model's order, with --class-names."
        )
    else:
        raise InputError(
            f"{name} has the labels {_quoted(absent)}, which are not among the classes {_quoted(names)}."
            f"{nearest(absent[0], names)} Correct the labels, or give other names with --class-names."
        )
    return names, {split: np.array(table, np.int32)[numbers] for split, numbers in labels.items()}


def _from_numbers(name: str, listing: Listing) -> Numbered:
    every = np.concatenate(list(listing.labels.values()))
    limit = len(listing.class_names) or MAX_CLASSES
    if every.min() < 0 or every.max() >= limit:
        raise InputError(
            f"{name} has labels from {every.min()} to {every.max()}, but class numbers run from 0 to {limit - 1:,}. "
            "Leave unlabelled images out, or give the labels as strings."
        )
    present = np.arange(limit) if listing.class_names else np.unique(every)
    names = tuple(map(_composed, listing.class_names or map(str, present.tolist())))
    return names, {split: present.searchsorted(labels).astype(np.int32) for split, labels in listing.labels.items()}


def _from_text(name: str, listing: Listing, strict: bool) -> Numbered:
    """Sorts as text, as torchvision does, except that the labels 0 to n - 1 are their own numbers."""
    spelt = {label: _composed(str(label)) for label in set().union(*listing.labels.values())}
    texts = {split: list(map(spelt.__getitem__, labels)) for split, labels in listing.labels.items()}
    found = set(spelt.values())
    if strict and "train" in texts and (untrained := found - set(texts["train"])):
        raise InputError(
            f"{name} has no training image for the labels {_quoted(sorted(untrained))}, which its other splits use. "
            f"The training labels are {_quoted(sorted(found - untrained))}."
            f"{nearest(min(untrained), sorted(found - untrained))} Correct the spelling or add images."
        )
    spellings = Counter(map(str.casefold, found))
    if strict and (alike := sorted(label for label in found if spellings[label.casefold()] > 1 and len(label) > 1)):
        raise InputError(
            f"These labels of {name} differ only in case: {_quoted(alike)}. If they are one class, spell them alike. "
            "If not, give them names that differ in more."
        )
    numerals = tuple(map(str, range(len(found))))
    names = numerals if found == set(numerals) else tuple(sorted(found))
    index = {label: number for number, label in enumerate(names)}
    return names, {split: np.array([index[label] for label in labels], np.int32) for split, labels in texts.items()}


def _composed(text: str) -> str:
    """One spelling on every machine. macOS splits accented letters in two, and an ASCII locale leaves bytes."""
    return unicodedata.normalize("NFC", text.encode(errors="surrogateescape").decode(errors="surrogateescape"))


def _is_numeral(text: str) -> bool:
    return re.fullmatch("0|[1-9][0-9]{0,8}", text) is not None


def _quoted(labels: Iterable[str]) -> str:
    return some(f"{label!r:.40}" for label in labels)
