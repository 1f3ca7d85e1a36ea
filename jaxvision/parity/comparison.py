"""A PyTorch module and a Flax one, set up to run on the same images. Neither original is ever changed."""

import copy
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array, Float

from jaxvision.models.stages import Variables
from jaxvision.parity.report import Bounds


class Outputs(NamedTuple):
    """One stage on both sides, in Flax's layout."""

    torch_name: str
    reference: np.ndarray
    ours: np.ndarray


@dataclass
class Pair(ABC):
    """Dropout is always off, since the two draw different random numbers. PyTorch runs on the CPU."""

    module: Any
    model: Any
    variables: Variables
    images: Float[np.ndarray, "batch *rest"]
    bounds: Bounds = field(default_factory=Bounds)
    notes: list[str] = field(default_factory=list)

    @abstractmethod
    def run(self, dtype: type, train: bool, gradients: bool) -> tuple[dict[str, Outputs], dict[str, float]]:
        """Every stage in order, ending with the model's output; and, if asked for, each stage's gradient error."""

    @abstractmethod
    def parameters(self, stage: str) -> tuple[int, int]:
        """A stage's parameter count in PyTorch and in Flax."""

    @abstractmethod
    def drift(self, module: torch.nn.Module, variables: Variables) -> dict[str, float]:
        """Each stage's error between trained copies of the two."""

    def why_not_trainable(self) -> str | None:
        """What would make equal optimiser steps part the two even if they are the same function."""
        return None

    def mode(self, train: bool) -> AbstractContextManager[Any]:
        """The context in which to trace the Flax model."""
        return nullcontext()

    def torch_side(self, dtype: type, train: bool) -> tuple[Any, torch.Tensor]:
        """A copy of the module, and the images with their channels first. `train` reaches BatchNorm only."""
        images = to_channels_first(self.images.astype(dtype))
        module = copy.deepcopy(self.module).to("cpu", images.dtype).eval()
        for weights in module.parameters():
            weights.requires_grad_(weights.is_floating_point())
        for layer in module.modules():
            if hasattr(layer, "running_mean"):
                layer.train(train)
        return module, images

    def flax_side(self, dtype: type) -> tuple[dict[str, Any], Array]:
        """The variables and the images in `dtype`. For float64, call it under `jax.enable_x64`."""

        def cast(leaf: Any) -> Any:
            return jax.device_put(np.asarray(leaf, dtype)) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

        return jax.tree.map(cast, (dict(self.variables), self.images))


def to_channels_first(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(images.transpose(0, 3, 1, 2) if images.ndim == 4 else images, order="C"))


def count(tree: Any) -> int:
    """How many numbers a tree of JAX arrays or a list of tensors holds."""
    return sum(int(np.prod(leaf.shape)) for leaf in jax.tree.leaves(tree))
