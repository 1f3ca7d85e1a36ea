"""Settings that suit a model, its weights and the data, for whatever the user and the recipe left open."""

from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn

from jaxvision import backend
from jaxvision.data.settings import Augment
from jaxvision.models import FAMILIES, Family
from jaxvision.training.config import Resolved, TrainConfig


@dataclass(frozen=True)
class Images:
    """What the defaults need to know of the training images."""

    count: int
    side: int
    grey: bool


GENERAL = TrainConfig(
    val_as_test=False,
    limit=(),
    skip_broken=False,
    normalize="data",
    resize=(),
    augment=Augment(),
    time=0,
    fit_head=False,
    epochs=30,
    max_steps=0,
    batch_size=64,
    accumulate=1,
    seed=0,
    optimizer="adamw",
    learning_rate=1e-3,
    momentum=0.9,
    beta2=0.999,
    nesterov=False,
    weight_decay=0.05,
    decay_all=False,
    clip=0,
    schedule="cosine",
    warmup=0.1,
    step_epochs=10,
    rate_factor=0.1,
    patience=10,
    reload_best=False,
    label_smoothing=0.1,
    class_weights="equal",
    average=0,
    best_by="evidence",
    early_stop=0,
    freeze="none",
    layer_decay=1,
    head_rate=1,
    vector_rate=1,
    dtype="float32",
    remat=False,
    sanity_check=False,
)

PRETRAINED = TrainConfig(normalize="weights", epochs=5, batch_size=32, learning_rate=1e-4, head_rate=10, clip=1)
HEAD_ONLY = TrainConfig(epochs=20, learning_rate=1e-3, momentum=0.9, head_rate=1)


def resolve(config: TrainConfig, model: nn.Module, size: int, images: Images, pretrained: bool) -> Resolved:
    """`config` with every open setting decided, for a model whose input has the side `size`."""
    family = FAMILIES.get(type(model)) or Family(presets={})
    own = (
        TrainConfig(**family.fine_tuning(model)).over(PRETRAINED) if pretrained else TrainConfig(**family.from_scratch)
    )
    chosen = own.over(GENERAL)
    suited: dict[str, Any] = {"dtype": backend.training_dtype()}
    if pretrained and config.freeze == "body":
        chosen = HEAD_ONLY.over(chosen)  # and no augmentation, so features are computed once
    else:
        suited["augment"] = _augment(images, size, pretrained)

    batch_size = chosen.batch_size or 1
    if backend.wants_small_batches() and size >= 128:
        batch_size = family.small_batch(model, pretrained) or batch_size
    while batch_size > 2 and batch_size * min(batch_size, 16) > images.count:
        batch_size //= 2  # so that an epoch of a small data set still has several updates
    suited["batch_size"] = batch_size

    if family.images_seen and not pretrained:
        suited["epochs"] = min(30, max(3, round(family.images_seen / images.count)))
    if config.fit_head:  # the head needs no hurry, and smoothing would undo the scale that the fit chose
        suited |= {"head_rate": 1, "label_smoothing": 0}
    if config.optimizer == "sgd":
        suited |= {"learning_rate": 2e-3 if pretrained else 0.05, "weight_decay": 5e-4}
        suited |= {"momentum": 0.9, "vector_rate": 1}
    elif config.optimizer == "adam":
        suited["weight_decay"] = 0  # AdamW's decay would swamp the gradient that Adam adds it to
    if config.schedule == "one-cycle":
        suited["warmup"] = 0.3
    if config.early_stop:
        suited["best_by"] = "accuracy"
    if config.reload_best:
        suited["best_by"] = "loss"
    return config.over(replace(chosen, **suited))


def _augment(images: Images, size: int, pretrained: bool) -> Augment:
    """Small grey images are taken for handwriting or the like, whose meaning a mirror would change."""
    if images.side > 128:
        return Augment(crop="resized", min_area=0.6 if pretrained else 0.35, hflip=0 if images.grey else 0.5)
    side = min(images.side, size)
    if images.grey:
        return Augment(shift=side // 20)
    return Augment(shift=0 if pretrained else side // 8, hflip=0.5)
