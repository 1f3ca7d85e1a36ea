"""Untrained weights follow the same distributions in jaxvision, torch_ref and torchvision."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
import torchvision.models as tv
from scipy.stats import ks_2samp

import torch_ref
from jaxvision.convert.state_dicts import to_state_dict
from jaxvision.models import create_model, describe
from jaxvision.models.stages import blank_images

# Wide enough that even a bias has the samples to show its distribution.
WIDE = {
    "lenet5": {"channels": (64, 64, 64), "hidden": 256, "num_classes": 256, "image_size": 16},
    "alexnet": {"channels": (32, 32, 64, 64, 32), "hidden": 128, "image_size": 67},
    "alexnet_tv": {"channels": (64, 64, 64, 64, 64), "hidden": 128},
    "vgg11": {"depths": (1, 1, 1, 1, 1), "channels": (32, 16, 16, 16, 16), "hidden": 128},
    "vgg11_bn": {"depths": (1, 1, 1, 1, 1), "channels": (32, 16, 16, 16, 16), "hidden": 128},
    "vit_ti16": {"depth": 1},
    "resnet18": {"depths": (1, 1, 1, 1), "width": 16},
    "dinov2_s14": {"depth": 1, "registers": 4},
    "convnext_atto": {"depths": (1, 1, 1, 1)},
    "efficientnet_b0": {"depth_percent": 10, "width_percent": 50},
}


def same_distribution(ours, theirs):
    ours, theirs = (np.asarray(x, np.float64).ravel()[:50_000] for x in (ours, theirs))
    if not np.ptp(theirs):
        return np.array_equal(ours, theirs)
    spread = abs(np.log(ours.std() / theirs.std()))
    return spread < 5 / np.sqrt(ours.size) and ks_2samp(ours, theirs, method="asymp").pvalue > 1e-5


def differing(ours, theirs):
    assert ours.keys() == theirs.keys()
    return [key for key in theirs if not same_distribution(ours[key], theirs[key])]


@pytest.mark.parametrize("name", WIDE)
def test_flax_draws_as_the_reference_does(name):
    model = create_model(name, **WIDE[name])
    key = jax.random.key(0, impl="rbg")  # it compiles in a fraction of the default generator's time
    variables = jax.jit(model.init)(key, np.zeros(blank_images(model).shape, np.float32))
    torch.manual_seed(0)
    module = torch_ref.create_model(name, **describe(model)[1])
    assert differing(to_state_dict(model, variables), module.state_dict()) == []


@pytest.mark.parametrize(
    ("name", "options", "build"),
    [
        ("alexnet_tv", {}, tv.alexnet),
        ("vgg11_bn", {}, tv.vgg11_bn),
        ("vit_ti16", {"depth": 1}, partial(tv.VisionTransformer, 224, 16, 1, 3, 192, 768)),
        ("resnet18", {}, tv.resnet18),
        ("convnext_tiny", {}, tv.convnext_tiny),
        ("mobilenet_v3_small", {}, tv.mobilenet_v3_small),
        ("efficientnet_b0", {}, tv.efficientnet_b0),
    ],
    ids=["alexnet", "vgg", "vit", "resnet", "convnext", "mobilenet", "efficientnet"],
)
def test_the_reference_draws_as_torchvision_does(name, options, build):
    torch.manual_seed(0)
    assert differing(torch_ref.create_model(name, **options).state_dict(), build().state_dict()) == []


def test_the_check_sees_a_truncated_normal():
    key, shape = jax.random.key(0), (200, 200)
    normal = jax.nn.initializers.variance_scaling(2, "fan_in", "normal")(key, shape)
    reference = torch.empty(shape).normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    assert same_distribution(normal, reference)
    assert not same_distribution(jax.nn.initializers.he_normal()(key, shape), reference)
