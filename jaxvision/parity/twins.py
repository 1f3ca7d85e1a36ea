"""Narrow members of a family, and their twins in `torch_ref` with random weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

import torch_ref
from jaxvision.convert.recognise import REGULARISERS
from jaxvision.convert.state_dicts import to_variables, torch_keys
from jaxvision.models import FAMILIES, create_model, describe
from jaxvision.models.network import Network


def repeatable(model: Network) -> Network:
    """`model` without dropout, frozen stages or reduced precision."""
    rates: dict[str, Any] = {rate: 0.0 for rate in REGULARISERS if hasattr(model, rate)}
    return model.clone(dtype=None, frozen=(), **rates)


def narrow(model: Network) -> Network:
    """A small member of the model's family that keeps its other options, for checks in float64."""
    changes, caps = {}, FAMILIES[type(model)].narrow
    for option, cap in {"num_classes": 10, **caps}.items():
        value = getattr(model, option) or cap
        changes[option] = tuple(map(min, value, cap)) if isinstance(cap, tuple) else min(value, cap)
    if "num_heads" in caps:  # these must divide one another, so they are set together
        changes |= caps
    name, options = describe(model)
    return create_model(name, **options | changes, fast=model.fast, remat=model.remat)


def random_twin(model: Network, seed: int = 0) -> tuple[torch_ref.Network, dict[str, Any]]:
    """The model's `torch_ref` module and its variables, with every parameter and running statistic random.

    Initial weights would hide faults: a zero head ignores the body, and unit scales and zero biases ignore layout.
    """
    name, options = describe(model)
    torch_keys(model)  # traces the model, which refuses an image size that it cannot take
    with torch.device("meta"):
        module = torch_ref.create_model(name, **options)
    generator = torch.Generator().manual_seed(seed)
    gain = 1 if FAMILIES[type(model)].residual else 2  # either way, signals keep their size
    state = {}
    for key, blank in module.state_dict().items():
        state[key] = tensor = torch.zeros_like(blank, device="cpu")
        if key.endswith("weight") and tensor.ndim > 1:
            tensor.normal_(0, (gain / tensor[0].numel()) ** 0.5, generator=generator)
        elif key.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5, generator=generator)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.1, generator=generator)
    module.load_state_dict(state, assign=True)
    return module.eval(), to_variables(model, arrays(state.items()))


def random_images(model: Network, batch: int = 2, seed: int = 0) -> np.ndarray:
    """Noise whose colour and contrast differ between images, so that they differ after global pooling too."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(batch, *model.input_shape))
    contrast = np.linspace(0.5, 1.5, batch)[:, None, None, None]
    return (noise * contrast + rng.normal(size=(batch, 1, 1, model.in_channels))).astype(np.float32)


def arrays(tensors: Iterable[tuple[str, Any]]) -> dict[str, np.ndarray]:
    return {key: tensor.detach().numpy() for key, tensor in tensors}


def channels_last(x: torch.Tensor) -> np.ndarray:
    return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).detach().numpy()
