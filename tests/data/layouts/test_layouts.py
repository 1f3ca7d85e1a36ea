"""Every signal in a folder is used, or the reading stops and names the option that settles it."""

import io
import json
import shutil
import tarfile
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxvision.data.imagenet import imagenet_names
from jaxvision.data.sources import open_dataset
from jaxvision.errors import InputError
from tests.data.layouts.samples import expected, images, picture, read, table, write

ROWS = [(f"{n:02}.png", ["cat", "ship"][n % 2], "test" if n >= 8 else "train") for n in range(12)]
FLAT = images(*(path for path, _, _ in ROWS))
ALL_TRAIN = [(path, label, "train") for path, label, _ in ROWS]


def placed(pattern, rows=ROWS):
    """The same images, wherever they lie."""
    return {pattern.format(name=path, label=label, split=split): picture(path) for path, label, split in rows}


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(header, rows):
    columns = {name: list(cells) for name, cells in zip(header, zip(*rows, strict=True), strict=True)}
    pyarrow.parquet.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def test_folders_split_what_one_table_lists(tmp_path):
    listed = table("path,label", [(f"{split}/{label}/{path}", label) for path, label, split in ROWS])
    assert read(write(tmp_path, placed("{split}/{label}/{name}") | {"labels.csv": listed})) == expected(ROWS)
    assert read(tmp_path / "labels.csv") == expected(ROWS)


@pytest.mark.parametrize(
    ("column", "train", "held", "split"),
    [
        ("is_test", 0, 1, "test"),
        ("is_valid", False, True, "val"),
        ("is_train", "yes", "no", "test"),
        ("in_test_set", 0, 1, "test"),
        ("used_for_training", True, False, "test"),
        ("Test", "FALSE", "TRUE", "test"),
        *((column, "train", "test", "test") for column in ("type", "fold", "data_split", "Teil")),
        ("split", "train", "eval", "val"),
        ("Usage", "Training", "PublicTest", "val"),
    ],
)
def test_a_column_gives_the_split_under_any_name(tmp_path, column, train, held, split):
    listed = table(f"file,label,{column}", [(p, label, train if s == "train" else held) for p, label, s in ROWS])
    wanted = [(path, label, "train" if theirs == "train" else split) for path, label, theirs in ROWS]
    assert read(write(tmp_path, FLAT | {"all.csv": listed})) == expected(wanted)


@pytest.mark.parametrize(
    ("column", "train", "held"), [("split", 0, 1), ("set", True, False), ("group", "train", "later"), ("x", "tr", "te")]
)
def test_values_that_could_mean_either_must_be_mapped(tmp_path, column, train, held):
    listed = table(f"file,label,{column}", [(path, label, train if s == "train" else held) for path, label, s in ROWS])
    with pytest.raises(InputError, match=f"looks like a split.*{held}.*test="):
        read(write(tmp_path, FLAT | {"all.csv": listed}))
    assert read(f"{tmp_path},split={column},test={held}") == read(tmp_path, train=train, test=held) == expected(ROWS)
    assert read(tmp_path, split="none") == expected(ALL_TRAIN)


@pytest.mark.parametrize(
    "listed",
    [
        table("file,photographer", [(path, ["Ann", "Bo", "Cy"][n % 3]) for n, (path, _, _) in enumerate(ROWS)]),
        table("image,predicted", [(path, "ship" if label == "cat" else "cat") for path, label, _ in ROWS[:8]]),
        table("image,label", [(path, label) for path, label, _ in ROWS[:4]]),
    ],
)
def test_a_table_never_overrules_class_folders_unasked(tmp_path, listed):
    with pytest.raises(InputError, match="layout=folders"):
        read(write(tmp_path, placed("{label}/{name}") | {"notes.csv": listed}))
    assert read(f"{tmp_path},layout=folders") == expected(ALL_TRAIN)
    assert len(read(tmp_path, layout="table")) == listed.count("\n") - 1


def test_another_column_is_not_the_missing_test_label(tmp_path):
    files = {"train.csv": table("id,label", [(path[:2], label) for path, label, _ in ROWS[:8]])}
    files["test.csv"] = table("id,sex", [(path[:2], "fm"[label == "cat"]) for path, label, _ in ROWS[8:]])
    assert read(write(tmp_path, placed("{split}/{name}") | files)) == expected(ROWS[:8])
    assert "4 in test/" in "\n".join(open_dataset(tmp_path).reading)


@pytest.mark.parametrize("folder", ["val_images", "eval_images"])
def test_a_lost_image_is_never_taken_from_another_split(tmp_path, folder):
    files = images(*(f"{home}/{path}" for home in ("train_images", folder) for path, _, _ in ROWS))
    files |= {f"{split}.csv": table("image,label", [row[:2] for row in ROWS]) for split in ("train", "val")}
    (write(tmp_path, files) / folder / "03.png").unlink()
    data = open_dataset(tmp_path, skip_broken=True)
    assert len(data.skipped) == 1 and all(folder in name for name in data.split("val").names)
    for path in (tmp_path / folder).iterdir():
        path.unlink()
    with pytest.raises(InputError, match=r"val\.csv names val images.* missing"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}set/{label}/{name}",
        "{split}2017/{label}/{name}",
        "{label}/{split}/{name}",
        "{label}/{split}_{name}",
        "{split}_{label}_{name}",
    ],
)
def test_splits_are_not_classes(tmp_path, pattern):
    assert read(write(tmp_path, placed(pattern))) == expected(ROWS)


@pytest.mark.parametrize("pattern", ["{split}2017/{name}", "{split}_images/{name}", "images/{name}", "only/{name}"])
def test_images_without_classes_stop(tmp_path, pattern):
    with pytest.raises(InputError, match=r"no labelled images|one class only"):
        read(write(tmp_path, placed(pattern)))


def test_folders_with_other_names_can_be_named_as_splits(tmp_path):
    rows = [(path, label, {"train": "learn", "test": "check"}[split]) for path, label, split in ROWS]
    with pytest.raises(InputError, match="train=NAME,test=NAME"):
        read(write(tmp_path, placed("{split}/{label}/{name}", rows)))
    assert read(f"{tmp_path},train=learn,test=check") == expected(ROWS)


def test_folds_are_not_classes(tmp_path):
    with pytest.raises(InputError, match="images=fold1"):
        read(write(tmp_path, placed("fold1/{split}/{label}/{name}") | placed("fold2/{split}/{label}/{name}")))


def test_a_sheets_name_gives_its_split(tmp_path):
    book = openpyxl.Workbook()
    for title in ("Train", "Test"):
        sheet = book.create_sheet(title)
        for row in (row for row in ROWS if row[2] == title.lower()):
            sheet.append(row[:2])
    book.save(tmp_path / "labels.xlsx")
    assert read(write(tmp_path, FLAT)) == expected(ROWS)


@pytest.mark.parametrize(
    ("header", "cells", "cause"),
    [
        ("target", lambda n: [n * 0.37], "measurements"),
        ("text", lambda n: [f"a photo of thing {n}"], "no labelled images"),
        ("label,split", lambda n: [int(n == 0), "test" if n > 1 else "train"], "placeholder"),
    ],
)
def test_what_is_no_class_is_not_learnt(tmp_path, header, cells, cause):
    with pytest.raises(InputError, match=cause):
        read(
            write(
                tmp_path, FLAT | {"a.csv": table(f"file,{header}", [(path, *cells(n)) for n, path in enumerate(FLAT)])}
            )
        )


def test_a_folder_that_only_holds_the_classes_is_none(tmp_path):
    assert read(write(tmp_path, placed("images/{label}/{name}") | {"meta/about.txt": "Pets"})) == expected(ALL_TRAIN)
    with pytest.raises(InputError, match="images=images"):
        read(write(tmp_path, images("masks/cat/00.png", "masks/ship/01.png")))
    assert read(f"{tmp_path},images=images") == expected(ALL_TRAIN)


def test_headers_over_marks_are_the_classes(tmp_path):
    marks = [(path, int(label == "cat"), int(label == "ship"), 0) for path, label, _ in ROWS]
    assert read(write(tmp_path, FLAT | {"a.csv": table("filename,cat,ship,emu", marks, ", ")})) == expected(ALL_TRAIN)
    with pytest.raises(InputError, match="row 2 gives an image several labels"):
        read(write(tmp_path, {"a.csv": table("filename,cat,ship,emu", [("00.png", 1, 1, 0), *marks[1:]])}))


@pytest.mark.parametrize(
    ("labels", "several"),
    [
        (["spot", "rust", "spot rust"], True),
        (["fish;bird", "cat", "dog"], True),
        (['"fish, bird"', "fish", "bird"], True),
        (
            ["clear primary", "clear water", "haze primary", "clear primary water", "haze water", "haze primary water"],
            True,
        ),
        (["16 0", "7 1 2", "5"], True),
        (["['cat']", "\"['cat', 'old']\""], True),
        (["sea lion", "lion", "cat"], False),
        (["red apple", "green apple", "red pear", "green pear"], False),
    ],
)
def test_several_labels_for_an_image_stop(tmp_path, labels, several):
    rows = [(path, labels[n % len(labels)], "train") for n, (path, _, _) in enumerate(ROWS)]
    write(tmp_path, FLAT | {"a.csv": table("image,labels", [row[:2] for row in rows])})
    if several:
        with pytest.raises(InputError, match="several labels"):
            read(tmp_path)
    else:
        assert read(tmp_path) == expected(rows)


def test_labels_that_differ_only_in_case_stop(tmp_path):
    with pytest.raises(InputError, match="differ only in case: 'Cat', 'cat'"):
        read(write(tmp_path, FLAT | {"a.csv": "00.png,cat\n01.png,Cat\n02.png,ship\n"}))


def test_options_choose_columns(tmp_path):
    rows = [(path, ROWS[n - 1][0], label, "xyz"[n % 3]) for n, (path, label, _) in enumerate(ROWS)]
    write(tmp_path, FLAT | {"a.csv": table("left,right,kind,colour", rows)})
    with pytest.raises(InputError, match="label=kind; label=colour"):
        read(tmp_path, image="left")
    assert read(f"{tmp_path}, image=left, label=Kind") == read(tmp_path, image=1, label=3) == expected(ALL_TRAIN)
    with pytest.raises(InputError, match="label=knid"):
        read(tmp_path, image="left", label="knid")
    with pytest.raises(InputError, match="Did you mean 'label'"):
        read(f"{tmp_path},labels=kind")


def test_wordnet_ids_are_imagenets_classes(tmp_path):
    write(tmp_path, images("n01440764/a.png", "n03126707/b.png", "n02012849-crane/c.png"))
    spelt_out = [f"{name}, or the like" for name in imagenet_names()]
    for names in imagenet_names(), spelt_out:
        assert open_dataset(tmp_path, class_names=names).split("all").labels.tolist() == [0, 134, 517]
    with pytest.raises(InputError, match="not among the classes"):
        open_dataset(tmp_path, class_names=sorted(imagenet_names()))


def test_an_archive_stays_inside_the_cache_and_a_bomb_is_refused(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../escaped.png"), io.BytesIO())
    with pytest.raises(InputError, match=r"a\.tar cannot be unpacked"):
        read(tmp_path / "a.tar")
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("cat/a.png", b"x")
        archive.infolist()[0].file_size = 2**31 - 1
    with pytest.raises(InputError, match="past the limit"):
        read(tmp_path / "b.zip")


SPLIT_NAMES = st.sampled_from(
    [
        ("train", "test"),
        ("Training", "Testing"),
        ("train_set", "test_set"),
        ("TRAIN", "TEST"),
        ("train2020", "test2020"),
    ]
)
CLUTTER = {
    "README.txt": "Photographs of pets, 2024.\nAsk before you copy them.\n",
    "LICENSE": "CC BY",
    "classes.txt": "cat\nship\n",
    "stats.json": json.dumps({"images": 12, "mean": [0.1, 0.2]}),
    "sample_submission.csv": "id,label\n08,cat\n09,cat\n",
    "budget.csv": "item,cost\ncamera,120\nlens,80\n",
    ".DS_Store": b"\0\0",
    "Thumbs.db": b"\xd0\xcf",
    "__MACOSX/cat/._00.png": b"\0\5",
    ".ipynb_checkpoints/00-checkpoint.png": None,
    "~$labels.xlsx": b"\0",
    "notebook.ipynb": "{}",
}


@st.composite
def one_data_set(draw):
    """`ROWS` in some layout and spelling."""
    names = dict(zip(("train", "test"), draw(SPLIT_NAMES), strict=True))
    rows = [(path, label, names[split]) for path, label, split in draw(st.permutations(ROWS))]
    kind = draw(st.sampled_from(["folders", "names", "column", "flag", "tables", "inside", "lists"]))
    if kind in ("folders", "names"):
        patterns = {
            "folders": ["{split}/{label}/{name}", "{label}/{split}/{name}"],
            "names": ["{split}/{label}_{name}"],
        }
        return placed(draw(st.sampled_from(patterns[kind])), rows)
    homes = {"inside": ["{split}/"], "lists": ["images/{label}/"]}.get(
        kind, ["", "images/", "{split}/", "all/{label}/"]
    )
    home = draw(st.sampled_from(homes))
    cell = draw(
        st.sampled_from(["{name}", "{stem}"] + [home + "{name}", "C:/Users/me/" + home + "{name}"] * (kind != "inside"))
    )
    cell = cell.replace("/", draw(st.sampled_from("/\\")))
    header = [draw(st.sampled_from(["image", "File Name", "id"])), draw(st.sampled_from(["label", "Class", "Tierart"]))]
    lines = {split: [] for split in names.values()}
    for path, label, split in rows:
        more = {"column": [split], "flag": [int(split == names["test"])]}.get(kind, [])
        lines[split].append([cell.format(name=path, stem=path[:2], label=label, split=split), label, *more])
    header += {"column": [draw(st.sampled_from(["split", "Set", "type"]))], "flag": ["is_test"]}.get(kind, [])
    if kind == "lists":
        return placed(home + "{name}", rows) | {
            f"{s}.txt": table("", [x[:1] for x in part]) for s, part in lines.items()
        }
    order, ending = (
        draw(st.permutations(range(len(header)))),
        draw(st.sampled_from(["csv", "xlsx", "jsonl", "parquet"])),
    )
    separator, encoding = draw(st.sampled_from(",;\t")), draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))

    def content(part):
        head, *body = ([line[column] for column in order] for line in [header, *part])
        if ending == "csv":
            return table("", [head, *body], separator).encode(encoding)
        if ending == "jsonl":
            return "\n".join(json.dumps(dict(zip(head, line, strict=True))) for line in body)
        return workbook([head, *body]) if ending == "xlsx" else parquet(head, body)

    pattern = {"tables": "{}.", "inside": "{}/metadata."}.get(kind)
    sheets = {pattern.format(s): part for s, part in lines.items()} if pattern else {"labels.": sum(lines.values(), [])}  # noqa: RUF017
    return placed(home + "{name}", rows) | {start + ending: content(part) for start, part in sheets.items()}


@settings(max_examples=250)
@given(one_data_set(), st.sets(st.sampled_from(sorted(CLUTTER))), st.sampled_from(["", "pets/"]), st.booleans())
def test_every_layout_gives_the_same_examples(tmp_path_factory, files, clutter, wrapper, packed):
    root = tmp_path_factory.mktemp("layout")
    files = {name: CLUTTER[name] for name in clutter} | files
    source = write(root / "data", {wrapper + name: content for name, content in files.items()})
    assert read(shutil.make_archive(root / "packed", "zip", source) if packed else source) == expected(ROWS)
