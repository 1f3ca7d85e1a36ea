import json

import numpy as np
from PIL import Image


def test_counts_statistics_faults_and_copies(cli, tmp_path, save_image):
    root = tmp_path / "data"
    pixels = [
        save_image(root / f"train/{label}/{n}.png", n) for n, label in enumerate(["$\\x$", "b\x1b[0m", "b\x1b[0m"])
    ]
    save_image(root / "val/$\\x$/same.bmp", 0)
    save_image(root / "val/$\\x$/other.png", 9, (5, 7))
    (root / "val/$\\x$/broken.jpg").write_bytes(b"\xff\xd8\xff")

    done = cli("inspect", root, "--json")
    found = json.loads(done.stdout)
    assert done.returncode == 1 and "layout folders" in found["reading"][0]
    assert found["counts"] == {"train": {"$\\x$": 1, "b\x1b[0m": 2}, "val": {"$\\x$": 2, "b\x1b[0m": 0}}
    assert found["sizes"] == [[12, 10, 4], [5, 7, 1]]
    values = np.reshape(pixels, (-1, 3)) / 255
    np.testing.assert_allclose([found["mean"], found["std"]], [values.mean(0), values.std(0)])
    assert len(found["broken"]) == 1 and "broken.jpg" in found["broken"][0]
    assert found["duplicates"] == [
        [["train", str(root / "train/$\\x$/0.png")], ["val", str(root / "val/$\\x$/same.bmp")]]
    ]
    assert Image.open(found["grid"]).format == "PNG"

    text = cli("inspect", root).stdout
    assert "        3        2  (all)" in text and "\x1b" not in text and "same.bmp (val)" in text


def test_the_grid_replaces_a_file_only_when_asked(cli, pets, tmp_path):
    (out := tmp_path / "grid.png").write_text("mine")
    assert cli("inspect", pets, "--out", out).returncode == 2 and out.read_text() == "mine"
    assert cli("inspect", pets, "--out", out, "--overwrite").returncode == 0 and Image.open(out).width > 500


def test_a_folder_of_nothing_but_broken_images(cli, tmp_path):
    for label in "ab":
        (tmp_path / label).mkdir()
        (tmp_path / label / "1.jpg").touch()
    done = cli("inspect", tmp_path)
    assert done.returncode == 1 and "the file is empty" in done.stdout
