"""Runs the code blocks of the README and the docs, among small stand-ins for the data and weights that they name."""

import io
import json
import re
import shlex
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from string import Template

import jax
import numpy as np
import pytest
import timm
import torch
import torchvision
import tyro
from numpy.testing import assert_allclose

import jaxvision as jv
import torch_ref
from jaxvision.cli import train
from jaxvision.cli.main import parse

ROOT = Path(__file__).parents[1]
GUIDES = re.split("^## ", (ROOT / "docs/guides.md").read_text("utf-8"), flags=re.MULTILINE)[1:]
STUDENT, ENGINEER, RESEARCHER, PORTED, LORA, NNX, SERVING = GUIDES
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
pytestmark = pytest.mark.usefixtures("desk")


@pytest.fixture
def shallow_resnet(stand_in, monkeypatch):
    """ResNet-18 has half its blocks, in torchvision too."""
    models = torchvision.models
    monkeypatch.setattr(models, "resnet18", partial(models.ResNet, models.resnet.BasicBlock, [1, 1, 1, 1]))
    stand_in("timm/resnet18.a1_in1k", "resnet18", depths=(1, 1, 1, 1))


@pytest.fixture
def follow(cli):
    """Runs a page's blocks in order, and returns the names that they define."""

    def run(page, smaller=SMALLER):
        names, variables = {}, {}
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
            if language == "python":
                exec(block, names)
            lines = {"console": r"^\$ (.*)", "sh": r".+"}.get(language, "(?!)")
            for line in re.findall(lines, block.replace("\\\n", ""), re.MULTILINE):
                words = shlex.split(Template(line).safe_substitute(variables), comments=True)
                if re.fullmatch(r"[A-Z]+=.*", words[0]):
                    variables.update([words[0].split("=", 1)])
                elif words[0] != "jaxvision" or "--coordinator" in words:
                    check_without_running(words)
                else:
                    extra = " ".join(flags for key, flags in smaller.items() if f" {key}" in line.split("#")[0])
                    done = cli(*words[1:], *extra.split())
                    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
                    if language == "console" and words[1] == "summary":
                        assert block.partition("\n")[2] in done.stdout
        return names

    return run


def check_without_running(words):
    """For what installs, benchmarks, runs these tests or needs a second host: its target and its flags exist."""
    match [word for word in words if not word.startswith("JAXVISION_")]:
        case ["jaxvision", "train", *flags]:
            train.to_config(parse(train, flags, "jaxvision train"))
        case ["python", "-m", module, *flags]:
            main = import_module(f"{module}.__main__" if (ROOT / module.replace(".", "/")).is_dir() else module).main
            tyro.cli(wraps(main)(lambda *_, **__: None), args=flags)
        case ["make", target, *_]:
            assert f"\n{target}:" in page("Makefile")
        case ["pip", "install", wanted]:
            assert f"\n{wanted.strip('.[]')} = [" in page("pyproject.toml")
        case ["pytest", *arguments]:
            assert any((ROOT / argument).exists() for argument in arguments)
        case other:
            assert other[0] in ("source", "export"), words


def page(name):
    return (ROOT / name).read_text("utf-8")


def test_the_classic_workflows(follow, stand_in):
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


def test_the_ported_backbone(follow):
    names = follow(PORTED)
    inside = names["model"].apply(names["variables"], names["images"], method=lambda self, x: self.backbone(x))
    theirs = names["module"](torch.from_numpy(names["images"]).permute(0, 3, 1, 2))
    assert_allclose(inside, theirs.detach().permute(0, 2, 3, 1), atol=1e-5)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(names["gradients"]))


def test_lora(follow, stand_in):
    stand_in("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "vit_ti16", depth=1, width=12)
    names = follow(LORA)
    before, after = (x.variables["params"]["block0"] for x in (names["base"], jv.load("lora-merged")))
    change = after["attention"]["qkv"]["kernel"] - before["attention"]["qkv"]["kernel"]
    assert np.linalg.matrix_rank(change, tol=1e-6) == 4 and (after["fc1"]["kernel"] == before["fc1"]["kernel"]).all()
    assert np.mean(names["losses"][-10:]) < names["losses"][0]


def test_nnx(follow, stand_in):
    stand_in("timm/resnet18.a1_in1k", "resnet18", depths=(1, 1, 1, 1), width=2)
    names = follow(NNX)
    assert_allclose(names["features"], names["pretrained"].features(names["images"]), rtol=1e-4, atol=1e-5)
    assert names["losses"][-1] < names["losses"][0]


def test_serving(follow, stand_in):
    stand_in("timm/resnet18.a1_in1k", "resnet18", depths=(1, 1, 1, 1), width=2)
    app, statuses = follow(SERVING)["app"], []

    def post(body):
        request = {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        return json.loads(app(request, lambda status, _: statuses.append(status[:3]))[0])

    ours = jv.load("timm/resnet18.a1_in1k").predict("photo.jpg")[0]["top"][0]
    served = post(Path("photo.jpg").read_bytes())
    assert served == {"label": ours["label"], "probability": pytest.approx(ours["probability"], abs=1e-5)}
    assert "error" in post(b"no image") and statuses == ["200", "400"]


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


def test_the_readme(follow, backbones, monkeypatch):
    quick = {"plots": False, "image_size": 28, "freeze": "body"}
    monkeypatch.setitem(vars(jv), "TrainConfig", partial(jv.TrainConfig, **quick))
    names = follow(page("README.md"), HEAD_ALONE)
    assert names["result"].classifier.class_names == ["scratched", "sound"] and Path("mine.pt").is_file()
    assert jv.load("squeezenet-jax").model.num_classes == 1000


def test_the_api_page(follow):
    assert follow(page("docs/api.md"))["state"].step == 10


def test_the_models_page(follow, stand_in):
    stand_in("timm/resnet18.a1_in1k", "resnet18", depths=(1, 1, 1, 1), width=2)
    names = follow(page("docs/models.md"))
    assert names["features"].shape == (2, 128) and names["logits"].shape == (4, 3)
    assert Path("otter-explained.png").is_file() and set(names["best"]) < set("abc")


@pytest.mark.parametrize("name", ["architecture", "data", "gpu", "layouts", "performance"])
def test_a_page_that_trains_nothing(follow, name):
    follow(page(f"docs/{name}.md"))


@pytest.mark.slow
def test_the_training_page(follow, stand_in, backbones):
    stand_in("timm/resnet18.a1_in1k", "resnet18", depths=(1, 1, 1, 1), width=2)
    stand_in("timm/vgg16.tv_in1k", "vgg16", channels=(2,) * 5, hidden=4)
    smaller = {
        "train": "--sanity-check --no-plots --option fast=false",
        "train --data photos/ ": "--image-size 28",
        "--model resnet18": "--image-size 32 --option depths=1,1,1,1 --option width=2",
        "--model alexnet": SMALLER["--recipe alexnet"],
        "--model vit": "--image-size 32 --option depth=1 --option width=16",
    }
    assert follow(page("docs/training.md"), smaller)["result"].accuracy > 0.9


@pytest.mark.slow
def test_the_converting_page(follow, shallow_resnet):
    torch.save({"state_dict": torchvision.models.resnet18(num_classes=2).state_dict()}, "last.ckpt")
    Path("my_lenet.py").write_text("import torch_ref\nLeNet = lambda classes: torch_ref.create_model('lenet5')")
    torch.save(torch_ref.create_model("lenet5").state_dict(), "lenet.pt")
    names = follow(page("docs/converting.md"), {"last.ckpt": "--option depths=1,1,1,1"})
    assert names["logits"].shape == (1, 1000) and jv.load("saved").class_names == ["cat", "dog"]


@pytest.mark.slow
def test_the_porting_page(follow, monkeypatch):
    layers = "nn.Conv2d(3, 4, 3), nn.Mish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)"
    Path("net.py").write_text(f"from torch import nn\nNet = lambda: nn.Sequential({layers})")
    monkeypatch.syspath_prepend(".")
    torch.save(import_module("net").Net().state_dict(), "last.pt")
    small = {"embed_dim": 8, "depth": 1, "num_heads": 1, "img_size": 32}
    module = timm.create_model("vit_tiny_patch16_224", **small)
    timm.models._hub.save_for_hf(
        module, "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", model_args=small, safe_serialization=True
    )
    follow(page("docs/porting.md"), {"hub": "--image-size 32"})
    assert "class Model" in Path("source/model.py").read_text()


@pytest.mark.slow
def test_the_parity_page(follow, shallow_resnet, capsys):
    text = page("docs/parity.md")
    names = follow(text, {"parity": "--no-float64", "resnet50": "--image-size 32 --option width=2"})
    assert names["pair"].ok and "First mismatch: block1" in capsys.readouterr().out
