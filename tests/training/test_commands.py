"""`jaxvision train` and `evaluate`, the recipes and their scripts."""

import json
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jaxvision as jv
from jaxvision.cli import train as train_command
from jaxvision.models.stages import variable_shapes
from jaxvision.training.recipes import RECIPES

SCRIPTS = Path(__file__).parents[2] / "scripts"
VIT = {"width": 8, "depth": 1, "num_heads": 2, "mlp_width": 8}
VGG = {"channels": (2, 2, 2, 2, 2), "hidden": 4, "image_size": 32}


def option_flags(options):
    return [word for name, value in options.items() for word in ("--option", f"{name}={json.dumps(value)}")]


def test_with_no_flags_lenet_learns_the_digits(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = cli("train")
    assert trained.returncode == 0 and "images/s" in trained.stderr and "runs/lenet5-digits" in trained.stdout
    folder = tmp_path / "runs/lenet5-digits"
    scores = json.loads(cli("evaluate", folder, "--data", "digits", "--json").stdout)
    assert scores["accuracy"] >= 0.97 and scores == json.loads((folder / "result.json").read_text())["scores"]
    assert {path.stem for path in folder.glob("plots/*.png")} == {"samples", "curves", "confusion", "predictions"}

    shown = cli("evaluate", folder, "--data", "digits", "--split", "val", "--limit", 50, "--plots", "pictures")
    assert "val accuracy" in shown.stdout and "50 images" in shown.stdout and "precision" in shown.stdout
    assert (tmp_path / "pictures/confusion.png").exists()
    assert cli("evaluate", folder, "--data", "digits", "--plots", "pictures").returncode == 2
    assert cli("train", "--resume").stdout == trained.stdout
    assert "already holds a run" in cli("train", "--out", folder).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "vgg"], "Unknown model"),
        (["--data", "./nowhere"], "nowhere"),
        (["--epochs", "0"], "--epochs must be"),
        (["--augment.hflip", "2"], "hflip must be"),
        (["--option", "colour=3"], "Unknown LeNet option"),
        (["--recipe", "vgg16-finetune"], "--data"),
        (["--out", __file__], "already exists as a file"),
    ],
)
def test_a_mistake_gets_one_message(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    result = cli("train", *flags)
    assert result.returncode == 2 and message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def stl10(tmp_path_factory, blobs):
    folder = tmp_path_factory.mktemp("stl10") / "stl10_binary"
    folder.mkdir()
    for seed, name in enumerate(("train", "test")):
        images, labels = blobs(30, 96, 3, 10, seed)
        images.transpose(0, 3, 2, 1).tofile(folder / f"{name}_X.bin")
        (labels + 1).astype(np.uint8).tofile(folder / f"{name}_y.bin")
    return folder.parent


@pytest.fixture(scope="module")
def animals(tmp_path_factory, blobs):
    folder = tmp_path_factory.mktemp("animals")
    for seed, split in enumerate(("train", "val")):
        (folder / f"{split}_images").mkdir()
        rows = ["file,label"]
        for number, (image, label) in enumerate(zip(*blobs(9, 140, 3, seed=seed), strict=True)):
            Image.fromarray(image[:, :130]).save(folder / f"{split}_images/{number}.jpg")
            rows.append(f"{number}.jpg,{['$cat$', '강아지', '007'][label]}")
        (folder / f"{split}.csv").write_text("\n".join(rows), "utf-8")
    return folder


def test_broken_images_are_all_named_before_training(cli, tmp_path):
    for name in "cat/1.png", "cat/2.png", "dog/3.png", "dog/4.png":
        (path := tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    result = cli("train", "--data", tmp_path / "pets", "--out", tmp_path / "run")
    assert result.returncode == 2 and all(f"{number}.png" in result.stderr for number in range(1, 5))
    assert not (tmp_path / "run").exists()


@pytest.fixture
def script(monkeypatch, cli, tmp_path):
    """Runs a script's sanity check in this process. `cli` undoes what the script does to logging."""

    def run(name, *flags):
        monkeypatch.setattr(train_command, "restart_with_allocator", lambda: None)
        monkeypatch.setattr(sys, "argv", [name, "--sanity-check", "--out", str(tmp_path / "run"), *map(str, flags)])
        return runpy.run_path(str(SCRIPTS / name), run_name="__main__")["result"]

    return run


def narrow_weights(folder, name, options):
    """Stands in for a download."""
    model, random = jv.create_model(name, **options), np.random.default_rng(0)
    variables = jax.tree.map(lambda like: random.normal(0, 0.2, like.shape).astype(like.dtype), variable_shapes(model))
    jv.Classifier(model, variables, jv.Preprocess.imagenet(32, 36)).save(folder)
    return ["--weights", folder]


def assert_one_batch(result, recipe):
    assert [row["step"] for row in result.history] == [1] and result.scores["examples"] <= result.config.batch_size
    assert result.config.epochs == RECIPES[recipe].epochs and np.isfinite(result.scores["loss"])


def test_the_lenet_script(script, capsys):
    assert_one_batch(script("train_lenet_mnist.py", "--data", "digits", "--no-plots"), "lenet-mnist")
    assert "The hardest class is" in capsys.readouterr().out


def test_the_alexnet_script(script):
    narrow = option_flags({"channels": (2, 2, 2, 2, 2), "hidden": 4, "image_size": 67, "fast": False})
    assert_one_batch(script("train_alexnet_mnist.py", "--data", "digits", "--no-plots", *narrow), "alexnet-mnist")


def test_the_vgg_script_with_an_exact_resize_and_the_datas_statistics(script, animals, tmp_path, cli):
    flags = ["--resize", 40, 40, "--normalize", "data", "--augment.crop", "random", "--batch-size", 4]
    flags += [*narrow_weights(tmp_path / "weights", "vgg16", VGG), "--option", "fast=false", "--freeze", "conv5_2"]
    result = script("train_vgg16_finetune.py", "--data", animals, *flags)
    assert_one_batch(result, "vgg16-finetune")
    saved = jv.load(result.folder)
    assert saved.class_names == ["$cat$", "007", "강아지"] and saved.preprocess.resize == (40, 40)
    predicted = [entry["top"][0]["index"] for entry in saved.predict(animals / "val_images")]
    assert jv.evaluate(saved, animals).predictions.tolist() == predicted


@pytest.mark.parametrize("recipe", ["vit-stl10", "vit-stl10-finetune"])
def test_the_vit_script_on_files_in_the_format_of_stl10(script, stl10, tmp_path, recipe):
    flags = option_flags(VIT)
    if RECIPES[recipe].weights:
        flags = narrow_weights(tmp_path / "weights", "vit_ti16", VIT | {"image_size": 32})
    result = script("train_vit_stl10.py", "--recipe", recipe, "--data", stl10, "--no-plots", *flags)
    assert_one_batch(result, recipe)
    assert result.scores["split"] == "test" and len(result.classifier.class_names) == 10


def test_a_script_words_a_mistake(script, capsys):
    with pytest.raises(SystemExit, match="2"):
        script("train_lenet_mnist.py", "--epochs", 0)
    assert "--epochs must be" in capsys.readouterr().err


@pytest.mark.real_data
def test_lenet_on_mnist_and_the_same_predictions_in_pytorch(real_data, tmp_path):
    torch = pytest.importorskip("torch")
    result = jv.train(jv.TrainConfig(model="lenet5", data=real_data / "mnist", out=tmp_path))
    assert result.accuracy >= 0.992 and result.scores["examples"] == 10_000
    preprocess = result.classifier.preprocess
    images = np.array(preprocess(jv.open_dataset(real_data / "mnist").split("test").images(preprocess)))
    with torch.no_grad():
        theirs = jv.to_torch(result.classifier).eval()(torch.from_numpy(images).permute(0, 3, 1, 2)).argmax(1)
    assert jv.evaluate(result.classifier, real_data / "mnist").predictions.tolist() == theirs.tolist()
