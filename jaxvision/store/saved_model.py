"""jaxvision's own format: a folder with `model.safetensors` and `config.json`."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError, about
from jaxvision.files import atomic
from jaxvision.models import FAMILIES, create_model, describe
from jaxvision.models.modes import mode
from jaxvision.models.network import RUN_OPTIONS
from jaxvision.models.stages import Variables, flax_shapes
from jaxvision.ported.model import Ported
from jaxvision.store import programs
from jaxvision.store.json_fields import field, require_version
from jaxvision.store.tensors import (
    check_shapes,
    on_device,
    open_safetensors,
    read_tensor,
    refuse_integers,
    write_safetensors,
)

FORMAT_VERSION, WITH_PROGRAM = 1, 2  # only a ported model has the later one
WEIGHTS, CONFIG, MEMBERSHIP = "model.safetensors", "config.json", "membership.npy"


def make_config(model: nn.Module, preprocess: Preprocess | None, class_names: Sequence[str] | None) -> dict[str, Any]:
    """All but the weights. A user's own module is only named, since its code cannot be saved."""
    name, options = describe(model) if type(model) in FAMILIES else (None, {})
    defining: dict[str, Any] = {"options": options} if name else {"module": type(model).__qualname__}
    return {
        "format_version": WITH_PROGRAM if isinstance(model, Ported) else FORMAT_VERSION,
        "model": name,
        **({"program": programs.to_json(model.program)} if isinstance(model, Ported) else defining),
        "preprocess": preprocess and preprocess.to_json(),
        "class_names": class_names and list(class_names),
    }


def dump_config(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2, default=int) + "\n"  # an option may be one of NumPy's integers


def parse_config(config: dict[str, Any]) -> tuple[Any, Preprocess | None, list[str] | None]:
    """The model (None for a user's own module), the preprocessing and the class names."""
    require_version(config, WITH_PROGRAM)
    model: Any = None
    if "program" in config:
        model = programs.from_json(field(config, "program", dict))
    elif "module" not in config:
        options = field(config, "options", dict)
        if misplaced := [name for name in RUN_OPTIONS if name in options]:
            raise InputError(f"The config's option {misplaced[0]!r} says how to run a model. Pass it to load instead.")
        model = create_model(field(config, "model", str), **options)
    preprocess = field(config, "preprocess", dict, None)
    return (
        model,
        None if preprocess is None else Preprocess.from_json(preprocess),
        field(config, "class_names", list, None),
    )


@contextmanager
def drafts(weights: Path, config: Path) -> Iterator[tuple[Path, Path]]:
    """Scratch names for two files of one folder. Both are written in full before either appears or replaces another."""
    if weights.parent.exists():
        with atomic(config) as config_draft, atomic(weights) as weights_draft:
            yield weights_draft, config_draft
    else:
        with atomic(weights.parent) as folder:
            folder.mkdir()
            yield folder / weights.name, folder / config.name


def write_model(folder: Path, config: dict[str, Any], variables: Variables) -> None:
    with drafts(folder / WEIGHTS, folder / CONFIG) as (weights_draft, config_draft):
        config_draft.write_text(dump_config(config))
        write_safetensors(weights_draft, flatten_dict(dict(variables), sep="/"))


def carry_membership(source: Path | None, folder: Path) -> None:
    """A record of training images belongs to its weights: it goes with a copy, and never stays with other weights."""
    if source and source.is_file():
        with atomic(folder / MEMBERSHIP) as draft:
            shutil.copyfile(source, draft)
    else:
        (folder / MEMBERSHIP).unlink(missing_ok=True)


def read_variables(path: Path, model: nn.Module, preprocess: Preprocess | None) -> dict[str, Any]:
    """The saved variables, checked against those that `model` has."""
    with about(path.name), open_safetensors(path) as file:
        tensors = {key: read_tensor(file, key) for key in file.offset_keys()}
        if type(model) in (*FAMILIES, Ported):
            check_shapes(tensors, {"/".join(leaf): shape for leaf, shape in flax_shapes(model).items()})  # type: ignore[arg-type]
            refuse_integers({key: x for key, x in tensors.items() if key.startswith(("params/", "batch_stats/"))})
        elif preprocess:
            # A user's module says nothing of its input, so only the preprocessing can.
            images = jax.ShapeDtypeStruct((1, preprocess.size, preprocess.size, preprocess.channels), jnp.float32)
            shapes = jax.eval_shape(lambda x: model.init(jax.random.key(0), x, **mode(model, train=False)), images)
            check_shapes(tensors, {key: leaf.shape for key, leaf in flatten_dict(dict(shapes), sep="/").items()})
    return unflatten_dict({key: on_device(tensors.pop(key)) for key in list(tensors)}, sep="/")
