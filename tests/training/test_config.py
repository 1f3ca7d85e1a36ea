"""Settings, recipes, defaults and subsets."""

import contextlib
import json
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxvision as jv
from jaxvision import backend
from jaxvision.data.settings import Augment
from jaxvision.models import MODELS
from jaxvision.models.stages import variable_shapes
from jaxvision.training.config import DEFINING, TrainConfig
from jaxvision.training.defaults import Images, resolve
from jaxvision.training.optimizers import decay_mask
from jaxvision.training.plan import with_recipe
from jaxvision.training.subsets import first

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "sgd", "balanced", "shift"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["shift", "crop", "x"]), inner),
    max_leaves=4,
)


@settings(max_examples=500)
@given(st.sampled_from([*DEFINING, "other"]), JSON)
def test_any_json_gives_a_config_or_a_clear_error(name, value):
    with contextlib.suppress(jv.InputError):
        resolve(TrainConfig.from_json({name: value}), MODELS["lenet5"], 32, Images(100, 28, True), False)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"epochs": -1}, "--epochs must be a whole number from 0"),
        ({"epochs": 1.5}, "--epochs must be a whole number"),
        ({"learning_rate": float("nan")}, "--learning-rate must be a number"),
        ({"optimizer": "lion"}, "--optimizer must be 'sgd' or"),
        ({"limit": (1, 2, 3)}, "--limit takes one or two"),
        ({"augment": {"flip": 1}}, "Did you mean '.flip'"),
        ({"resume": True, "overwrite": True}, "only one"),
        ({"hosts": 2}, "need all of"),
        ({"coordinator": "127.0.0.1:1", "hosts": 2, "host": 2}, "less than --hosts"),
    ],
)
def test_bad_settings_are_named(values, message):
    with pytest.raises(jv.InputError, match=message):
        TrainConfig(**values)


@given(
    name=st.sampled_from(list(MODELS)),
    images=st.builds(Images, st.integers(1, 10**7), st.integers(1, 4000), st.booleans()),
    weights=st.sampled_from([None, "w"]),
    platform=st.sampled_from(["cpu", "gpu"]),
)
def test_defaults_decide_everything_and_survive_json(name, images, weights, platform):
    model = MODELS[name]
    with patch.multiple(backend, platform=lambda: platform, is_ampere_or_later=lambda: platform == "gpu"):
        config = resolve(TrainConfig(weights=weights), model, model.image_size, images, bool(weights))
    undecided = {name for name in DEFINING if getattr(config, name) is None}
    assert undecided <= {"model", "weights", "subtree", "data", "image_size", "val_fraction", "interpolation"}
    assert config.dtype == {"cpu": "float32", "gpu": "bfloat16"}[platform]
    assert 2 <= config.batch_size <= max(2, images.count) and not (images.grey and config.augment.hflip)
    again = TrainConfig.from_json(json.loads(json.dumps(config.to_json())))
    assert resolve(again, model, model.image_size, images, bool(weights)) == config


def test_flags_override_a_recipe_part_by_part():
    recipe = TrainConfig(epochs=9, seed=4, options={"depth": 2, "width": 8}, augment={"erase": 0.3, "hue": 0.1})
    given = TrainConfig(seed=0, options={"depth": 3}, augment={"erase": 0})
    config = resolve(given.over(recipe), MODELS["vit_compact"], 32, Images(5000, 32, False), False)
    assert (config.epochs, config.seed, config.options) == (9, 0, {"depth": 3, "width": 8})
    assert config.augment == Augment(shift=4, hflip=0.5, hue=0.1)
    assert with_recipe(TrainConfig(recipe="lenet-mnist", data="digits")).data == "digits"


def test_only_kernels_decay():
    mask = decay_mask(variable_shapes(jv.create_model("vit_ti16", depth=1))["params"])
    assert mask["embed"] == {"cls": False, "positions": False, "patches": {"kernel": True, "bias": False}}
    assert mask["norm"] == {"scale": False, "bias": False} and mask["head"] == {"kernel": True, "bias": False}


@pytest.mark.parametrize(("labels", "rows"), [([0, 0, 1, 0, 1, 1], [0, 1, 2, 3]), ([0, 0, 0, 0, 1, 2], [0, 1, 4, 5])])
def test_a_limit_takes_the_first_rows_unless_they_miss_a_class(labels, rows):
    split = jv.open_dataset((np.zeros((6, 2, 2), np.uint8), labels), val_fraction=0).split("train")
    assert first(split, 4).rows.tolist() == rows and len(first(split, 99)) == 6
