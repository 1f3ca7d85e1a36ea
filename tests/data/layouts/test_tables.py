import re
import unicodedata
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxvision.data.layouts.rows import MAX_BYTES
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.sources import open_dataset
from jaxvision.errors import InputError

ROWS = [("001", "cat"), ("002", "NA"), ("003", "007"), ("004", "cat"), ("005", "Käfer")]
EXPECTED = [(f"train_images/{name}.png", label) for name, label in ROWS]


@pytest.fixture(scope="module")
def home(tmp_path_factory, save_image):
    folder = tmp_path_factory.mktemp("labels")
    for number in range(1, 6):
        save_image(folder / f"train_images/00{number}.png", number)
        save_image(folder / f"val_images/00{number}.png", 10 + number)
    return folder


def lines(template, header=""):
    return header + "".join(template.format(name, label, index) for index, (name, label) in enumerate(ROWS))


def listed(folder, spec=None, split="train"):
    data = open_dataset(spec or folder, val_fraction=0)
    part = data.split(split)
    return [
        (Path(name).relative_to(folder).as_posix(), data.class_names[label])
        for name, label in zip(part.names, part.labels, strict=True)
    ]


def read(home, content):
    (home / "train.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return listed(home)


CLEAN = lines("{0}.png,{1}\n", "image,label\n")
FORMS = {
    "clean": CLEAN,
    **{code: CLEAN.encode(code) for code in ("utf-8-sig", "utf-16", "utf-32")},
    **{f"separator {mark!r}": CLEAN.replace(",", mark) for mark in (";", "\t", "|", " ", ", ", " ; ")},
    **{f"line end {end!r}": CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "\n,\n\n", ",,\n")},
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "titles": "My animals, 2024\nName,Ann\n\n" + CLEAN,
    "title, no header": "My animals\n" + lines("{0}.png,{1}\n"),
    "no header": lines("{0}.png,{1}\n"),
    "no header, index": lines("{2},{0}.png,{1}\n"),
    "quoted": lines('"{0}.png","{1}"\n', '"image","label"\n'),
    "pandas index": lines("{2},{0}.png,{1}\n", ",image,label\n"),
    "pandas twice": lines("{2},{2},{0},{1}\n", ",Unnamed: 0,id,kind\n"),
    "pandas, no names": lines("{2},{0}.png,{1}\n", ",0,1\n"),
    "R": lines("{2},{0}.png,{1}\n", "image,label\n"),
    "label first": lines("{1},{0}.png\n", "Tierart,Datei\n"),
    "other script": lines("{0},{1}\n", "文件,类别\n"),
    "extra columns": lines('x{2},{1},"a, b",{0}.png\n', "owner,Class Name,note,File Name\n"),
    "no endings": lines("{0},{1}\n", "id,breed\n"),
    "no endings or header": lines("{0},{1}\n"),
    "other case": lines("{0}.PNG,{1}\n"),
    "folder": lines("train_images/{0}.png,{1}\n"),
    "folder doubled": lines("labels/train_images/{0}.png,{1}\n"),
    "dot": lines("./train_images/{0}.png,{1}\n"),
    "Windows": lines("train_images\\{0}.png,{1}\n"),
    "another machine": lines("C:\\Users\\Me\\My data\\train_images\\{0}.png,{1}\n"),
    "another Unix": lines("/nowhere/train_images/{0}.png,{1}\n"),
    "two files joined": CLEAN.replace("003.png", "image,label\n003.png"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples(home, form):
    assert read(home, FORMS[form]) == EXPECTED


def test_absolute_paths(home):
    assert read(home, lines(f"{home}/train_images/{{0}}.png,{{1}}\n")) == EXPECTED


@settings(max_examples=100)
@given(
    st.text(st.characters(categories=["L", "N", "P", "S"], exclude_characters=";|"), min_size=1, max_size=6),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_labels_stay_text_in_any_script(home, label, encoding):
    assume(not re.fullmatch(r"\[.*,.*\]|\d+(,+\d+)+", label))  # these are lists of labels
    quoted = '"' + label.replace('"', '""') + '"'
    found = read(home, f"image,label\n001.png,{quoted}\n002.png,another_one\n".encode(encoding))
    assert found[0][1] == unicodedata.normalize("NFC", label)


@pytest.mark.parametrize(("label", "encoding"), [("жук", "cp1251"), ("kočka", "cp1250"), ("Käfer", "cp1252")])
def test_a_code_page_must_be_named(home, label, encoding):
    with pytest.raises(InputError, match=r"train\.csv is not text in Unicode.*encoding="):
        read(home, CLEAN.replace("Käfer", label).encode(encoding))
    assert listed(home, f"{home},encoding={encoding}")[-1][1] == label


def test_a_class_name_is_preferred_to_its_number(home):
    assert read(home, "image,class_id,class\n001,1,b\n002,0,a\n003,1,b\n")[0][1] == "b"


def test_a_column_may_give_the_split(tmp_path, save_image):
    for name in ("train/1.png", "train/2.png", "val/1.png"):
        save_image(tmp_path / name)
    (tmp_path / "all.csv").write_text("split,file,label\ntrain,1.png,a\nValid,1.png,b\ntrain,2.png,b\n")
    assert listed(tmp_path) == [("train/1.png", "a"), ("train/2.png", "b")]
    assert listed(tmp_path, tmp_path / "all.csv", "val") == [("val/1.png", "b")]


def test_names_may_lie_in_their_labels_folders(pets):
    (pets / "labels.csv").write_text("file,label\n00.png,cat\n01.png,dog\n02.png,cat\n")
    assert listed(pets, f"{pets},layout=table") == [("cat/00.png", "cat"), ("dog/01.png", "dog"), ("cat/02.png", "cat")]


def test_a_competitions_unlabelled_files_are_passed_over(tmp_path, save_image):
    for name in ("train/0.png", "train/1.png", "train/2.png", "test/3.png"):
        save_image(tmp_path / name)
    (tmp_path / "train.csv").write_text(",id,label\n0,2,0\n1,0,1\n2,1,1\n")
    (tmp_path / "test.csv").write_text("id\n3\n")
    (tmp_path / "sample_submission.csv").write_text("id,label\n3,0\n")
    assert listed(tmp_path) == [("train/2.png", "0"), ("train/0.png", "1"), ("train/1.png", "1")]
    assert "1 in test/" in "\n".join(open_dataset(tmp_path).reading)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "No column"),
        ("image,label\n", "No column"),
        ("image\n001.png\n", "no labels"),
        ("image,label,owner\n001.png,,a\n002.png,,b\n", "no labels"),
        (CLEAN.replace("NA", '"a\nb"'), "row 3 has a line break"),
        ("image,label\nx.png,a\n", "nowhere"),
        (CLEAN.replace("NA", ""), "row 3 has no label"),
        (CLEAN.replace("NA", "a,b"), "row 3 has 3 cells"),
        (CLEAN.replace("NA", '"NA'), "row 3: .* quotation"),
        (CLEAN + "001.png,dog\n", "row 7: .* but 'cat' in train.csv, row 2"),
        ("image,colour,kind\n001,a,x\n002,a,y\n003,b,y\n", "any of 'colour', 'kind'"),
        (b"PK\x03\x04\0\0\x08\0\x81\x8d", "not text"),
        ("a," * 5000 + "b\n", "over 4,096 columns"),
    ],
)
def test_mistakes_are_named(home, content, message):
    with pytest.raises(InputError, match=message):
        read(home, content)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="128 MiB"):
        open_dataset(tmp_path / "big.csv")


def test_the_same_names_in_two_folders_are_ambiguous(home):
    (home / "list.txt").write_text(CLEAN, "utf-8")
    with pytest.raises(InputError, match=r"train_images/001.png or .*val_images/001.png.*images=train_images"):
        open_dataset(home / "list.txt")
    (home / "list.txt").unlink()


@pytest.mark.parametrize("header", ["", "image,label\n"])
@pytest.mark.parametrize("ending", ["", ".png"])
def test_every_lost_or_broken_image_is_listed_with_its_row(tmp_path, save_image, header, ending):
    for split in ("train", "val"):
        (tmp_path / f"{split}.csv").write_text(header + "".join(f"0{n}{ending},{'ab'[n % 2]}\n" for n in range(5)))
        for number in range(5):
            save_image(tmp_path / f"{split}_images/0{number}.png", number)
    (tmp_path / "train_images/00.png").unlink()  # though val_images has a file of that name
    (tmp_path / "val_images/03.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    with pytest.raises(InputError, match="--skip-broken") as error:
        open_dataset(tmp_path).split("train").images(Preprocess(4, (0,), (1,)))
    assert f"train.csv, row {1 + bool(header)}: {tmp_path}/train_images/00" in str(error.value)
    assert f"val.csv, row {4 + bool(header)}: {tmp_path}/val_images/03.png" in str(error.value)
    data = open_dataset(tmp_path, skip_broken=True)
    assert len(data.skipped) == 2 and data.split("val").labels.tolist() == [0, 1, 0, 0]
    assert len(data.split("train").images(Preprocess(4, (0,), (1,)))) == 4


PIECES = ["001", "002.png", "003.png", "x.png", ",", ",", ";", "\n", "\n", '"', " ", "\t", "label", "image", "split"]
PIECES += ["train", "../", "\\", "/", "\0", "é", "\r", "1", "x" * 300]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join) | st.binary(max_size=40))
def test_anything_gives_examples_or_a_clear_error(home, content):
    (home / "train.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    try:
        assert len(open_dataset(home, skip_broken=True).split("all")) > 0
    except InputError as error:
        assert "train.csv" in str(error)
