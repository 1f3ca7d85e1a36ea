"""Relatives of our families that jaxvision does not implement. Naming one says more than a list of keys would."""

import re

import numpy as np

from jaxvision.errors import InputError
from jaxvision.store.tensors import State

_BY_KEY = {
    r"(^|\.)conv1\.[36]\.weight$": "a ResNet whose stem has three convolutions, as in resnet18d",
    r"\.se\.fc": "a network with squeeze-and-excitation, such as SE-ResNet",
    r"\.(ls1\.gamma|layer_scale1\.lambda1|gamma_1)$": "a ViT with layer scale, such as DINOv2, DeiT III or BEiT",
    r"(^|\.)(reg_token|register_tokens)$": "a ViT with register tokens",
    r"(^|\.)(dist_token|distillation_token)$": "a ViT with a distillation token",
}


def refuse_marked(state: State) -> None:
    """Goes by the keys, in any layout."""
    for pattern, variant in _BY_KEY.items():
        if key := next(filter(re.compile(pattern).search, state), None):
            raise _refusal(f"{variant} (they hold {key})")


def refuse_other_resnet(state: State) -> None:
    """Goes by the shapes, under torchvision's keys."""
    stem, inner = (list(np.shape(state.get(key, ()))) for key in ("conv1.weight", "layer1.0.conv2.weight"))
    if len(stem) != 4 or len(inner) != 4:
        return
    if stem[2:] != [7, 7]:
        raise _refusal(f"a ResNet whose first convolution is {stem[2]}x{stem[3]} instead of 7x7, as for CIFAR")
    if inner[1] < inner[0]:
        raise _refusal("a ResNet with grouped convolutions, a ResNeXt")
    if inner[0] > stem[0]:
        raise _refusal("a wide ResNet")


def _refusal(variant: str) -> InputError:
    return InputError(
        f"These are the weights of {variant}, which jaxvision does not implement. Use weights of a model that "
        "`jaxvision models` lists, such as timm/resnet18.a1_in1k."
    )
