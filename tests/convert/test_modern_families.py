"""DINOv2, ConvNeXt, MobileNetV3 and EfficientNet, from each library that has them and back."""

from functools import partial

import numpy as np
import pytest

import jaxvision as jv
from jaxvision.convert.exporting import save_timm
from jaxvision.models import describe
from tests.convert.samples import error

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

import torchvision.models as tv  # noqa: E402

VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": 20}
DINOV2 = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 20, "patch_size": 4}
SHALLOW = (1, 1, 2, 1)
IN_TIMM = {
    "vit_small_patch14_dinov2": ("dinov2_s14", VIT),
    "vit_small_patch14_reg4_dinov2": ("dinov2_s14", VIT),
    "convnext_atto": ("convnext_atto", {"depths": SHALLOW, "dims": (4, 8, 16, 32), "drop_path_rate": 0.2}),
    "mobilenetv3_small_100": ("mobilenet_v3_small", {"drop_rate": 0.1}),
}


@pytest.mark.parametrize("architecture", IN_TIMM)
def test_from_timm_without_pytorch_and_back_bit_for_bit(architecture, tmp_path, trained, agree):
    name, arguments = IN_TIMM[architecture]
    module = trained(timm.create_model(architecture, **arguments, num_classes=5))
    module.pretrained_cfg["input_size"] = (3, *[arguments.get("img_size", 64)] * 2)
    timm.models._hub.save_for_hf(module, tmp_path / "a", model_args=arguments, safe_serialization=True)
    agree(classifier := jv.load(tmp_path / "a"), module)
    assert type(classifier.model) is type(jv.create_model(name))
    save_timm(classifier, tmp_path / "b")
    back = timm.create_model(f"local-dir:{tmp_path / 'b'}", pretrained=True).state_dict()
    assert all(torch.equal(value, back[key]) for key, value in module.state_dict().items())
    assert jv.load(tmp_path / "b").model == classifier.model


@pytest.mark.parametrize("kind", ["Dinov2", "Dinov2WithRegisters"])
def test_dinov2_takes_any_size_as_transformers_does(kind, tmp_path, trained):
    config = getattr(transformers, f"{kind}Config")(**DINOV2, num_labels=3)
    module = trained(getattr(transformers, f"{kind}ForImageClassification")(config)).eval()
    module.save_pretrained(tmp_path)
    for classifier in jv.load(tmp_path), jv.from_torch(module, example=torch.randn(1, 3, 12, 12)):
        assert classifier.model.position_grid == 5
        for size in (20, 20), (13, 30):
            images = torch.randn(2, 3, *size)
            assert error(classifier(images.permute(0, 2, 3, 1).numpy()), module(images).logits.detach()) < 1e-5


def test_a_resampled_table_and_a_class_position_beside_registers_go_to_timm(tmp_path, trained, agree):
    import torch_ref

    options = {"width": 16, "depth": 1, "num_heads": 2, "patch_size": 4, "position_grid": 5, "antialias": False}
    module = trained(torch_ref.create_model("dinov2_s14", **options, registers=2, image_size=12, num_classes=3))
    classifier = jv.from_torch(module, preprocess=jv.Preprocess(12, (0,) * 3, (1,) * 3))
    save_timm(classifier, tmp_path)
    agree(classifier, timm.create_model(f"local-dir:{tmp_path}", pretrained=True))


def test_convnext_from_transformers(tmp_path, trained, agree):
    config = transformers.ConvNextConfig(hidden_sizes=[4, 8, 16, 32], depths=list(SHALLOW), num_labels=3)
    (module := trained(transformers.ConvNextForImageClassification(config))).save_pretrained(tmp_path)
    agree(classifier := jv.load(tmp_path, image_size=40), module)
    assert (classifier.model.width, classifier.model.eps) == (4, 1e-12)


def small_convnext():
    rows = zip((4, 8, 16, 32), (8, 16, 32, None), SHALLOW, strict=True)
    return tv.ConvNeXt([tv.convnext.CNBlockConfig(*row) for row in rows], 0.3, num_classes=3)


def small_efficientnet():
    rows, _ = tv.efficientnet._efficientnet_conf("efficientnet_b0", width_mult=0.25, depth_mult=0.3)
    return tv.EfficientNet(rows, 0.1, num_classes=3)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (small_convnext, {"width": 4, "drop_path": 0.3}),
        (small_efficientnet, {"design": "efficient", "dropout": 0.1, "drop_path": 0.2}),
        pytest.param(
            partial(tv.mobilenet_v3_small, width_mult=0.5, num_classes=3),
            {"width_percent": 50, "eps": 1e-3, "momentum": 0.01},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_live_torchvision_module_becomes_the_hand_written_model(build, options, trained):
    classifier = jv.from_torch(module := trained(build()), example=torch.randn(1, 3, 64, 64))
    assert describe(classifier.model)[1].items() >= options.items()
    back = jv.to_torch(classifier).state_dict()
    assert all(np.array_equal(value, back[key]) for key, value in module.state_dict().items())
