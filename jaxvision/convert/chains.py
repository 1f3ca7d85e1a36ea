"""Recognises LeNet, AlexNet and VGG under any names: each is one chain of convolutions, then of dense layers."""

import math
import os
import re
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from jaxvision.convert.matching import USE_MODULE, Layer, Match, by_number, split_layers, stem
from jaxvision.convert.tables import layer_table
from jaxvision.errors import InputError, some
from jaxvision.models import MODELS
from jaxvision.models.alexnet import AlexNet
from jaxvision.models.lenet import LeNet
from jaxvision.models.vgg import VGG
from jaxvision.store.tensors import State


def match_chain(state: State, options: dict[str, Any], named: Any, traced: bool) -> Match:
    """`traced` says that `state` is in the order of the forward pass. `named` is the model that the user named."""
    layers, rest = split_layers(state)
    convs, dense = ([layer for layer in layers if len(layer.shape) == ndim] for ndim in (4, 2))
    norms = [layer for layer in layers if len(layer.shape) == 1 and "running_mean" in layer.tensors]
    sizes = sorted((layer.shape[2] for layer in convs), reverse=True)
    if sizes == [11, 5, 3, 3, 3]:
        family: Any = AlexNet
    elif len(sizes) in (2, 3) and sizes.count(5) >= 2:
        family = LeNet
    elif len(sizes) >= 5 and set(sizes) == {3}:
        family = VGG
    else:
        raise InputError(f"These are not the weights of a LeNet, AlexNet, VGG, ViT or ResNet. They hold {some(state)}.")
    if not traced:
        convs, dense, norms = _chained(convs), _chained(dense), by_number(norms)

    if family is LeNet and len(convs) == 2 and len(dense) == 3:  # its third convolution is often written as dense
        first = dense.pop(0)
        side = _side(first, convs[1])
        kernel = first.tensors["weight"].reshape(first.shape[0], -1, side, side)
        convs.append(replace(first, tensors=first.tensors | {"weight": kernel}))
    hidden_layers = 1 if family is LeNet else 2
    if len(dense) - hidden_layers not in (0, 1) or (family is LeNet and len(convs) != 3):
        raise InputError(
            f"These weights resemble {family.__name__}'s, but {len(convs)} convolutions and {len(dense)} dense layers "
            "are not a form that jaxvision implements."
        )
    revealed: dict[str, Any] = {"in_channels": convs[0].shape[1], "hidden": dense[0].shape[0]}
    revealed["channels"] = tuple(layer.shape[0] for layer in convs)
    match = Match(family, {}, revealed, None)
    if family is LeNet:
        _lenet(match, convs, options)
    elif family is AlexNet:
        _alexnet(match, _side(dense[0], convs[-1]))
    else:
        _vgg(match, convs, norms, options.get("depths") or getattr(named, "depths", None))
        convs = [layer for pair in zip(convs, norms, strict=True) for layer in pair] if norms else convs

    chain = convs + dense
    names = list(layer_table(family(**revealed)).values())
    prefix = os.path.commonprefix([layer.name for layer in chain]).rpartition(".")[0]  # noqa: RUF071
    # Fine-tuning renames torchvision's head. But conv1 to fc1 are everybody's names for LeNet, so only "head" is ours.
    telling = names if family is LeNet else names[:-1]
    if [layer.name.removeprefix(prefix).lstrip(".") for layer in chain[: len(telling)]] == telling:
        match.owner = "torch_ref" if family is LeNet else "torchvision"
    if len(dense) == hidden_layers and not (match.owner and len(set(dense[-1].shape)) == 1):
        raise InputError(f"These weights resemble {family.__name__}'s, but have one dense layer too few.")
    for layer, name in zip(chain, names, strict=False):
        match.state |= layer.renamed(name, fill_bias=traced)
    rest |= {layer.name + "weight": layer.tensors["weight"] for layer in layers if not _among(layer, chain)}
    if rest:
        raise InputError(f"{family.__name__} has no place for {some(rest)}, and would compute something else.")
    return match


def _among(layer: Layer, chain: list[Layer]) -> bool:
    return any(layer.name == other.name for other in chain)


def _chained(layers: list[Layer]) -> list[Layer]:
    """Orders layers so that each takes what the one before it gives."""
    if len({stem(layer) for layer in layers}) == 1:
        numbered = by_number(layers)
        if all(before.shape[0] == after.shape[1] for before, after in pairwise(numbered)):
            return numbered
    remaining, chain = list(layers), list[Layer]()
    while remaining:
        outputs = {layer.shape[0] for layer in remaining if layer.shape[0] != layer.shape[1]}
        fitting = [x for x in remaining if (x.shape[1] == chain[-1].shape[0] if chain else x.shape[1] not in outputs)]
        if not fitting or (not chain and len({layer.shape[1] for layer in fitting}) > 1):
            shapes = some(f"{layer.name}weight {list(layer.shape)}" for layer in fitting or chain[-1:] + remaining)
            raise InputError(f"The layers' shapes do not form one chain: {shapes}. Check the weights. {USE_MODULE}")
        # A layer that keeps the width must come before the one that leaves that width behind.
        chain.append(by_number([x for x in fitting if x.shape[0] == x.shape[1]] or fitting)[0])
        remaining.remove(chain[-1])
    return chain


def _side(dense: Layer, conv: Layer) -> int:
    """The side of the map that a dense layer reads."""
    side = math.isqrt(dense.shape[1] // conv.shape[0])
    if side**2 * conv.shape[0] != dense.shape[1]:
        raise InputError(
            f"{dense.name}weight has shape {list(dense.shape)}, which no square map of {conv.shape[0]} channels fits."
        )
    return side


def _lenet(match: Match, convs: list[Layer], options: dict[str, Any]) -> None:
    match.hidden = ("activation", "pool")
    unpadded, size, padding = 4 * convs[2].shape[2] + 12, options.get("image_size"), options.get("padding")
    if padding is None and size == unpadded - 4:
        match.implied["padding"] = 2
    match.implied["image_size"] = unpadded - 2 * (padding if isinstance(padding, int) else 0)


def _alexnet(match: Match, side: int) -> None:
    match.hidden = ("variant", "lrn")
    match.asked = () if side == 6 else ("image_size",)


def _vgg(match: Match, convs: list[Layer], norms: list[Layer], depths: Any) -> None:
    if norms and len(norms) != len(convs):
        raise InputError(f"These weights resemble VGG's, but only {len(norms)} of {len(convs)} layers have BatchNorm.")
    # In torchvision's `features`, a pool shows as a longer gap between two convolutions' indices.
    indices = [int(found[1]) for layer in convs if (found := re.search(r"features\.(\d{1,4})\.$", layer.name))]
    ends = [n for n, (a, b) in enumerate(pairwise(indices), start=1) if b - a > (3 if norms else 2)] + [len(convs)]
    if len(indices) == len(convs) and len(ends) == 5:
        depths = [end - start for start, end in pairwise([0, *ends])]
    if not (isinstance(depths, list | tuple) and len(depths) == 5 and all(type(n) is int and n > 0 for n in depths)):
        depths = []
    if sum(depths) != len(convs):
        names = [
            name
            for name, m in MODELS.items()
            if isinstance(m, VGG) and (sum(m.depths), m.batch_norm) == (len(convs), bool(norms))
        ]
        advice = f"If it is a standard one, pass --model {names[0]}" if names else "Pass --option depths=A,B,C,D,E"
        raise InputError(
            f"These weights resemble a VGG's with {len(convs)} convolutions, but do not show its activations or where "
            f"it pools. {advice}. Or: {USE_MODULE}"
        )
    channels = tuple(convs[end - 1].shape[0] for end in accumulate(depths))
    match.revealed |= {"depths": tuple(depths), "channels": channels, "batch_norm": bool(norms)}
    match.hidden = ("depths",)
