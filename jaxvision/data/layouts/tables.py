"""Tables that list images, with their labels or their splits. Whatever else the folder says must agree with them."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

from jaxvision.data.layouts.columns import Table, find_labels, find_splits, make_table, spread
from jaxvision.data.layouts.folders import Sorting
from jaxvision.data.layouts.paths import Finder
from jaxvision.data.layouts.reading import Example, Options, Reading, doubt
from jaxvision.data.layouts.rows import Rows, read_sheets
from jaxvision.data.layouts.tree import TABLES
from jaxvision.data.layouts.words import bare, folded, folder_of, name_of, split_in
from jaxvision.errors import InputError, some

_OF_LABELS = re.compile("label|class|annotation|metadata|truth", re.IGNORECASE)
_LIST = re.compile(r"\w\s*[;|]\s*\w|^\[.*,.*\]$|^\d+([ ,]+\d+)+$")
_EITHER = "layout=table for the table's", "layout=folders for the folders'"


@dataclass
class Listed:
    """What one table says."""

    path: str
    examples: list[Example]
    source: str
    vouched: bool  # the labels' column is headed as such


def read_tables(sorting: Sorting, options: Options) -> Reading | None:
    return join(_sheets(sorting, options), sorting, options)


def _sheets(sorting: Sorting, options: Options) -> Iterator[tuple[str, Rows]]:
    """Every table but a competition's answer sheet, and captions or boxes in a file for each image."""
    tables = [path for path in sorting.tree.files if path.lower().endswith(TABLES)]
    crowds = Counter(map(folder_of, tables))
    for path in sorted(tables, key=lambda path: _split_of(path, sorting) != "train"):
        name = name_of(path)
        telling = _split_of(path, sorting) or _OF_LABELS.search(name) or len(tables) == 1 == bool(options.layout)
        if re.search("submission", name, re.IGNORECASE) or (
            crowds[folder_of(path)] > 60 and name.endswith(("txt", "json"))
        ):
            continue
        try:
            for title, rows in read_sheets(Path(path), options.encoding).items():
                yield f"{path}, sheet {title}" if title else path, rows
        except InputError:
            if not name.lower().endswith((".txt", ".json")) or (telling and not sorting.labels.get(folder_of(path))):
                raise


def _split_of(path: str, sorting: Sorting) -> str:
    return split_in(name_of(path))[0] or sorting.splits.get(folder_of(path), "")


def _list(table: Table, sorting: Sorting, finder: Finder, options: Options, features: set[str]) -> Listed | None:
    """`features` are columns that the training table has beside its labels. They are no other table's labels."""
    by_name, home = _split_of(table.path, sorting), folder_of(table.path)
    split_columns, splits = find_splits(table, options)
    taken = {table.image, *split_columns, *(c for c, name in enumerate(table.header) if bare(name) in features)}
    classes = set(sorting.labels.values()) - {""}
    label_columns, labels, vouched = find_labels(table, taken, classes, options)
    in_a_class = len(classes) > 1 and sorting.labels.get(home) and not vouched
    unlike_training = by_name in ("val", "test") and "label:" in features and any(table.header) and not vouched
    if in_a_class or (unlike_training and not any(f"label:{bare(table.header[c])}" in features for c in label_columns)):
        label_columns, labels = [], []
    if label_columns and not labels:
        raise table.choose("label", label_columns, _EITHER[1:] if classes else ())
    if by_name == "train" and labels:
        features |= {bare(name) for c, name in enumerate(table.header) if name and c not in label_columns}
        features |= {"label:", *(f"label:{bare(table.header[c])}" for c in label_columns)}
    if not labels and (in_a_class or not (by_name or splits)):
        return None

    cells, name = table.columns[table.image], sorting.tree.short(table.path)
    if by_name in ("val", "test") and "train" in splits:
        raise doubt(f"{table.path} is named as the {by_name} split, but has rows for training.", ["split=none"])
    splits, drop = splits or [by_name] * len(cells), finder.depth(home, spread(cells)) or 0
    answered = {split for split, label in zip(splits, labels, strict=False) if label not in ("", "-1")}
    examples, lost = [], []
    for row, (cell, label, split) in enumerate(zip(cells, labels or repeat(""), splits, strict=False)):
        label = label if split in answered else ""
        if not cell or (labels and not label and split != "test") or (not label and split in answered):
            raise table.fault(row, "no label" if cell else "no file name")
        if "\n" in cell or "\n" in label:
            raise table.fault(row, "a line break in a cell", "Remove it, or close the quotation marks.")
        found = finder.find(home, cell, drop, by_name or split, label)
        if len(found) > 1:
            problem = f"{table.path}, row {table.numbers[row]}: {cell!r:.100} may be {' or '.join(found[:3])}."
            ways = [f"images={sorting.tree.short(folder_of(path))}" for path in found[:3]]
            raise doubt(problem, [*ways, "layout=folders to ignore the table"])
        if not found:
            lost.append(row)
        examples.append(Example(found[0] if found else cell, label, split, f"{name}, row {table.numbers[row]}"))
    _place_lost(examples, lost, table.path)
    roles = {"images": [table.image], "labels": label_columns, "splits": split_columns}
    used = [f"{role} in column {some(map(table.title, columns))}" for role, columns in roles.items() if columns]
    return Listed(table.path, examples, f"{name}: {', '.join(used)}", vouched)


def _place_lost(examples: list[Example], lost: list[int], path: str) -> None:
    """Says where each lost image should be, for the list of unusable ones. A whole split cannot be skipped."""
    gone = set(lost)
    homes = {e.split: folder_of(e.path) for row, e in enumerate(examples) if row not in gone} if lost else {}
    for row in lost:
        cell, label, split, _ = examples[row]
        if split not in homes and (label or split != "test"):
            raise InputError(
                f"{path} names {split} images, such as {cell!r:.100}, that are missing: they are nowhere in the data "
                "set's folder, or only in another split's. Put them back, or say where they are with images=FOLDER."
            )
        examples[row] = examples[row]._replace(path=f"{homes.get(split, '')}/{name_of(cell.replace(chr(92), '/'))}")


def join(sheets: Iterable[tuple[str, Rows]], sorting: Sorting, options: Options) -> Reading | None:
    """The one reading of these tables and the folders. Declines if the tables give neither labels nor splits."""
    finder, features, tables = Finder(sorting), set[str](), list[Listed]()
    for path, rows in sheets:
        if columns := make_table(path, rows, finder, options):
            tables += filter(None, [_list(columns, sorting, finder, options, features)])
    if not tables:
        return None
    labelled: dict[str, Example] = {}
    for example in (example for table in tables for example in table.examples if example.label):
        if (first := labelled.setdefault(example.path, example)).label != example.label:
            raise InputError(
                f"{example.origin}: {example.path} is labelled {example.label!r}, but {first.label!r} in "
                f"{first.origin}. Give each image one label, and check that no split's own images are missing. "
                "To read one table alone, give its path."
            )
    _refuse_tags({example.label: example.origin for example in labelled.values()})
    sorted_images = {example.path: example for example in sorting.examples if example.label}
    names = _class_names(tables, labelled, sorted_images, options)
    if names is None:
        names, sorted_images = {}, {}

    examples, owners = [], dict[tuple[str, str], str]()
    for table, (path, _, split, origin) in _placed(tables, sorting, sorted_images):
        held = sorting.splits.get(folder_of(path))
        if split == "train" and held in ("val", "test") and options.layout != "table":
            raise doubt(f"{origin} lists {path} for training, but its folder is the {held} split.", _EITHER)
        if known := labelled.get(path) or sorted_images.get(path):
            # A table may repeat a row on purpose, but two tables that agree list an image once.
            if owners.setdefault((path, split), table.path) == table.path:
                examples.append(Example(path, names.get(known.label, known.label), split, origin))
        elif split != "test":
            raise InputError(f"{origin} lists images but no labels. Add a column called 'label', or pass label=COLUMN.")
    if not examples:
        return None
    answers = Counter(example.label for example in examples if example.split == "test")
    if len(answers) == 1 and answers.total() >= 10 and options.layout != "table":
        problem = f"All {answers.total():,} test images have the label {min(answers)!r}, which may be a placeholder."
        raise doubt(f"{problem} If so, delete those labels.", ["layout=table if they are true"])
    reading = Reading(examples, [table.source for table in tables])
    by_lists = all(example.split for table in tables for example in table.examples)
    _add_sorted(reading, sorted_images, by_lists, options)
    if any(example.path not in labelled for example in reading.examples):
        sorting.require_sure()
        reading.sources.append("labels from the folders' names")
    return reading


def _placed(tables: list[Listed], sorting: Sorting, in_classes: Container[str]) -> Iterator[tuple[Listed, Example]]:
    """Each row with its split: its table's, else its folder's. Beside a list for training, a row needs one of those."""
    given = {example.path: example.split for table in tables for example in table.examples if example.split}
    otherwise = "" if "train" in given.values() else "train"
    for table in tables:
        for example in table.examples:
            path, label, split, origin = example
            if split:
                yield table, example
            elif path not in given and (table.vouched or path not in in_classes):
                split = sorting.splits.get(folder_of(path)) or otherwise
                yield from [(table, Example(path, label, split, origin))] if split else ()


def _class_names(
    tables: list[Listed], labelled: dict[str, Example], sorted_images: dict[str, Example], options: Options
) -> dict[str, str] | None:
    """The folder's name for each label that it is to replace. None: the folders are not classes."""
    pairs = {(e.label, sorted_images[path].label): e for path, e in labelled.items() if path in sorted_images}
    folders = {folded(example.label) for example in sorted_images.values()}
    if len(folders) < 2 and labelled:
        return None
    labels = {folded(label) for label, _ in pairs}
    crossed = [(a, b) for a, b in pairs if folded(a) != folded(b) and (folded(a) in folders or folded(b) in labels)]
    vouched = all(table.vouched for table in tables if any(example.label for example in table.examples))
    if not crossed and len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs}):
        whole = vouched and all(path in labelled for path in sorted_images) and not "".join(labels).isdigit()
        return {} if whole or options.layout == "table" else dict(pairs.keys())
    numbered = len({re.sub(r"\d", "", folder) for folder in folders}) == 1
    declared = numbered or all(_OF_LABELS.search(name_of(t.path)) or t.examples[0].split for t in tables)
    if options.layout == "table" or options.label or (vouched and declared and not labels & folders):
        return None
    example = pairs[(crossed or list(pairs))[-1]]
    raise doubt(
        f"The table and the folders give different classes. {example.origin} labels {example.path} "
        f"{example.label!r}; the table has {some(sorted(labels))}, and the folders {some(sorted(folders))}.",
        _EITHER,
    )


def _add_sorted(reading: Reading, images: dict[str, Example], by_lists: bool, options: Options) -> None:
    """Class folders supply each split that the tables do not. Only a list for a split may pick among the rest."""
    listed = {example.path for example in reading.examples}
    supplied = {example.split for example in reading.examples}
    touched = {example.split for example in reading.examples if example.path in images}
    for example in (example for path, example in images.items() if path not in listed):
        if (split := example.split or "train") not in supplied:
            reading.examples.append(example._replace(split=split))
        elif split in touched and (example.split or not by_lists) and options.layout != "table":
            problem = f"The tables list {len(listed & images.keys()):,} of the {len(images):,} images in class folders"
            raise doubt(f"{problem}, and not {example.path}.", [f"{way} images" for way in _EITHER])


def _refuse_tags(origins: dict[str, str]) -> None:
    """Refuses labels that are lists of tags. `sea lion` is one label, unless `sea` and `lion` are labels too."""
    words = {label: frozenset(re.split(r"\s*[,+&/]\s*|\s+", label)) for label in origins}
    alone, every = {word for parts in words.values() if len(parts) == 1 for word in parts}, {*words.values()}
    uses = Counter(word for parts in every for word in parts)
    extensions = [label for label, parts in words.items() if any(parts - {word} in every for word in parts)]
    for label, parts in words.items():
        combined = len(parts) > 1 and (parts <= alone or ("," in label and all(uses[word] > 1 for word in parts)))
        if combined or _LIST.search(label) or (label in extensions[:1] and len(every) > len(uses)):
            raise InputError(
                f"{origins[label]} gives an image several labels, {label!r:.80}, and jaxvision learns one for each. "
                "Pick one column with label=COLUMN, or if that is one class, join its words with underscores."
            )
