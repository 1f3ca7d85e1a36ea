"""From what the user asked for to everything that defines a run, and back again from `train.json`."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import optax
from jaxtyping import ArrayLike, Float

from jaxvision.classifier import Classifier, identity
from jaxvision.convert.families import CONVERTERS
from jaxvision.data.augment import canvas
from jaxvision.data.batches import steps_per_epoch
from jaxvision.data.cache import Keys
from jaxvision.data.choose import adapt_preprocess, choose_preprocess, refuse_blank
from jaxvision.data.dataset import Dataset, read_membership
from jaxvision.data.preprocess import Preprocess
from jaxvision.data.sources import Data, split_options
from jaxvision.errors import InputError, about
from jaxvision.files import expanded
from jaxvision.models import FAMILIES, create_model, describe
from jaxvision.models.stages import Variables
from jaxvision.ported.model import Ported
from jaxvision.store.journal import Journal
from jaxvision.store.json_fields import field
from jaxvision.store.saved_model import MEMBERSHIP, make_config, parse_config
from jaxvision.training.backbones import keeps_lenet
from jaxvision.training.config import DEFINING, Resolved, TrainConfig, flag
from jaxvision.training.defaults import GENERAL, resolve
from jaxvision.training.freezing import Stages, divide
from jaxvision.training.measuring import Clock, with_backbone
from jaxvision.training.optimizers import make_optimizer
from jaxvision.training.pretrained import Start, load_weights, model_options, module_of
from jaxvision.training.recipes import find_recipe
from jaxvision.training.subsets import announce, limited, look_at, open_for_training

log = logging.getLogger(__name__)
NO_EPOCHS = "--epochs must be at least 1, unless --fit-head is all that the run does."
UNTIMED = 2**30  # steps


@dataclass(frozen=True, eq=False)
class Plan:
    """A run, fully decided."""

    config: Resolved
    model: Any
    preprocess: Preprocess  # saved with the model
    transport: Preprocess  # for the training images: the same picture, but a small one is enlarged on the device
    data: Dataset  # without held-out images that are among `trained`
    fingerprint: str  # of the data with them
    trained: Keys  # the training images, and those of the runs that the first weights came from
    from_classifier: bool  # the first weights were in memory, so `config` does not lead to them
    is_untimed: bool = False  # its count of steps is still to be measured, and is `UNTIMED` until then

    def __post_init__(self) -> None:
        config, classes = self.config, len(self.data.class_names)
        if config.fit_head and not (type(self.model) in FAMILIES and (config.weights or self.from_classifier)):
            raise InputError("--fit-head needs pretrained weights of a hand-written model. Leave it out.")
        if not (config.epochs or config.fit_head):
            raise InputError(NO_EPOCHS)
        if config.epochs and self.steps < config.accumulate:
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
        return (
            self.config.accumulate if self.config.sanity_check and whole else min(whole, self.config.max_steps or whole)
        )

    @cached_property
    def stages(self) -> Stages:
        return divide(self.model, self.config)

    def optimizer(self, steps: ArrayLike = 1) -> optax.GradientTransformation:
        """Under `time` the schedule stretches to `steps`, so that one program serves before and after the timing."""
        config, rates = self.config, self.stages.rates
        if not config.time:
            return make_optimizer(config, max(self.steps, config.accumulate), self.epoch_steps, stage_rates=rates)
        nominal = 1000 * config.accumulate
        return make_optimizer(config, nominal, self.epoch_steps, stage_rates=rates, haste=nominal / steps)

    @property
    def class_weights(self) -> Float[np.ndarray, " classes"] | None:
        if self.config.class_weights != "balanced":
            return None if self.config.class_weights == "equal" else np.array(self.config.class_weights)
        counts = np.bincount(self.data.split("train").labels, minlength=len(self.data.class_names))
        return np.where(counts, counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1), 0)

    @cached_property
    def identity(self) -> Any:
        """All that the run's programs depend on, for `traces.kept`. The seed and the images are their arguments."""
        model, weights = identity(self.model, self.preprocess), self.class_weights
        settings = self.config.to_json() | {"seed": None, "data": None, "transport": self.transport.to_json()}
        sizes = self.steps, self.epoch_steps, len(self.data.class_names)
        return model and (model, settings, sizes, None if weights is None else weights.tolist())

    def best_epoch(self, journal: Journal) -> int:
        return journal.best_epoch(self.config.best_by, len(self.data.splits.get("val", ())))

    def classifier(self, variables: Variables, membership: Path | None = None) -> Classifier:
        return Classifier(self.model, variables, self.preprocess, self.data.class_names, membership)

    def to_json(self) -> dict[str, Any]:
        return {
            "config": self.config.to_json(),
            "classifier": make_config(self.model, self.preprocess, None),
            "transport": self.transport.to_json(),
            "from_classifier": self.from_classifier,
            "data_fingerprint": self.fingerprint,
            "splits": {name: len(split) for name, split in self.data.splits.items()},
        }


def with_recipe(config: TrainConfig) -> TrainConfig:
    """`config` over its recipe, with paths that mean the same from any folder."""
    if config.time and (config.epochs is None) != (config.max_steps is None):
        raise InputError("--time decides how long the run is. Leave out --epochs and --max-steps.")
    if config.recipe:
        recipe = find_recipe(config.recipe)
        config = config.over(replace(recipe, epochs=None, max_steps=None) if config.time else recipe)
    found: dict[str, Any] = {}
    if config.weights and expanded(config.weights).exists():
        found["weights"] = str(expanded(config.weights).resolve())
    path, options = split_options(config.data or "digits")
    if path != "digits" and expanded(path).exists():  # the bundled data, even beside a folder of that name
        found["data"] = ",".join([str(expanded(path).resolve()), *map("=".join, options.items())])
    return replace(config, **found)


def new_plan(
    config: TrainConfig, start: Start, source: Data | None, clock: Clock | None = None
) -> tuple[Plan, Variables | None]:
    """The plan, and the pretrained weights if there are any."""
    if config.recipe and not config.data and source is None and config.weights:
        raise InputError(f"The recipe {config.recipe} fine-tunes on your own images. Name them with --data.")
    _check_early(config, start, may_choose=source is not None or bool(config.data))
    if source is None:
        config = replace(config, data=config.data or "digits")
    data = announce(open_for_training(config, config.data if source is None else source))  # type: ignore[arg-type]
    images, classes = look_at(data.split("train")), len(data.class_names)

    if start is None and not (config.model or config.weights or keeps_lenet(images)):
        config = with_backbone(config, data, images, clock or Clock())
    elif clock and config.time and config.weights:
        with suppress(InputError):  # loading words it better
            clock.download(config.weights)
    pretrained, module = load_weights(config, data, start), module_of(start)
    if pretrained:
        model = pretrained.model
    elif module is None or type(module) in FAMILIES:
        name, options = describe(module) if module else (config.model or "lenet5", {})
        options.pop("num_classes", None)
        colour = {"in_channels": 3} if name == "lenet5" and not images.grey else {}
        model = create_model(name, **colour | options | model_options(config, classes))
        config = replace(config, model=name, options={**options, **config.options})
    elif isinstance(module, Ported):
        raise InputError("A ported model starts from its source's weights. Pass the whole Classifier as model=.")
    else:
        model = module
    if isinstance(model, Ported):
        model.require_trainable()
    known = pretrained.preprocess if pretrained else None
    size = getattr(model, "image_size", None) or config.image_size or (known.size if known else min(images.side, 224))
    channels = getattr(model, "in_channels", None) or (known.channels if known else 1 if images.grey else 3)

    if known is None and config.normalize == "weights":
        raise InputError("No preprocessing came with these weights. Pass --normalize data.")
    if pretrained and known is None and config.normalize is None:
        log.warning("No preprocessing came with these weights, so the training images' own statistics are used.")
        config = replace(config, normalize="data")
    resolved = resolve(config, model, size, images, pretrained is not None)
    data = _for_sanity(resolved, data)
    if is_untimed := bool(config.time and config.epochs is None and not config.sanity_check):
        resolved = replace(resolved, epochs=UNTIMED // steps_per_epoch(len(data.split("train")), resolved.batch_size))
    transport = _preprocess(resolved, data, size, channels, known)
    refuse_blank(data, canvas(resolved.augment, transport))
    preprocess = transport.in_one_step() if _is_in_timm(model) else transport
    kept = _kept(data, pretrained.membership if pretrained else None)
    plan = Plan(resolved, model, preprocess, transport, *kept, isinstance(start, Classifier), is_untimed)
    return plan, pretrained.variables if pretrained else None


def _is_in_timm(model: Any) -> bool:
    """Such a model must see an image as timm would show it, which resizes in one step."""
    return isinstance(model, Ported) or (type(model) in CONVERTERS and bool(CONVERTERS[type(model)].in_timm))


def _check_early(config: TrainConfig, start: Start, may_choose: bool) -> None:
    """Finds a slip in the settings before any time goes into reading the data."""
    config.over(GENERAL)
    may_choose = may_choose and start is None and not (config.model or config.weights)
    if config.epochs == 0 and not (config.fit_head or may_choose):
        raise InputError(NO_EPOCHS)
    if start is None and not (config.weights or may_choose):
        create_model(config.model or "lenet5", **model_options(config, config.options.get("num_classes", 2)))


def saved_plan(path: Path, record: dict[str, Any], config: TrainConfig, start: Start, source: Data | None) -> Plan:
    """The plan in `train.json`. Refuses settings or data that would make it another run."""
    module = module_of(start)
    with about(path):
        saved = TrainConfig.from_json(field(record, "config", dict)).over(GENERAL)  # for settings added since
        model, preprocess, _ = parse_config(field(record, "classifier", dict))
        fingerprint = field(record, "data_fingerprint", str)
        if preprocess is None or (model or module) is None:
            raise InputError("This run trains a module of your own. Resume it in Python, with train(config, model=).")
        transport = Preprocess.from_json(field(record, "transport", dict, preprocess.to_json()))
    merged = config.over(saved)
    changed = [name for name in DEFINING if getattr(merged, name) != getattr(saved, name)]
    changes = [f"{flag(name)} was {getattr(saved, name)}" for name in changed if name not in ("data", "remat")]
    if module is not None and model is not None and type(module) is not type(model):
        changes.append(f"the model was {describe(model)[0] if type(model) in FAMILIES else 'a port'}")
    if changes:
        raise InputError(
            f"{path.parent} was started with other settings: {'; '.join(changes)}. "
            "Resume with those, or start a new run with another --out."
        )
    source = merged.data or "digits" if source is None else source
    data = _for_sanity(merged, announce(open_for_training(merged, source)))
    if data.fingerprint != fingerprint:
        raise InputError(
            f"{path.parent} was started with other data: the images, labels or order of {data.name} differ. "
            "Resume with the same data, or start a new run with another --out."
        )
    # A run that was killed in its first moment has no record of its own yet.
    records = path.parent / MEMBERSHIP, getattr(start, "membership", None), Path(saved.weights or path) / MEMBERSHIP
    kept = _kept(data, next((file for file in records if file and file.is_file()), None))
    return Plan(merged, model or module, preprocess, transport, *kept, field(record, "from_classifier", bool, False))


def _kept(data: Dataset, membership: Path | None) -> tuple[Dataset, str, Keys]:
    """A plan's `data`, `fingerprint` and `trained`."""
    trained = data.split("train").digests
    trained = np.union1d(trained, read_membership(membership)) if membership else trained
    return data.without(trained), data.fingerprint, trained


def _for_sanity(config: Resolved, data: Dataset) -> Dataset:
    return limited(data, (config.batch_size,)) if config.sanity_check else data


def _preprocess(config: Resolved, data: Dataset, size: int, channels: int, known: Preprocess | None) -> Preprocess:
    resize = config.resize[0] if len(config.resize) == 1 else config.resize or None
    filtering: dict[str, Any] = {"interpolation": config.interpolation} if config.interpolation else {}
    if known and config.normalize == "weights":
        return adapt_preprocess(replace(known, **filtering), data, config.augment, resize)
    chosen = choose_preprocess(data, size=size, channels=channels, augment=config.augment, resize=resize, **filtering)
    return replace(chosen, mean=(0,) * channels, std=(1,) * channels) if config.normalize == "none" else chosen
