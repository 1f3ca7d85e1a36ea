"""The heads that fine-tuning puts on a standard body: renamed ones, and ones with several layers."""

import re
from collections.abc import Collection

from jaxvision.convert.layouts import BLOCK, LAYOUTS
from jaxvision.errors import InputError, some
from jaxvision.models.vgg import VGG
from jaxvision.store.tensors import State


def head_name(keys: Collection[str]) -> str | None:
    """The module that holds the head, where a library's layout leaves no doubt of it."""
    anchors = tuple(layout.anchor for layout in LAYOUTS if layout.family is not VGG)
    names = "fc|heads?|classifier" if any(key.endswith(anchors) for key in keys) else r"classifier\.6"
    found = {match[1] for key in keys if (match := re.match(rf"((?:.*?\.)??(?:{names}))\.", key))}
    return found.pop() if len(found) == 1 else None


def without_deep_head(state: State, allowed: bool) -> tuple[State, int | None]:
    """`state` without a head of several layers, and that head's count of classes. Any other head stays."""
    name = head_name(state)
    head = {key: value for key, value in state.items() if name and key.startswith(f"{name}.")}
    layers = {key: value.shape for key, value in head.items() if key.endswith("weight")}
    dense = [shape for shape in layers.values() if len(shape) == 2]
    if len(layers) < 2 or not dense:
        return state, None
    if not allowed:
        raise InputError(
            f"Its head has several layers ({some(layers)}), and jaxvision's has one. Keep the body and make a new "
            "head, with `jaxvision train --weights` or `jaxvision convert --new-head` (in Python, new_head=True)."
        )
    last = [outputs for outputs, _ in dense if outputs not in {inputs for _, inputs in dense}] or [dense[-1][0]]
    return {key: value for key, value in state.items() if key not in head}, last[-1]


def adopt_head(state: State, head: str, notes: list[str]) -> State:
    """Fine-tuning often renames the head. If one dense layer lies outside the body, that is it."""
    dense = [key for key in state if key.endswith("weight") and state[key].ndim == 2]
    outside = [key.removesuffix("weight") for key in dense if not key.startswith(BLOCK.partition("{")[0])]
    if len(outside) != 1 or outside[0] == head or "pre_logits" in outside[0]:
        return state
    notes.append(f"Took {outside[0].rstrip('.')} as the head.")
    names = {outside[0] + leaf: head + leaf for leaf in ("weight", "bias")}
    return {names.get(key, key): value for key, value in state.items()}
