"""ConvNeXt in torchvision, timm and transformers."""

import re
from dataclasses import replace
from typing import ClassVar

from jaxvision.convert import description as d
from jaxvision.convert.converter import Converter, Hints, Layout, Match, Options, Renames, Table
from jaxvision.convert.renaming import rename
from jaxvision.convert.state_layers import adopt_head, count_blocks, shape_of
from jaxvision.models import MODELS, describe
from jaxvision.models.convnext import ConvNeXt
from jaxvision.store.json_fields import field
from jaxvision.store.tensors import State

# A block's Flax layers, then their keys in torchvision, timm and transformers.
BLOCK = (
    ("conv", "block.0.", "conv_dw.", "dwconv."),
    ("norm", "block.2.", "norm.", "layernorm."),
    ("fc1", "block.3.", "mlp.fc1.", "pwconv1."),
    ("fc2", "block.5.", "mlp.fc2.", "pwconv2."),
    ("layer_scale", "layer_scale", "gamma", "layer_scale_parameter"),
)
HEAD = "classifier.2."


def _groups(downsample: str, blocks: str, column: int) -> Renames:
    """`downsample` and `blocks` are another library's keys, with N for the group."""
    renames = {downsample.replace("N", str(n)): f"features.{2 * n}." for n in (1, 2, 3)}
    for n in range(4):
        renames |= {blocks.replace("N", str(n)) + row[column]: f"features.{2 * n + 1}.{{}}.{row[1]}" for row in BLOCK}
    return renames


def _transformers(body: str) -> Layout:
    renames = {
        f"{body}embeddings.patch_embeddings.": "features.0.0.",
        f"{body}embeddings.layernorm.": "features.0.1.",
        **_groups(body + "encoder.stages.N.downsampling_layer.", body + "encoder.stages.N.layers.{}.", 3),
        f"{body}layernorm.": "classifier.0.",
        **{f"classifier.{leaf}": HEAD + leaf for leaf in ("weight", "bias")},
    }
    return Layout("transformers", f"{body}encoder.stages.0.layers.0.dwconv.weight", renames, {"eps": 1e-12})


TIMM = Layout(
    "timm",
    "stages.0.blocks.0.conv_dw.weight",
    {"stem.": "features.0.", "head.norm.": "classifier.0.", "head.fc.": HEAD}
    | _groups("stages.N.downsample.", "stages.N.blocks.{}.", 2),
    heads=r"head\.fc",
)
TORCHVISION = Layout("torchvision", "features.1.0.layer_scale", heads=r"classifier\.2")


class ConvNeXtConverter(Converter):
    family, gain = ConvNeXt, 1
    assumes = "the exact GELU, and LayerNorm after the last pool"
    unshown = ("eps",)
    layouts = TORCHVISION, TIMM, _transformers("convnext."), _transformers("")
    relatives: ClassVar = {r"\.grn\.": "a ConvNeXt V2"}
    in_torchvision: ClassVar = {
        f"convnext_{size}": (f"convnext_{size}", {"drop_path": rate})
        for size, rate in {"tiny": 0.1, "small": 0.4, "base": 0.5, "large": 0.5}.items()
    }
    in_timm: ClassVar = {
        **{name: (name, {}) for name in ("convnext_atto", *in_torchvision)},
        "convnext_femto": ("convnext_atto", {"width": 48}),
        "convnext_pico": ("convnext_atto", {"width": 64}),
        "convnext_nano": ("convnext_atto", {"width": 80, "depths": (2, 2, 8, 2)}),
        "convnext_xlarge": ("convnext_large", {"width": 256}),
    }
    timm_options: ClassVar = {"depths": "depths"}
    timm_rates: ClassVar = {"drop_path": ("drop_path_rate",)}
    timm_fixed: ClassVar = {**Converter.timm_fixed, "act_layer": ("gelu",), "output_stride": (32,)}
    in_transformers, transformers_processor = ("convnext",), "ConvNext"
    transformers_settings = "hidden_(act|sizes)|depths|patch_size|num_stages|layer_(norm_eps|scale_init_value)|drop_.*"

    def table(self, model: ConvNeXt) -> Table:
        table = {"stem/conv": "features.0.0.", "stem/norm": "features.0.1."}
        for group, depth in enumerate(model.depths, 1):
            entry, blocks = f"features.{2 * group - 2}.", f"features.{2 * group - 1}."
            table |= {f"down{group}/norm": f"{entry}0.", f"down{group}/conv": f"{entry}1."} if group > 1 else {}
            table |= {f"block{group}_{n}/{row[0]}": f"{blocks}{n}.{row[1]}" for n in range(depth) for row in BLOCK}
        return table | {"norm": "classifier.0.", "head": HEAD}

    def match(self, state: State, layout: Layout | None, hints: Hints) -> Match | None:
        if layout is None:
            return None
        width, in_channels, _, _ = shape_of(state, "features.0.0.weight", 4)
        depths = tuple(count_blocks(state, f"features.{n}.{{}}.block.0.weight") for n in (1, 3, 5, 7))
        state = dict(state)
        for key, value in state.items():
            if key.endswith("layer_scale"):
                state[key] = value.reshape(-1, 1, 1)
            elif _is_mlp(key) and value.shape[2:] == (1, 1):
                state[key] = value[..., 0, 0]
        revealed = {"in_channels": in_channels, "width": width, "depths": depths}
        state = adopt_head(state, HEAD, "features.", hints.notes)
        return Match(ConvNeXt, state, revealed, layout.owner, implied=dict(layout.implied))

    def takes_any_size(self, model: ConvNeXt) -> bool:
        return True

    def from_timm(self, found: d.Description, arguments: Options) -> d.Description:
        if "dims" not in arguments:
            return found
        return replace(found, options=found.options | {"width": _first_width("dims", arguments.pop("dims"))})

    def to_timm(self, model: ConvNeXt) -> tuple[str, Options]:
        name = describe(model)[0]
        d.require_like(model, MODELS[name], "eps")
        return name, {"dims": [model.width << group for group in range(4)]}

    def timm_state(self, state: State, model: ConvNeXt) -> State:
        state = {key: value.ravel() if key.endswith("layer_scale") else value for key, value in state.items()}
        if describe(model)[0] == "convnext_atto":  # timm's small ones have 1x1 convolutions for their MLPs
            state = {key: value[..., None, None] if _is_mlp(key) else value for key, value in state.items()}
        return rename(state, {ours: theirs for theirs, ours in TIMM.renames.items()})

    def from_transformers(self, config: Options) -> d.Description:
        d.require(config, {"hidden_act": ("gelu", "gelu_python"), "patch_size": (4,), "num_stages": (4,)})
        if not (scale := field(config, "layer_scale_init_value", int | float, 1e-6)) > 0:
            raise d.unsupported("layer_scale_init_value", scale)
        options = {
            "width": _first_width("hidden_sizes", config.get("hidden_sizes") or [96, 192, 384, 768]),
            "depths": config.get("depths") or [3, 3, 9, 3],
            "eps": config.get("layer_norm_eps", 1e-12),
            "drop_path": config.get("drop_path_rate", 0.0),
        }
        return d.Description("convnext_tiny", options)


def _is_mlp(key: str) -> bool:
    return bool(re.search(r"block\.[35]\.weight$", key))


def _first_width(name: str, widths: object) -> int:
    match widths:
        case [int(first), *others] if others == [2 * first, 4 * first, 8 * first]:
            return first
    raise d.unsupported(name, widths, ["four widths, each twice the last"])
