"""Networks that are one chain of convolutions and then of dense layers, under any names."""

import math
import os
from dataclasses import dataclass
from itertools import pairwise

from jaxvision.convert.converter import USE_MODULE, Hints, Match, Options, Table
from jaxvision.convert.state_layers import Layer, by_number, split_layers, stem
from jaxvision.errors import InputError, some
from jaxvision.store.tensors import State


@dataclass
class Chain:
    """Layers in the order of the forward pass."""

    family: type
    convs: list[Layer]
    dense: list[Layer]
    norms: list[Layer]
    state: State
    traced: bool

    def widths(self, hidden_layers: int, convs: int | None = None) -> Options:
        """The options that every such network shows. It may lack its head."""
        if len(self.dense) - hidden_layers not in (0, 1) or convs not in (None, len(self.convs)):
            raise InputError(
                f"These weights resemble {self.family.__name__}'s, but {len(self.convs)} convolutions and "
                f"{len(self.dense)} dense layers are not a form that jaxvision implements."
            )
        channels = tuple(layer.shape[0] for layer in self.convs)
        return {"in_channels": self.convs[0].shape[1], "hidden": self.dense[0].shape[0], "channels": channels}

    def named(self, table: Table, revealed: Options, owner: str = "torchvision", telling: int = -1) -> Match:
        """The layers under the table's keys. They are `owner`'s if the `telling` ones had those: heads get renamed."""
        layers, names, family = self.convs + self.dense, list(table.values()), self.family.__name__
        prefix = os.path.commonprefix([layer.name for layer in layers]).rpartition(".")[0]  # noqa: RUF071
        owned = [layer.name.removeprefix(prefix).lstrip(".") for layer in layers[: len(names[:telling])]] == names[
            :telling
        ]
        if len(layers) < len(names) and not (owned and len(set(layers[-1].shape)) == 1):
            raise InputError(f"These weights resemble {family}'s, but have one dense layer too few.")
        used = {layer.name + leaf for layer in layers for leaf in layer.tensors}
        if rest := [key for key in self.state if key not in used]:
            raise InputError(f"{family} has no place for {some(rest)}, and would compute something else.")
        state: State = {}
        for layer, name in zip(layers, names, strict=False):
            state |= layer.renamed(name, fill_bias=self.traced)
        return Match(self.family, state, revealed, owner if owned else None)


def kernel_sizes(state: State) -> list[int]:
    """Of every convolution, the largest first."""
    return sorted((layer.shape[2] for layer in split_layers(state)[0] if len(layer.shape) == 4), reverse=True)


def read_chain(state: State, hints: Hints, family: type) -> Chain:
    layers = split_layers(state)[0]
    convs, dense = ([layer for layer in layers if len(layer.shape) == ndim] for ndim in (4, 2))
    norms = [layer for layer in layers if len(layer.shape) == 1 and "running_mean" in layer.tensors]
    if hints.trace is None:
        convs, dense, norms = _chained(convs), _chained(dense), by_number(norms)
    return Chain(family, convs, dense, norms, state, hints.trace is not None)


def map_side(dense: Layer, conv: Layer) -> int:
    """The side of the map that a dense layer reads."""
    side = math.isqrt(dense.shape[1] // conv.shape[0])
    if side**2 * conv.shape[0] != dense.shape[1]:
        raise InputError(
            f"{dense.name}weight has shape {list(dense.shape)}, which no square map of {conv.shape[0]} channels fits."
        )
    return side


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
