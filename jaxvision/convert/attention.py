"""Encoder blocks as people write them: the order of their layers, and their conventions for attention."""

import re
from itertools import groupby
from typing import Any

import numpy as np
from einops import rearrange

from jaxvision.convert.converter import USE_MODULE, Layout
from jaxvision.convert.state_layers import Layer, by_number, split_layers, stem
from jaxvision.errors import InputError, some, unknown
from jaxvision.store.tensors import State

BLOCK = "encoder.layers.encoder_layer_{}."
# Separate projections get these names on the way, and are then stacked into torchvision's one.
QUERY, KEY, VALUE, FUSED = (f"self_attention.{name}" for name in ("query.", "key.", "value.", "in_proj_"))
OUT = "self_attention.out_proj."
# Factors for the queries and the values, from the head size and the width, that make each standard attention.
SCALINGS = {
    "standard": lambda size, width: (1, 1),  # softmax(qk / sqrt(head size))
    "after_softmax": lambda size, width: (size**0.5, width**-0.5),  # softmax(qk) / sqrt(width)
    "width": lambda size, width: ((size / width) ** 0.5, 1),  # softmax(qk / sqrt(width))
    "none": lambda size, width: (size**0.5, 1),  # softmax(qk)
}
# The order of the rows of a projection that gives queries, keys and values at once.
PACKINGS = {"stacked": "three head d", "per_head": "head three d", "interleaved": "head d three"}
ORDERS = ["qkv", "kqv", "qvk", "kvq", "vqk", "vkq"]  # of three separate projections
CONVENTIONS = ("attention_scaling", "qkv_packing", "qkv_order")
ROLES = {
    "q": r"(^|[._])w?(q|query|queries)([._]|$)",
    "k": r"(^|[._])w?(k|keys?)([._]|$)",
    "v": r"(^|[._])w?(v|values?)([._]|$)",
}


def standardise(state: State, model: Any, conventions: dict[str, Any]) -> State:
    """`state` with each block's projection repacked and rescaled. Standard weights are left bit for bit."""
    scaling = conventions.get("attention_scaling", "standard")
    packing, order = conventions.get("qkv_packing", "stacked"), conventions.get("qkv_order", "qkv")
    choices = list(SCALINGS), list(PACKINGS), ORDERS
    for name, value, known in zip(CONVENTIONS, (scaling, packing, order), choices, strict=True):
        if value not in known:
            raise unknown(name, value, known)
    if (scaling, packing, order) == ("standard", "stacked", "qkv"):
        return state
    for_queries, for_values = SCALINGS[scaling](model.width // model.num_heads, model.width)

    def fold(rows: np.ndarray) -> np.ndarray:
        pattern = f"({PACKINGS[packing]}) ... -> three (head d) ..."
        parts = dict(
            zip(order, rearrange(rows.astype(np.float64), pattern, three=3, head=model.num_heads), strict=True)
        )
        folded = np.concatenate([parts["q"] * for_queries, parts["k"], parts["v"] * for_values])
        return folded.astype(np.float64 if rows.dtype == np.float64 else np.float32)

    return {key: fold(value) if FUSED in key else value for key, value in state.items()}


def stack_projections(state: State) -> State:
    """Stacks separate query, key and value projections."""
    state = dict(state)
    for key in [key for key in state if QUERY in key]:
        names = [key.replace(QUERY, part) for part in (QUERY, KEY, VALUE)]
        if state[key].ndim and all(name in state and state[name].shape == state[key].shape for name in names):
            state[key.replace(QUERY, FUSED)] = np.concatenate([state.pop(name) for name in names])
    return state


def role_of(layer: Layer) -> str:
    return next((role for role, pattern in ROLES.items() if re.search(pattern, layer.name.lower())), "")


def dense_in_order(dense: list[Layer], width: int, depth: int) -> list[Layer]:
    """Each block's projections, output and two MLP layers, told apart by shape and name, and then the head."""

    def column(layer: Layer) -> str:  # the same layer of every block: its name but for the block's number
        return re.sub(r"\d+", "#", layer.name, count=1)

    def place(layer: Layer) -> tuple[int, str]:
        if layer.shape == (width, width):
            return (0, role_of(layer)) if role_of(layer) else (1, "")
        return (0 if layer.shape == (3 * width, width) else 2 if layer.shape[1] == width else 3), ""

    columns = [by_number(group) for _, group in groupby(sorted(dense, key=column), column)]
    heads = [layers for layers in columns if len(layers) != depth]
    blocks = sorted((layers for layers in columns if len(layers) == depth), key=lambda layers: place(layers[0]))
    if [len(layers) for layers in heads] != [1] or len({place(layers[0]) for layers in blocks}) != len(blocks):
        raise InputError(f"The roles of {some(column(layers[0]) for layers in columns)} are ambiguous. {USE_MODULE}")
    return [layer for block in zip(*blocks, strict=True) for layer in block] + heads[0]


def norms_in_order(norms: list[Layer], depth: int) -> list[Layer]:
    groups = sorted((by_number(group) for _, group in groupby(sorted(norms, key=stem), stem)), key=len, reverse=True)
    if [len(group) for group in groups] == [2 * depth, 1]:  # numbered within each block, as norm1 and norm2
        return groups[0] + groups[1]
    first = [group for group in groups[:2] if re.search("att|before", group[0].name.lower())]
    if depth > 1 and [len(group) for group in groups] == [depth, depth, 1] and len(first) == 1:
        second = groups[groups[0] is first[0]]
        return [layer for pair in zip(first[0], second, strict=True) for layer in pair] + groups[2]
    raise InputError(f"The order of the norms {some(stem(group[0]) for group in groups)} is ambiguous. {USE_MODULE}")


def looks_like_vit(state: State) -> bool:
    """One convolution, for the patches, and many dense layers."""
    ranks = [len(layer.shape) for layer in split_layers(state)[0]]
    return ranks.count(4) == 1 and ranks.count(2) >= 4 and ranks.count(1) >= 3


def under_our_names(state: State, traced: bool) -> tuple[Layout, State]:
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
        dense, norms = dense_in_order(dense, width, depth), norms_in_order(norms, depth)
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
    order = "".join(role_of(layer) for layer in dense[:3])
    implied = {"qkv_order": order} if count == 6 and sorted(order) == ["k", "q", "v"] else {}
    return Layout("", "", implied=implied, asked=tuple(x for x in asked if x not in implied)), renamed
