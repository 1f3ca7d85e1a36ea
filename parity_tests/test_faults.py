"""Each check fails when a fault is planted, and `compare` names the stage that holds it."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import torch

import jaxvision as jv
from jaxvision.models.stages import replace_stage
from jaxvision.parity.compare import make_pair
from jaxvision.parity.trajectory import Optimizers, follow
from jaxvision.parity.twins import random_images, random_twin
from parity_tests.members import NARROW

VIT, ALEXNET, LENET = NARROW["vit_ti16"], NARROW["alexnet"], NARROW["lenet5"]
VGG_BN = NARROW["vgg11_bn"].clone(depths=(1, 1, 1, 1, 1), channels=(4, 4, 4, 4, 4), image_size=32)


def tanh_gelu(module, params):
    module.encoder.layers["encoder_layer_1"].mlp[1] = torch.nn.GELU("tanh")


def wrong_epsilon(module, params):
    module.encoder.layers["encoder_layer_0"].ln_2.eps = 1e-5


def swapped_keys_and_queries(module, params):
    qkv = params["block1"]["attention"]["qkv"]
    for name, tensor in qkv.items():
        q, k, v = np.split(tensor, 3, axis=-1)
        qkv[name] = np.concatenate([k, q, v], axis=-1)


def wrong_head_count(module, params):
    module.encoder.layers["encoder_layer_0"].self_attention.num_heads = 6


def transposed_kernel(module, params):
    params["conv2"]["kernel"] = params["conv2"]["kernel"].transpose(1, 0, 2, 3)


def lost_padding(module, params):
    module.conv1.padding = (1, 1)
    module.conv3.stride = (2, 2)


def not_a_number(module, params):
    params["fc1"]["bias"] = params["fc1"]["bias"] * np.nan


def wrong_momentum(module, params):
    module.features[9].momentum = 0.01


def planted(model, fault=lambda module, params: None, **options):
    module, variables = random_twin(model)
    fault(module, variables["params"])
    return jv.compare(module, model, variables, random_images(model, batch=3), **options)


@pytest.mark.parametrize(
    ("model", "fault", "stage", "symptom"),
    [
        (VIT, tanh_gelu, "block1", "output is off"),
        (VIT, wrong_epsilon, "block0", "output is off"),
        (VIT, swapped_keys_and_queries, "block1", "output is off"),
        (VIT, wrong_head_count, "block0", "output is off"),
        (LENET, transposed_kernel, "conv2", "output is off"),
        (LENET, lost_padding, "conv1", "shape is 3x30x30x6 / 3x28x28x6"),
        (LENET, not_a_number, "fc1", "not finite"),
        (VGG_BN, wrong_momentum, "conv3_1", "drifts apart in training"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_planted_fault(model, fault, stage, symptom):
    report = planted(model, fault)
    assert (report.ok, report.first_mismatch) == (False, stage), report
    assert symptom in report.verdict


def test_wrong_flatten_order(monkeypatch):
    monkeypatch.setattr("jaxvision.models.alexnet.flatten", lambda x: x.reshape(len(x), -1))
    report = planted(ALEXNET, float64=False)
    assert report.first_mismatch == "flatten"
    assert "another order" in report.verdict


def test_wrong_gradient():
    with replace_stage("pool1", lambda x: 0.5 * (x + jax.lax.stop_gradient(x))):
        report = planted(LENET)
    assert report.first_mismatch == "conv1"
    assert "gradient is off by 5.0e-01" in report.verdict


def test_a_fault_on_the_unobserved_path_alone():
    def intercept(method, args, kwargs, context):
        watched = context.module.is_mutable_collection("intermediates") if context.module.scope else True
        return method(*args, **kwargs) if watched or context.method_name != "features" else 1.01 * method(*args)

    with nn.intercept_methods(intercept):
        assert planted(LENET, float64=False).first_mismatch == "head"


def test_l2_in_place_of_decoupled_decay():
    module, variables = random_twin(LENET)
    rules = Optimizers(
        "AdamW",
        lambda rate: optax.adamw(rate, weight_decay=1e-4),
        lambda params, rate: torch.optim.Adam(params, rate, weight_decay=1e-4),
    )
    assert follow(make_pair(module, LENET, variables, random_images(LENET)), 10, rules).error > 1e-7


def test_a_zero_head_proves_nothing():
    def zero_head(module, params):
        torch.nn.init.zeros_(module.head.weight)
        params["head"]["kernel"] = np.zeros_like(params["head"]["kernel"])

    report = planted(LENET, zero_head, float64=False)
    assert (report.ok, report.first_mismatch) == (False, None)
    assert "Inconclusive" in report.verdict
