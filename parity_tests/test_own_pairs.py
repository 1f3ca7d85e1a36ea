"""`compare` on modules that are not ours."""

import copy
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torchvision

import jaxvision as jv
from jaxvision.parity.twins import random_images, random_twin
from parity_tests.members import NARROW

IMAGES = np.random.default_rng(0).normal(size=(4, 8, 8, 3)).astype(np.float32)


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3, stride=2, padding=1)  # 4x4x4, so that no shape shows the layout
        self.bn = torch.nn.BatchNorm2d(4)
        self.act = torch.nn.ReLU(inplace=True)
        self.fc = torch.nn.Linear(64, 16)
        self.ln = torch.nn.LayerNorm(16)
        self.drop = torch.nn.Dropout(0.5)
        self.out = torch.nn.Linear(16, 5)

    def forward(self, x):
        x = self.act(self.bn(self.conv(x))).flatten(1)
        return self.out(self.drop(torch.nn.functional.gelu(self.ln(self.fc(x)))))


NAMES = ("conv", "bn", "fc", "ln", "out")
AUTOMATIC = ("Conv_0", "BatchNorm_0", "Dense_0", "LayerNorm_0", "Dense_1")


class FlaxNet(nn.Module):
    fault: str = ""
    names: tuple = NAMES

    @nn.compact
    def __call__(self, x, train):
        conv, bn, fc, ln, out = self.names
        x = nn.Conv(4, (3, 3), 2, "SAME" if self.fault == "padding" else 1, dtype=jnp.float32, name=conv)(x)
        x = nn.relu(nn.BatchNorm(not train, momentum=0.99 if self.fault == "momentum" else 0.9, name=bn)(x))
        x = x if self.fault == "flatten" else x.transpose(0, 3, 1, 2)
        x = nn.remat(nn.Dense)(16, name=fc)(x.reshape(len(x), -1))
        x = jax.lax.stop_gradient(x) if self.fault == "gradient" else x
        x = nn.LayerNorm(1e-6 if self.fault == "epsilon" else 1e-5, name=ln)(x)
        x = nn.Dense(5, name=out)(nn.Dropout(0.5, deterministic=not train)(nn.gelu(x, self.fault == "gelu")))
        return nn.log_softmax(x) if self.fault == "log_softmax" else x


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return TorchNet()


def ported(module, names=NAMES):
    params = {}
    for theirs, ours in zip(NAMES, names, strict=True):
        weight, bias = (x.detach().numpy() for x in getattr(module, theirs).parameters())
        weight = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
        params[ours] = {"scale" if weight.ndim == 1 else "kernel": weight, "bias": bias}
    return {"params": params, "batch_stats": {names[1]: {"mean": np.zeros(4), "var": np.ones(4)}}}


def test_a_sound_port_passes_and_nothing_is_changed(module):
    before = copy.deepcopy(module.state_dict())
    report = jv.compare(module, FlaxNet(), ported(module), IMAGES)
    assert report.ok, report
    assert [stage.name for stage in report.stages if stage.name in NAMES] == list(NAMES)
    assert max(report.worst("float64"), report.worst("gradient"), report.trajectory.error) < 1e-9
    assert "biased variance" in str(report)
    assert module.training and not jax.config.jax_enable_x64
    assert all(torch.equal(before[key], tensor) for key, tensor in module.state_dict().items())


@pytest.mark.parametrize("names", [NAMES, AUTOMATIC], ids=["by-name", "by-value"])
@pytest.mark.parametrize(
    ("fault", "layer"), [("padding", 0), ("momentum", 1), ("flatten", 2), ("gradient", 2), ("epsilon", 3), ("gelu", 4)]
)
def test_a_fault_is_found_at_its_layer(module, names, fault, layer):
    report = jv.compare(module, FlaxNet(fault, names), ported(module, names), IMAGES)
    assert not report.ok
    assert report.first_mismatch == names[layer], report


@pytest.mark.parametrize("flipped", [False, True])
def test_a_mapping_in_either_direction(module, flipped):
    pairs = zip(*(AUTOMATIC, NAMES) if flipped else (NAMES, AUTOMATIC), strict=True)
    model, variables = FlaxNet("flatten", AUTOMATIC), ported(module, AUTOMATIC)
    report = jv.compare(module, model, variables, IMAGES, dict(pairs), float64=False)
    assert [(stage.torch_name, stage.name) for stage in report.stages[:-1]] == list(zip(NAMES, AUTOMATIC, strict=True))
    assert report.first_mismatch == "Dense_0"


def test_a_name_that_is_a_coincidence(module):
    names = ("conv", "bn", "out", "ln", "fc")
    report = jv.compare(module, FlaxNet(names=names), ported(module, names), IMAGES, float64=False)
    assert report.ok, report
    assert {stage.name: stage.torch_name for stage in report.stages}["out"] == "fc"


def test_log_probabilities_are_recognised(module):
    report = jv.compare(module, FlaxNet("log_softmax"), ported(module), IMAGES, float64=False)
    assert report.first_mismatch == "(output)"
    assert "log-probabilities" in report.verdict


def test_one_image_in_pytorchs_layout(module):
    image = torch.from_numpy(IMAGES[:1]).permute(0, 3, 1, 2)
    assert jv.compare(module, FlaxNet(), ported(module), image, float64=False).ok


def test_torchvision_against_our_model():
    model = NARROW["vit_ti16"]
    twin, variables = random_twin(model)
    module = torchvision.models.VisionTransformer(24, 8, 2, 3, 48, 80, num_classes=10)
    module.load_state_dict(twin.state_dict())
    compare = partial(jv.compare, module, model, variables, random_images(model))
    assert (report := compare()).ok and report.trajectory, report

    module.encoder.layers[1].mlp[1] = torch.nn.GELU("tanh")
    assert compare().first_mismatch == "block1/fc2"
    mapping = {f"encoder.layers.encoder_layer_{n}": f"block{n}" for n in range(2)}
    assert compare(mapping).first_mismatch == "block1"


def test_training_that_magnifies_rounding_is_no_mismatch():
    """The last maps are 1x1, so BatchNorm sees two values."""
    model = NARROW["resnet18"].clone(image_size=16, depths=(1, 1, 1, 1), fast=False)
    module, variables = random_twin(model)
    report = jv.compare(module, model, variables, random_images(model))
    assert report.ok, report
    assert len(report.trajectory.losses) == 1 and "parts PyTorch from itself" in str(report)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": IMAGES.astype(np.uint8)}, "preprocessed floats"),
        ({"images": IMAGES[:0]}, "preprocessed floats"),
        ({"images": IMAGES * np.nan}, "NaN"),
        ({"images": IMAGES.transpose(0, 3, 1, 2)}, "PyTorch module fails on images of shape .4, 3, 8, 8."),
        ({"variables": {"params": {}}}, "Flax model fails"),
        ({"variables": {"conv": {}}}, 'no "params"'),
        ({"mapping": {"cnov": "conv"}}, "Did you mean 'conv'"),
        ({"model": TorchNet()}, "in that order"),
        ({"steps": -1}, "steps"),
    ],
)
def test_mistakes_are_explained(module, change, message):
    arguments = {"module": module, "model": FlaxNet(), "variables": ported(module), "images": IMAGES}
    with pytest.raises(jv.InputError, match=message):
        jv.compare(**arguments | change)
