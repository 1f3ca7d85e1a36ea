"""The published counts and shapes, and the commands that print them."""

import json

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxvision as jv
from jaxvision.models import MODELS
from jaxvision.models.options import option_types
from jaxvision.summary import forward_flops, summarize


@pytest.mark.parametrize(
    ("name", "classes", "parameters"),
    [
        ("lenet5", 10, 61_706),
        ("alexnet", 10, 58_322_314),
        ("alexnet_tv", 1000, 61_100_840),
        ("vgg16", 1000, 138_357_544),
        ("vgg16", 10, 134_301_514),
        ("vit_b16", 10, 85_806_346),
        ("resnet50", 1000, 25_557_032),
    ],
)
def test_parameter_counts(cli, name, classes, parameters):
    summary = json.loads(cli("summary", name, "--num-classes", classes, "--json").stdout)
    assert summary["parameters"] == sum(layer["parameters"] for layer in summary["layers"]) == parameters


def test_lenet_stages():
    shapes = [layer.shape for layer in summarize(MODELS["lenet5"]).layers]
    assert shapes == [(28, 28, 6), (14, 14, 6), (10, 10, 16), (5, 5, 16), (1, 1, 120), (120,), (84,), (10,)]


def test_alexnet_stages():
    summary = summarize(jv.create_model("alexnet", num_classes=10))
    assert summary.input_shape == (227, 227, 3)
    assert [(layer.shape, layer.parameters) for layer in summary.layers if layer.name != "flatten"] == [
        ((55, 55, 96), 34_944),
        ((27, 27, 96), 0),
        ((27, 27, 256), 614_656),
        ((13, 13, 256), 0),
        ((13, 13, 384), 885_120),
        ((13, 13, 384), 1_327_488),
        ((13, 13, 256), 884_992),
        ((6, 6, 256), 0),
        ((4096,), 37_752_832),
        ((4096,), 16_781_312),
        ((10,), 40_970),
    ]


def test_vit_stages_and_flops():
    layers = summarize(MODELS["vit_b16"]).layers
    assert [layer.shape for layer in layers] == [(197, 768)] * 13 + [(768,), (1000,)]
    block = 2 * 197 * (4 * 768**2 + 2 * 768 * 3072 + 2 * 197 * 768)
    assert [layer.flops for layer in layers] == [2 * 196 * 768 * 768, *[block] * 12, 0, 2 * 768 * 1000]


def test_flops_do_not_depend_on_the_lowering():
    model = jv.create_model("resnet18", remat=True, dtype="bfloat16")
    assert forward_flops(model) == forward_flops(jv.create_model("resnet18", fast=False)) == 2 * 1_814_073_344


def test_no_weights_are_allocated():
    before = sum(x.nbytes for x in jax.live_arrays())
    assert summarize(jv.create_model("vgg11", hidden=1 << 20)).weight_bytes > 4e12
    assert sum(x.nbytes for x in jax.live_arrays()) - before < 1e6


def test_the_table(cli):
    lines = [line.split() for line in cli("summary", "lenet5", "--option", "hidden=10").stdout.splitlines()]
    assert ["conv1", "28x28x6", "156", "235,200"] in lines
    assert ["fc1", "10", "1,210", "2,400"] in lines


def test_the_catalogue(cli):
    lines = [line.split() for line in cli("models").stdout.splitlines()]
    assert [line[0] for line in lines[1:]] == list(MODELS)
    assert ["vgg16", "224x224x3", "1000", "138,357,544", "30.941"] in lines


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vgg61"], "Did you mean"),
        (["lenet5", "--num-classes", "0"], "num_classes"),
        (["alexnet", "--image-size", "32"], "at least 67"),
        (["vit_b16", "--image-size", "100"], "multiple of 16"),
        (["vit_b16", "--option", "heads=3"], "num_heads"),
    ],
)
def test_mistakes(cli, arguments, message):
    result = cli("summary", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


VALUES = (
    st.integers(-1, 40) | st.floats() | st.booleans() | st.text(max_size=3) | st.lists(st.integers(0, 3), max_size=5)
)


@given(st.sampled_from(["lenet5", "alexnet", "vgg11_bn", "vit_compact", "resnet18"]), st.data())
def test_any_options_give_a_summary_or_a_clear_error(name, data):
    options = data.draw(st.dictionaries(st.sampled_from(list(option_types(type(MODELS[name])))), VALUES, max_size=2))
    try:
        summary = summarize(jv.create_model(name, **options))
    except jv.InputError:
        return
    assert all(min(layer.shape) > 0 for layer in summary.layers)
    assert summary.flops == sum(layer.flops for layer in summary.layers)
