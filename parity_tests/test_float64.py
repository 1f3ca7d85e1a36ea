"""In float64 no rounding hides a fault: narrow members of every family are the same function on both sides."""

import jax
import numpy as np
import optax
import pytest
import torch

import jaxvision as jv
from jaxvision.convert.closeness import relative_error
from jaxvision.models import MODELS, describe
from jaxvision.parity.compare import make_pair
from jaxvision.parity.trajectory import SGD, Optimizers, follow
from jaxvision.parity.twins import random_images, random_twin
from parity_tests.members import FLAGSHIPS, NARROW, VARIANTS

MEMBERS = NARROW | VARIANTS
ADAM = Optimizers("Adam", optax.adam, torch.optim.Adam)
ADAMW = Optimizers(
    "AdamW",
    lambda rate: optax.adamw(rate, weight_decay=0.05),
    lambda params, rate: torch.optim.AdamW(params, rate, weight_decay=0.05),
)


def twins(model):
    module, variables = random_twin(model)
    return module, model, variables, random_images(model, batch=3)


def check(report, measured):
    assert report.ok, report
    assert report.variation > 0.01
    assert all(stage.parameters[0] == stage.parameters[1] for stage in report.stages)
    assert all(stage.gradient is not None for stage in report.stages if stage.parameters[0])
    assert measured("float64, stages and logits", report.worst("float64")) < 1e-9
    assert measured("float64, loss and gradients", report.worst("gradient")) < 1e-9


@pytest.mark.parametrize("name", MEMBERS)
def test_stages_loss_and_gradients(name, measured):
    check(jv.compare(*twins(MEMBERS[name]), train=True, steps=0), measured)


@pytest.mark.parametrize("name", ["vgg11_bn", "resnet18"])
def test_gradients_through_running_statistics(name, measured):
    check(jv.compare(*twins(NARROW[name]), train=False, steps=0), measured)


@pytest.mark.parametrize(
    ("name", "optimizers"),
    [(name, SGD) for name in NARROW]
    + [(name, rule) for name in ("lenet5", "vit_ti16", "vgg11_bn") for rule in (ADAM, ADAMW)],
    ids=lambda value: getattr(value, "name", value),
)
def test_twenty_steps(name, optimizers, measured):
    pair = make_pair(*twins(NARROW[name]))
    trajectory = follow(pair, pair.model.num_classes, optimizers)
    assert len(trajectory.losses) == 20
    assert trajectory.stages.keys() == pair.variables["params"].keys()
    assert measured(f"20 steps, {optimizers.name}", trajectory.error) < 1e-7


def test_every_option_is_varied():
    values = {}
    for model in [*MEMBERS.values(), *(MODELS[name] for name in FLAGSHIPS)]:
        for option, value in describe(model)[1].items():
            values.setdefault((type(model), option), set()).add(value)
    assert [key for key, seen in values.items() if len(seen) < 2] == []


@pytest.mark.parametrize("heads", [1, 3], ids=["shared", "per-head"])
def test_attention_mask(heads):
    module, model, variables, images = twins(NARROW["vit_ti16"])
    mask = np.random.default_rng(0).random((3, heads, 10, 10)) < 0.6
    mask[:, :, 4] = False  # a query that may attend to nothing
    pair = make_pair(module, model, variables, images)
    module, inputs = pair.torch_side(np.float64, train=False)
    masked, unmasked = (module(inputs, mask=m).detach() for m in (torch.from_numpy(mask), None))
    with jax.enable_x64(True):
        logits = jax.jit(model.apply)(*pair.flax_side(np.float64), mask=mask)
    assert relative_error(logits, masked) < 1e-9
    assert relative_error(unmasked, masked) > 0.01
