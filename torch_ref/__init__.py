"""jaxvision's models in plain PyTorch: the same names, options, stage names and initial distributions.

Nothing here imports jaxvision, so agreement between the two means something. Where torchvision has the model,
the state-dict keys are torchvision's.
"""

from typing import Any

import torch

from torch_ref import alexnet, convnext, lenet, mobilenet, resnet, vgg, vit
from torch_ref.network import Network, Presets

MODELS: Presets = lenet.PRESETS | alexnet.PRESETS | vgg.PRESETS | vit.PRESETS | resnet.PRESETS
MODELS |= convnext.PRESETS | mobilenet.PRESETS


def create_model(name: str, /, *, dtype: torch.dtype | None = None, **options: Any) -> Network:
    """The module called `name`, with `options` changed and its weights in `dtype`.

    >>> module = create_model("vit_b16", num_classes=10)
    >>> logits = module(images)  # images: float [batch, channels, height, width]
    """
    if name not in MODELS:
        raise ValueError(f"Unknown model {name!r}. Choose from: {', '.join(MODELS)}.")
    module = MODELS[name](**{key: tuple(value) if isinstance(value, list) else value for key, value in options.items()})
    return module if dtype is None else module.to(dtype)
