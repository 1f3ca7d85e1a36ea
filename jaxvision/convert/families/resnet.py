"""ResNet in torchvision, timm and transformers."""

from typing import ClassVar

from jaxvision.convert import description as d
from jaxvision.convert.converter import Converter, Hints, Layout, Match, Options, Table
from jaxvision.convert.state_layers import adopt_head, count_blocks, shape_of
from jaxvision.models import MODELS, describe
from jaxvision.models.resnet import FAMILY, ResNet
from jaxvision.store.json_fields import field
from jaxvision.store.tensors import State


def _transformers(body: str) -> Layout:
    block = {"shortcut.convolution.": "downsample.0.", "shortcut.normalization.": "downsample.1."}
    for n in range(3):
        block |= {f"layer.{n}.convolution.": f"conv{n + 1}.", f"layer.{n}.normalization.": f"bn{n + 1}."}
    stem = f"{body}embedder.embedder."
    renames = {f"{stem}convolution.": "conv1.", f"{stem}normalization.": "bn1.", "classifier.1.": "fc."}
    for n in range(4):
        renames |= {f"{body}encoder.stages.{n}.layers.{{}}.{a}": f"layer{n + 1}.{{}}.{b}" for a, b in block.items()}
    return Layout("transformers", f"{stem}convolution.weight", renames)


class ResNetConverter(Converter):
    family = ResNet
    assumes = "ReLU, a max pool after the stem, plain strides on the 3x3 convolutions, and no dilation"
    layouts = (
        Layout("torchvision", "layer1.0.conv1.weight"),
        _transformers("resnet."),
        _transformers(""),
    )  # timm's is the first
    relatives: ClassVar = {
        r"(^|\.)conv1\.[36]\.weight$": "a ResNet whose stem has three convolutions, as in resnet18d",
        r"\.se\.fc": "a network with squeeze-and-excitation, such as SE-ResNet",
    }
    in_torchvision: ClassVar = {name: (name, {}) for name in FAMILY.presets}
    in_timm: ClassVar = {
        **in_torchvision,
        "resnet26": ("resnet50", {"depths": (2, 2, 2, 2)}),
        "resnet200": ("resnet152", {"depths": (3, 24, 36, 3)}),
    }
    timm_options: ClassVar = {"layers": "depths"}
    timm_rates: ClassVar = {"drop_path": ("drop_path_rate",)}
    timm_fixed: ClassVar = {**Converter.timm_fixed, "output_stride": (32,), "avg_down": (False,)}
    in_transformers, transformers_processor = ("resnet",), "ConvNext"
    transformers_settings = "hidden_(act|sizes)|layer_type|downsample_in_(first_stage|bottleneck)|embedding_size|depths"

    def table(self, model: ResNet) -> Table:
        block = {"shortcut/conv": "downsample.0.", "shortcut/norm": "downsample.1."}
        for n in (1, 2, 3):
            block |= {f"conv{n}/conv": f"conv{n}.", f"conv{n}/norm": f"bn{n}."}
        table = {"stem/conv": "conv1.", "stem/norm": "bn1."}
        for group, depth in enumerate(model.depths, start=1):
            for n in range(depth):
                table |= {f"layer{group}_{n}/{ours}": f"layer{group}.{n}.{theirs}" for ours, theirs in block.items()}
        return table | {"head": "fc."}

    def match(self, state: State, layout: Layout | None, hints: Hints) -> Match | None:
        if layout is None:
            return None
        width, in_channels, *kernel = shape_of(state, "conv1.weight", 4)
        if kernel != [7, 7]:
            raise d.relative(
                f"a ResNet whose first convolution is {kernel[0]}x{kernel[1]} instead of 7x7, as for CIFAR"
            )
        outputs, inputs, _, _ = shape_of(state, "layer1.0.conv2.weight", 4)
        if inputs < outputs or outputs > width:
            raise d.relative("a ResNet with grouped convolutions, a ResNeXt" if inputs < outputs else "a wide ResNet")
        depths = tuple(count_blocks(state, f"layer{group}.{{}}.conv1.weight") for group in (1, 2, 3, 4))
        revealed = {"in_channels": in_channels, "width": width, "depths": depths}
        revealed["bottleneck"] = "layer1.0.conv3.weight" in state
        return Match(ResNet, adopt_head(state, "fc.", "layer", hints.notes), revealed, layout.owner)

    def takes_any_size(self, model: ResNet) -> bool:
        return True

    def to_timm(self, model: ResNet) -> tuple[str, Options]:
        name = describe(model)[0]
        if model.bottleneck != FAMILY.presets[name].bottleneck:  # type: ignore[attr-defined]
            name = "resnet50" if model.bottleneck else "resnet18"
        d.require_like(model, MODELS[name], "width")
        return name, {}

    def from_transformers(self, config: Options) -> d.Description:
        d.require(config, {"hidden_act": ("relu",), "layer_type": ("bottleneck", "basic")})
        d.require(config, {"downsample_in_first_stage": (False,)})
        bottleneck, width = config.get("layer_type") != "basic", field(config, "embedding_size", int, 64)
        d.require(config, {"hidden_sizes": ([(4 if bottleneck else 1) * width << group for group in range(4)],)})
        if bottleneck:
            d.require(config, {"downsample_in_bottleneck": (False,)})
        depths = config.get("depths", [3, 4, 6, 3])
        return d.Description("resnet50", {"depths": depths, "bottleneck": bottleneck, "width": width})
