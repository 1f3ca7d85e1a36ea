"""A state dict seen as layers, for matching it to a model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jaxvision.convert.converter import USE_MODULE
from jaxvision.errors import InputError, some
from jaxvision.store.tensors import State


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


def count_blocks(state: State, pattern: str) -> int:
    """How many numbered blocks there are. At least one, so that a missing block is named later."""
    return next(n for n in range(1, len(state) + 2) if pattern.format(n) not in state)


def adopt_head(state: State, head: str, blocks: str, notes: list[str]) -> State:
    """Fine-tuning often renames the head. If one dense layer lies outside the keys of the `blocks`, that is it."""
    dense = [key for key in state if key.endswith("weight") and state[key].ndim == 2]
    outside = [key.removesuffix("weight") for key in dense if not key.startswith(blocks)]
    if len(outside) != 1 or outside[0] == head or "pre_logits" in outside[0]:
        return state
    notes.append(f"Took {outside[0].rstrip('.')} as the head.")
    names = {outside[0] + leaf: head + leaf for leaf in ("weight", "bias")}
    return {names.get(key, key): value for key, value in state.items()}
