"""jaxvision's models in plain PyTorch: the same names, options, stage names and initial distributions.

Nothing here imports jaxvision, so agreement between the two means something. Where torchvision has the model,
the state-dict keys are torchvision's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_ref.alexnet import AlexNet
from torch_ref.lenet import LeNet
from torch_ref.network import Network
from torch_ref.resnet import ResNet
from torch_ref.vgg import VGG
from torch_ref.vit import ViT

MODELS: dict[str, Callable[..., Network]] = {
    "lenet5": LeNet,
    "alexnet": AlexNet,
    "alexnet_tv": partial(AlexNet, image_size=224, channels=(64, 192, 384, 256, 256), variant="torchvision"),
    "vgg11": partial(VGG, depths=(1, 1, 2, 2, 2)),
    "vgg13": partial(VGG, depths=(2, 2, 2, 2, 2)),
    "vgg16": partial(VGG, depths=(2, 2, 3, 3, 3)),
    "vgg19": partial(VGG, depths=(2, 2, 4, 4, 4)),
    "vgg11_bn": partial(VGG, depths=(1, 1, 2, 2, 2), batch_norm=True),
    "vgg13_bn": partial(VGG, depths=(2, 2, 2, 2, 2), batch_norm=True),
    "vgg16_bn": partial(VGG, depths=(2, 2, 3, 3, 3), batch_norm=True),
    "vgg19_bn": partial(VGG, depths=(2, 2, 4, 4, 4), batch_norm=True),
    "vit_compact": partial(
        ViT,
        num_classes=10,
        image_size=32,
        patch_size=4,
        width=128,
        depth=6,
        num_heads=4,
        mlp_width=256,
        pool="mean",
        positions="sincos",
    ),
    "vit_ti16": partial(ViT, width=192, num_heads=3),
    "vit_s16": partial(ViT, width=384, num_heads=6),
    "vit_b16": ViT,
    "vit_b32": partial(ViT, patch_size=32),
    "vit_l16": partial(ViT, width=1024, depth=24, num_heads=16),
    "resnet18": partial(ResNet, depths=(2, 2, 2, 2), bottleneck=False),
    "resnet34": partial(ResNet, depths=(3, 4, 6, 3), bottleneck=False),
    "resnet50": partial(ResNet, depths=(3, 4, 6, 3)),
    "resnet101": partial(ResNet, depths=(3, 4, 23, 3)),
    "resnet152": partial(ResNet, depths=(3, 8, 36, 3)),
}


def create_model(name: str, /, *, dtype: torch.dtype | None = None, **options: Any) -> Network:
    """The module called `name`, with `options` changed and its weights in `dtype`.

    >>> module = create_model("vit_b16", num_classes=10)
    >>> logits = module(images)  # images: float [batch, channels, height, width]
    """
    if name not in MODELS:
        raise ValueError(f"Unknown model {name!r}. Choose from: {', '.join(MODELS)}.")
    module = MODELS[name](**{key: tuple(value) if isinstance(value, list) else value for key, value in options.items()})
    return module if dtype is None else module.to(dtype)
