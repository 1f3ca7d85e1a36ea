"""Narrow models with synthetic weights, for tests that need no PyTorch."""

import jax
import numpy as np

import jaxvision as jv
from jaxvision.convert.state_dicts import torch_shapes

NARROW = {
    "lenet5": {"channels": (3, 4, 6), "hidden": 7, "activation": "tanh", "pool": "max"},
    "alexnet": {"channels": (4, 5, 6, 6, 5), "hidden": 8, "image_size": 99, "lrn": True, "variant": "paper"},
    "vgg11_bn": {"channels": (4, 4, 6, 6, 6), "hidden": 8, "image_size": 32},
    "vit_b16": {"width": 16, "depth": 2, "num_heads": 2, "patch_size": 4, "image_size": 12},
    "resnet50": {"depths": (1, 2, 1, 1), "width": 4, "image_size": 32},
}


def narrow(name, **options):
    return jv.create_model(name, **{"num_classes": 5} | NARROW[name] | options)


def random_state(model, seed=0):
    """A state dict under torchvision's keys, scaled so that activations neither vanish nor explode."""
    rng, state = np.random.default_rng(seed), {}
    for key, shape in sorted(torch_shapes(model).items()):
        if len(shape) == 1 and key.endswith(("weight", "running_var")):
            state[key] = rng.uniform(0.5, 1.5, shape)
        else:
            state[key] = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5 if key.endswith("weight") else 0.1, shape)
    return {key: value.astype(np.float32) for key, value in state.items()}


def images_for(model, count=3):
    shape = (count, model.image_size, model.image_size, model.in_channels)
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def error(ours, reference):
    ours, reference = np.asarray(ours), np.asarray(reference)
    assert ours.shape == reference.shape
    return np.abs(ours - reference).max() / np.abs(reference).max()


def identical(first, second):
    return jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and np.array_equal(a, b), first, second))
