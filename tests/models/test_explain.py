import shutil
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import jaxvision as jv
from jaxvision.explain import attention_rollout, cam_stage, explain, grad_cam
from jaxvision.models.stages import record_stages


def test_grad_cam_before_a_global_pool_is_the_heads_own_map(random_variables):
    model = jv.create_model("resnet18", num_classes=3, image_size=96, width=4, depths=(1, 1, 1, 1))
    variables, classes = random_variables(model), np.array([2, 1])
    images = np.random.default_rng(0).normal(size=(2, 96, 96, 3)).astype(np.float32)
    variables["params"]["head"]["kernel"] += 0.1  # so that some region speaks for each class
    heat, stages = jax.jit(lambda v, x: (grad_cam(model, v, x, classes), record_stages(model, v, x)))(variables, images)
    expected = np.einsum("bhwc,cb->bhw", stages["layer4_0"], variables["params"]["head"]["kernel"][:, classes]).clip(0)
    assert_allclose(heat, expected / expected.max((1, 2), keepdims=True), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "stage"), [("lenet5", "conv2"), ("alexnet", "conv5"), ("vgg16", "conv5_3"), ("resnet18", "layer4_1")]
)
def test_the_default_stage(name, stage):
    assert cam_stage(jv.create_model(name)) == stage


@pytest.mark.parametrize("pool", ["cls", "mean"])
def test_rollout_is_the_product_of_the_blocks(random_variables, pool):
    model = jv.create_model("vit_compact", image_size=12, width=16, depth=3, mlp_width=8, pool=pool)
    variables, images = random_variables(model), np.random.default_rng(0).normal(size=(1, 12, 12, 3)).astype(np.float32)
    _, state = jax.jit(partial(model.apply, mutable=["attention"]))(variables, images)
    product = np.eye(10)
    for weights in jax.tree.leaves(state["attention"]):
        product = (np.asarray(weights)[0].mean(0) + np.eye(10)) / 2 @ product
    expected = (product[0] if pool == "cls" else product.mean(0))[1:].reshape(1, 3, 3)
    assert_allclose(jax.jit(partial(attention_rollout, model))(variables, images), expected / expected.max(), rtol=1e-5)


@pytest.mark.parametrize(("label", "index"), [("2", 0), (2, 2), ("1", 1), ("cat", 2)])
def test_a_label_is_a_name_before_it_is_an_index(saved, label, index):
    classifier = jv.load(saved / "lenet")
    found = explain(classifier, saved / "a b.png", label)
    (guess,) = [guess for guess in classifier.predict(saved / "a b.png")[0]["top"] if guess["index"] == index]
    assert (found.label, found.probability) == (guess["label"], pytest.approx(guess["probability"], abs=1e-5))


@pytest.mark.parametrize(
    ("model", "flags", "method"), [("lenet", ["--label", "$a^$"], "Grad-CAM"), ("vit", [], "rollout")]
)
def test_the_command(cli, saved, tmp_path, monkeypatch, model, flags, method):
    monkeypatch.chdir(tmp_path)
    assert method in cli("explain", saved / model, saved / "a b.png", *flags).stdout
    with Image.open("a b-explained.png") as picture:
        assert np.asarray(picture).std() > 10
    again = cli("explain", saved / model, saved / "a b.png")
    assert again.returncode == 2 and "--overwrite" in again.stderr


@pytest.mark.parametrize(
    ("model", "image", "flags", "message"),
    [
        ("lenet", "missing.png", [], "missing.png"),
        ("lenet", "lenet/config.json", [], "config.json"),
        ("lenet", "a b.png", ["--label", "3"], "from 0 to 2"),
        ("lenet", "a b.png", ["--stage", "fc1"], "conv1, pool1, conv2, pool2"),
        ("vit", "a b.png", ["--label", "1"], "same for every class"),
        ("bare", "a b.png", [], "--mean"),
    ],
)
def test_mistakes(cli, saved, tmp_path, model, image, flags, message):
    result = cli("explain", saved / model, saved / image, "--out", tmp_path / "out.png", *flags)
    assert result.returncode == 2 and message in result.stderr
    assert not any(tmp_path.iterdir())


def test_the_image_is_never_replaced(cli, saved, tmp_path):
    image = shutil.copy(saved / "a b.png", tmp_path)
    assert "image itself" in cli("explain", saved / "lenet", image, "--out", image, "--overwrite").stderr
