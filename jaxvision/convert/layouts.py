"""Other libraries' names for the same tensors: tables in front of torchvision's keys, run in either direction."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxvision.convert.checkpoints import rekey
from jaxvision.errors import InputError, some
from jaxvision.models.resnet import ResNet
from jaxvision.models.vgg import VGG
from jaxvision.models.vit import ViT
from jaxvision.store.tensors import State

Renames = dict[str, str]  # the start of their key, then of ours; "{}" is a number
BLOCK = "encoder.layers.encoder_layer_{}."
# Separate projections get these names on the way, and are then stacked into torchvision's one.
QUERY, KEY, VALUE, FUSED = (f"self_attention.{name}" for name in ("query.", "key.", "value.", "in_proj_"))
OUT = "self_attention.out_proj."


@dataclass(frozen=True)
class Layout:
    owner: str
    family: type
    anchor: str  # a key that only this layout has
    renames: Renames = field(default_factory=dict)
    implied: dict[str, Any] = field(default_factory=dict)  # options that differ from our defaults
    asked: tuple[str, ...] = ()  # options that vary between its users, whatever the size


def _blocks(start: str, names: Renames) -> Renames:
    return {start + theirs: BLOCK + ours for theirs, ours in names.items()}


def _transformers_vit(body: str) -> Layout:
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
    return Layout("transformers", ViT, f"{body}embeddings.cls_token", renames, {"eps": 1e-12})


def _transformers_resnet(body: str) -> Layout:
    block = {"shortcut.convolution.": "downsample.0.", "shortcut.normalization.": "downsample.1."}
    for n in range(3):
        block |= {f"layer.{n}.convolution.": f"conv{n + 1}.", f"layer.{n}.normalization.": f"bn{n + 1}."}
    stem = f"{body}embedder.embedder."
    renames = {f"{stem}convolution.": "conv1.", f"{stem}normalization.": "bn1.", "classifier.1.": "fc."}
    for n in range(4):
        renames |= {f"{body}encoder.stages.{n}.layers.{{}}.{a}": f"layer{n + 1}.{{}}.{b}" for a, b in block.items()}
    return Layout("transformers", ResNet, f"{stem}convolution.weight", renames)


TIMM_VIT = Layout(
    "timm",
    ViT,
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
TIMM_VGG = Layout(
    "timm",
    VGG,
    "pre_logits.fc1.weight",
    {"pre_logits.fc1.": "classifier.0.", "pre_logits.fc2.": "classifier.3.", "head.fc.": "classifier.6."},
)
# A ViT written as nested `nn.Sequential`s, as a much-copied tutorial does.
SEQUENTIAL_VIT = Layout(
    "the Sequential ViT",
    ViT,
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
LAYOUTS = (
    Layout(
        "torchvision",
        ViT,
        BLOCK.format(0) + "ln_1.weight",
        _blocks(BLOCK, {"mlp.linear_1.": "mlp.0.", "mlp.linear_2.": "mlp.3."}),  # as in its published files
    ),
    Layout("torchvision", ResNet, "layer1.0.conv1.weight"),  # timm's too
    TIMM_VIT,
    TIMM_VGG,
    *map(_transformers_vit, ("vit.", "")),
    *map(_transformers_resnet, ("resnet.", "")),
    SEQUENTIAL_VIT,
)


def rename(state: State, renames: Renames) -> State:
    """`state` with each key's start replaced by the first row that matches. Other keys stay as they are."""
    rows = [(re.compile(re.escape(old).replace(r"\{\}", r"(\d{1,4})")), new) for old, new in renames.items()]

    def new_name(key: str) -> str:
        for pattern, new in rows:
            if match := pattern.match(key):
                return new.format(*match.groups()) + key[match.end() :]
        return key

    return rekey(state, {key: new_name(key) for key in state})


def from_layout(state: State, notes: list[str]) -> tuple[Layout | None, State]:
    """The layout that `state` is in, under whatever prefix, and its tensors as torchvision names and shapes them."""
    for layout in LAYOUTS:
        prefixes = [key.removesuffix(layout.anchor) for key in state if f".{key}".endswith(f".{layout.anchor}")]
        if len(prefixes) > 1:
            raise InputError(
                f"It holds several models: {some(prefixes)} Pick one with --subtree (in Python, subtree=)."
            )
        if prefixes:
            state = rename(_under(state, prefixes[0], notes), layout.renames)
            return layout, reshape_vit(state) if layout.family is ViT else _flatten_dense(state)
    return None, state


def to_timm(state: State, family: type) -> State:
    """The inverse of `from_layout`, for timm."""
    if family is VGG:  # its hidden layers are convolutions
        fc1, fc2 = state["classifier.0.weight"], state["classifier.3.weight"]
        state = state | {
            "classifier.0.weight": fc1.reshape(len(fc1), -1, 7, 7),
            "classifier.3.weight": fc2[..., None, None],
        }
    renames = {VGG: TIMM_VGG.renames, ViT: TIMM_VIT.renames}.get(family, {})
    return rename(state, {ours: theirs for theirs, ours in renames.items()})


def reshape_vit(state: State) -> State:
    """Stacks separate query, key and value projections, and gives the embeddings their leading axes."""
    state = dict(state)
    for key in [key for key in state if QUERY in key]:
        names = [key.replace(QUERY, part) for part in (QUERY, KEY, VALUE)]
        if state[key].ndim and all(name in state and state[name].shape == state[key].shape for name in names):
            state[key.replace(QUERY, FUSED)] = np.concatenate([state.pop(name) for name in names])
    for key in state.keys() & {"class_token", "encoder.pos_embedding"}:
        if state[key].ndim and state[key].size:
            state[key] = state[key].reshape(1, -1, state[key].shape[-1])
    return state


def _flatten_dense(state: State) -> State:
    hidden = state.keys() & {"classifier.0.weight", "classifier.3.weight"}
    return state | {
        key: state[key].reshape(len(state[key]), -1) for key in hidden if state[key].ndim == 4 and state[key].size
    }


def _under(state: State, prefix: str, notes: list[str]) -> State:
    """Strips `prefix`. Layers and input statistics beside it stay, to become the head or to be refused by name."""
    if not prefix:
        return state
    outside = [key for key in state if not key.startswith(prefix)]
    layers = {key.rpartition(".")[0] for key in outside if state[key].ndim > 1 and key.endswith("weight")}
    skipped = {key for key in outside if key.rpartition(".")[0] not in layers and not re.search("mean|std", key)}
    notes.append(f"Took the weights in {prefix}" + (f" Skipped {some(sorted(skipped))}." if skipped else ""))
    kept = {key: value for key, value in state.items() if key not in skipped}
    return rekey(kept, {key: key.removeprefix(prefix) for key in kept})
