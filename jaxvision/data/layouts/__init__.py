"""How a folder of images is read. A layout accounts for it wholly or declines, and every signal is used or it stops."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from jaxvision.data.dataset import SPLITS
from jaxvision.data.layouts.academic import read_academic
from jaxvision.data.layouts.archives import holds_images, unpacked
from jaxvision.data.layouts.folders import Sorting, read_folders
from jaxvision.data.layouts.names import read_names, split_by_names
from jaxvision.data.layouts.reading import Options, Reading, doubt
from jaxvision.data.layouts.rows import read_sheets
from jaxvision.data.layouts.tables import read_tables
from jaxvision.data.layouts.tree import ARCHIVES, TABLES, Tree, walk
from jaxvision.data.layouts.words import folder_of, name_of, split_in, split_named
from jaxvision.data.listing import FilePool, Listing
from jaxvision.errors import InputError, some, unknown

# The first that does not decline is taken. Each checks itself against what the later ones would read.
LAYOUTS: dict[str, Callable[[Sorting, Options], Reading | None]] = {
    "academic": read_academic,
    "table": read_tables,
    "folders": read_folders,
    "names": read_names,
}
_LEAVE_OUT = "layout=folders or layout=table to leave it out"
_EXPECTED = "Expected are a folder for each class, or a table of file names and labels, or MNIST's IDX files."


def list_files(path: Path, options: Options) -> Listing:
    """The examples in a folder or an archive, or those that one table lists."""
    if options.layout not in (None, *LAYOUTS):
        raise unknown("layout", str(options.layout), LAYOUTS)
    columns = [name for name in ("image", "label", "split") if vars(options)[name]]
    if columns and options.layout not in (None, "table"):
        raise InputError(f"{columns[0]}= is for a table's columns, and layout={options.layout} reads none.")
    tree, one_table = _tree(path, options), path.is_file() and not holds_images(path.as_posix())
    sorting = Sorting(tree, insist=options.layout == "folders", meanings=options.meanings)
    for layout in [options.layout] if options.layout else ["table"] if one_table or columns else LAYOUTS:
        if reading := LAYOUTS[layout](sorting, replace(options, layout="table") if one_table else options):
            break
    else:
        _require_columns([], options, path)
        listed = [file for file in tree.files if file.lower().endswith(TABLES)]
        for file in listed[:20]:  # a text file that cannot be read was passed over, and may be the cause
            read_sheets(Path(file), options.encoding)
        tables = some(map(tree.short, listed))
        passed = f" No column of {tables} gives both images that are there and their labels." * bool(tables)
        hint = " If every folder is a class, add ,layout=folders to the path." * (len(tree.filled(tree.root)) > 1)
        raise InputError(f"{path} holds no labelled images.{passed} {_EXPECTED}{hint}")
    _require_columns(reading.sources, options, path)
    reading = split_by_names(reading, options)

    splits = {split: [e for e in reading.examples if (e.split or "train") == split] for split in SPLITS}
    splits = {split: examples for split, examples in splits.items() if examples}
    paths, _, _, origins = zip(*(example for examples in splits.values() for example in examples), strict=True)
    for split in set(options.meanings.values()) - splits.keys():
        raise InputError(f"No folder or split column of {path} has {split}={vars(options)[split]}. Check its spelling.")
    used = set(paths)
    unused = Counter(folder_of(image) for image in tree.images if image not in used)
    if not options.layout and not one_table:
        _require_splits(sorting, unused, set(splits))
    more = [f"and {len(reading.sources) - 6} more"] if len(reading.sources) > 6 else []
    return Listing(
        FilePool(path, paths, origins if any(origins) else ()),
        {split: [example.label for example in examples] for split, examples in splits.items()},
        read_as=[f"layout {layout}", *reading.sources[:6], *more],
        left_out=[] if one_table else _left_out(tree, unused, reading),
    )


def _tree(path: Path, options: Options) -> Tree:
    """The images of one folder, and the tables in it and in the data set's own."""
    if path.is_file() and not path.name.lower().endswith(TABLES + ARCHIVES):
        raise InputError(f"{path} is neither a folder, a table nor an archive. Save a table as CSV or as .xlsx.")
    packed = [path.as_posix()] if path.is_file() and holds_images(path.as_posix()) else []
    home = unpacked(packed) if packed else path if path.is_dir() else path.parent
    tree = walk(home)
    if not tree.images and path.is_dir() and (packed := list(filter(holds_images, tree.files))):
        inside = walk(home := unpacked(packed))
        tree = replace(inside, files=[file for file in tree.files if file not in packed] + inside.files)
    if options.images:
        chosen = home / Path(options.images).expanduser()
        if not chosen.is_dir():
            raise InputError(f"images={options.images} is no folder. Give its path from {home}.")
        inside = walk(chosen)
        others = [folder for folder in tree.spans if tree.count(folder) and not chosen.is_relative_to(folder)]
        beside = [file for file in tree.files if folder_of(file) not in others]
        tree = replace(inside, files=list(dict.fromkeys(beside + inside.files)))
    return replace(tree, files=[f"{path.parent.as_posix()}/{path.name}"]) if path.is_file() and not packed else tree


def _require_columns(sources: list[str], options: Options, path: Path) -> None:
    roles = {role: vars(options)[role] for role in ("image", "label", "split")}
    unmet = [role for role in roles if not any(f"{role}s in column" in line for line in sources)]
    if wanted := [f"{role}={roles[role]}" for role in unmet if roles[role] not in (None, "none")]:
        raise InputError(f"No table of {path} lists images by {' and '.join(wanted)}. Check the column's spelling.")


def _require_splits(sorting: Sorting, unused: Counter[str], found: set[str]) -> None:
    """Refuses to go on without a split that a folder or a file is named after. A held-out folder may lack labels."""
    tree, unlabelled = sorting.tree, {sorting.splits[folder]: folder for folder in unused}
    if "train" in unlabelled.keys() - found:
        problem = f"{unlabelled['train']} is named as the train split, but its images have no labels. {_EXPECTED}"
        raise doubt(problem, ["images=FOLDER to use one folder alone", _LEAVE_OUT])
    accounted = found | unlabelled.keys() - {"val"}
    for file in tree.files:
        stem, is_table = name_of(file).partition(".")[0], file.lower().endswith((".csv", ".tsv", ".xlsx", ".jsonl"))
        split = split_in(stem)[0] if is_table else split_named(stem)
        is_lost_split = split and split not in accounted and not (is_table and split == "test")
        if is_lost_split or file.lower().endswith((".xls", ".ods", ".csv.gz")):
            content = f"the {split} split" if split else "labels"
            remedy = "Check its rows" if file.lower().endswith(TABLES) else "Unpack it, or save it as CSV"
            raise doubt(f"{file} may hold {content}, but gives no images. {remedy}.", [_LEAVE_OUT])


def _left_out(tree: Tree, unused: Counter[str], reading: Reading) -> list[str]:
    tops: Counter[str] = Counter()
    for folder, count in unused.items():
        tops["/".join(tree.short(f"{folder}/").split("/")[:2]).rstrip("/") or "."] += count
    used = " ".join(reading.sources)
    files = [tree.short(file) for file in tree.files if name_of(file) not in used]
    images = some(f"{count:,} in {folder}/" for folder, count in tops.items())
    return [f"images without a label or a split: {images}"] * bool(tops) + [f"files: {some(files)}"] * bool(files)
