"""A port computes and trains as its source does, or is refused with a remedy that works."""

import json
import re
import shlex
from functools import partial

import numpy as np
import pytest
from PIL import Image

import jaxvision as jv
from jaxvision.convert.exporting import save_timm
from jaxvision.convert.readers.checkpoints import read_checkpoint
from jaxvision.data.decode import load_images
from jaxvision.ported.model import Ported
from tests.convert.samples import NARROW, error, identical

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("seeded")

from torch import nn  # noqa: E402

import torch_ref  # noqa: E402
from tests.convert import own_models as own  # noqa: E402

VIT = {"embed_dim": 16, "depth": 3, "num_heads": 2, "patch_size": 4, "img_size": 12, "num_classes": 5}
HF_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
HF_VIT |= {"image_size": 12, "patch_size": 4, "num_labels": 5}
SHALLOW = {"layers": (1, 1, 1, 1), "num_classes": 5}
PLAIN = jv.Preprocess(32, (0.5,) * 3, (0.25,) * 3)
timm_vit = partial(timm.create_model, "vit_tiny_patch16_224", **VIT)


def hf_vit(**settings):
    return transformers.ViTForImageClassification(transformers.ViTConfig(**HF_VIT, **settings))


def resnet(**parts):
    module = torch_ref.create_model("resnet50", num_classes=5, **NARROW["resnet50"])
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def each(module, kind, **settings):
    for part in module.modules():
        vars(part).update(settings if isinstance(part, kind) else {})
    return module


def hooked(module, hook):
    module.layer2[0].register_forward_hook(lambda part, _, x: hook(part, x))
    return module


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.mark.parametrize(
    ("build", "rates"),
    [
        (partial(timm_vit, drop_path_rate=0.2, attn_drop_rate=0.1), {"drop_path": 0.2, "attention_dropout": 0.1}),
        (partial(timm_vit, pos_drop_rate=0.3, proj_drop_rate=0.3), {"dropout": 0.3, "drop_path": 0}),
        (partial(timm.create_model, "resnet18", **SHALLOW, drop_path_rate=0.3), {"drop_path": 0.3}),
        (partial(hf_vit, attention_probs_dropout_prob=0.25), {"attention_dropout": 0.25, "dropout": 0}),
        (own.vgg, {"dropout": 0}),
    ],
)
def test_rates_are_carried(build, rates):
    model = jv.from_torch(build()).model
    assert {name: getattr(model, name) for name in rates} == pytest.approx(rates)


@pytest.mark.parametrize(
    ("build", "waiver"),
    [
        (partial(timm_vit, drop_rate=0.1), {"dropout": 0}),
        (partial(hf_vit, hidden_dropout_prob=0.2), {"dropout": 0.2}),
        (lambda: resnet(fc=nn.Sequential(nn.Dropout(), nn.Linear(128, 5))), {"drop_path": 0}),
        (lambda: each(resnet(), nn.BatchNorm2d, momentum=0.01), None),
        (lambda: hooked(resnet(), lambda part, x: x + torch.randn_like(x) if part.training else x), None),
        (lambda: hooked(resnet(), lambda _, x: x.detach()), None),
        (lambda: each(own.vgg(), nn.MaxPool2d, ceil_mode=True), None),
    ],
)
def test_what_a_family_would_train_or_resize_differently_is_ported(build, waiver):
    model = jv.from_torch(build()).model
    assert isinstance(model, Ported) and not model.program.untrainable
    if waiver:
        model = jv.from_torch(build(), **waiver).model
        assert all(getattr(model, name) == rate for name, rate in waiver.items())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_check_holds_where_the_caller_records_no_gradients(context):
    with context():
        assert jv.from_torch(resnet()).model.num_classes == 5
        model = jv.from_torch(hooked(resnet(), lambda _, x: x.detach())).model
        assert isinstance(model, Ported) and not model.program.untrainable


def test_a_configs_rates_are_carried_both_ways_or_ported(tmp_path):
    rates = {"drop_path_rate": 0.2, "attn_drop_rate": 0.1}
    timm.models._hub.save_for_hf(timm_vit(), tmp_path / "a", model_args=VIT | rates, safe_serialization=True)
    save_timm(jv.load(tmp_path / "a"), tmp_path / "b")
    back = timm.create_model(f"local-dir:{tmp_path / 'b'}", pretrained=True)
    assert (back.blocks[-1].drop_path1.drop_prob, back.blocks[0].attn.attn_drop.p) == pytest.approx((0.2, 0.1))
    hf_vit(hidden_dropout_prob=0.2).save_pretrained(tmp_path / "c")
    assert {step.args[1] for step in jv.load(tmp_path / "c").model.program.steps if step.word == "dropout"} == {0.2}
    assert jv.load(tmp_path / "c", dropout=0).model.dropout == 0


@pytest.mark.parametrize("name", NARROW)
def test_a_bare_file_needs_a_name_and_the_proposed_flags_work(cli, tmp_path, name):
    torch.save(torch_ref.create_model(name, **NARROW[name]).state_dict(), file := tmp_path / "bare.pt")
    refused = cli("convert", file, tmp_path / "out")
    assert refused.returncode == 2 and "That assumes" in refused.stderr and "--module" in refused.stderr
    flags = re.search(r"pass (--model .*?) \(in Python", refused.stderr)[1]
    flags = re.sub(r"(\w+)=\.\.\.", lambda asked: f"{asked[1]}={NARROW[name][asked[1]]}", flags)
    assert cli("convert", file, tmp_path / "out", *shlex.split(flags)).returncode == 0
    advised = set(re.findall(r"--[a-z-]+", cli("train", "--weights", file, "--out", tmp_path / "run").stderr))
    assert "--model" in advised and advised <= set(re.findall(r"--[a-z-]+", cli("train", "--help-all").stdout))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: resnet(conv1=nn.Conv2d(3, 4, 3, bias=False)), "3x3 instead of 7x7, as for CIFAR"),
        (partial(timm.create_model, "resnext50_32x4d", **SHALLOW), "ResNeXt"),
        (partial(timm.create_model, "resnet18d", **SHALLOW), "as in resnet18d"),
        (partial(timm.create_model, "convnextv2_atto", depths=(1, 1, 1, 1)), "ConvNeXt V2"),
        (partial(timm.create_model, "mobilenetv2_035"), "neither MobileNetV3 nor EfficientNet"),
    ],
)
def test_a_relative_of_a_family_is_named(tmp_path, build, cause):
    torch.save(build().state_dict(), tmp_path / "a.pt")
    for name in (None, "resnet18"):
        with pytest.raises(jv.InputError, match=cause):
            jv.load(tmp_path / "a.pt", model=name)


def test_a_head_of_several_layers_makes_way_for_a_new_one(tmp_path):
    module = resnet(fc=nn.Sequential(nn.Dropout(), nn.Linear(128, 7), nn.ReLU(), nn.Linear(7, 3)))
    torch.save(module.state_dict(), file := tmp_path / "a.pt")
    shape = {"model": "resnet50", "depths": (1, 2, 1, 1), "width": 4}
    with pytest.raises(jv.InputError, match=r"several layers.*new_head=True"):
        jv.load(file, **shape)
    back = jv.to_torch(jv.load(file, **shape, new_head=True))
    assert back.num_classes == 3 and torch.equal(back.layer4[0].conv3.weight, module.layer4[0].conv3.weight)
    head = jv.load(file, module=module, num_classes=4).variables["params"]["fc"]
    assert np.array_equal(head["1"]["kernel"], module.fc[1].weight.detach().T) and head["3"]["kernel"].shape == (7, 4)


def test_commands_do_not_answer_with_an_untrained_head(cli, tmp_path, photo):
    jv.from_torch(resnet(), preprocess=PLAIN).save(tmp_path / "saved")
    done = cli("predict", tmp_path / "saved", photo, "--num-classes", 3)
    assert (done.returncode, done.stdout) == (2, "") and "would answer at random" in done.stderr
    jv.from_torch(timm_vit()).save(tmp_path / "vit")
    assert "made for pool=cls, not mean" in cli("predict", tmp_path / "vit", photo, "--pool", "mean").stderr
    jv.from_torch(hf_vit(layer_norm_eps=1e-6)).save(tmp_path / "bare")
    assert (
        "how their images were preprocessed" in cli("convert", tmp_path / "bare", tmp_path / "t", "--to", "timm").stderr
    )


def test_one_logit_gives_its_sigmoid(photo, trained):
    module = trained(nn.Sequential(resnet(fc=nn.Linear(128, 1)), nn.Sigmoid())).eval()
    classifier = jv.from_torch(module, image_size=32, preprocess=PLAIN, class_names=["sound", "cracked"])
    pixels = load_images([photo], PLAIN)
    chance = module(torch.tensor(np.asarray(PLAIN(pixels))).permute(0, 3, 1, 2)).item()
    top = {guess["label"]: guess["probability"] for guess in classifier.predict(photo)[0]["top"]}
    assert 0.01 < chance < 0.99 and top == pytest.approx({"cracked": chance, "sound": 1 - chance}, abs=1e-5)
    scores = jv.evaluate(classifier, {"test": (pixels, ["sound"])})
    assert scores.loss == pytest.approx(-np.log(1 - chance), abs=1e-4) and scores.accuracy == (chance < 0.5)


def probabilities(module, transform, photo):
    return module.eval()(transform(Image.open(photo))[None]).softmax(1)[0].detach().numpy()


def ours(classifier, photo):
    return [guess["probability"] for guess in sorted(classifier.predict(photo)[0]["top"], key=lambda g: g["index"])]


def timms(folder, photo):
    module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    return probabilities(module, timm.data.create_transform(**timm.data.resolve_data_config(model=module)), photo)


def test_a_model_tuned_on_small_images_answers_alike_in_timm(tmp_path, photo, trained):
    start = jv.from_torch(trained(timm_vit()))
    data = np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8), np.arange(20) % 5
    config = jv.TrainConfig(image_size=24, epochs=1, freeze="body", plots=False, out=tmp_path / "run")
    result = jv.train(config, start, data)
    assert jv.evaluate(result.classifier, data).loss == pytest.approx(result.scores["loss"], rel=1e-5)
    save_timm(result.classifier, tmp_path / "timm")
    assert error(ours(result.classifier, photo), timms(tmp_path / "timm", photo)) < 1e-5
    small = jv.Classifier(start.model, start.variables, jv.Preprocess(12, (0.5,) * 3, (0.5,) * 3, crop=8))
    with pytest.raises(jv.InputError, match="through 8 pixels"):
        save_timm(small, tmp_path / "small")


def test_a_dynamic_vit_runs_at_its_input_size(tmp_path, photo, trained):
    arguments = VIT | {"dynamic_img_size": True, "patch_size": [4, 4]}
    module = trained(timm.create_model("vit_tiny_patch16_224", **arguments))
    module.pretrained_cfg["input_size"] = (3, 20, 20)
    timm.models._hub.save_for_hf(module, tmp_path, model_args=arguments, safe_serialization=True)
    for classifier in jv.load(tmp_path), jv.from_torch(module):
        assert error(ours(classifier, photo), timms(tmp_path, photo)) < 1e-5


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("preprocessor_config.json", {"do_normalize": None}, None),
        ("preprocessor_config.json", {"do_rescale": None}, None),
        ("preprocessor_config.json", {"size": 12, "default_to_square": False}, "shortest_edge"),
        (
            "preprocessor_config.json",
            {"size": 14, "default_to_square": False, "do_center_crop": True, "crop_size": 12},
            None,
        ),
        ("preprocessor_config.json", {"do_flip_channel_order": True}, "do_flip_channel_order=True"),
        ("config.json", {"rope_theta": 100}, None),
    ],
)
def test_transformers_settings_are_honoured_or_refused(tmp_path, photo, file, settings, cause):
    hf_vit().save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size=12).save_pretrained(tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | settings))
    if cause:
        with pytest.raises(jv.InputError, match=cause):
            jv.load(tmp_path)
        return
    theirs = transformers.ViTImageProcessorPil.from_pretrained(tmp_path)(Image.open(photo))["pixel_values"][0]
    preprocess = jv.load(tmp_path).preprocess
    assert error(preprocess(load_images([photo], preprocess))[0].transpose(2, 0, 1), theirs) < 1e-6


@pytest.mark.parametrize("zipped", [True, False])
def test_a_negation_that_pytorch_put_off_is_made(tmp_path, zipped):
    state = {"conv.weight": torch.randn(2, 2, 2, 2)._neg_view()}
    torch.save(state, file := tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert identical(
        read_checkpoint(file)[0],
        {key: x.resolve_neg().numpy() for key, x in torch.load(file, weights_only=False).items()},
    )


@pytest.mark.parametrize("words", ["export m.pt", "convert m.onnx --to torch", "convert m.TFLITE"])
def test_an_ending_that_names_another_format_stops(cli, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    command, *rest = words.split()
    done = cli(command, "saved", *rest)
    assert done.returncode == 2 and "ends in ." in done.stderr and not any(tmp_path.iterdir())
