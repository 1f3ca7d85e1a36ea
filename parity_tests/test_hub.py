"""Pretrained weights against the libraries that publish them, from the image file on."""

import csv
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

import jaxvision as jv
from jaxvision.convert.exporting import save_timm

pytestmark = pytest.mark.hub

REPOSITORIES = [
    "timm/vgg16.tv_in1k",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
    "timm/convnext_tiny.fb_in22k_ft_in1k",
    "timm/mobilenetv3_large_100.ra_in1k",
    "timm/efficientnet_b0.ra_in1k",
]


def error(ours, theirs):
    return float(np.abs(np.asarray(ours) - theirs.numpy()).max() / theirs.abs().max())


def library(repository):
    """The publisher's own forward pass and its own preprocessing of one Pillow image."""
    if repository.startswith("timm/"):
        import timm

        module = timm.create_model(f"hf-hub:{repository}", pretrained=True).eval()
        return module, timm.data.create_transform(**timm.data.resolve_data_config(model=module))
    import transformers

    module = transformers.AutoModelForImageClassification.from_pretrained(repository).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")
    return lambda x: module(x).logits, lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


@pytest.fixture(scope="module", params=REPOSITORIES)
def pair(request):
    return jv.load(request.param), *library(request.param)


@pytest.fixture(scope="module")
def photographs(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photographs")
    with tarfile.open(real_data / "imagenet-photos.tar") as archive:
        archive.extractall(folder, filter="data")
    with (folder / "imagenet-photos" / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    rows = rows[: int(os.environ.get("JAXVISION_TEST_PHOTOGRAPHS", len(rows)))]
    return {folder / "imagenet-photos" / row["image"]: int(row["class_index"]) for row in rows}


@torch.no_grad()
def test_logits(pair):
    classifier, forward, _ = pair
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    found = error(classifier(images.permute(0, 2, 3, 1).numpy()), forward(images))
    print(f"logits: {found:.1e}")
    assert found < 1e-4


@pytest.mark.real_data
@torch.no_grad()
def test_probabilities_from_the_image_file_on(pair, photographs):
    classifier, forward, transform = pair
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in photographs])
    theirs = torch.cat([forward(batch) for batch in images.split(8)]).softmax(1).numpy()
    predictions = classifier.predict(photographs, top_k=1000)
    ours = [[guess["probability"] for guess in sorted(p["top"], key=lambda g: g["index"])] for p in predictions]
    best = np.array([prediction["top"][0]["index"] for prediction in predictions])
    print(f"probabilities: {np.abs(ours - theirs).max():.1e}, correct: {sum(best == list(photographs.values()))}")
    assert best.tolist() == theirs.argmax(1).tolist()
    assert np.abs(ours - theirs).max() < 1e-3
    assert classifier.class_names[0].startswith("tench")


@torch.no_grad()
def test_vgg16_goes_back_to_timm_and_torchvision(tmp_path):
    import timm
    import torchvision

    classifier = jv.load("timm/vgg16.tv_in1k")
    save_timm(classifier, tmp_path)
    original = library("timm/vgg16.tv_in1k")[0]
    exported = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).state_dict()
    assert all(torch.equal(value, exported[key]) for key, value in original.state_dict().items())
    with torch.device("meta"):
        module = torchvision.models.vgg16().eval()
    module.load_state_dict(jv.to_torch(classifier).state_dict(), strict=True, assign=True)
    images = torch.randn(1, 3, 224, 224)
    assert error(module(images), original(images)) < 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("target", ["jax", "torch"])
def test_converting_vgg16_takes_under_three_times_its_size(tmp_path, target):
    """`ru_maxrss` would not do: a new process inherits its parent's."""
    script = "import atexit; from jaxvision.cli.main import main"
    script += "; atexit.register(lambda: print(open('/proc/self/status').read())); main()"
    command = [sys.executable, "-c", script, "convert", "timm/vgg16.tv_in1k", tmp_path / "out", "--to", target]
    status = subprocess.run(
        command, check=True, capture_output=True, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
    assert int(status.stdout.partition("VmHWM:")[2].split()[0]) * 1024 < 3 * 553e6


@pytest.mark.real_data
@torch.no_grad()
@pytest.mark.parametrize("repository", ["facebook/dinov2-small", "timm/vit_small_patch14_reg4_dinov2.lvd142m"])
def test_dinov2_features_from_the_image_file_on(repository, photographs):
    import timm
    import transformers

    paths, classifier = list(photographs)[:4], jv.load(repository, num_classes=2, image_size=224)
    images = [Image.open(path).convert("RGB") for path in paths]
    if repository.startswith("timm/"):
        module = timm.create_model(f"hf-hub:{repository}", pretrained=True, img_size=224).eval()
        transform = timm.data.create_transform(**timm.data.resolve_data_config({"img_size": 224}, model=module))
        theirs = module(torch.stack([transform(image) for image in images]))
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")
        tokens = transformers.AutoModel.from_pretrained(repository)(**processor(images, return_tensors="pt"))[0]
        theirs = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    assert error(classifier.embed(paths), theirs) < 1e-4
