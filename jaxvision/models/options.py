"""Checking model options, which may come from a file or a flag, against their annotations."""

import dataclasses
from numbers import Integral
from types import UnionType
from typing import Any, Literal, get_args, get_origin

import jax.numpy as jnp

from jaxvision.errors import InputError, unknown
from jaxvision.models.network import RUN_OPTIONS, Network

# Far past any published model, and small enough that a hostile config is refused before it is traced.
LARGEST = {"depth": 256, "depths": 256, "image_size": 8192, "padding": 64, "registers": 256}
LARGEST |= {"width_percent": 1000, "depth_percent": 1000, "position_grid": 512}
LARGEST_OTHERWISE = 1 << 20
DTYPES = ("float32", "bfloat16", "float16", "float64")


def option_types(family: type[Network]) -> dict[str, Any]:
    """The options that define a family's function, with their annotations."""
    skipped = ("parent", "name", *RUN_OPTIONS)
    return {field.name: field.type for field in dataclasses.fields(family) if field.name not in skipped}


def checked(family: type[Network], options: dict[str, Any]) -> dict[str, Any]:
    """`options` with lists made tuples. Refuses an unknown name or a value of the wrong kind."""
    types = option_types(family)
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    if (dtype := options.get("dtype")) is not None and not any(dtype in (n, jnp.dtype(n)) for n in DTYPES):
        raise InputError(f"dtype must be a floating type, one of {', '.join(DTYPES)}, not {dtype!r}.")
    for name, value in options.items():
        if name in RUN_OPTIONS:
            continue
        if name not in types:
            raise unknown(f"{family.__name__} option", name, [*types, *RUN_OPTIONS])
        if wanted := _unmet(name, value, types[name]):
            raise InputError(f"{family.__name__} option {name} must be {wanted}, not {value!r}.")
    return options


def _unmet(name: str, value: Any, kind: Any) -> str | None:
    """What `value` should have been, or None if it is fine."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _unmet(name, value, parts[0])
    if origin is Literal:
        return None if value in parts else " or ".join(map(repr, parts))
    if origin is tuple:
        if not isinstance(value, tuple) or len(value) != len(parts):
            return f"{len(parts)} whole numbers"
        return next((f"each {wanted}" for item in value if (wanted := _unmet(name, item, int))), None)
    if kind is bool:
        return None if isinstance(value, bool) else "True or False"
    if kind is float:  # every such option is a rate or an epsilon
        return None if isinstance(value, int | float) and 0 <= value < 1 else "a number from 0 up to 1"
    low, high = int(name not in ("padding", "registers")), LARGEST.get(name, LARGEST_OTHERWISE)
    fits = isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high
    return None if fits else f"a whole number from {low} to {high}"
