"""timm, transformers and torchvision, each against the real library, in narrow sizes and without a network."""

import hashlib
import io
import json
import sys

import numpy as np
import pytest
from PIL import Image

import jaxvision as jv
from jaxvision.convert.exporting import save_timm
from jaxvision.convert.families import CONVERTERS
from jaxvision.convert.state_dicts import to_variables, torch_shapes
from jaxvision.data.decode import load_images
from jaxvision.data.imagenet import imagenet_names
from jaxvision.models.vit import resample_positions
from tests.convert.samples import error, identical, narrow, random_state

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

import torchvision  # noqa: E402

import torch_ref  # noqa: E402

ARCHITECTURES = {name: ours for converter in CONVERTERS.values() for name, ours in converter.in_timm.items()}
TIMM_VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": 12, "num_classes": 5}


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    """Its shape makes the centre crop's offset end in a half, where the libraries round differently."""
    path = tmp_path_factory.mktemp("photo") / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (36, 47, 3), np.uint8)).save(path)
    return path


def preprocessed(classifier, photo):
    return np.asarray(classifier.preprocess(load_images([photo], classifier.preprocess)))[0].transpose(2, 0, 1)


def synthetic(model, **more):
    return jv.Classifier(model, to_variables(model, random_state(model)), **more)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_timm_architecture_is_what_its_name_says(architecture):
    name, options = ARCHITECTURES[architecture]
    model = jv.create_model(name, **options)
    is_vit = name.startswith(("vit", "dinov2"))
    with torch.device("meta"):
        module = timm.create_model(architecture, **({"weight_init": "skip"} if is_vit else {}))
    if is_vit:
        theirs = module.embed_dim, len(module.blocks), module.blocks[0].attn.num_heads, module.norm.eps
        assert theirs == (model.width, model.depth, model.num_heads, model.eps)
        assert (module.patch_embed.img_size[0], module.patch_embed.patch_size[0]) == (
            model.image_size,
            model.patch_size,
        )
        assert (module.global_pool, type(module.blocks[0].mlp.act).__name__) == ("token", "GELU")
    elif name.startswith("resnet"):
        assert tuple(len(getattr(module, f"layer{n}")) for n in (1, 2, 3, 4)) == model.depths
        assert hasattr(module.layer1[0], "conv3") == model.bottleneck
    elif name.startswith("convnext"):
        assert (tuple(len(stage.blocks) for stage in module.stages), module.num_features) == (
            model.depths,
            8 * model.width,
        )
    elif hasattr(model, "specs"):
        blocks = [block.conv_dw for group in module.blocks for block in group if hasattr(block, "conv_dw")]
        theirs = [(conv.groups, conv.kernel_size[0], conv.stride[0]) for conv in blocks]
        assert (theirs, module.bn1.eps) == ([(x.hidden, x.size, x.stride) for x in model.specs], model.eps)
    else:
        assert sum(isinstance(layer, torch.nn.Conv2d) for layer in module.features) == sum(model.depths)


@pytest.mark.parametrize("safe", [True, False])
def test_a_timm_folder_brings_its_preprocessing_and_names(tmp_path, safe, photo, trained, agree):
    module = trained(timm.create_model("vit_tiny_patch16_224", **TIMM_VIT))
    labels = {"label_names": list("edcba")}
    timm.models._hub.save_for_hf(module, tmp_path, labels, TIMM_VIT, safe_serialization=safe)
    classifier = jv.load(tmp_path)
    agree(classifier, module)
    assert classifier.class_names == list("edcba")
    settings = timm.data.resolve_data_config({"input_size": (3, 12, 12)}, model=module)
    assert error(preprocessed(classifier, photo), timm.data.create_transform(**settings)(Image.open(photo))) < 1e-6
    assert jv.from_torch(module).preprocess == classifier.preprocess


@pytest.mark.parametrize(
    "model",
    [
        narrow("vit_b16"),
        narrow("vit_b16", pool="mean", positions="sincos", mlp_width=23, in_channels=1),
        jv.create_model("resnet18", depths=(1, 1, 1, 1), image_size=32, num_classes=5),
    ],
)
def test_timm_loads_what_we_export(tmp_path, model, agree):
    statistics = (0.4,) * model.in_channels, (0.2,) * model.in_channels
    preprocess = jv.Preprocess(model.image_size, *statistics, resize=model.image_size + 5, interpolation="bicubic")
    classifier = synthetic(model, preprocess=preprocess, class_names=list("edcba"))
    save_timm(classifier, tmp_path)
    module = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    agree(classifier, module)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=module))
    assert transform.transforms[0].size == preprocess.resize
    back = jv.load(tmp_path)
    assert (back.preprocess, back.class_names) == (preprocess, classifier.class_names)
    agree(back, module)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (narrow("lenet5"), "timm has no LeNet"),
        (narrow("vit_b16", eps=1e-12), "eps=1e-12"),
        (narrow("resnet50"), "width=4"),
        (narrow("vgg11_bn"), "channels="),
        (jv.create_model("vgg11", image_size=256), "image_size=256"),
    ],
)
def test_what_timm_cannot_build_is_refused(tmp_path, model, cause):
    with pytest.raises(jv.InputError, match=cause):
        save_timm(jv.Classifier(model, {}), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_positions_are_resampled_as_timm_does():
    table = torch.randn(1, 1 + 6 * 6, 8)
    for side in (4, 9):
        theirs = timm.layers.resample_abs_pos_embed(table, [side, side], [6, 6])
        assert error(resample_positions(table.numpy(), side), theirs) < 1e-5


def transformers_vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.ViTConfig(**sizes, image_size=12, patch_size=4, id2label=dict(enumerate("edcba")))
    return transformers.ViTForImageClassification(config), transformers.ViTImageProcessorPil(size=12)


def transformers_resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [16, 32, 64, 128], "depths": [1, 2, 1, 1]}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate("edcba")))
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, rescale_factor=1 / 128)
    return transformers.ResNetForImageClassification(config), processor


@pytest.mark.parametrize("build", [transformers_vit, transformers_resnet])
def test_transformers_as_a_sharded_folder_and_as_a_live_module(tmp_path, build, photo, trained, agree):
    module, processor = build()
    trained(module).save_pretrained(tmp_path, max_shard_size="20KB")
    processor.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    classifier, live = jv.load(tmp_path), jv.from_torch(module)
    agree(classifier, module)
    assert identical(live.variables, classifier.variables)
    assert classifier.class_names == live.class_names == list("edcba")
    assert error(preprocessed(classifier, photo), processor(Image.open(photo))["pixel_values"][0]) < 1e-6


def test_a_transformers_file_implies_its_epsilon_and_defers_to_a_config_beside_it(tmp_path):
    module, _ = transformers_vit()
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    assert jv.load(tmp_path / "pytorch_model.bin", model="vit_b16", depth=2, num_heads=2).model.eps == 1e-12
    (tmp_path / "config.json").write_text(json.dumps(module.config.to_dict() | {"hidden_act": "gelu_new"}))
    assert "jnp.tanh" in {step.word for step in jv.load(tmp_path / "pytorch_model.bin").model.program.steps}


def test_a_standard_size_implies_the_heads_and_old_torchvision_keys_load(tmp_path):
    model = jv.create_model("vit_ti16", image_size=32, num_classes=5)
    renames = {"mlp.0": "mlp.linear_1", "mlp.3": "mlp.linear_2", "heads.head": "heads"}
    state = {key: torch.zeros(shape) for key, shape in torch_shapes(model).items()}
    for old, new in renames.items():
        state = {key.replace(old, new): value for key, value in state.items()}
    torch.save(state, tmp_path / "vit.pth")
    assert jv.load(tmp_path / "vit.pth", model="vit_ti16").model == model
    del state["encoder.pos_embedding"]
    torch.save(state, tmp_path / "vit.pth")
    for name in (None, "vit_ti16"):
        with pytest.raises(jv.InputError, match="pos" if name else "--model"):
            jv.load(tmp_path / "vit.pth", model=name)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_an_exported_file_loads_strictly_and_remembers_what_it_is(cli, tmp_path, suffix, agree):
    from safetensors.torch import load_file

    preprocess = jv.Preprocess(12, (0.5,) * 3, (0.25,) * 3)
    classifier = synthetic(narrow("vit_b16"), preprocess=preprocess, class_names=list("edcba"))
    classifier.save(tmp_path / "saved")
    file = tmp_path / f"out{suffix}"
    assert cli("convert", tmp_path / "saved", file, "--to", "torch").returncode == 0
    state = torch.load(file, weights_only=True) if suffix == ".pt" else load_file(file)
    config = json.loads(file.with_name(file.name + ".json").read_text())
    ours = torch_ref.create_model(config["model"], **config["options"])
    for module in (ours, torchvision.models.VisionTransformer(12, 4, 2, 2, 16, 64, num_classes=5)):
        module.load_state_dict(state, strict=True)
        agree(classifier, module)
    back = jv.load(file)
    assert (back.model, back.preprocess, back.class_names) == (classifier.model, preprocess, list("edcba"))


def test_torchvision_names_go_through_torchvisions_cache(tmp_path, monkeypatch, server, photo):
    weights = torchvision.models.ResNet18_Weights.IMAGENET1K_V1
    module = torchvision.models.resnet18()
    torch.save(module.state_dict(), file := io.BytesIO())
    name = f"resnet18-{hashlib.sha256(file.getvalue()).hexdigest()[:8]}.pth"
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(weights.value, "url", f"{server.url}/{name}")
    for content in (None, b"not what was promised"):
        server.files = {f"/{name}": content} if content else {}
        with pytest.raises(jv.InputError, match=f"Could not download .* put that file at {tmp_path}"):
            jv.load("torchvision:ResNet18_Weights.DEFAULT")
    server.files = {f"/{name}": file.getvalue()}
    classifier = jv.load("torchvision:ResNet18_Weights.IMAGENET1K_V1")
    server.files = {}
    assert torch.equal(jv.to_torch(classifier).fc.weight, torchvision.models.resnet18(weights=weights).fc.weight)
    assert classifier.class_names == weights.meta["categories"] == imagenet_names()
    assert error(preprocessed(classifier, photo), weights.transforms()(Image.open(photo))) < 1e-6
    assert classifier.model == jv.create_model("resnet18")
    with pytest.raises(jv.InputError, match=r"Did you mean 'VGG16_Weights\.IMAGENET1K_V1'"):
        jv.load("torchvision:VGG16_Weights.IMAGENET1K_V9")


def test_any_of_torchvisions_classifiers_is_ported(tmp_path, monkeypatch, trained, agree):
    module = trained(torchvision.models.squeezenet1_1())
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (folder := tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(module.state_dict(), folder / torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2])
    classifier = jv.load("torchvision:SqueezeNet1_1_Weights.DEFAULT", image_size=48)
    agree(classifier, module)
    assert (classifier.preprocess.size, classifier.class_names[0]) == (48, "tench")
    classifier.save(tmp_path / "saved")
    assert jv.load(tmp_path / "saved", num_classes=3)(np.zeros((2, 48, 48, 3), np.float32)).shape == (2, 3)


def test_any_timm_architecture_is_ported_and_goes_back(cli, tmp_path, photo, trained, agree):
    arguments = {"dims": (8, 8, 16, 16), "depths": (1, 1, 1, 1), "kernel_sizes": 3, "drop_path_rate": 0.3}
    module = trained(timm.create_model("convnext_atto", **arguments, num_classes=5))
    module.pretrained_cfg["input_size"] = (3, 64, 64)
    timm.models._hub.save_for_hf(module, tmp_path / "a", model_args=arguments, safe_serialization=True)
    agree(classifier := jv.load(tmp_path / "a"), module)
    words = [step.word for step in classifier.model.program.steps]
    assert words.count("drop_path") == 3 and "transpose" not in words
    classifier.save(tmp_path / "saved")
    assert cli("convert", tmp_path / "saved", tmp_path / "b", "--to", "timm").returncode == 0
    for back in (
        timm.create_model(f"local-dir:{tmp_path / 'b'}", pretrained=True),
        jv.to_torch(jv.load(tmp_path / "saved")),
    ):
        assert all(torch.equal(value, back.state_dict()[key]) for key, value in module.state_dict().items())


def test_a_transformers_backbone_is_ported_under_a_new_head(tmp_path, trained, monkeypatch):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 12, "patch_size": 4}
    module = trained(transformers.Dinov2Model(transformers.Dinov2Config(**sizes, use_swiglu_ffn=True))).eval()
    module.save_pretrained(tmp_path)
    with pytest.raises(jv.InputError, match="no head"):
        jv.load(tmp_path)
    classifier, images = jv.load(tmp_path, num_classes=3, image_size=8), torch.randn(2, 3, 8, 8)
    features = classifier.features(images.permute(0, 2, 3, 1).numpy())
    assert error(features[:, :16], module(images).pooler_output.detach()) < 1e-5
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(jv.InputError, match=r"needs transformers.*\[torch\]"):
        jv.load(tmp_path, num_classes=3)
