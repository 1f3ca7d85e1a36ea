"""Other names for the same tensors."""

import re

from jaxvision.convert.converter import Layout, Renames
from jaxvision.convert.readers.checkpoints import rekey
from jaxvision.errors import InputError, some
from jaxvision.store.tensors import State


def rename(state: State, renames: Renames) -> State:
    """`state` with each key's start replaced by the first row that matches. Other keys stay as they are."""
    rows = [(re.compile(re.escape(old).replace(r"\{\}", r"(\d{1,4})")), new) for old, new in renames.items()]

    def new_name(key: str) -> str:
        for pattern, new in rows:
            if match := pattern.match(key):
                return new.format(*match.groups()) + key[match.end() :]
        return key

    return rekey(state, {key: new_name(key) for key in state})


def from_layout(state: State, layout: Layout, notes: list[str]) -> State | None:
    """`state` under the family's own keys, if it is in this layout under whatever prefix."""
    prefixes = [key.removesuffix(layout.anchor) for key in state if f".{key}".endswith(f".{layout.anchor}")]
    if len(prefixes) > 1:
        raise InputError(f"It holds several models: {some(prefixes)} Pick one with --subtree (in Python, subtree=).")
    return rename(_under(state, prefixes[0], notes), layout.renames) if prefixes else None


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
