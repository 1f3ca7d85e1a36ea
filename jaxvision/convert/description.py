"""What a source says about its weights, and checks for reading that from its config."""

import re
from dataclasses import dataclass, field
from typing import Any

from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError


class Unsupported(InputError):
    """A config asks for what no hand-written model does. The library that it belongs to may still build it."""


@dataclass(frozen=True)
class Description:
    """A bare checkpoint has an empty one."""

    name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    preprocess: Preprocess | None = None
    class_names: list[str] | None = None
    renames: dict[str, str] = field(default_factory=dict)  # keys that only this config explains
    image_size: int | None = None  # at which the source runs these weights, if they are stored for another
    unported: str = ""  # a setting of the source's training that our model lacks


def require(settings: dict[str, Any], supported: dict[str, tuple[Any, ...]]) -> None:
    """Refuses by name a setting that has none of its supported values. Absent or null, it has the first."""
    for name, values in supported.items():
        if settings.get(name) is not None and settings[name] not in values:
            raise unsupported(name, settings[name], values)


def refuse_unknown(settings: dict[str, Any], known: str) -> None:
    """Any setting might change the function, so one that is neither read nor known to be harmless is refused."""
    for name, value in settings.items():
        if value is not None and not re.fullmatch(known, name):
            raise Unsupported(
                f"Its config has {name:.80}={value!r:.80}, a setting that jaxvision does not know. If the model does "
                "not depend on it, delete it from a copy of the config. Or pass the live module to from_torch."
            )


def unsupported(name: str, value: Any, values: Any = ()) -> InputError:
    only = ", ".join(repr(value) for value in values if value is not None)
    return Unsupported(
        f"Its config asks for {name}={value!r:.80}, which jaxvision does not implement"
        f"{f' (only {only})' if only else ''}. Choose other weights."
    )


def square(name: str, size: Any) -> int:
    """A side in pixels, from a number or a pair of equal ones."""
    side = size[0] if isinstance(size, list | tuple) and len(size) == 2 and size[0] == size[1] else size
    if type(side) is not int or not 0 < side < 1 << 16:
        raise unsupported(name, size, ["a square of whole pixels"])
    return side


def share(name: str, value: Any) -> float:
    """The part of an image that a centre crop keeps."""
    if not isinstance(value, int | float) or not 0.1 <= value <= 1:
        raise unsupported(name, value, ["0.1 to 1"])
    return value


def per_channel(name: str, values: Any, channels: int) -> tuple[float, ...]:
    values = list(values) if isinstance(values, list | tuple) else [values]
    if len(values) not in (1, channels) or not all(isinstance(x, int | float) and abs(x) < 1e6 for x in values):
        raise InputError(f"The config's {name} is {values!r:.80}, but must be {channels} numbers. Repair it.")
    return tuple(map(float, values)) * (channels // len(values))


def names_by_index(name: str, labels: Any) -> list[str]:
    """Class names from a list, or from an object whose keys are the indices in any order."""
    if isinstance(labels, dict):
        labels = {str(index): label for index, label in labels.items()}
        labels = [labels.get(str(index)) for index in range(len(labels))]
    if not isinstance(labels, list | tuple) or not all(isinstance(label, str | int) for label in labels):
        raise InputError(f"The config's {name} must name every class from 0 on. Repair it.")
    return [str(label) for label in labels]


def relative(variant: str) -> InputError:
    """The error for a relative of one of our families. Its name says more than a list of keys would."""
    return InputError(
        f"These are the weights of {variant}, which is not among jaxvision's hand-written models. Pass the module "
        "that they belong to (--module file.py:Class, or from_torch), and it is ported."
    )


def require_like(model: Any, preset: Any, *options: str) -> None:
    """Refuses to send timm a model that differs from `preset` in an option that timm cannot change."""
    for key in (key for key in options if getattr(model, key) != getattr(preset, key)):
        raise InputError(
            f"timm cannot build a {type(model).__name__} with {key}={getattr(model, key)}. Use --to torch."
        )
