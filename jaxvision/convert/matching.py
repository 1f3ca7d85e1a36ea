"""What the matchers of every family share: their result, and a view of a state dict as layers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxvision.errors import InputError, some
from jaxvision.store.tensors import State

USE_MODULE = "Pass the module that they belong to (--module file.py:Class, or from_torch), and it is worked out."


@dataclass
class Match:
    """What weights show of their model, and what they cannot."""

    family: type
    state: State  # under torchvision's keys
    revealed: dict[str, Any]  # the options that shapes settle
    owner: str | None  # the library whose layout this is; None for a user's own names
    hidden: tuple[str, ...] = ()  # options that a standard size or a model's name settles
    asked: tuple[str, ...] = ()  # options that only the user can settle
    implied: dict[str, Any] = field(default_factory=dict)  # options that the layout settles
    notes: list[str] = field(default_factory=list)  # what the user must be told


@dataclass(frozen=True, eq=False)
class Layer:
    """The tensors whose keys start with `name`, which ends just before "weight"."""

    name: str
    tensors: State

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors["weight"].shape

    def renamed(self, name: str, fill_bias: bool) -> State:
        """The tensors under another name. A layer known to have no bias equals one with a bias of zeros."""
        zeros = {"bias": np.zeros(self.shape[0], self.tensors["weight"].dtype)} if fill_bias else {}
        return {name + leaf: tensor for leaf, tensor in (zeros | self.tensors).items()}


def split_layers(state: State) -> tuple[list[Layer], State]:
    """The layers, in the order of `state`, and the tensors that belong to none."""
    rest, layers = dict(state), []
    for name in [key.removesuffix("weight") for key in state if key.endswith("weight") and state[key].size]:
        leaves = [leaf for leaf in ("weight", "bias", "running_mean", "running_var") if name + leaf in rest]
        layers.append(Layer(name, {leaf: rest.pop(name + leaf) for leaf in leaves}))
    return layers, rest


def by_number(layers: Iterable[Layer]) -> list[Layer]:
    """Layers that no shape tells apart, ordered by the numbers in their names. A file's own order proves nothing."""
    layers = list(layers)
    if len({stem(layer) for layer in layers}) > 1:
        raise InputError(
            f"The order of {some(layer.name.rstrip('.') for layer in layers)} is ambiguous: neither their names nor "
            f"their shapes show it. {USE_MODULE}"
        )
    return sorted(layers, key=lambda layer: [(len(n), n) for n in re.findall(r"\d+", layer.name)])


def stem(layer: Layer) -> str:
    return re.sub(r"\d+", "#", layer.name)


def shape_of(state: State, key: str, ndim: int) -> tuple[int, ...]:
    """The shape of a tensor from which options are read."""
    if key not in state:
        raise InputError(f"The weights lack {key}. Check that they are complete and belong to this model.")
    if state[key].ndim != ndim or not state[key].size:
        raise InputError(f"{key} has shape {list(state[key].shape)}, but the model needs {ndim} axes there.")
    return state[key].shape
