"""Settings that suit a model, its weights and the data, for whatever the user and the recipe left open."""

from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn

from jaxvision.data.settings import Augment
from jaxvision.layers import backend
from jaxvision.models.alexnet import AlexNet
from jaxvision.models.lenet import LeNet
from jaxvision.models.resnet import ResNet
from jaxvision.models.vgg import VGG
from jaxvision.models.vit import ViT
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

FROM_SCRATCH: dict[type, TrainConfig] = {
    LeNet: TrainConfig(batch_size=128, learning_rate=8e-3, schedule="one-cycle", warmup=0.3),
    AlexNet: TrainConfig(epochs=10, learning_rate=3e-4, clip=1),
    VGG: TrainConfig(learning_rate=2e-4, clip=1),
    ResNet: TrainConfig(learning_rate=2e-3),
    ViT: TrainConfig(learning_rate=5e-4, beta2=0.99, clip=1),
}
LENET_IMAGES = 450_000  # how many it sees in a run: eight epochs of MNIST

PRETRAINED = TrainConfig(normalize="weights", epochs=5, batch_size=32, learning_rate=1e-4, head_rate=10, clip=1)
FINE_TUNING: dict[type, TrainConfig] = {
    LeNet: TrainConfig(learning_rate=1e-3),
    VGG: TrainConfig(learning_rate=5e-5),
    ResNet: TrainConfig(learning_rate=5e-4),
    # Adam moves every weight about equally far, and a trained ViT's vectors are 5 to 20 times the size of its kernels.
    ViT: TrainConfig(learning_rate=8e-5, momentum=0.8, layer_decay=0.9, head_rate=40, vector_rate=15, warmup=0.15),
}
HEAD_ONLY = TrainConfig(epochs=20, learning_rate=1e-3, momentum=0.9, head_rate=1)


def resolve(config: TrainConfig, model: nn.Module, size: int, images: Images, pretrained: bool) -> Resolved:
    """`config` with every open setting decided, for a model whose input has the side `size`."""
    family, chosen = type(model), GENERAL
    if pretrained:
        chosen = FINE_TUNING.get(family, TrainConfig()).over(PRETRAINED).over(chosen)
    else:
        chosen = FROM_SCRATCH.get(family, TrainConfig()).over(chosen)
    suited: dict[str, Any] = {"dtype": backend.training_dtype()}
    if pretrained and config.freeze == "body":
        chosen = HEAD_ONLY.over(chosen)  # and no augmentation, so features are computed once
    else:
        suited["augment"] = _augment(images, size, pretrained)

    batch_size = chosen.batch_size or 1
    if backend.platform() == "cpu" and size >= 128 and family is not AlexNet:
        # A CPU gains little speed from more, and the largest models' activations take 200 MB an image.
        # A short fine-tuning of a ViT also ends better with more updates.
        small = family is VGG or (family is ViT and pretrained) or getattr(model, "width", 0) >= 768
        batch_size = 8 if small else 16
    while batch_size > 2 and batch_size * min(batch_size, 16) > images.count:
        batch_size //= 2  # so that an epoch of a small data set still has several updates
    suited["batch_size"] = batch_size

    if family is LeNet and not pretrained:
        suited["epochs"] = min(30, max(3, round(LENET_IMAGES / images.count)))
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
