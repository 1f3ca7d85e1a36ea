"""The weights that a run starts from."""

from dataclasses import replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxvision.classifier import Classifier
from jaxvision.convert.live.script import build_module
from jaxvision.convert.loading import changed, load
from jaxvision.data.dataset import Dataset
from jaxvision.errors import InputError
from jaxvision.models import FAMILIES, describe
from jaxvision.models.network import RUN_OPTIONS
from jaxvision.ported.model import Ported
from jaxvision.training.config import TrainConfig

Start = nn.Module | Classifier | None  # what `train` takes as `model`


def module_of(start: Start) -> nn.Module | None:
    return start.model if isinstance(start, Classifier) else start


def load_weights(config: TrainConfig, data: Dataset, start: Start) -> Classifier | None:
    """Weights that the run may use up, if it has any. Their head is kept only if it was trained for these classes."""
    module = module_of(start)
    if isinstance(start, Classifier):
        if config.weights:
            raise InputError(f"The classifier brings its own weights. Leave out weights={config.weights!r}.")
        start = replace(start, variables=jax.tree.map(jnp.array, start.variables))
    elif not config.weights:
        return None
    if module is not None and type(module) not in (*FAMILIES, Ported):
        return start if isinstance(start, Classifier) else load(str(config.weights), model=module)

    options = model_options(config, len(data.class_names))
    if isinstance(start, Classifier):
        fetch = partial(changed, start, model=config.model, **options)
    else:
        options |= {"module": build_module(config.module, config.module_args)} if config.module else {}
        name = describe(module)[0] if type(module) in FAMILIES else config.model
        fetch = partial(load, str(config.weights), model=name, subtree=config.subtree, **options)
    loaded = fetch(new_head="if needed")
    if loaded.class_names is not None and tuple(loaded.class_names) != data.class_names:
        del loaded
        return fetch(new_head=True)
    return loaded


def model_options(config: TrainConfig, classes: int) -> dict[str, Any]:
    """The options that the config and the data set."""
    if config.options.get("num_classes", classes) != classes:
        raise InputError(f"The option num_classes is {config.options['num_classes']}, but the data has {classes}.")
    if misplaced := [name for name in RUN_OPTIONS if name in config.options and name != "fast"]:
        raise InputError(f"{misplaced[0]} is not a model option here. Use --dtype, --remat or --freeze.")
    return {**config.options, "num_classes": classes} | ({"image_size": config.image_size} if config.image_size else {})
