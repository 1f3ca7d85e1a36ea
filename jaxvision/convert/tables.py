"""One table per family from Flax layers to torchvision's keys, and the two functions that run it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxvision.errors import InputError
from jaxvision.models import Network
from jaxvision.models.alexnet import AlexNet
from jaxvision.models.lenet import LeNet
from jaxvision.models.resnet import ResNet
from jaxvision.models.stages import Variables, flax_shapes
from jaxvision.models.vgg import VGG
from jaxvision.models.vit import ViT
from jaxvision.store.tensors import State, check_shapes, owned

# A Flax layer, then the start of its PyTorch keys. A weight that belongs to no layer has a row of its own.
Table = dict[str, str]
LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
KERNEL_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}  # Flax's axes, in terms of PyTorch's


def _lenet(model: LeNet) -> Table:
    return {name: f"{name}." for name in ("conv1", "conv2", "conv3", "fc1", "head")}


def _alexnet(model: AlexNet) -> Table:
    table = {f"conv{number}": f"features.{index}." for number, index in enumerate((0, 3, 6, 8, 10), start=1)}
    return table | {"fc1": "classifier.1.", "fc2": "classifier.4.", "head": "classifier.6."}


def _vgg(model: VGG) -> Table:
    table: Table = {}
    index = 0
    layers = ("/conv", "/norm") if model.batch_norm else ("",)
    for group, depth in enumerate(model.depths, start=1):
        for number in range(1, depth + 1):
            table |= {f"conv{group}_{number}{layer}": f"features.{index + i}." for i, layer in enumerate(layers)}
            index += len(layers) + 1  # past the ReLU
        index += 1  # past the pool
    return table | {"fc1": "classifier.0.", "fc2": "classifier.3.", "head": "classifier.6."}


def _vit(model: ViT) -> Table:
    block = {
        "norm1": "ln_1.",
        "attention/qkv": "self_attention.in_proj_",
        "attention/out": "self_attention.out_proj.",
        "norm2": "ln_2.",
        "fc1": "mlp.0.",
        "fc2": "mlp.3.",
    }
    table = {"embed/patches": "conv_proj.", "embed/cls": "class_token", "embed/positions": "encoder.pos_embedding"}
    for n in range(model.depth):
        table |= {f"block{n}/{ours}": f"encoder.layers.encoder_layer_{n}.{theirs}" for ours, theirs in block.items()}
    return table | {"norm": "encoder.ln.", "head": "heads.head."}


def _resnet(model: ResNet) -> Table:
    block = {"shortcut/conv": "downsample.0.", "shortcut/norm": "downsample.1."}
    for n in (1, 2, 3):
        block |= {f"conv{n}/conv": f"conv{n}.", f"conv{n}/norm": f"bn{n}."}
    table = {"stem/conv": "conv1.", "stem/norm": "bn1."}
    for group, depth in enumerate(model.depths, start=1):
        for n in range(depth):
            table |= {f"layer{group}_{n}/{ours}": f"layer{group}.{n}.{theirs}" for ours, theirs in block.items()}
    return table | {"head": "fc."}


TABLES: dict[type, Callable[[Any], Table]] = {LeNet: _lenet, AlexNet: _alexnet, VGG: _vgg, ViT: _vit, ResNet: _resnet}


def layer_table(model: Network) -> Table:
    """The model's table, in the order of its forward pass where that is a plain chain."""
    if type(model) not in TABLES:
        raise InputError(f"{type(model).__name__} is not one of jaxvision's models, so it has no PyTorch twin.")
    return TABLES[type(model)](model)


def torch_keys(model: Network) -> dict[tuple[str, ...], str]:
    """The state-dict key of every variable, by its path: `("params", "fc1", "kernel")` to `"classifier.0.weight"`."""
    table = layer_table(model)
    return {
        path: table.get("/".join(path[1:])) or table["/".join(path[1:-1])] + LEAVES[path[-1]]
        for path in flax_shapes(model)
    }


def torch_shapes(model: Network) -> dict[str, tuple[int, ...]]:
    """The shape of every tensor of the model's state dict, BatchNorm's counters aside."""
    shapes = flax_shapes(model)
    return {
        key: tuple(shapes[path][axis] for axis in np.argsort(_axes(path, len(shapes[path]))))
        for path, key in torch_keys(model).items()
    }


def to_variables(model: Network, state: Mapping[str, np.ndarray], copy: Callable[[Any], Any] = owned) -> dict[str, Any]:
    """Flax variables from a state dict with torchvision's keys: copies, made by `copy`, of the same dtype.

    Parameters alone, such as gradients, give `{"params": ...}` alone.
    """
    state = {key: value for key, value in state.items() if not key.endswith(".num_batches_tracked")}
    keys, shapes = torch_keys(model), torch_shapes(model)
    if not any(key in state for path, key in keys.items() if path[0] != "params"):
        keys = {path: key for path, key in keys.items() if path[0] == "params"}
    check_shapes(state, {key: shapes[key] for key in keys.values()})
    return unflatten_dict(
        {path: copy(state[key].transpose(_axes(path, state[key].ndim))) for path, key in keys.items()}
    )


def to_state_dict(model: Network, variables: Variables) -> State:
    """The inverse of `to_variables`, as NumPy copies. BatchNorm's batch counters, which Flax lacks, are zero."""
    keys, state = torch_keys(model), {}
    leaves = flatten_dict(dict(variables))
    wanted = {"/".join(path): shape for path, shape in flax_shapes(model).items() if path[0] in variables}
    check_shapes({"/".join(path): leaf for path, leaf in leaves.items()}, wanted)
    for path, leaf in leaves.items():
        state[keys[path]] = owned(np.asarray(leaf).transpose(np.argsort(_axes(path, leaf.ndim)).tolist()))
        if path[-1] == "var":
            state[keys[path].replace("running_var", "num_batches_tracked")] = np.zeros((), np.int64)
    return state


def _axes(path: tuple[str, ...], ndim: int) -> tuple[int, ...]:
    return KERNEL_AXES[ndim] if path[-1] == "kernel" else tuple(range(ndim))
