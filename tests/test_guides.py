"""Runs the code blocks of the README and the docs, among small stand-ins for the data and weights that they name."""

import json
import re
import shlex
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import jaxvision as jv
from jaxvision.convert.state_dicts import to_variables
from jaxvision.data import sources
from tests.convert.samples import random_state

ROOT = Path(__file__).parents[1]
GUIDES = re.split("^## ", (ROOT / "docs/guides.md").read_text("utf-8"), flags=re.MULTILINE)[1:]
STUDENT, ENGINEER, RESEARCHER = GUIDES
SET_UP = ("make ", "source ", "pip ")  # the only other lines that a shell block may have
PLAIN = "--optimizer sgd --no-augment --option fast=false"  # the quickest to compile
# Flags for the commands that contain each key.
SMALLER = {
    "train": f"--sanity-check --no-plots {PLAIN}",
    "--recipe alexnet": "--image-size 67 --option channels=2,2,2,2,2 --option hidden=4",
    "--recipe vgg16": "--freeze body",
    "--recipe vit": "--option depth=1 --option width=16",
    "--weights": "--freeze body",
    "parity": "--no-float64",
}


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch):
    """The working folder. A folder called `mnist` or `stl10` takes the place of that download."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "list_tfds", lambda name, _: pytest.fail(f"{name} has no stand-in"))
    random, sideways = np.random.default_rng(0), Image.Exif()
    sideways[0x0112] = 6

    def save(path, size, mode="RGB"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(random.integers(256, size=(3, 4, 3), dtype=np.uint8))
        blotches.resize(size).convert(mode).save(path, exif=sideways)

    for number in range(10):
        label = ["sound", "scratched"][number % 2]
        save(f"mnist/{number % 2}/{number}.png", (28, 28), "L")
        save(f"stl10/{label}/{number}.png", (96, 96))
        save(f"photos/{label}/IMG_{number}.JPG", (400, 300))
        for split in ("train", "val"):
            save(f"animals/{split}_images/{number}.jpg", (60, 50))
            with Path(f"animals/{split}.csv").open("a") as table:
                print(f"{number}.jpg,{label}", file=table)
    save("photo.jpg", (400, 300))
    save("otter.jpg", (400, 300))


@pytest.fixture
def stand_in():
    """Saves small random weights under a hub id, which is then a path. With `timm/` here, none goes to the hub."""
    Path("timm").mkdir()

    def save(hub_id, name, **options):
        model = jv.create_model(name, image_size=32, num_classes=3, **options)
        variables = to_variables(model, random_state(model))
        jv.Classifier(model, variables, jv.Preprocess.imagenet(32, 36, "bicubic"), list("abc")).save(hub_id)

    return save


@pytest.fixture
def shallow_resnet(stand_in, monkeypatch):
    """ResNet-18 has half its blocks, in torchvision too."""
    models = pytest.importorskip("torchvision").models
    monkeypatch.setattr(models, "resnet18", partial(models.ResNet, models.resnet.BasicBlock, [1, 1, 1, 1]))
    stand_in("timm/resnet18.a1_in1k", "resnet18", depths=(1, 1, 1, 1))


@pytest.fixture
def follow(cli):
    """Runs a page's blocks in order, and returns the names that they define."""

    def run(page, smaller=SMALLER):
        names = {}
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
            if language == "python":
                exec(block, names)
                continue
            for line in re.findall(r"^\$ (.*)" if language == "console" else r".+", block, re.MULTILINE):
                if not line.startswith(SET_UP):
                    program, *words = shlex.split(line, comments=True)
                    extra = " ".join(flags for key, flags in smaller.items() if f" {key}" in line.split("#")[0])
                    done = cli(*words, *extra.split())
                    assert (program, done.returncode) == ("jaxvision", 0), f"{line}\n{done.stdout}{done.stderr}"
                    if language == "console" and words[0] == "summary":
                        assert block.partition("\n")[2] in done.stdout
        return names

    return run


def page(name):
    return (ROOT / name).read_text("utf-8")


def test_the_classic_workflows(follow, stand_in):
    pytest.importorskip("torch")
    stand_in("timm/vgg16.tv_in1k", "vgg16", channels=(2,) * 5, hidden=4)
    follow(STUDENT)
    models = {json.loads(path.read_text())["model"] for path in Path("runs").glob("*/config.json")}
    assert models == {"lenet5", "alexnet", "vgg16", "vit_compact"}


def assert_the_team_gets_our_probabilities(names):
    ours = {guess["label"]: guess["probability"] for guess in jv.load("runs/mine").predict("photo.jpg")[0]["top"]}
    assert names["probabilities"] == pytest.approx(ours, abs=1e-5) and min(ours.values()) > 1e-3


def test_the_hand_over(follow, shallow_resnet):
    assert_the_team_gets_our_probabilities(follow(ENGINEER))


@pytest.mark.hub
def test_the_hand_over_with_the_real_weights(follow):
    assert_the_team_gets_our_probabilities(follow(ENGINEER, {"train": "--epochs 1"}))


def test_the_backbone(follow, stand_in):
    stand_in("timm/resnet18.a1_in1k", "resnet18", depths=(1, 1, 1, 1), width=2)
    names = follow(RESEARCHER)
    # The model starts from the pretrained features, whatever `init` drew.
    grafted = jax.jit(partial(names["model"].apply, method=lambda self, x: self.backbone.features(x)))
    assert_allclose(grafted(names["variables"], names["images"]), names["features"], rtol=1e-4, atol=1e-5)
    assert names["losses"][-1] < names["losses"][0]
    stem = np.asarray(names["gradients"]["backbone"]["stem"]["conv"]["kernel"])
    assert stem.shape == (8, 7, 7, 3, 2) and np.ptp(stem, axis=0).all()


@pytest.fixture
def backbones(stand_in):
    for scale in "small", "base":
        options = {"width": 8, "depth": 1, "num_heads": 1, "position_grid": 2}
        stand_in(f"timm/vit_{scale}_patch14_reg4_dinov2.lvd142m", "dinov2_s14", **options)


HEAD_ALONE = {"train": "--no-plots --image-size 28 --freeze body"}


def test_the_photographs_page(follow, backbones):
    pytest.importorskip("onnxruntime")
    follow(page("docs/photographs.md"), HEAD_ALONE)
    assert np.load("features.npy").shape == (10, 8) and Path("mine.onnx").is_file()


def test_the_readme(follow, shallow_resnet, backbones):
    names = follow(page("README.md"), HEAD_ALONE)
    assert names["logits"].shape == (1, 1000) and Path("mine.pt").is_file()


def test_the_api_page(follow):
    assert follow(page("docs/api.md"))["state"].step == 10


def test_the_models_page(follow, stand_in):
    stand_in("timm/resnet18.a1_in1k", "resnet18", depths=(1, 1, 1, 1), width=2)
    names = follow(page("docs/models.md"))
    assert names["features"].shape == (2, 128) and names["logits"].shape == (4, 3)
    assert Path("otter-explained.png").is_file() and set(names["best"]) < set("abc")
