"""Which column of a table names the images, which holds the labels, and which the splits."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from jaxvision.data.dataset import SPLITS
from jaxvision.data.layouts.paths import Finder, has_ending
from jaxvision.data.layouts.reading import Options, doubt
from jaxvision.data.layouts.rows import Rows
from jaxvision.data.layouts.words import bare, folder_of, split_in, split_named
from jaxvision.errors import InputError, some

_IMAGE = re.compile("(image|img|photo|picture|file)s?(file)?(names?|paths?|id)?|(rel)?path|name|id(code)?|fname")
_LABEL = re.compile("(label|class|categor(y|ie)|target|species|breed|diagnosis|dx|y)(e?s)?(name|id|index|idx)?")
_SPLIT = re.compile("(data)?split|set|subset|partition|usage")
_ASKS = re.compile(r"((is|in|for|to|used?)\b ?)*")  # the other words of a header such as used_for_training
_FRACTION = re.compile(r"-?\d*\.\d*[1-9]\d*(e-?\d+)?")
_FLAGS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}


@dataclass
class Table:
    """The rows that list images, by column."""

    path: str
    header: list[str]  # "" for each column that has none
    numbers: list[int]  # of the rows
    columns: list[Sequence[str]]
    image: int

    def title(self, column: int) -> str:
        return self.header[column] or str(column + 1)

    def fault(self, row: int, what: str, remedy: str = "Fill it in or delete the row.") -> InputError:
        return InputError(f"{self.path}, row {self.numbers[row]} has {what}. {remedy}")

    def choose(self, role: str, columns: Iterable[int], more: Sequence[str] = ()) -> InputError:
        titles = [self.title(column) for column in columns][:20]
        problem = f"The {role}s in {self.path} could be any of {some(map(repr, titles))}."
        return doubt(problem, [*(f"{role}={title}" for title in titles), *more])


def spread[Item](items: Sequence[Item]) -> Sequence[Item]:
    return items[:: len(items) // 40 + 1]


def named(header: Sequence[str], title: str | None) -> list[int]:
    """The column that an option names: by its header, else by its number."""
    numbered = [column for column in range(len(header)) if str(column + 1) == title]
    return [column for column, name in enumerate(header) if name and title and bare(name) == bare(title)] or numbered


def make_table(path: str, rows: Rows, finder: Finder, options: Options) -> Table | None:
    """Finds the images' column and the header. None: the rows are about something else."""
    cells, home = list(rows.values()), folder_of(path)
    sample = list(zip_longest(*spread(cells), fillvalue=""))
    chosen = [column for row in cells[:20] for column in named(row, options.image) if column < len(sample)][:1]
    scores = {}
    for column in chosen if options.image else range(len(sample)):
        values, drop = sample[column], finder.depth(home, sample[column])
        files = frozenset(file for value in values for file in finder.find(home, value, drop or 0)[:1])
        headed = any(_IMAGE.fullmatch(bare(cell)) for row in cells[:20] for cell in row[column : column + 1])
        if (endings := any(map(has_ending, values))) or 2 * len(files) >= len(values) - 1 > -1 < len(files) - 1:
            scores[column] = (bool(files), endings, headed, len(files)), drop or 0, files
    if not scores:
        return None
    image = max(scores, key=lambda column: scores[column][0])
    score, drop, files = scores[image]

    def cell(row: list[str]) -> str:
        return row[image] if image < len(row) else ""

    first = next(n for n, row in enumerate(cells) if has_ending(cell(row)) or finder.find(home, cell(row), drop))
    if headers := [
        n for n in range(first) if len(cells[n]) >= len(cells[first]) and _IMAGE.fullmatch(bare(cell(cells[n])))
    ]:
        first = headers[-1] + 1
    while (
        first
        and not score[1]
        and re.search(r"\d\d", cell(cells[first - 1]))
        and len(cells[first - 1]) == len(cells[first])
    ):
        first -= 1  # an example whose image is lost is no header
    header = cells[first - 1] if first and len(cells[first - 1]) >= min(2, len(cells[first])) else []
    body = {number: row for number, row in list(rows.items())[first:] if row != header}
    widths = sorted(map(len, spread(list(body.values()))))
    if len(header) == widths[0] - 1 and image and header and _IMAGE.fullmatch(bare(header[image - 1])):
        header = ["", *header]  # R gives its row names no header
    width = max(len(header), widths[len(widths) // 2])
    table = Table(
        path, header + [""] * (width - len(header)), list(body), [*zip_longest(*body.values(), fillvalue="")], image
    )
    if len(table.columns) > width:
        row = next(n for n, row in enumerate(body.values()) if len(row) > width)
        raise table.fault(row, f"{len(body[table.numbers[row]])} cells, not {width}", "Quote a cell with a separator.")
    table.columns += [[""] * len(body)] * (width - len(table.columns))
    if rivals := [c for c, (other, _, theirs) in scores.items() if other == score and theirs != files]:
        raise table.choose("image", [image, *rivals])
    return table


def find_splits(table: Table, options: Options) -> tuple[list[int], Sequence[str]]:
    """The columns that give splits, and each row's split. Of several, any that holds a row out decides."""
    others = set(range(len(table.columns))) - {table.image, *named(table.header, options.label)}
    distinct = {column: set(table.columns[column]) for column in sorted(others)}
    switches = [column for column, values in distinct.items() if {*map(str.lower, values)} <= {*_FLAGS}]
    chosen, found = named(table.header, options.split), {}
    for column in [column for column in chosen if column in distinct] if options.split else distinct:
        name, values, stated = bare(table.header[column]), distinct[column], options.meanings
        meant = {value: stated.get(value) or split_named(value) for value in values if len(values) <= 100}
        # Among many columns of 0 and 1, one that is called "train" is a class.
        flagged, rest = split_in(table.header[column]) if len(switches) < 3 or name.startswith("is") else ("", "")
        if name.startswith("is") and not flagged:
            flagged, rest = split_in(name[2:])
        if flagged and column in switches and _ASKS.fullmatch(rest) and name != "valid" and not stated:
            otherwise = "test" if flagged == "train" else "train"
            meant = {value: flagged if _FLAGS[value.lower()] else otherwise for value in values}
        suspect = (
            chosen
            or _SPLIT.fullmatch(name)
            or ((flagged or name == "fold") and 0 < len(meant) <= 2)
            or len({*meant.values()} - {""}) > (len(others) == 1 or len(meant) > 3)
            or {*map(str.lower, values)} in ({"tr", "te"}, {"tr", "ts"}, {"tr", "va", "te"})
        )
        if stated.keys() & values and not options.train and (suspect or name == "fold"):
            meant = {value: split or "train" for value, split in meant.items()}
        if meant and all(meant.values()):
            found[column] = list(map(meant.__getitem__, table.columns[column]))
        elif suspect and any(values) and not _LABEL.fullmatch(name):
            unknown, title = sorted(value for value in values if not meant.get(value)), table.title(column)
            ways = (f"split={title},{split}={unknown[-1] or max(values)}" for split in ("test", "val", "train"))
            raise doubt(
                f"The column {title!r} of {table.path} looks like a split, but which is {some(map(repr, unknown))}?",
                [*ways, "split=none to ignore the column"],
            )
    if len(found) < 2:
        return list(found), next(iter(found.values()), [])
    return list(found), [max(row, key=SPLITS.index) for row in zip(*found.values(), strict=True)]


def find_labels(
    table: Table, taken: Collection[int], classes: Collection[str], options: Options
) -> tuple[list[int], Sequence[str], bool]:
    """The columns that give labels, each row's label, and whether the header vouches for them.

    Several columns and no labels mean that any of them could be meant. `classes` are the class folders' names.
    """
    if options.label:
        return next((([c], table.columns[c], True) for c in named(table.header, options.label)), ([], [], False))
    names, count = list(map(bare, table.header)), len(table.numbers)
    values = {column: set(cells) - {""} for column, cells in enumerate(table.columns) if column not in taken}
    headed = [column for column in values if _LABEL.fullmatch(names[column])]
    switches = [column for column in values if names[column] and {*map(str.lower, values[column])} <= {*_FLAGS}]
    if len(switches) > 1 and not set(headed) - set(switches) and (not headed or len(headed) > 1):
        marked = [
            [table.header[column] for column, cell in zip(switches, row, strict=True) if _FLAGS.get(cell.lower())]
            for row in zip(*(table.columns[column] for column in switches), strict=True)
        ]
        return switches, [";".join(row) for row in marked], True

    def is_measure(column: int) -> bool:
        """An index, a size, a score or a caption."""
        sample, every_one = spread(sorted(values[column])), len(values[column]) == count
        if all(re.fullmatch(r"-?[\d.]+(e-?\d+)?", value) for value in sample):
            return (every_one and (len(values) > 1 or count > 20)) or any(map(_FRACTION.search, sample))
        return every_one and all(value.count(" ") > 2 for value in sample)

    usable = [column for column in values if values[column] - {"-1"}]
    like_folders = [column for column in usable if values[column] <= set(classes)][:1]
    exact = [column for column in headed if names[column] == "label"]
    candidates = [c for c in exact or headed or like_folders or [c for c in usable if not is_measure(c)] if c in usable]
    # A class's number beside its name says the same twice, and the name is the more useful.
    joint = len(set(zip(*(table.columns[column] for column in candidates), strict=True)))
    if not candidates or (len(candidates) > 1 and (joint == count or any(len(values[c]) != joint for c in candidates))):
        return candidates, [], bool(headed)
    best = min(candidates, key=lambda column: "".join(values[column]).isdigit())
    if 2 * sum(bool(_FRACTION.fullmatch(value)) for value in values[best]) > count:
        raise doubt(f"{table.path} has measurements in column {table.title(best)}, not classes.", ["label=COLUMN"])
    return [best], table.columns[best], bool(headed or like_folders)
