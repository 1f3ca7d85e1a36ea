"""Training and evaluation mode, for any Linen module."""

import inspect
from typing import Any

import flax.linen as nn


def mode(model: nn.Module, *, train: bool, method: str = "__call__") -> dict[str, Any]:
    """The keyword arguments that ask for this mode: none, if the method takes no `train`."""
    return {"train": train} if "train" in inspect.signature(getattr(model, method)).parameters else {}
