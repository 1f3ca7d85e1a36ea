"""LeNet-5, which no library has, under anybody's names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxvision.convert.converter import Converter, Hints, Layout, Match, Options, Table, Trace
from jaxvision.convert.sequential import kernel_sizes, map_side, read_chain
from jaxvision.models.lenet import LeNet
from jaxvision.store.tensors import State


class LeNetConverter(Converter):
    family = LeNet
    assumes = "that every convolution has stride 1"
    unshown = "activation", "pool", "padding"

    def table(self, model: LeNet) -> Table:
        return {name: f"{name}." for name in ("conv1", "conv2", "conv3", "fc1", "head")}

    def match(self, state: State, layout: Layout | None, hints: Hints) -> Match | None:
        sizes = kernel_sizes(state)
        if len(sizes) not in (2, 3) or sizes.count(5) < 2:
            return None
        chain = read_chain(state, hints, LeNet)
        if len(chain.convs) == 2 and len(chain.dense) == 3:  # its third convolution is often written as dense
            first = chain.dense.pop(0)
            side = map_side(first, chain.convs[1])
            kernel = first.tensors["weight"].reshape(first.shape[0], -1, side, side)
            chain.convs.append(replace(first, tensors=first.tensors | {"weight": kernel}))
        revealed = chain.widths(hidden_layers=1, convs=3)
        # conv1 to fc1 are everybody's names, so only "head" tells that these are torch_ref's.
        found = chain.named(self.table(LeNet()), revealed, "torch_ref", telling=5)
        unpadded, padding = 4 * chain.convs[2].shape[2] + 12, hints.options.get("padding")
        if padding is None and hints.options.get("image_size") == unpadded - 4:
            found.implied["padding"] = 2
        found.implied["image_size"] = unpadded - 2 * (padding if isinstance(padding, int) else 0)
        return replace(found, hidden=("activation", "pool"))

    def usual_sizes(self, module: Any, kernels: Sequence[Sequence[int]], stated: list[Any]) -> list[Any]:
        return [*stated, 32, 28] if len(kernels) > 1 and kernels[0][-1] == 5 else []

    def observe(self, trace: Trace) -> Options:
        activation, pool = "tanh" if trace.of("tanh") else "relu", "max" if trace.of("max_pool2d") else "avg"
        return {"activation": activation, "pool": pool, "padding": trace.padding}
