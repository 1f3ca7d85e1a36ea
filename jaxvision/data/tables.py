"""Labels in a CSV file: which column names the images, which holds the labels, and where the header is."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxvision.data.locate import Locator, is_image_name, split_named
from jaxvision.data.sheets import Row, read_rows
from jaxvision.errors import InputError

_FILE = re.compile("(image|img|photo|picture|file)s?(file)?(name|path|id)?|(rel)?path|name|id|fname")
_LABEL = re.compile("(label|class|category|target|species|breed|y)(e?s)?(name|id|index|idx)?")
_SPLIT = re.compile("split|set|subset|dataset|partition|phase|usage|isvalid")
_SAMPLE = 40


class Example(NamedTuple):
    path: str
    label: str
    origin: str = ""  # the file and row that list it


class NoLabels(InputError):
    """A CSV file that is about something else, or that lists images without labels."""


def read_table(path: Path, split: str | None, encoding: str | None = None) -> dict[str, list[Example]]:
    """The examples of each split: the one that a column gives, else `split`, else "train"."""
    rows, locator = read_rows(path, encoding), Locator(path.parent)
    file_column = _file_column(path, rows, locator, split)
    header, rows = _cut_header(rows, file_column, locator, split)
    if not rows:
        raise NoLabels(f"{path} has a header but no rows. List one image and its label in each row.")
    split_column = _split_column(header, rows)
    label_column = _label_column(path, header, rows, {file_column, split_column})
    width = max(len(header), Counter(len(row.cells) for row in rows).most_common(1)[0][0], label_column + 1)

    groups = defaultdict(list)
    for row in rows:
        name = (split or "train") if split_column is None else _split_of(row.cell(split_column))
        _check(path, row, width, {"file name": row.cell(file_column), "label": row.cell(label_column), "split": name})
        groups[str(name)].append(row)

    examples: dict[str, list[Example]] = {}
    for name, group in groups.items():
        pairs = [(row.cell(file_column), row.cell(label_column)) for row in group]
        place = locator.place(path, _spread(pairs), name if split_column is not None else split)
        seen: dict[str, Example] = {}
        for row, (cell, label) in zip(group, pairs, strict=True):
            files = locator.find(place, cell, label) or [place.path(cell)]
            example = Example(files[0], label, f"{path.name}, row {row.number}")
            if len(files) > 1:
                raise InputError(f"{path}, row {row.number}: {cell!r} may be {' or '.join(files)}. Write it in full.")
            if (first := seen.setdefault(example.path, example)).label != label:
                raise InputError(
                    f"{path}, row {row.number}: {cell!r} is labelled {label!r}, but {first.label!r} in {first.origin}. "
                    "Give each image one label."
                )
            examples.setdefault(name, []).append(example)
    return examples


def _check(path: Path, row: Row, width: int, needed: dict[str, str | None]) -> None:
    def fault(what: str, remedy: str) -> InputError:
        return InputError(f"{path}, row {row.number} has {what}: {row.cells!r:.200}. {remedy}")

    for name, cell in needed.items():
        if not cell:
            raise fault(f"no {name}", "Fill it in or delete the row.")
        if "\n" in cell:
            raise fault(f"a line break in its {name}", "Remove it, or close the quotation marks.")
    if len(row.cells) > width:
        raise fault(f"{len(row.cells)} cells, not {width}", "Put quotation marks around a cell with a separator.")


def _word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _spread(items: Sequence) -> Sequence:
    return items[:: len(items) // _SAMPLE + 1]


def _file_column(path: Path, rows: list[Row], locator: Locator, split: str | None) -> int:
    """The column whose cells are files. An index can look like names without endings, so the header breaks ties."""
    sample = _spread(rows)
    columns = range(max((len(row.cells) for row in sample), default=0))
    endings = [sum(is_image_name(row.cell(column)) for row in sample) for column in columns]
    scores: dict[tuple[str, ...], tuple[tuple, int, frozenset[str]]] = {}  # equal columns count once
    for column in columns:
        if any(endings) and endings[column] < max(endings) / 2:
            continue
        # Of two columns, the other is the label, which may name the image's folder.
        pairs = [(row.cell(column), row.cell(1 - column) if len(columns) == 2 else "") for row in sample]
        places = locator.places(pairs, split)
        files = frozenset(file for place in places[:1] for pair in pairs for file in locator.find(place, *pair))
        if files or endings[column]:
            named = any(_FILE.fullmatch(_word(row.cell(column))) for row in rows[:20])
            scores.setdefault(tuple(cell for cell, _ in pairs), ((bool(files), named, len(files)), column, files))
    if not scores:
        first = f" It begins {rows[0].cells!r:.200}." if rows else ""
        raise NoLabels(f"No column of {path} names image files in or just below its folder.{first} Add their paths.")
    (score, column, files), *others = sorted(scores.values(), key=lambda entry: entry[0], reverse=True)
    if others and others[0][0] == score and (others[0][2] != files or not any(endings)):
        raise InputError(
            f"Columns {column + 1} and {others[0][1] + 1} of {path} could both name the images. "
            "Give the right one the header 'image', and the other a different one."
        )
    return column


def _cut_header(rows: list[Row], column: int, locator: Locator, split: str | None) -> tuple[list[str], list[Row]]:
    """The header, if any, and the examples. Titles go, but an example whose image is lost is not taken for one."""
    places = locator.places([(row.cell(column), "") for row in _spread(rows)], split)

    def is_example(row: Row) -> bool:
        cell = row.cell(column)
        return is_image_name(cell) or any(locator.find(place, cell) for place in places)

    first = next((number for number, row in enumerate(rows) if is_example(row)), min(1, len(rows)))
    named = [n for n in range(first) if len(rows[n].cells) > 1 and _FILE.fullmatch(_word(rows[n].cell(column)))]
    if named:
        first = named[-1] + 1
    elif first < len(rows) and not is_image_name(rows[first].cell(column)):
        later = {cell for row in rows[first : first + 10_000] for cell in row.cells} - {""}
        while first and len(above := rows[first - 1].cells) > 1 and len(above) == len(rows[first].cells):
            if not (all(above) and (later.intersection(above) or re.search(r"\d\d", rows[first - 1].cell(column)))):
                break
            first -= 1
    header = rows[first - 1].cells if first else []
    if first < len(rows) and len(header) < min(2, len(rows[first].cells)):
        header = []  # a title
    if first < len(rows) and len(header) == len(rows[first].cells) - 1 and column > 0 and not named:
        header = ["", *header]  # R gives its row names no header
    return header, [row for row in rows[first:] if row.cells != header]


def _split_of(cell: str) -> str | None:
    return {"true": "val", "false": "train"}.get(cell.lower()) or split_named(cell, exactly=True)


def _split_column(header: list[str], rows: list[Row]) -> int | None:
    for column, name in enumerate(map(_word, header)):
        cells = [row.cell(column) for row in _spread(rows)]
        if _SPLIT.fullmatch(name) and any(map(_split_of if name == "isvalid" else split_named, cells)):
            return column
    return None


def _label_column(path: Path, header: list[str], rows: list[Row], taken: set[int | None]) -> int:
    width = max(len(header), Counter(len(row.cells) for row in rows).most_common(1)[0][0])
    names = [_word(name) for name in header] + [""] * (width - len(header))
    cells = {c: [row.cell(c) for row in rows] for c in range(width) if c not in taken}
    cells = {column: values for column, values in cells.items() if any(values)}
    unnamed = {c for c in cells if header and re.fullmatch(r"(unnamed\d+|index)?", names[c])}
    counters = {c for c, values in cells.items() if len(set(values)) == len(values) and "".join(values).isdigit()}
    candidates = [column for column in cells if column not in counters & unnamed]
    labelled = [column for column in range(width) if column not in taken and _LABEL.fullmatch(names[column])]
    if not candidates or (labelled and not cells.keys() & labelled):
        raise NoLabels(f"{path} lists images but no labels. Add a column called 'label'.")
    for narrower in (
        [column for column in candidates if names[column] == "label"],
        [column for column in candidates if column in labelled],
        [column for column in candidates if column not in counters],
    ):
        if narrower:
            candidates = narrower
            break
    # A class's number beside its name says the same twice, and the name is the more useful.
    joint = len(set(zip(*(cells[column] for column in candidates), strict=True)))
    if len(candidates) > 1 and any(len(set(cells[column])) != joint or joint == len(rows) for column in candidates):
        shown = ", ".join(repr(header[c]) if c < len(header) else f"column {c + 1}" for c in candidates[:20])
        raise InputError(f"The labels in {path} could be any of {shown}. Give just one column the header 'label'.")
    return min(candidates, key=lambda column: "".join(cells[column]).isdigit())
