"""What a user does next: tables of predictions, features, mirrored views and a review of the labels."""

import csv
import errno
import json
import re
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jaxvision as jv

NAMES = ["=1+1", "고양이, cat", "-2"]


@pytest.fixture(scope="module")
def classifier():
    model = jv.create_model("lenet5", num_classes=3, in_channels=3)
    variables = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    return jv.Classifier(model, variables, jv.Preprocess(32, (0.5,) * 3, (0.05,) * 3), NAMES)


@pytest.fixture
def pictures(classifier, tmp_path, monkeypatch):
    """The working folder has the model, and `photos` with a colour for each class."""
    monkeypatch.chdir(tmp_path)
    classifier.save("model")
    random, paths = np.random.default_rng(0), []
    for number in range(60):
        blotches = random.integers(110, size=(4, 4, 3)) + 120 * np.eye(3)[number % 3]
        paths.append(Path("photos", "test" if number >= 45 else "train", "rgb"[number % 3], f"{number}.png"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(blotches)).resize((40, 40)).save(paths[-1])
    return sorted(paths)


def test_a_table_has_what_predict_gives_and_no_formula(cli, classifier, pictures):
    pictures[0] = pictures[0].rename("@a\nb.png")
    assert cli("predict", "model", *pictures, "--csv", "p.csv", "--top-k", 2).returncode == 0
    with Path("p.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["path", "label", "probability", "label_2", "probability_2"]
    assert [row["path"] for row in rows] == [r"'@a\nb.png", *map(str, pictures[1:])]
    for row, wanted in zip(rows, classifier.predict(pictures), strict=True):
        assert [row["label"], row["label_2"]] == [x["label"].replace("=", "'=") for x in wanted["top"][:2]]
        assert float(row["probability"]) == pytest.approx(wanted["top"][0]["probability"], abs=1e-6)
    assert "--overwrite" in cli("predict", "model", "photos", "--csv", "p.csv").stderr


def test_a_broken_image_loses_no_row_and_shifts_none(cli, classifier, pictures):
    pictures.pop(3).write_text("")
    for done in cli("embed", "model", "photos", "--out", "x.npy"), cli("predict", "model", "photos", "--csv", "p.csv"):
        assert done.returncode == 2 and "the file is empty" in done.stderr
    assert Path("x.txt").read_text().splitlines() == list(map(str, pictures))
    assert len(Path("p.csv").read_text("utf-8").splitlines()) == 60
    np.testing.assert_allclose(np.load("x.npy"), classifier.embed(pictures), atol=1e-5)
    Path("empty.png").touch()
    assert cli("embed", "model", "empty.png", "--out", "y.npy").returncode == 2 and not list(Path().glob("y.*"))


def test_embed_gives_what_the_head_sees(classifier):
    images = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
    np.testing.assert_allclose(classifier.embed(images), classifier.features(classifier.preprocess(images)), atol=1e-5)
    assert classifier.embed([]).shape == (0, 84)


def test_flip_takes_the_mean_of_both_views(classifier):
    images = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    mean = sum(classifier(classifier.preprocess(view)) for view in (images, images[:, :, ::-1])) / 2
    found = [p["top"][0]["probability"] for p in classifier.predict(images, flip=True)]
    np.testing.assert_allclose(found, jax.nn.softmax(mean).max(1), atol=1e-6)
    scores = jv.evaluate(classifier, {"test": (images, NAMES)}, flip=True)
    np.testing.assert_allclose(scores.losses, -np.diag(jax.nn.log_softmax(mean)), atol=1e-5)


def test_a_review_finds_moved_files_and_a_copy_across_splits(cli, pictures):
    moved = [Path("photos/train/r/0.png").rename("photos/train/g/0.png")]
    moved.append(Path("photos/test/b/47.png").rename("photos/test/r/47.png"))
    Image.open("photos/train/g/4.png").resize((33, 33)).save("photos/test/g/copy.jpg", quality=95)
    report = json.loads(cli("review", "model", "--data", "photos", "--json").stdout)
    found = {(Path(x["path"]).name, x["label"], x["suggested"]) for x in report["suspects"]}
    assert found == {("0.png", "g", "r"), ("47.png", "r", "b")}
    assert [(Path(x["path"]).name, Path(x["other"]).name) for x in report["duplicates"]] == [("copy.jpg", "4.png")]
    Path("review.png").write_text("mine")
    assert "2 of 61 labels" in cli("review", "model", "--data", "photos").stdout
    assert Path("review.png").read_text() == "mine" and Image.open("review-2.png").width > 100


def test_bfloat16_is_near_float32_in_every_command(cli, classifier, pictures):
    def printed(*arguments):
        return [json.loads(cli(*arguments, "--json", *flags).stdout) for flags in ([], ["--dtype", "bfloat16"])]

    exact, quick = ([row["top"][0]["probability"] for row in rows] for rows in printed("predict", "model", "photos"))
    assert 0 < np.abs(np.subtract(exact, quick)).max() < 0.01
    assert cli("embed", "model", "photos", "--out", "x.npy", "--dtype", "bfloat16").returncode == 0
    exact, quick = classifier.embed("photos"), np.load("x.npy")
    assert quick.dtype == np.float32 and 0 < np.abs(quick - exact).max() < 0.03 * np.abs(exact).max()
    exact, quick = printed("evaluate", "model", "--data", "photos", "--class-names", "b,g,r")
    assert 0 < abs(exact["loss"] - quick["loss"]) < 0.01


@pytest.mark.parametrize(
    "words", ["embed model photos --out x.npy", "predict model photos --csv x.csv"], ids=["embed", "predict"]
)
def test_a_full_disk_is_named_and_a_termination_leaves_nothing(cli, pictures, monkeypatch, words):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("jaxvision.classifier.title", fill_the_disk)
    assert re.search(r"x\.\w+: No space left on device. Check", cli(*words.split()).stderr)
    monkeypatch.setattr("jaxvision.classifier.title", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert cli(*words.split()).returncode == 143
    assert sorted(path.name for path in Path().iterdir()) == ["model", "photos"]
