"""Labels and splits in the files' names, as in `cat.0.jpg`, `great_pyrenees_12.jpg` and `test_0001.jpg`."""

import re
from collections import Counter

from jaxvision.data.layouts.folders import Sorting
from jaxvision.data.layouts.reading import Options, Reading, doubt
from jaxvision.data.layouts.words import name_of, split_named

_SPLIT = re.compile(r"(?i)(train|training|val|valid|validation|test|testing)(?![a-z])")
_NAME = re.compile(r"(?:(?i:train|val|valid|test)[._ -](?=[^\W\d_]))?(.*[^\W\d_])[._ -]+\(?\d+\)?\.\w+")
# What cameras, phones and scripts call any picture.
_NO_LABEL = re.compile(r"(?i:.*\b(image|img|mvimg|photo|pic(ture)?|scan|screenshot|frame|file|copy)\b.*)|_?[A-Z]{1,4}")


def label_in_name(path: str) -> str:
    return match[1] if (match := _NAME.fullmatch(name_of(path))) else ""


def read_names(sorting: Sorting, options: Options) -> Reading | None:
    """Every training image must have a label, and every label several images."""
    examples = [example._replace(label=label_in_name(example.path)) for example in sorting.examples]
    counts = Counter(example.label for example in examples if example.split in ("", "train"))
    doubtful = any(_NO_LABEL.fullmatch(label) or split_named(label) or count < 2 for label, count in counts.items())
    if "" in counts or len(counts) < 2 or (doubtful and options.layout != "names"):
        return None
    held = {example.split for example in examples if example.label in counts}
    kept = [example for example in examples if example.label and example.split in held]
    return Reading(kept, ["labels from the start of the files' names"])


def split_by_names(reading: Reading, options: Options) -> Reading:
    """Where nothing else holds images out, the names of the files may."""
    examples = reading.examples
    if options.split or any(example.split in ("val", "test") for example in examples):
        return reading
    splits = [split_named(match[1]) if (match := _SPLIT.match(name_of(e.path))) else "" for e in examples]
    held = [example for example, split in zip(examples, splits, strict=True) if split in ("val", "test")]
    if len(held) == len(examples) or len({example.label for example in held}) < 2:
        return reading
    if not all(splits) and not options.layout:
        problem = f"{len(held):,} files, such as {held[0].path}, are named as held out, and others as no split."
        raise doubt(
            f"{problem} To hold them out, move them into a folder called test.",
            ["layout=folders or layout=table to train on all"],
        )
    if not all(splits):
        return reading
    examples = [example._replace(split=split) for example, split in zip(examples, splits, strict=True)]
    return Reading(examples, [*reading.sources, "splits from the start of the files' names"])
