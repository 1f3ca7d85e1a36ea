"""From what the user asked for to everything that defines a run, and back again from `train.json`."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import flax.linen as nn

from jaxvision.classifier import Classifier
from jaxvision.convert.documents import about, field
from jaxvision.convert.saved import make_config, parse_config
from jaxvision.convert.tables import TABLES
from jaxvision.data.batches import steps_per_epoch
from jaxvision.data.choose import adapt_preprocess, choose_preprocess
from jaxvision.data.dataset import Dataset
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.sources import Data
from jaxvision.errors import InputError
from jaxvision.models import create_model, describe
from jaxvision.models.network import RUN_OPTIONS
from jaxvision.models.stages import Variables
from jaxvision.training.config import DEFINING, Resolved, TrainConfig, flag
from jaxvision.training.defaults import GENERAL, resolve
from jaxvision.training.recipes import find_recipe
from jaxvision.training.subsets import limited, look_at, open_for_training

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Plan:
    """A run, fully decided."""

    config: Resolved
    model: Any
    preprocess: Preprocess
    data: Dataset

    def __post_init__(self) -> None:
        config, classes = self.config, len(self.data.class_names)
        if self.steps < config.accumulate:
            raise InputError(f"--accumulate {config.accumulate} is more than the run's {self.steps} batches. Lower it.")
        if self.steps >= 2**31:
            raise InputError(f"A run may have up to 2**31 steps, not {self.steps:,}. Lower --epochs.")
        if (config.schedule == "plateau" or config.early_stop) and "val" not in self.data.splits:
            raise InputError("The plateau schedule and --early-stop need validation images. Raise --val-fraction.")
        if config.reload_best and config.schedule != "plateau":
            raise InputError("--reload-best acts when the rate is cut. Pass --schedule plateau too.")
        if isinstance(config.class_weights, tuple) and len(config.class_weights) != classes:
            raise InputError(f"--class-weights has {len(config.class_weights)} numbers, for {classes} classes.")

    @property
    def epoch_steps(self) -> int:
        return steps_per_epoch(len(self.data.split("train")), self.config.batch_size)

    @property
    def steps(self) -> int:
        """How many batches the whole run has."""
        whole = self.config.epochs * self.epoch_steps
        return self.config.accumulate if self.config.sanity_check else min(whole, self.config.max_steps or whole)

    def classifier(self, variables: Variables, membership: Path | None = None) -> Classifier:
        return Classifier(self.model, variables, self.preprocess, self.data.class_names, membership)

    def to_json(self) -> dict[str, Any]:
        return {
            "config": self.config.to_json(),
            "classifier": make_config(self.model, self.preprocess, None),
            "data_fingerprint": self.data.fingerprint,
            "splits": {name: len(split) for name, split in self.data.splits.items()},
        }


def with_recipe(config: TrainConfig) -> TrainConfig:
    """`config` over its recipe, with paths that mean the same from any folder."""
    config = config.over(find_recipe(config.recipe)) if config.recipe else config
    paths = {name: Path(getattr(config, name)) for name in ("data", "weights") if getattr(config, name)}
    found: dict[str, Any] = {name: str(path.resolve()) for name, path in paths.items() if path.exists()}
    if config.data == "digits":
        found.pop("data", None)  # the bundled data, even beside a folder of that name
    return replace(config, **found)


def new_plan(config: TrainConfig, module: nn.Module | None, source: Data | None) -> tuple[Plan, Variables | None]:
    """The plan, and the pretrained weights if there are any."""
    if config.recipe and not config.data and source is None and config.weights:
        raise InputError(f"The recipe {config.recipe} fine-tunes on your own images. Name them with --data.")
    if source is None:
        config = replace(config, data=config.data or "digits")
    data = open_for_training(config, config.data if source is None else source)  # type: ignore[arg-type]
    images, classes = look_at(data.split("train")), len(data.class_names)
    if classes == 1:
        log.warning("%s has one class only, so every answer is right and there is nothing to learn.", data.name)

    pretrained = load_weights(config, data, module) if config.weights else None
    if pretrained:
        model = pretrained.model
    elif module is None or type(module) in TABLES:
        name, options = describe(module) if module else (config.model or "lenet5", {})
        options.pop("num_classes", None)
        colour = {"in_channels": 3} if name == "lenet5" and not images.grey else {}
        model = create_model(name, **colour | options | _options(config, classes))
        config = replace(config, model=name, options={**options, **config.options})
    else:
        model = module
    known = pretrained.preprocess if pretrained else None
    size = getattr(model, "image_size", None) or config.image_size or (known.size if known else min(images.side, 224))
    channels = getattr(model, "in_channels", None) or (known.channels if known else 1 if images.grey else 3)

    if known is None and config.normalize == "weights":
        raise InputError("No preprocessing came with these weights. Pass --normalize data.")
    if pretrained and known is None and config.normalize is None:
        log.warning("No preprocessing came with these weights, so the training images' own statistics are used.")
        config = replace(config, normalize="data")
    resolved = resolve(config, model, size, images)
    data = _for_sanity(resolved, data)
    plan = Plan(resolved, model, _preprocess(resolved, data, size, channels, known), data)
    return plan, pretrained.variables if pretrained else None


def saved_plan(
    path: Path, record: dict[str, Any], config: TrainConfig, module: nn.Module | None, source: Data | None
) -> Plan:
    """The plan in `train.json`. Refuses settings or data that would make it another run."""
    with about(path):
        saved = TrainConfig.from_json(field(record, "config", dict)).over(GENERAL)  # for settings added since
        model, preprocess, _ = parse_config(field(record, "classifier", dict))
        fingerprint = field(record, "data_fingerprint", str)
        if preprocess is None or (model or module) is None:
            raise InputError("This run trains a module of your own. Resume it in Python, with train(config, model=).")
    merged = config.over(saved)
    changed = [name for name in DEFINING if getattr(merged, name) != getattr(saved, name)]
    changes = [f"{flag(name)} was {getattr(saved, name)}" for name in changed if name not in ("data", "remat")]
    if module is not None and model is not None and type(module) is not type(model):
        changes.append(f"the model was {describe(model)[0]}")
    if changes:
        raise InputError(
            f"{path.parent} was started with other settings: {'; '.join(changes)}. "
            "Resume with those, or start a new run with another --out."
        )
    data = _for_sanity(merged, open_for_training(merged, merged.data or "digits" if source is None else source))
    if data.fingerprint != fingerprint:
        raise InputError(
            f"{path.parent} was started with other data: the images, labels or order of {data.name} differ. "
            "Resume with the same data, or start a new run with another --out."
        )
    return Plan(merged, model or module, preprocess, data)


def load_weights(config: TrainConfig, data: Dataset, module: nn.Module | None) -> Classifier:
    """The weights to start from. Their head is kept only if it was trained for these very classes."""
    from jaxvision.porting import load

    source = str(config.weights)
    if module is not None and type(module) not in TABLES:
        return load(source, model=module)
    options = {"model": describe(module)[0] if module else config.model, **_options(config, len(data.class_names))}
    loaded = load(source, **options)
    if loaded.class_names is not None and tuple(loaded.class_names) != data.class_names:
        del loaded
        return load(source, **options, new_head=True)
    return loaded


def _options(config: TrainConfig, classes: int) -> dict[str, Any]:
    if config.options.get("num_classes", classes) != classes:
        raise InputError(f"The option num_classes is {config.options['num_classes']}, but the data has {classes}.")
    if misplaced := [name for name in RUN_OPTIONS if name in config.options and name != "fast"]:
        raise InputError(f"{misplaced[0]} is not a model option here. Use --dtype, --remat or --freeze.")
    return {**config.options, "num_classes": classes} | ({"image_size": config.image_size} if config.image_size else {})


def _for_sanity(config: Resolved, data: Dataset) -> Dataset:
    return limited(data, (config.batch_size,)) if config.sanity_check else data


def _preprocess(config: Resolved, data: Dataset, size: int, channels: int, known: Preprocess | None) -> Preprocess:
    resize = config.resize[0] if len(config.resize) == 1 else config.resize or None
    filtering: dict[str, Any] = {"interpolation": config.interpolation} if config.interpolation else {}
    if known and config.normalize == "weights":
        known = replace(known, **filtering)
        return adapt_preprocess(replace(known, resize=resize, crop=None) if resize else known, data, config.augment)
    chosen = choose_preprocess(data, size=size, channels=channels, augment=config.augment, resize=resize, **filtering)
    return replace(chosen, mean=(0,) * channels, std=(1,) * channels) if config.normalize == "none" else chosen
