"""Keeps traced programs between commands. JAX's own cache keeps only XLA's result, and finds it by tracing again."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax import export

from jaxvision import backend
from jaxvision.files import TRACED, atomic

# JAX exports this only on request, as other versions may not read it. No other version reads our files.
_OWN_CALLS = [export.DisabledSafetyCheck.custom_call("LayoutConstraint")]
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "einops", "numpy")


def kept(function: Callable[..., Any], identity: Any, *details: Any) -> Callable[..., Any]:
    """`function`, to be called inside `jit`, with its trace read from the cache if an earlier command left it there.

    Only the command keeps traces, since a Python program may patch or intercept the code that is traced. Both go
    through `jax.export` all the same: XLA fuses an exported program a little differently, and so rounds differently.

    Args:
        function: takes any trees of arrays, and returns arrays in tuples, lists and dictionaries.
        identity: JSON values that decide all that it computes, or None if there are none, as for a user's module.
        details: more of them.
    """
    if identity is None or backend.platform() != "cpu" or jax.device_count("cpu") > 1:
        return function

    @wraps(function)
    def replay(*arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))
        trace = partial(export.export(flat, platforms=["cpu"], disabled_checks=_OWN_CALLS), *leaves)
        if not (folder := os.environ.get(TRACED)):
            return export.deserialize(trace().serialize()).call(*leaves)
        key = [_surroundings(), jax.config.values, identity, details, tree, [jax.typeof(x) for x in leaves]]
        path = Path(folder, _digest(json.dumps(key, default=str).encode()).hex())
        if (program := _read(path)) is None:
            program = trace().serialize()
            with suppress(OSError), atomic(path) as draft:  # it is only a cache
                draft.write_bytes(_digest(program) + program)
        return export.deserialize(program).call(*leaves)

    return replay


def _read(path: Path) -> bytearray | None:
    """The program in a file that is there and whole."""
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == _digest(program := bytearray(content[32:])):
            return program
    return None


@cache
def _surroundings() -> list[str]:
    """The code that is traced. A checkout may change without a new version number."""
    source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    return [_digest(source).hex(), *map(version, _LIBRARIES)]


def _digest(content: bytes | bytearray) -> bytes:
    return hashlib.sha256(content).digest()
