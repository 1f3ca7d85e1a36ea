"""The Vision Transformer in torchvision, timm and transformers, and under anybody's names."""

import logging
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from jaxvision.convert import attention
from jaxvision.convert import description as d
from jaxvision.convert.attention import BLOCK, FUSED, KEY, OUT, QUERY, VALUE
from jaxvision.convert.converter import Converter, Hints, Layout, Match, Options, Renames, Table, Trace
from jaxvision.convert.renaming import rename
from jaxvision.convert.state_layers import adopt_head, count_blocks, shape_of
from jaxvision.errors import InputError, some
from jaxvision.models import MODELS, create_model, describe
from jaxvision.models.vit import ViT, resample_positions, sincos_positions
from jaxvision.store.json_fields import field
from jaxvision.store.tensors import State

log = logging.getLogger(__name__)

POSITIONS = ("params", "embed", "positions")
# By width and depth, as torchvision, timm and transformers all have them. ViT-H breaks the rule of 64 per head.
STANDARD_HEADS = {(192, 12): 3, (384, 12): 6, (768, 12): 12, (1024, 24): 16, (1280, 32): 16}
TIMM_SIZES: dict[str, tuple[str, Options]] = {
    "tiny": ("vit_ti16", {}),
    "small": ("vit_s16", {}),
    "base": ("vit_b16", {}),
    "large": ("vit_l16", {}),
    "huge": ("vit_l16", {"width": 1280, "depth": 32}),
}
TIMM_NAMES = (
    "vit_tiny_patch16_224 vit_tiny_patch16_384 vit_small_patch32_224 vit_small_patch32_384 vit_small_patch16_224 "
    "vit_small_patch16_384 vit_small_patch8_224 vit_base_patch32_224 vit_base_patch32_384 vit_base_patch16_224 "
    "vit_base_patch16_384 vit_base_patch8_224 vit_large_patch32_224 vit_large_patch32_384 vit_large_patch16_224 "
    "vit_large_patch16_384 vit_large_patch14_224 vit_huge_patch14_224 deit_tiny_patch16_224 deit_small_patch16_224 "
    "deit_base_patch16_224 deit_base_patch16_384"
)
TIMM_SWITCHES: dict[str, tuple[str, Any]] = {  # its argument, our option, and how to read it
    "init_values": ("layer_scale", bool),
    "reg_tokens": ("registers", lambda count: count),
    "no_embed_class": ("class_position", operator.not_),
}
MEAN_POOL = {"global_pool": "avg", "pool_include_prefix": True}  # the mean of all tokens, and then `fc_norm`


def _timm_model(architecture: str) -> tuple[str, dict[str, Any]]:
    _, size, patch, side = architecture.split("_")
    name, options = TIMM_SIZES[size]
    return name, options | {"patch_size": int(patch.removeprefix("patch")), "image_size": int(side)}


def _blocks(start: str, names: Renames) -> Renames:
    return {start + theirs: BLOCK + ours for theirs, ours in names.items()}


_ATTENTION = {  # transformers' keys on disk, then in memory
    **{f"attention.attention.{name}.": ours for name, ours in {"query": QUERY, "key": KEY, "value": VALUE}.items()},
    "attention.output.dense.": OUT,
    **{f"attention.{name}_proj.": ours for name, ours in zip("qkvo", (QUERY, KEY, VALUE, OUT), strict=True)},
}
_NORMS_AND_MLP = {"norm1.": "ln_1.", "norm2.": "ln_2.", "mlp.fc1.": "mlp.0.", "mlp.fc2.": "mlp.3."}


def _transformers(body: str) -> Layout:
    block = _ATTENTION | _NORMS_AND_MLP | {"layernorm_before.": "ln_1.", "layernorm_after.": "ln_2."}
    block |= {"intermediate.dense.": "mlp.0.", "output.dense.": "mlp.3."}
    block |= {f"layer_scale{n}.lambda1": f"scale_{n}" for n in (1, 2)}
    renames = {
        f"{body}embeddings.patch_embeddings.projection.": "conv_proj.",
        f"{body}embeddings.cls_token": "class_token",
        f"{body}embeddings.register_tokens": "register_tokens",
        f"{body}embeddings.position_embeddings": "encoder.pos_embedding",
        **_blocks(body + "encoder.layer.{}.", block),
        **_blocks(body + "layers.{}.", block),
        f"{body}layernorm.": "encoder.ln.",
        "classifier.weight": "heads.head.weight",
        "classifier.bias": "heads.head.bias",
    }
    return Layout("transformers", f"{body}embeddings.cls_token", renames, {"eps": 1e-12})


def _dinov2(body: str) -> Layout:
    anchor = f"{body}encoder.layer.0.layer_scale1.lambda1"
    return replace(_transformers(body), anchor=anchor, implied={"pool": "cls+mean", "antialias": False})


DINOV2 = tuple(map(_dinov2, ("dinov2.", "dinov2_with_registers.", "")))
TIMM = Layout(
    "timm",
    "blocks.0.attn.qkv.weight",
    {
        "patch_embed.proj.": "conv_proj.",
        "cls_token": "class_token",
        "reg_token": "register_tokens",
        "pos_embed": "encoder.pos_embedding",
        **_blocks("blocks.{}.", _NORMS_AND_MLP | {"attn.qkv.": FUSED, "attn.proj.": OUT}),
        **_blocks("blocks.{}.", {"ls1.gamma": "scale_1", "ls2.gamma": "scale_2"}),
        "norm.": "encoder.ln.",
        "head.": "heads.head.",
    },
)
# A ViT written as nested `nn.Sequential`s, as a much-copied tutorial does.
SEQUENTIAL = Layout(
    "the Sequential ViT",
    "1.0.0.fn.1.queries.weight",
    {
        "0.projection.0.": "conv_proj.",
        "0.cls_token": "class_token",
        "0.positions": "encoder.pos_embedding",
        **_blocks("1.{}.0.fn.", {"0.": "ln_1.", "1.queries.": QUERY, "1.keys.": KEY, "1.values.": VALUE}),
        **_blocks(
            "1.{}.", {"0.fn.1.projection.": OUT, "1.fn.0.": "ln_2.", "1.fn.1.0.": "mlp.0.", "1.fn.1.3.": "mlp.3."}
        ),
        "2.1.": "encoder.ln.",
        "2.2.": "heads.head.",
    },
    {"eps": 1e-5, "pool": "mean"},
    asked=("num_heads", "attention_scaling"),
)
OLD_KEYS = {"mlp.linear_1.": "mlp.0.", "mlp.linear_2.": "mlp.3."}  # as in torchvision's published files
TORCHVISION = Layout("torchvision", BLOCK.format(0) + "ln_1.weight", _blocks(BLOCK, OLD_KEYS))


class ViTConverter(Converter):
    family, gain = ViT, 1
    assumes = "pre-norm blocks with the exact GELU and standard attention"
    unshown, conventions = ("num_heads", "eps", "pool"), attention.CONVENTIONS
    layouts = TORCHVISION, TIMM, *DINOV2, _transformers("vit."), _transformers(""), SEQUENTIAL
    relatives: ClassVar = {
        r"\.(gamma|lambda)_1$": "a BEiT or a CaiT",
        r"(^|\.)(dist_token|distillation_token)$": "a ViT with a distillation token",
    }
    in_torchvision: ClassVar = {
        **{f"vit_{size[0]}_{size[1:]}": (f"vit_{size}", {}) for size in ("b16", "b32", "l16")},
        "vit_l_32": ("vit_l16", {"patch_size": 32}),
        "vit_h_14": ("vit_l16", {"patch_size": 14, "width": 1280, "depth": 32}),
    }
    in_timm: ClassVar = {architecture: _timm_model(architecture) for architecture in TIMM_NAMES.split()}
    in_timm |= {
        f"vit_{size}_patch14{mark}_dinov2": (f"dinov2_{size[0]}14", {"image_size": 518, "patch_size": 14} | options)
        for size in ("small", "base", "large")
        for mark, options in {"": {}, "_reg4": {"registers": 4, "class_position": False}}.items()
    }
    timm_options: ClassVar = {"embed_dim": "width", **{key: key for key in ("depth", "num_heads", "patch_size")}}
    timm_rates: ClassVar = {"dropout": ("pos_drop_rate", "proj_drop_rate"), "attention_dropout": ("attn_drop_rate",)}
    timm_rates |= {"drop_path": ("drop_path_rate",)}
    timm_fixed: ClassVar = {
        "qkv_bias": (True,),
        "class_token": (True,),
        "act_layer": ("gelu",),
        "global_pool": ("token",),
    }
    timm_fixed |= dict.fromkeys(("pre_norm", "qk_norm"), (False,))
    in_transformers, transformers_processor = ("vit", "dinov2", "dinov2_with_registers"), "ViT"
    transformers_settings = (
        "hidden_(act|size|dropout_prob)|qkv_bias|intermediate_size|num_(hidden_layers|attention_heads)|layer_norm_eps"
        "|(image|patch)_size|attention_probs_dropout_prob|encoder_stride|pooler_(act|output_size)"
        "|mlp_ratio|layerscale_value|drop_path_rate|use_(swiglu_ffn|mask_token)|num_register_tokens"
        "|apply_layernorm|reshape_hidden_states"
    )

    def table(self, model: ViT) -> Table:
        block = {
            "norm1": "ln_1.",
            "attention/qkv": "self_attention.in_proj_",
            "attention/out": "self_attention.out_proj.",
            "norm2": "ln_2.",
            "fc1": "mlp.0.",
            "fc2": "mlp.3.",
            "scale1": "scale_1",
            "scale2": "scale_2",
        }
        table = {"embed/patches": "conv_proj.", "embed/cls": "class_token", "embed/positions": "encoder.pos_embedding"}
        table["embed/registers"] = "register_tokens"
        for n in range(model.depth):
            table |= {
                f"block{n}/{ours}": f"encoder.layers.encoder_layer_{n}.{theirs}" for ours, theirs in block.items()
            }
        return table | {"norm": "encoder.ln.", "head": "heads.head."}

    def match(self, state: State, layout: Layout | None, hints: Hints) -> Match | None:
        if layout is None and not attention.looks_like_vit(state):
            return None
        layout, state = (layout, state) if layout else attention.under_our_names(state, hints.trace is not None)
        state = attention.stack_projections(state)
        for key in state.keys() & {"class_token", "encoder.pos_embedding"}:
            if state[key].ndim and state[key].size:
                state[key] = state[key].reshape(1, -1, state[key].shape[-1])
        width, in_channels, patch_size, _ = shape_of(state, "conv_proj.weight", 4)
        depth = count_blocks(state, BLOCK + "ln_1.weight")
        mlp_width = shape_of(state, BLOCK.format(0) + "mlp.0.weight", 2)[0]
        revealed: dict[str, Any] = {
            "in_channels": in_channels,
            "patch_size": patch_size,
            "width": width,
            "depth": depth,
        }
        revealed["mlp_width"] = None if mlp_width == 4 * width else mlp_width
        revealed["layer_scale"] = BLOCK.format(0) + "scale_1" in state
        revealed["registers"] = shape_of(state, "register_tokens", 3)[1] if "register_tokens" in state else 0
        implied, hidden = dict(layout.implied), ["num_heads"]
        implied |= {"antialias": True} if revealed["registers"] else {}
        if "heads.head.weight" in state and shape_of(state, "heads.head.weight", 2)[1] == 2 * width:
            implied["pool"] = "cls+mean"
        if "encoder.pos_embedding" in state:
            tokens = shape_of(state, "encoder.pos_embedding", 3)[1]
            if (extra := tokens - (grid := math.isqrt(tokens)) ** 2) > 1:
                raise InputError(
                    f"Its {tokens} positions are not one class token and a square grid, as jaxvision's ViT has."
                )
            named = layout in DINOV2 or getattr(hints.named, "position_grid", None)
            size = (
                {"position_grid": grid}
                if hints.options.get("position_grid", named)
                else {"image_size": grid * patch_size}
            )
            revealed |= {"positions": "learned", "class_position": bool(extra), **size}
        else:  # either the table is fixed and was never saved, or the file is incomplete
            hidden += ["positions", "image_size"]
        if layout.owner and not layout.asked and mlp_width == 4 * width and (width, depth) in STANDARD_HEADS:
            implied["num_heads"] = STANDARD_HEADS[width, depth]
        if unused := [
            key for key in state if re.match(r"(vit\.|dinov2\w*\.)?(pooler\.dense\.|embeddings\.mask_token)", key)
        ]:
            hints.notes.append(f"Skipped {some(unused)}: classification does not use them.")
        state = {key: value for key, value in state.items() if key not in unused}
        state = adopt_head(state, "heads.head.", BLOCK.partition("{")[0], hints.notes)
        return Match(ViT, state, revealed, layout.owner or None, tuple(hidden), layout.asked, implied)

    standardise = staticmethod(attention.standardise)

    def resized(self, leaves: dict[tuple[str, ...], Any], old: ViT, new: ViT) -> dict[tuple[str, ...], Any]:
        if POSITIONS not in leaves or new.positions != "learned" or old.position_grid:
            return {}
        log.warning("Resampled the position embeddings from %d pixels to %d.", old.image_size, new.image_size)
        return {POSITIONS: resample_positions(leaves[POSITIONS], new.image_size // old.patch_size)}

    def usual_sizes(self, module: Any, kernels: Sequence[Sequence[int]], stated: list[Any]) -> list[Any]:
        """One of its tables has a row for each patch, and one more."""
        if getattr(module, "position_grid", None):  # it takes any size
            return []
        tables = [x for key, x in module.state_dict().items() if np.ndim(x) > 1 and not key.endswith("weight")]
        rows = [table.shape[-2] for table in tables if len(kernels) == 1]
        return [kernels[0][-1] * math.isqrt(n) for n in sorted(rows, reverse=True) if n - math.isqrt(n) ** 2 == 1 < n]

    def observe(self, trace: Trace) -> Options:
        ending = [call.name for call in trace.of("mean", "cat")][-2:]
        options: Options = {"pool": "cls+mean" if ending == ["mean", "cat"] else "mean" if trace.of("mean") else "cls"}
        options |= {"attention_scaling": "standard", "qkv_packing": "stacked"}
        for call in trace.of("layer_norm")[:1]:
            options["eps"] = call.get(4)
        for call in trace.of("softmax", "scaled_dot_product_attention")[:1]:
            options["num_heads"] = math.prod(call.shape[:-2]) // trace.of("conv2d")[0].shape[0]
        return options

    def from_timm(self, found: d.Description, arguments: Options) -> d.Description:
        options, side, stated = dict(found.options), found.options["image_size"], arguments.pop("img_size", None)
        options["patch_size"] = d.square("patch_size", options["patch_size"])
        options["image_size"] = side if stated is None else d.square("input_size", stated)
        if mean_pool := all(arguments.get(key) == value for key, value in MEAN_POOL.items()):
            options["pool"] = "mean"
            del arguments["global_pool"], arguments["pool_include_prefix"]
        for theirs, (ours, meaning) in TIMM_SWITCHES.items():
            options |= {ours: meaning(arguments.pop(theirs))} if theirs in arguments else {}
        if options.get("registers") and options.get("class_position", True):
            raise d.unsupported("no_embed_class", False, [True])  # timm would give the registers positions
        ratio, options = arguments.pop("mlp_ratio", 4), describe(create_model(str(found.name), **options))[1]
        if not isinstance(ratio, int | float) or not 0 < ratio < 1000:
            raise d.unsupported("mlp_ratio", ratio)
        options["mlp_width"] = None if (hidden := int(options["width"] * ratio)) == 4 * options["width"] else hidden
        if options["position_grid"]:
            options["position_grid"] = options["image_size"] // options["patch_size"]
        # A dynamic one resamples its positions to the input, so only the weights show which size they are for.
        if (dynamic := arguments.pop("dynamic_img_size", False)) and stated is None:
            del options["position_grid" if options["position_grid"] else "image_size"]
        renames = {"fc_norm.": "norm."} if mean_pool else {}
        return replace(found, options=options, renames=renames, image_size=side if dynamic else None)

    def to_timm(self, model: ViT) -> tuple[str, Options]:
        name = describe(model)[0]
        d.require_like(model, MODELS[name], "eps")
        if model.pool == "cls+mean" or (model.registers and model.pool == "mean"):
            raise InputError(f"timm cannot build this ViT's pool={model.pool}. Use --to torch.")
        size = next((size for size in TIMM_SIZES if name in (TIMM_SIZES[size][0], f"dinov2_{size[0]}14")), "base")
        is_dinov2 = name.startswith("dinov2")
        architecture = f"vit_{size}_patch14_dinov2" if is_dinov2 else f"vit_{size}_patch{model.patch_size}_224"
        arguments: Options = {"img_size": model.image_size} | (MEAN_POOL if model.pool == "mean" else {})
        arguments |= {"init_values": 1e-5 * model.layer_scale} if model.layer_scale != is_dinov2 else {}
        arguments |= {"reg_tokens": model.registers} if model.registers else {}
        arguments |= {"no_embed_class": True} if model.registers or not model.class_position else {}
        if model.mlp_width:  # timm truncates the product
            arguments["mlp_ratio"] = math.nextafter(model.mlp_width / model.width, math.inf)
        return architecture if architecture in self.in_timm else f"vit_{size}_patch16_224", arguments

    def timm_state(self, state: State, model: ViT) -> State:
        if model.positions == "sincos":
            table = sincos_positions(model.image_size // model.patch_size, model.width)
            state = state | {"encoder.pos_embedding": table[None].astype(np.float32)}
        table, grid = state["encoder.pos_embedding"], model.image_size // model.patch_size
        if model.position_grid not in (None, grid):  # timm's has one size
            table = np.asarray(resample_positions(table, grid, model.antialias))
        if model.registers and table.shape[1] > grid**2:  # and beside registers, no position for the class token
            state, table = state | {"class_token": state["class_token"] + table[:, :1]}, table[:, 1:]
        state = state | {"encoder.pos_embedding": table}
        last_norm = {"encoder.ln.": "fc_norm."} if model.pool == "mean" else {}
        return rename(state, {ours: theirs for theirs, ours in TIMM.renames.items()} | last_norm)

    def from_transformers(self, config: Options) -> d.Description:
        d.require(config, {"hidden_act": ("gelu", "gelu_python"), "qkv_bias": (True,)})
        width, mlp_width = field(config, "hidden_size", int, 768), config.get("intermediate_size", 3072)
        options = {
            "width": width,
            "mlp_width": None if mlp_width == 4 * width else mlp_width,
            "depth": config.get("num_hidden_layers", 12),
            "num_heads": config.get("num_attention_heads", 12),
            "eps": config.get("layer_norm_eps", 1e-12),
            "pool": "cls",
            "image_size": d.square("image_size", config.get("image_size", 224)),
            "patch_size": d.square("patch_size", config.get("patch_size", 16)),
            "attention_dropout": config.get("attention_probs_dropout_prob", 0.0),
        }
        # Ours has dropout after the GELU too, and stochastic depth that rises from block to block.
        rates = [f"{key}={config[key]!r:.20}" for key in ("hidden_dropout_prob", "drop_path_rate") if config.get(key)]
        if config["model_type"] == "vit":
            return d.Description("vit_b16", options, unported=", ".join(rates))
        d.require(config, {"use_swiglu_ffn": (False,)})
        has_registers, hidden = (
            config["model_type"] != "dinov2",
            int(width * field(config, "mlp_ratio", int | float, 4)),
        )
        options["patch_size"] = d.square("patch_size", config.get("patch_size", 16 if has_registers else 14))
        options["position_grid"] = options.pop("image_size") // options["patch_size"]
        options |= {"pool": "cls+mean", "eps": config.get("layer_norm_eps", 1e-6), "antialias": has_registers}
        options |= {"mlp_width": None if hidden == 4 * width else hidden, "layer_scale": True}
        options["registers"] = config.get("num_register_tokens", 4) if has_registers else 0
        return d.Description("dinov2_b14", options, unported=", ".join(rates))
