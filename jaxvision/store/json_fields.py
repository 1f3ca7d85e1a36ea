"""Reading JSON that someone else wrote."""

import json
from pathlib import Path
from typing import Any

from jaxvision.errors import InputError

LARGEST_JSON = 64 << 20  # bytes; the names of 21,843 ImageNet classes take 2 MB
REQUIRED: Any = object()


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    if path.stat().st_size > LARGEST_JSON:
        raise InputError(f"{path.name} is larger than the limit of {LARGEST_JSON >> 20} MB. Check that it is a config.")
    return parse_json(path.read_bytes(), path.name)


def parse_json(text: str | bytes, name: str) -> dict[str, Any]:
    """The JSON object in `text`, which messages call `name`."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}). Repair it, or fetch it again.") from error
    if not isinstance(document, dict):
        raise InputError(f"{name} must hold a JSON object, in braces. Repair it, or fetch it again.")
    return document


def require_version(document: dict[str, Any], readable: int) -> None:
    """Refuses one of our own files that another release wrote in another format."""
    if not 1 <= (version := field(document, "format_version", int)) <= readable:
        raise InputError(
            f"It has format version {version}, and this release reads up to {readable}. Upgrade jaxvision."
        )


def field(document: dict[str, Any], name: str, kind: Any, default: Any = REQUIRED) -> Any:
    """`document[name]`, which must be of type `kind`. Null counts as absent."""
    value = document.get(name)
    if value is None and default is not REQUIRED:
        return default
    if not isinstance(value, kind):
        found = "is missing" if value is None else f"is {value!r:.60}"
        raise InputError(f"The config's {name!r} {found}, but must be {getattr(kind, '__name__', kind)}. Repair it.")
    return value
