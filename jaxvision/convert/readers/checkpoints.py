"""From a file that some training script wrote to the state dict of its model."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from jaxvision.convert.readers.pickles import Groups, Stored, open_torch_file
from jaxvision.errors import InputError, some
from jaxvision.store.tensors import State, open_safetensors, read_tensor

log = logging.getLogger(__name__)

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
MOST_TENSORS = 20_000  # in a model; ResNet-152 has 932
WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# Names under which a training script keeps tensors that take no part in the forward pass.
BOOKKEEPING = re.compile(
    r"(^|[._])(criterion|loss(es)?|metrics?|acc|accuracy|n_averaged|class_weights?|epoch|steps?|initted|decay"
    r"|num_updates|optimizer|total_ops|total_params)([._]|$)"
)
AVERAGED = re.compile(r"(^|[._])ema([._]|$)", re.IGNORECASE)


def read_checkpoint(path: Path, subtree: str | None = None) -> tuple[State, Any]:
    """The model's tensors under clean names, and the config that `jaxvision convert` left in the file, if any."""
    with _open(path) as (groups, metadata):
        name, tensors = _choose(groups, subtree)
        if len(tensors) > MOST_TENSORS:
            raise InputError(f"It holds over {MOST_TENSORS:,} tensors, which no model here has.")
        if name or len(groups) > 1:
            skipped = _outside(groups, name) if name else [group for group in groups if group]
            log.warning(
                "%s: took the weights in %s.%s",
                path,
                name or "its top level",
                f" Skipped {some(skipped)}." if skipped else "",
            )
        return {key: tensor.read() for key, tensor in clean_keys(tensors).items()}, metadata


def clean_keys[T](state: Mapping[str, T]) -> dict[str, T]:
    """`state` without the name segments that DistributedDataParallel, torch.compile and their kin add."""
    return rekey(state, {key: ".".join(part for part in key.split(".") if part not in WRAPPERS) for key in state})


def rekey[T](state: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    """`state` under new names. Refuses to let one tensor replace another."""
    origins: dict[str, str] = {}
    for key in state:
        if (first := origins.setdefault(names[key], key)) != key:
            raise InputError(
                f"{first} and {key} would both be {names[key]}. Remove one, or pick a part with --subtree."
            )
    return {new: state[old] for new, old in origins.items()}


def drop_bookkeeping(state: State, notes: list[str]) -> State:
    """`state` without a loss's class weights, counters and the like. All but BatchNorm's get a note."""
    if skipped := [key for key in state if BOOKKEEPING.search(key)]:
        notes.append(f"Skipped {some(skipped)}: not part of the model.")
    return {key: state[key] for key in state if not BOOKKEEPING.search(key) and "num_batches_tracked" not in key}


@contextmanager
def _open(path: Path) -> Iterator[tuple[Groups, Any]]:
    """Goes by a file's content, since its name promises nothing."""
    with path.open("rb") as file:
        start = file.read(512)
        if start[8:9] == b"{" and start[5:8] == bytes(3):  # a length, then a JSON header
            with open_safetensors(path) as tensors:
                shapes = {key: tuple(tensors.get_slice(key).get_shape()) for key in tensors.offset_keys()}
                stored = {key: Stored(shape, partial(read_tensor, tensors, key)) for key, shape in shapes.items()}
                yield {"": stored}, (tensors.metadata() or {}).get("jaxvision")
        elif start.startswith((b"PK\x03\x04", b"\x80")):
            with open_torch_file(file) as (groups, metadata):
                note = metadata.get("jaxvision") if isinstance(metadata, dict) else None
                yield groups, note.get("config") if isinstance(note, dict) else None
        else:
            raise InputError(_what_it_is(start))


def _what_it_is(start: bytes) -> str:
    if start[257:262] == b"ustar":
        return (
            "This is a tar archive. If it holds a checkpoint, unpack it. If it is an early PyTorch checkpoint from a "
            "source that you trust, load it in PyTorch and save its state dict anew with torch.save."
        )
    if not start:
        return "The file is empty, so it is not a checkpoint. Download or copy it again."
    if start.startswith(b"version https://git-lfs"):
        return "This is a Git LFS pointer, not a checkpoint. Run `git lfs pull` to fetch the real file."
    if start.lstrip().startswith(b"<"):
        return "This is a web page, not a checkpoint. Download it again, from the file's direct link."
    return f"This is not a checkpoint. Give a file from torch.save or safetensors ({', '.join(SUFFIXES)})."


def _choose(groups: Groups, subtree: str | None) -> tuple[str, dict[str, Stored]]:
    """The one set of weights in a file, or its moving average if it has both, as timm's loader prefers."""
    if subtree is not None:
        prefix = subtree.rstrip(".") + "."
        flat = _flat(groups)
        if inside := {key.removeprefix(prefix): tensor for key, tensor in flat.items() if key.startswith(prefix)}:
            return prefix[:-1], inside
    models = {
        _join(group, part): tensors
        for group, members in groups.items()
        for part, tensors in _copies(members).items()
        if any(key.endswith("weight") and len(tensor.shape) == 4 for key, tensor in tensors.items())
    }
    if subtree is not None:
        raise InputError(f"It has no tensors under {subtree!r}. It holds: {some(filter(None, models)) or 'one model'}.")
    if not models:
        if len(groups) == 1 and (only := next(iter(groups.items())))[1]:  # perhaps a shard; else refused later
            return only
        raise InputError("It holds no weights of an image model. Save `model.state_dict()` with torch.save.")
    averaged = [name for name in models if AVERAGED.search(name)]
    if len(models) > 1 and (len(models), len(averaged)) != (2, 1):
        raise InputError(f"It holds several models: {some(models)}. Pick one with --subtree (in Python, subtree=).")
    name = (averaged or list(models))[0]
    return name, models[name]


def _copies(tensors: dict[str, Stored]) -> dict[str, dict[str, Stored]]:
    """Splits a dictionary that holds one model several times, such as `model.*` beside `model_ema.module.*`."""
    parts: dict[str, dict[str, Stored]] = {}
    for key, tensor in tensors.items():
        if not BOOKKEEPING.search(key):
            top, _, rest = key.partition(".")
            parts.setdefault(top, {})[rest] = tensor
    shapes = {tuple(sorted(tensor.shape for tensor in part.values())) for part in parts.values()}
    return parts if len(parts) > 1 and len(shapes) == 1 and len(shapes.pop()) > 4 else {"": tensors}


def _outside(groups: Groups, chosen: str) -> list[str]:
    """The outermost names of the tensors that do not lie under `chosen`."""
    names = set()
    for key in _flat(groups):
        heads = accumulate(key.split("."), _join)
        names.add(next((head for head in heads if not f"{chosen}.".startswith(f"{head}.")), chosen))
    return sorted(name for name in names if not f"{name}.".startswith(f"{chosen}."))


def _flat(groups: Groups) -> dict[str, Stored]:
    return {_join(group, key): tensor for group, members in groups.items() for key, tensor in members.items()}


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))
