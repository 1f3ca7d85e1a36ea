"""AlexNet in torchvision, and under anybody's names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from jaxvision.convert.converter import Converter, Hints, Layout, Match, Options, Table, Trace
from jaxvision.convert.sequential import kernel_sizes, map_side, read_chain
from jaxvision.models.alexnet import AlexNet
from jaxvision.store.tensors import State


class AlexNetConverter(Converter):
    family = AlexNet
    assumes = "ReLU, the standard strides and 3x3 max pools"
    unshown = "variant", "lrn"
    in_torchvision: ClassVar = {"alexnet": ("alexnet_tv", {})}

    def table(self, model: AlexNet) -> Table:
        table = {f"conv{number}": f"features.{index}." for number, index in enumerate((0, 3, 6, 8, 10), start=1)}
        return table | {"fc1": "classifier.1.", "fc2": "classifier.4.", "head": "classifier.6."}

    def match(self, state: State, layout: Layout | None, hints: Hints) -> Match | None:
        if kernel_sizes(state) != [11, 5, 3, 3, 3]:
            return None
        chain = read_chain(state, hints, AlexNet)
        revealed = chain.widths(hidden_layers=2)
        asked = () if map_side(chain.dense[0], chain.convs[-1]) == 6 else ("image_size",)
        return replace(chain.named(self.table(AlexNet()), revealed), hidden=self.unshown, asked=asked)

    def usual_sizes(self, module: Any, kernels: Sequence[Sequence[int]], stated: list[Any]) -> list[Any]:
        unpadded = any(getattr(x, "kernel_size", 0) == (11, 11) and x.padding == (0, 0) for x in module.modules())
        return [*stated, 227, 224] if unpadded and len(kernels) > 1 else []

    def observe(self, trace: Trace) -> Options:
        return {"variant": "torchvision" if trace.padding else "paper", "lrn": bool(trace.of("avg_pool3d"))}

    def takes_any_size(self, model: AlexNet) -> bool:
        return model.variant == "torchvision"
