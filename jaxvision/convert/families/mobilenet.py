"""MobileNetV3 and EfficientNet in torchvision and timm. transformers pads its EfficientNet otherwise."""

from collections.abc import Iterator
from itertools import product
from typing import Any, ClassVar

from jaxvision.convert import description as d
from jaxvision.convert.converter import Converter, Hints, Layout, Match, Options, Table, Trace
from jaxvision.convert.renaming import rename
from jaxvision.convert.state_layers import shape_of
from jaxvision.models import MODELS, describe
from jaxvision.models.mobilenet import FAMILY, MobileNet
from jaxvision.models.options import checked
from jaxvision.store.tensors import State

SIZES = ("design", "width_percent", "depth_percent")
TIMM_NAMES = {name: name.replace("_v3", "v3") + "_100" * ("v3" in name) for name in FAMILY.presets}
TIMM = Layout("timm", "blocks.0.0.conv_dw.weight", implied={"eps": 1e-5})
HIDDEN = "classifier.0.weight"  # timm keeps it as a 1x1 convolution


class MobileNetConverter(Converter):
    family = MobileNet
    assumes = "the paper's activations and strides, and equal padding on opposite sides, unlike timm's tf_ models"
    unshown = ("eps",)
    operators = "silu sigmoid hardswish hardsigmoid"
    layouts = (
        Layout("torchvision", "features.1.block.0.0.weight", heads=r"classifier\.3"),
        Layout("torchvision", "features.1.0.block.0.0.weight"),
        TIMM,
    )
    in_torchvision: ClassVar = {name: (name, {"momentum": 0.01} if "v3" in name else {}) for name in FAMILY.presets}
    in_timm: ClassVar = {theirs: (ours, {"eps": 1e-5}) for ours, theirs in TIMM_NAMES.items()}
    timm_options: ClassVar = {"bn_eps": "eps", "bn_momentum": "momentum"}
    timm_rates: ClassVar = {"dropout": ("drop_rate",), "drop_path": ("drop_path_rate",)}
    timm_fixed: ClassVar = {"global_pool": ("avg", "fast"), "output_stride": (32,)}

    def table(self, model: MobileNet) -> Table:
        return {ours: torchvision for ours, torchvision, _ in _keys(model)}

    def match(self, state: State, layout: Layout | None, hints: Hints) -> Match | None:
        if layout is None:
            return None
        norms = sorted(value.size for key, value in state.items() if key.endswith("running_mean"))
        is_v3 = "features.1.block.0.0.weight" in state or "conv_head.bias" in state
        members = (x for x in _members(hints, len(norms)) if (x.design != "efficient") == is_v3)
        if (model := next((x for x in members if _norm_sizes(x) == norms), None)) is None:
            raise d.relative("a network of inverted residuals that is neither MobileNetV3 nor EfficientNet")
        if layout is TIMM:
            state = rename(state, {timm: torchvision for _, torchvision, timm in _keys(model)})
            state |= {HIDDEN: state[HIDDEN].reshape(shape_of(state, HIDDEN, 4)[0], -1)} if is_v3 else {}
        revealed = {key: getattr(model, key) for key in SIZES}
        revealed["in_channels"] = shape_of(state, "features.0.0.weight", 4)[1]
        return Match(MobileNet, state, revealed, layout.owner, implied=dict(layout.implied))

    def observe(self, trace: Trace) -> Options:
        return {
            key: call.get(place) for call in trace.of("batch_norm")[:1] for key, place in (("momentum", 6), ("eps", 7))
        }

    def highest_drop(self, revealed: Options) -> float:
        model = MobileNet(**revealed)
        adding = [index for index, spec in enumerate(model.specs) if (spec.stride, spec.inputs) == (1, spec.outputs)]
        return max([1, *adding]) / model.layers

    def takes_any_size(self, model: MobileNet) -> bool:
        return True

    def to_timm(self, model: MobileNet) -> tuple[str, Options]:
        sizes: dict[str, Any] = {key: getattr(model, key) for key in SIZES}
        name = min(TIMM_NAMES, key=lambda name: [getattr(MODELS[name], key) != x for key, x in sizes.items()])
        d.require_like(model, MODELS[name], *SIZES)
        return TIMM_NAMES[name], {}

    def timm_state(self, state: State, model: MobileNet) -> State:
        state = {key: value[..., None, None] if key == HIDDEN else value for key, value in state.items()}
        return rename(state, {torchvision: timm for _, torchvision, timm in _keys(model)})


def _keys(model: MobileNet) -> Iterator[tuple[str, str, str]]:
    """Each Flax layer, and the start of its keys in torchvision and in timm."""

    def conv_norm(ours: str, torchvision: str, conv: str, norm: str) -> list[tuple[str, str, str]]:
        return [(f"{ours}/conv", f"{torchvision}0.", f"{conv}."), (f"{ours}/norm", f"{torchvision}1.", f"{norm}.")]

    efficient, specs = model.design == "efficient", model.specs
    yield from conv_norm("stem", "features.0.", "conv_stem", "bn1")
    for number, spec in enumerate(specs):
        index = sum(other.group == spec.group for other in specs[:number])
        start = f"features.{spec.group + 1}.{index}.block." if efficient else f"features.{number + 1}.block."
        timm, widens = f"blocks.{spec.group}.{index}.", spec.hidden != spec.inputs
        convs = (
            {"expand": "pw", "depthwise": "dw", "project": "pwl"} if widens else {"depthwise": "dw", "project": "pw"}
        )
        for place, (ours, theirs) in enumerate(convs.items()):
            own = f"{start}{place + (ours == 'project' and spec.squeezed > 0)}."
            yield from conv_norm(f"block{number}/{ours}", own, f"{timm}conv_{theirs}", f"{timm}bn{place + 1}")
        for ours, theirs in {"fc1": "reduce", "fc2": "expand"}.items() if spec.squeezed else ():
            yield f"block{number}/squeeze/{ours}", f"{start}{1 + widens}.{ours}.", f"{timm}se.conv_{theirs}."
    if efficient:
        yield from conv_norm("widen", "features.8.", "conv_head", "bn2")
    else:
        last = f"blocks.{specs[-1].group + 1}.0."
        yield from conv_norm("widen", f"features.{len(specs) + 1}.", f"{last}conv", f"{last}bn1")
        yield "hidden", "classifier.0.", "conv_head."
    yield "head", "classifier.1." if efficient else "classifier.3.", "classifier."


def _members(hints: Hints, norms: int) -> Iterator[Any]:
    """The sizes that weights might have, likeliest first."""
    base = describe(hints.named)[1] if isinstance(hints.named, MobileNet) else {}
    yield MobileNet(**checked(MobileNet, {key: x for key, x in (base | hints.options).items() if key in SIZES}))
    yield from FAMILY.presets.values()
    yield from (MobileNet(design=design, width_percent=n) for design in ("v3-large", "v3-small") for n in _PERCENTS)
    depths = (n for n in _PERCENTS if len(_norm_sizes(MobileNet(design="efficient", depth_percent=n))) == norms)
    for depth, width in product(depths, _PERCENTS):
        yield MobileNet(design="efficient", width_percent=width, depth_percent=depth)


_PERCENTS = range(5, 405, 5)


def _norm_sizes(model: MobileNet) -> list[int]:
    specs = model.specs
    ends = [specs[0].inputs, specs[-1].outputs * (4 if model.design == "efficient" else 6)]
    return sorted(ends + [n for x in specs for n in [x.outputs, x.hidden] + [x.hidden] * (x.hidden != x.inputs)])
