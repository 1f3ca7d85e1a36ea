"""The settings of a training run. Nothing here imports JAX."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from jaxvision.data.settings import Augment
from jaxvision.errors import InputError, unknown

# A `TrainConfig` in which `training.defaults` has decided every setting that was None.
type Resolved = Any


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The settings of a run. Each is also a flag of `jaxvision train`, and is described below.

    A setting left at None comes from the recipe, or else is chosen to suit the model, the weights and the data.

    Examples:
        >>> config = jv.TrainConfig(recipe="lenet-mnist", epochs=5, augment={"rotate": 0})
        >>> config.epochs, config.batch_size
        (5, None)
    """

    recipe: str | None = None
    """A recipe's name, or the train.json of a run to repeat."""
    model: str | None = None
    """A name from `jaxvision models`. Without it or weights, a pretrained one that suits the data and the time."""
    weights: str | None = None
    """Fine-tune these: a Hugging Face id, saved model, run folder or checkpoint file."""
    subtree: str | None = None
    """The part of a checkpoint file to take, such as state_dict_ema."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Model options, such as {"drop_path": 0.1}."""
    image_size: int | None = None
    """The side of the model's input."""

    data: str | None = None
    """digits (the default), a TensorFlow Datasets name, a folder, a table or an archive."""
    val_fraction: float | None = None
    """The share of the training images to hold out, if the data has no validation split."""
    val_as_test: bool | None = None
    """Score the data's validation split once, as the test split, and validate on held-out training images."""
    limit: tuple[int, ...] | None = None
    """Use the first N examples of each split. With two numbers, N for training and M for the others."""
    skip_broken: bool | None = None
    """Leave out missing and broken images instead of stopping."""
    normalize: Literal["weights", "data", "none"] | None = None
    """Whose mean and deviation to use: those that came with the weights, or the training images'."""
    resize: tuple[int, ...] | None = None
    """Before cropping: the shorter side, or exactly the height and width."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None
    """The filter that resizes. By default bilinear, or the weights' own with --normalize weights."""
    augment: Augment | Mapping[str, Any] | None = None
    """An `Augment`, or a mapping of changes to the default one."""

    time: float | None = None
    """Plan the best run that takes about this many seconds, downloads aside. 0: off."""
    fit_head: bool | None = None
    """First fit the head exactly to the frozen features, which counts as an epoch of no steps."""
    epochs: int | None = None
    """Passes over the training images. 0 only fits the head."""
    max_steps: int | None = None
    """End after this many batches, if that comes first. The schedule is shortened to fit. 0: no limit."""
    batch_size: int | None = None
    """Over all devices together."""
    accumulate: int | None = None
    """Batches whose gradients are averaged into one update."""
    seed: int | None = None
    """For initial weights, order, augmentation and dropout. Held-out images never depend on it."""

    optimizer: Literal["sgd", "adam", "adamw", "muon"] | None = None
    """adam adds weight decay to the gradient, as PyTorch's does. muon leaves embedding, head and biases to AdamW."""
    learning_rate: float | None = None
    """The schedule's peak."""
    momentum: float | None = None
    """Or Adam's first beta. The one-cycle schedule sets its own."""
    beta2: float | None = None
    """Adam's second beta."""
    nesterov: bool | None = None
    """For sgd."""
    weight_decay: float | None = None
    """On kernels only, unless --decay-all."""
    decay_all: bool | None = None
    """Decay biases, norms and positions too."""
    clip: float | None = None
    """The largest norm of the whole gradient. 0: off."""
    schedule: Literal["constant", "cosine", "one-cycle", "step", "plateau"] | None = None
    """How the rate changes."""
    warmup: float | None = None
    """cosine and one-cycle: the share of the run in which the rate rises."""
    step_epochs: int | None = None
    """step: epochs between cuts."""
    rate_factor: float | None = None
    """step and plateau: what a cut multiplies the rate by."""
    patience: int | None = None
    """plateau: cut after more than this many epochs without a better validation loss."""
    reload_best: bool | None = None
    """plateau: go back to the best weights at each cut."""

    label_smoothing: float | None = None
    """In training only."""
    class_weights: Literal["balanced", "equal"] | tuple[float, ...] | None = None
    """Of the loss: inversely to each class's count, all alike, or one number for each class."""
    average: float | None = None
    """The decay of a moving average of the weights, which is then what is validated and saved. 0: off."""
    best_by: Literal["evidence", "accuracy", "loss"] | None = None
    """What picks the saved weights. evidence: the latest epoch, unless an earlier one is clearly more accurate."""
    early_stop: int | None = None
    """End after this many epochs without new best weights. 0: off."""
    freeze: str | None = None
    """Leave every stage up to and including this one untrained. "body": all but the head. "none": nothing."""
    layer_decay: float | None = None
    """Each stage's rate is this times that of the stage after it. 1: off."""
    head_rate: float | None = None
    """Multiplies the head's rate, since a new head has further to go than a pretrained body."""
    vector_rate: float | None = None
    """Multiplies the rate of the body's biases, norms, class token and positions, which are larger than kernels."""

    dtype: Literal["float32", "bfloat16"] | None = None
    """Of the computation; weights stay float32. bfloat16 on NVIDIA cards from Ampere on, else float32."""
    remat: bool | None = None
    """Recompute residual blocks in the backward pass, to save memory."""
    sanity_check: bool | None = None
    """Run one batch through everything."""

    out: str | None = None
    """The run folder. By default a new one under runs/."""
    module: str | None = None
    """FILE.py:CLASS, the PyTorch class of a checkpoint file. FILE is run, so no recipe or run folder records this."""
    module_args: str = "{}"
    """Keyword arguments for --module, as JSON."""
    resume: bool = False
    """Carry on with the run in --out, or start it if there is none."""
    overwrite: bool = False
    """Replace the run in --out."""
    checkpoint_epochs: int | None = None
    """Save after every so many epochs. By default after each, unless that would slow the run by over 2%."""
    checkpoint_seconds: float = 600
    """Also save when this long has passed."""
    plots: bool = True
    """Draw curves, a confusion matrix and image grids."""
    stream: bool | None = None
    """Stream batches from disk. By default only data that does not fit on the device."""
    devices: int | None = None
    """Use only this many. By default all."""
    coordinator: str | None = None
    """For several hosts: ADDRESS:PORT of host 0."""
    hosts: int | None = None
    """For several hosts: how many."""
    host: int | None = None
    """For several hosts: this one's number, from 0."""

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(TrainConfig):
            name, value = setting.name, getattr(self, setting.name)
            value = os.fspath(value) if isinstance(value, Path) else tuple(value) if isinstance(value, list) else value
            value = (value,) if name in ("limit", "resize") and isinstance(value, int) else value
            object.__setattr__(self, name, _checked(name, value, setting.type))
        if self.resume and self.overwrite:
            raise InputError("--resume keeps the run and --overwrite replaces it. Pass only one.")
        if len({self.coordinator is None, self.hosts is None, self.host is None}) > 1:
            raise InputError("Several hosts need all of --coordinator, --hosts and --host.")
        if self.coordinator and not (self.coordinator.rpartition(":")[2].isdigit() and self.host < self.hosts):  # type: ignore[operator]
            raise InputError("--coordinator must be ADDRESS:PORT, and --host must be less than --hosts.")
        for name in ("limit", "resize"):
            if len(getattr(self, name) or ()) > 2:
                raise InputError(f"{flag(name)} takes one or two numbers.")

    def over(self, base: "TrainConfig") -> Self:
        """These settings, with `base`'s wherever one is None. Options and changes to the augmentation add up."""
        filled = {name: getattr(base, name) for name in DEFINING if getattr(self, name) is None}
        filled["options"] = {**base.options, **self.options}
        if isinstance(self.augment, Mapping) and base.augment is not None:
            whole = isinstance(base.augment, Augment)
            changed = {**(vars(base.augment) if whole else base.augment), **self.augment}  # type: ignore[dict-item]
            filled["augment"] = Augment(**changed) if whole else changed
        return dataclasses.replace(self, **filled)

    def to_json(self) -> dict[str, Any]:
        """The settings that define the run. Where and on what it runs is left out."""
        values = {name: getattr(self, name) for name in DEFINING}
        return values | {"augment": vars(self.augment) if isinstance(self.augment, Augment) else self.augment}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        for name in values.keys() - set(DEFINING):
            raise unknown("setting", name, DEFINING)
        return cls(**values)


_NAMES = [setting.name for setting in dataclasses.fields(TrainConfig)]
DEFINING = _NAMES[1 : _NAMES.index("out")]

# Closed ranges. Any other number must be positive and below 2**31, which is as far as a step counter goes.
_BELOW_ONE = (0, 0.999999)
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("val_fraction", "momentum", "beta2", "warmup", "label_smoothing", "average"), _BELOW_ONE),
    **dict.fromkeys(
        ("time", "epochs", "max_steps", "seed", "patience", "early_stop", "host", "checkpoint_seconds"), (0, 2**31 - 1)
    ),
    **dict.fromkeys(("learning_rate", "weight_decay", "clip", "class_weights", "head_rate", "vector_rate"), (0, 1e30)),
    "rate_factor": (1e-6, 0.999999),
    "layer_decay": (0, 1),
}


def flag(name: str) -> str:
    """How the command line spells a setting."""
    return "--" + name.replace("_", "-")


def _checked(name: str, value: Any, annotation: Any) -> Any:
    """`value` as plain Python, if it is of a kind that `annotation` allows."""
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    wanted: list[str] = []
    for kind in kinds:
        origin = get_origin(kind)
        if origin is Literal:
            wanted += map(repr, get_args(kind))
            if isinstance(value, str) and value in get_args(kind):
                return value
        elif origin is tuple:
            wanted.append("a list of numbers")
            if isinstance(value, tuple):
                return tuple(_checked(name, item, get_args(kind)[0]) for item in value)
        elif kind in (int, float):
            low, high = _RANGES.get(name, (1, 2**31 - 1))
            wanted.append(f"a {'whole ' * (kind is int)}number from {low} to {high}")
            numeric = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
            if numeric and low <= value <= high:
                return kind(value)
        elif isinstance(value, origin or kind):
            return _checked_mapping(name, value) if origin else value
        elif kind is not type(None):
            wanted.append({str: "text", bool: "true or false", Augment: "an Augment"}.get(kind, "a mapping"))
    raise InputError(f"{flag(name)} must be {' or '.join(wanted)}, not {value!r:.60}.")


def _checked_mapping(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    values = {str(key): tuple(value) if isinstance(value, list) else value for key, value in values.items()}
    if name == "augment":
        for key in values.keys() - vars(Augment()).keys():
            raise unknown("augmentation", key, vars(Augment()))
    return values
