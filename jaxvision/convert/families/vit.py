"""The Vision Transformer in torchvision, timm and transformers, and under anybody's names."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxvision.convert import attention
from jaxvision.convert import description as d
from jaxvision.convert.attention import FUSED, KEY, OUT, QUERY, VALUE
from jaxvision.convert.converter import Converter, Hints, Layout, Match, Options, Renames, Table, Trace
from jaxvision.convert.renaming import rename
from jaxvision.convert.state_layers import adopt_head, count_blocks, shape_of, split_layers
from jaxvision.errors import InputError, some
from jaxvision.models import MODELS, create_model, describe
from jaxvision.models.vit import ViT, sincos_positions
from jaxvision.store.json_fields import field
from jaxvision.store.tensors import State

log = logging.getLogger(__name__)

BLOCK = "encoder.layers.encoder_layer_{}."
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
MEAN_POOL = {"global_pool": "avg", "pool_include_prefix": True}  # the mean of all tokens, and then `fc_norm`


def _timm_model(architecture: str) -> tuple[str, dict[str, Any]]:
    _, size, patch, side = architecture.split("_")
    name, options = TIMM_SIZES[size]
    return name, options | {"patch_size": int(patch.removeprefix("patch")), "image_size": int(side)}


def _blocks(start: str, names: Renames) -> Renames:
    return {start + theirs: BLOCK + ours for theirs, ours in names.items()}


def _transformers(body: str) -> Layout:
    norms = {"layernorm_before.": "ln_1.", "layernorm_after.": "ln_2."}
    on_disk = {"attention.attention.query.": QUERY, "attention.attention.key.": KEY}
    on_disk |= {"attention.attention.value.": VALUE, "attention.output.dense.": OUT}
    on_disk |= {"intermediate.dense.": "mlp.0.", "output.dense.": "mlp.3."}
    in_memory = {"attention.q_proj.": QUERY, "attention.k_proj.": KEY, "attention.v_proj.": VALUE}
    in_memory |= {"attention.o_proj.": OUT, "mlp.fc1.": "mlp.0.", "mlp.fc2.": "mlp.3."}
    renames = {
        f"{body}embeddings.patch_embeddings.projection.": "conv_proj.",
        f"{body}embeddings.cls_token": "class_token",
        f"{body}embeddings.position_embeddings": "encoder.pos_embedding",
        **_blocks(body + "encoder.layer.{}.", norms | on_disk),
        **_blocks(body + "layers.{}.", norms | in_memory),
        f"{body}layernorm.": "encoder.ln.",
        "classifier.weight": "heads.head.weight",
        "classifier.bias": "heads.head.bias",
    }
    return Layout("transformers", f"{body}embeddings.cls_token", renames, {"eps": 1e-12})


TIMM = Layout(
    "timm",
    "blocks.0.attn.qkv.weight",
    {
        "patch_embed.proj.": "conv_proj.",
        "cls_token": "class_token",
        "pos_embed": "encoder.pos_embedding",
        **_blocks("blocks.{}.", {"norm1.": "ln_1.", "attn.qkv.": FUSED, "attn.proj.": OUT}),
        **_blocks("blocks.{}.", {"norm2.": "ln_2.", "mlp.fc1.": "mlp.0.", "mlp.fc2.": "mlp.3."}),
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
    layouts = TORCHVISION, TIMM, _transformers("vit."), _transformers(""), SEQUENTIAL
    relatives: ClassVar = {
        r"\.(ls1\.gamma|layer_scale1\.lambda1|gamma_1)$": "a ViT with layer scale, such as DINOv2, DeiT III or BEiT",
        r"(^|\.)(reg_token|register_tokens)$": "a ViT with register tokens",
        r"(^|\.)(dist_token|distillation_token)$": "a ViT with a distillation token",
    }
    in_torchvision: ClassVar = {
        **{f"vit_{size[0]}_{size[1:]}": (f"vit_{size}", {}) for size in ("b16", "b32", "l16")},
        "vit_l_32": ("vit_l16", {"patch_size": 32}),
        "vit_h_14": ("vit_l16", {"patch_size": 14, "width": 1280, "depth": 32}),
    }
    in_timm: ClassVar = {architecture: _timm_model(architecture) for architecture in TIMM_NAMES.split()}
    timm_options: ClassVar = {"embed_dim": "width", **{key: key for key in ("depth", "num_heads", "patch_size")}}
    timm_rates: ClassVar = {"dropout": ("pos_drop_rate", "proj_drop_rate"), "attention_dropout": ("attn_drop_rate",)}
    timm_rates |= {"drop_path": ("drop_path_rate",)}
    timm_fixed: ClassVar = {
        "qkv_bias": (True,),
        "class_token": (True,),
        "act_layer": ("gelu",),
        "global_pool": ("token",),
    }
    timm_fixed |= dict.fromkeys(("no_embed_class", "pre_norm", "qk_norm", "reg_tokens"), (False,))
    in_transformers, transformers_processor = "vit", "ViT"
    transformers_settings = (
        "hidden_(act|size|dropout_prob)|qkv_bias|intermediate_size|num_(hidden_layers|attention_heads)|layer_norm_eps"
        "|(image|patch)_size|attention_probs_dropout_prob|encoder_stride|pooler_(act|output_size)"
    )

    def table(self, model: ViT) -> Table:
        block = {
            "norm1": "ln_1.",
            "attention/qkv": "self_attention.in_proj_",
            "attention/out": "self_attention.out_proj.",
            "norm2": "ln_2.",
            "fc1": "mlp.0.",
            "fc2": "mlp.3.",
        }
        table = {"embed/patches": "conv_proj.", "embed/cls": "class_token", "embed/positions": "encoder.pos_embedding"}
        for n in range(model.depth):
            table |= {
                f"block{n}/{ours}": f"encoder.layers.encoder_layer_{n}.{theirs}" for ours, theirs in block.items()
            }
        return table | {"norm": "encoder.ln.", "head": "heads.head."}

    def match(self, state: State, layout: Layout | None, hints: Hints) -> Match | None:
        if layout is None and not _looks_like_one(state):
            return None
        layout, state = (layout, state) if layout else _under_our_names(state, hints.trace is not None)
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
        implied, hidden = dict(layout.implied), ["num_heads"]
        if "encoder.pos_embedding" in state:
            tokens = shape_of(state, "encoder.pos_embedding", 3)[1]
            if (grid := math.isqrt(tokens - 1)) ** 2 != tokens - 1:
                raise InputError(
                    f"Its {tokens} positions are not one class token and a square grid, as jaxvision's ViT has."
                )
            revealed |= {"positions": "learned", "image_size": grid * patch_size}
        else:  # either the table is fixed and was never saved, or the file is incomplete
            hidden += ["positions", "image_size"]
        if layout.owner and not layout.asked and mlp_width == 4 * width and (width, depth) in STANDARD_HEADS:
            implied["num_heads"] = STANDARD_HEADS[width, depth]
        if unused := [key for key in state if re.match(r"(vit\.)?(pooler\.dense\.|embeddings\.mask_token)", key)]:
            hints.notes.append(f"Skipped {some(unused)}: classification does not use them.")
        state = {key: value for key, value in state.items() if key not in unused}
        state = adopt_head(state, "heads.head.", BLOCK.partition("{")[0], hints.notes)
        return Match(ViT, state, revealed, layout.owner or None, tuple(hidden), layout.asked, implied)

    standardise = staticmethod(attention.standardise)

    def resized(self, leaves: dict[tuple[str, ...], Any], old: ViT, new: ViT) -> dict[tuple[str, ...], Any]:
        if POSITIONS not in leaves or new.positions != "learned":
            return {}
        log.warning("Resampled the position embeddings from %d pixels to %d.", old.image_size, new.image_size)
        return {POSITIONS: resample_positions(leaves[POSITIONS], *(x.image_size // old.patch_size for x in (old, new)))}

    def usual_sizes(self, module: Any, kernels: Sequence[Sequence[int]], stated: list[Any]) -> list[Any]:
        """One of its tables has a row for each patch, and one more."""
        tables = [x for key, x in module.state_dict().items() if np.ndim(x) > 1 and not key.endswith("weight")]
        rows = [table.shape[-2] - 1 for table in tables if len(kernels) == 1]
        return [kernels[0][-1] * math.isqrt(n) for n in rows if n and math.isqrt(n) ** 2 == n]

    def observe(self, trace: Trace) -> Options:
        options: Options = {"pool": "mean" if trace.of("mean") else "cls"}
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
        ratio, options = arguments.pop("mlp_ratio", 4), describe(create_model(str(found.name), **options))[1]
        if not isinstance(ratio, int | float) or not 0 < ratio < 1000:
            raise d.unsupported("mlp_ratio", ratio)
        options["mlp_width"] = None if (hidden := int(options["width"] * ratio)) == 4 * options["width"] else hidden
        # A dynamic one resamples its positions to the input, so only the weights show which size they are for.
        if (dynamic := arguments.pop("dynamic_img_size", False)) and stated is None:
            del options["image_size"]
        renames = {"fc_norm.": "norm."} if mean_pool else {}
        return replace(found, options=options, renames=renames, image_size=side if dynamic else None)

    def to_timm(self, model: ViT) -> tuple[str, Options]:
        name = describe(model)[0]
        d.require_like(model, MODELS[name], "eps")
        size = next((size for size, (preset, _) in TIMM_SIZES.items() if preset == name), "base")
        architecture = f"vit_{size}_patch{model.patch_size}_224"
        arguments: Options = {"img_size": model.image_size} | (MEAN_POOL if model.pool == "mean" else {})
        if model.mlp_width:  # timm truncates the product
            arguments["mlp_ratio"] = math.nextafter(model.mlp_width / model.width, math.inf)
        return architecture if architecture in self.in_timm else f"vit_{size}_patch16_224", arguments

    def timm_state(self, state: State, model: ViT) -> State:
        if model.positions == "sincos":
            table = sincos_positions(model.image_size // model.patch_size, model.width)
            state = state | {"encoder.pos_embedding": table[None].astype(np.float32)}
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
        rate = config.get("hidden_dropout_prob")  # ours has dropout after the GELU too
        return d.Description("vit_b16", options, unported=f"hidden_dropout_prob={rate!r:.20}" if rate else "")


def resample_positions(table: Float[Array, "1 tokens width"], old: int, new: int) -> Float[Array, "1 tokens2 width"]:
    """Antialiased bicubic resampling of the grid, as timm does it. The class token keeps its position."""
    grid = table[0, 1:].reshape(old, old, -1)
    grid = jax.image.resize(grid, (new, new, grid.shape[-1]), "cubic", antialias=True)
    return jnp.concatenate([table[:, :1], grid.reshape(1, new * new, -1)], axis=1)


def _looks_like_one(state: State) -> bool:
    """One convolution, for the patches, and many dense layers."""
    ranks = [len(layer.shape) for layer in split_layers(state)[0]]
    return ranks.count(4) == 1 and ranks.count(2) >= 4 and ranks.count(1) >= 3


def _under_our_names(state: State, traced: bool) -> tuple[Layout, State]:
    """A ViT with its author's names, under torchvision's. `traced`: `state` is in the order of the forward pass."""
    layers, rest = split_layers(state)
    (patches,), dense, norms = ([layer for layer in layers if len(layer.shape) == ndim] for ndim in (4, 2, 1))
    width, depth = patches.shape[0], len(norms) // 2
    count = (len(dense) - 1) / depth
    if len(norms) % 2 == 0 or count not in (4, 6) or len(layers) != 1 + len(dense) + len(norms):
        raise InputError(
            f"These weights resemble a ViT's, but {len(norms)} norms and {len(dense)} dense layers do not make "
            "pre-norm blocks, a last norm and a head, which is the form that jaxvision implements."
        )
    if not traced:
        dense, norms = attention.dense_in_order(dense, width, depth), attention.norms_in_order(norms, depth)
    projections = [FUSED] if count == 4 else [QUERY, KEY, VALUE]
    names = [BLOCK.format(n) + name for n in range(depth) for name in (*projections, OUT, "mlp.0.", "mlp.3.")]
    names += ["heads.head.", *(BLOCK.format(n) + f"ln_{i}." for n in range(depth) for i in (1, 2)), "encoder.ln."]
    renamed = patches.renamed("conv_proj.", traced)
    for layer, name in zip(dense + norms, names, strict=True):
        renamed |= layer.renamed(name, traced)
    for key, value in rest.items():
        role = "class_token" if value.size == width else "encoder.pos_embedding"
        renamed[role if value.shape[-1:] == (width,) and role not in renamed else key] = value

    asked = ["num_heads", "eps", "pool"]
    if not dense[0].name.endswith("in_proj_"):  # nn.MultiheadAttention leaves no room for other conventions
        asked += ["attention_scaling", "qkv_packing" if count == 4 else "qkv_order"]
    order = "".join(attention.role_of(layer) for layer in dense[:3])
    implied = {"qkv_order": order} if count == 6 and sorted(order) == ["k", "q", "v"] else {}
    return Layout("", "", implied=implied, asked=tuple(x for x in asked if x not in implied)), renamed
