"""VGG in torchvision and timm, and under anybody's names."""

import re
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar

from jaxvision.convert import description as d
from jaxvision.convert.converter import USE_MODULE, Converter, Hints, Layout, Match, Options, Table, Trace
from jaxvision.convert.renaming import rename
from jaxvision.convert.sequential import Chain, kernel_sizes, read_chain
from jaxvision.errors import InputError
from jaxvision.models import MODELS, describe
from jaxvision.models.vgg import FAMILY, VGG
from jaxvision.store.tensors import State

TIMM = {"pre_logits.fc1.": "classifier.0.", "pre_logits.fc2.": "classifier.3.", "head.fc.": "classifier.6."}
HIDDEN = "classifier.0.weight", "classifier.3.weight"  # which are convolutions in timm
TIMM_SIZES = range(256)  # on larger images, timm slides those over the map


class VGGConverter(Converter):
    family = VGG
    assumes = "ReLU, convolutions padded by 1, and 2x2 max pools that round down"
    layouts = (Layout("timm", "pre_logits.fc1.weight", TIMM, heads=r"head\.fc"),)
    in_torchvision: ClassVar = {name: (name, {}) for name in FAMILY.presets}
    in_timm = in_torchvision
    timm_rates: ClassVar = {"dropout": ("drop_rate",)}

    def table(self, model: VGG) -> Table:
        table: Table = {}
        index = 0
        layers = ("/conv", "/norm") if model.batch_norm else ("",)
        for group, depth in enumerate(model.depths, start=1):
            for number in range(1, depth + 1):
                table |= {f"conv{group}_{number}{layer}": f"features.{index + i}." for i, layer in enumerate(layers)}
                index += len(layers) + 1  # past the ReLU
            index += 1  # past the pool
        return table | {"fc1": "classifier.0.", "fc2": "classifier.3.", "head": "classifier.6."}

    def match(self, state: State, layout: Layout | None, hints: Hints) -> Match | None:
        flat = [key for key in HIDDEN if layout and key in state and state[key].ndim == 4 and state[key].size]
        state = state | {key: state[key].reshape(len(state[key]), -1) for key in flat}
        if len(sizes := kernel_sizes(state)) < 5 or set(sizes) != {3}:
            return None
        chain = read_chain(state, hints, VGG)
        revealed, convs, norms = chain.widths(hidden_layers=2), chain.convs, chain.norms
        if norms and len(norms) != len(convs):
            raise InputError(
                f"These weights resemble VGG's, but only {len(norms)} of {len(convs)} layers have BatchNorm."
            )
        observed = self.observe(hints.trace) if hints.trace else {}
        depths = _depths(chain, (observed | hints.options).get("depths") or getattr(hints.named, "depths", None))
        channels = tuple(convs[end - 1].shape[0] for end in accumulate(depths))
        revealed |= {"depths": depths, "channels": channels, "batch_norm": bool(norms)}
        chain.convs = [layer for pair in zip(convs, norms, strict=True) for layer in pair] if norms else convs
        return replace(chain.named(self.table(VGG(**revealed)), revealed), hidden=("depths",))

    def observe(self, trace: Trace) -> Options:
        """The convolutions between one pool and the next."""
        groups = "".join("c" if call.name == "conv2d" else " " for call in trace.of("conv2d", "max_pool2d")).split()
        return {"depths": tuple(map(len, groups))} if len(groups) == 5 else {}

    def takes_any_size(self, model: VGG) -> bool:
        return True

    def from_timm(self, found: d.Description, arguments: Options) -> d.Description:
        if found.options["image_size"] not in TIMM_SIZES:
            raise d.unsupported("input_size", found.options["image_size"], ["a VGG below 256 pixels"])
        return found

    def to_timm(self, model: VGG) -> tuple[str, Options]:
        name = describe(model)[0]
        sized = MODELS[name].clone(image_size=min(model.image_size, TIMM_SIZES[-1]))
        d.require_like(model, sized, "depths", "channels", "hidden", "batch_norm", "image_size")
        return name, {}

    def timm_state(self, state: State, model: VGG) -> State:
        first, second = (state[key] for key in HIDDEN)
        state = state | dict(zip(HIDDEN, (first.reshape(len(first), -1, 7, 7), second[..., None, None]), strict=True))
        return rename(state, {ours: theirs for theirs, ours in TIMM.items()})


def _depths(chain: Chain, depths: Any) -> tuple[int, ...]:
    """From the keys if they show it, else as stated."""
    convs, norms = chain.convs, chain.norms
    # In torchvision's `features`, a pool shows as a longer gap between two convolutions' indices.
    indices = [int(found[1]) for layer in convs if (found := re.search(r"features\.(\d{1,4})\.$", layer.name))]
    ends = [n for n, (a, b) in enumerate(pairwise(indices), start=1) if b - a > (3 if norms else 2)] + [len(convs)]
    if len(indices) == len(convs) and len(ends) == 5:
        depths = [end - start for start, end in pairwise([0, *ends])]
    if not (isinstance(depths, list | tuple) and len(depths) == 5 and all(type(n) is int and n > 0 for n in depths)):
        depths = []
    if sum(depths) != len(convs):
        names = [
            name
            for name, m in MODELS.items()
            if isinstance(m, VGG) and (sum(m.depths), m.batch_norm) == (len(convs), bool(norms))
        ]
        advice = f"If it is a standard one, pass --model {names[0]}" if names else "Pass --option depths=A,B,C,D,E"
        raise InputError(
            f"These weights resemble a VGG's with {len(convs)} convolutions, but do not show its activations or where "
            f"it pools. {advice}. Or: {USE_MODULE}"
        )
    return tuple(depths)
