"""The heads of several layers that fine-tuning puts on a standard body."""

import re
from collections.abc import Collection

from jaxvision.convert.families import CONVERTERS
from jaxvision.errors import InputError, some
from jaxvision.store.tensors import State


def head_name(keys: Collection[str]) -> str | None:
    """The module that holds the head, where a library's layout leaves no doubt of it."""
    layouts = (layout for converter in CONVERTERS.values() for layout in converter.layouts)
    names = next((x.heads for x in layouts if any(key.endswith(x.anchor) for key in keys)), r"classifier\.6")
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
