"""The run for a user who names no model: which pretrained backbone, at what size, and how deep to train it."""

import math
from dataclasses import dataclass
from typing import Literal

from jaxvision.data.settings import Augment
from jaxvision.errors import InputError
from jaxvision.training.config import TrainConfig
from jaxvision.training.defaults import Images

Depth = Literal["head", "top", "whole"]

LICENCE = "apache-2.0"
SMALL_SIDE = 64  # up to here grey images are for LeNet-5, and colour ones too blurred for a frozen backbone
FIT_IMAGES = 1000  # to which a head is fitted, if the whole network is trained afterwards
LAST_FROZEN = "block8"  # where only the top is trained
WIDTHS = {"small": 384, "base": 768}


@dataclass(frozen=True)
class Backbone:
    """A ViT of twelve blocks, at one size."""

    is_dinov2: bool  # or else one that was trained on ImageNet-21k with strong augmentation
    scale: str
    size: int

    @property
    def weights(self) -> str:
        kind = "patch14_reg4_dinov2.lvd142m" if self.is_dinov2 else "patch16_224.augreg_in21k_ft_in1k"
        return f"timm/vit_{self.scale}_{kind}"

    @property
    def flops(self) -> float:
        """Of one image's forward pass."""
        width, tokens = WIDTHS[self.scale], 5 + (self.size // 14) ** 2 if self.is_dinov2 else 1 + (self.size // 16) ** 2
        return 12 * tokens * width * (24 * width + 4 * tokens)


def _ladder(is_dinov2: bool, **sizes: tuple[int, ...]) -> list[Backbone]:
    return [Backbone(is_dinov2, scale, size) for scale, own in sizes.items() for size in own]


# From the cheapest to the best. DINOv2 has the best features of photographs, and poor ones of small, blurred images.
FOR_PHOTOGRAPHS = _ladder(
    True, small=(56, 70, 84, 98, 112, 126, 140, 154, 168, 196, 224), base=(140, 154, 168, 196, 224)
)
FOR_SMALL_IMAGES = _ladder(False, small=(48, 64, 80, 96, 112, 128, 144, 160, 192, 224), base=(160, 192, 224))
USUAL_SIZE, LEAST_TRAINED = 144, 80  # the size to afford without --time, and the least at which steps repay their cost
USUAL_SECONDS = 10, 600  # of arithmetic, without --time


@dataclass(frozen=True)
class Machine:
    """What work costs here."""

    rate: float  # FLOP/s of a forward pass in float32
    training_rate: float
    training_dtype: Literal["float32", "bfloat16"]
    fixed: float  # seconds that any run takes: those gone by, and those for decoding, compiling and saving
    tuning: float  # seconds more, to compile and save a run that takes steps


@dataclass(frozen=True)
class Choice:
    backbone: Backbone
    depth: Depth
    epochs: int
    reason: str

    def __str__(self) -> str:
        then = {"head": "", "top": ", then the last three blocks are trained", "whole": ", then all of it is trained"}
        return (
            f"Backbone: {self.backbone.weights}, under the licence {LICENCE}, at {self.backbone.size} pixels.\n"
            f"  {self.reason}\n  The head is fitted exactly{then[self.depth]}."
        )


def keeps_lenet(images: Images) -> bool:
    return images.grey and images.side <= SMALL_SIDE


def choose(config: TrainConfig, images: Images, others: int, machine: Machine) -> Choice:
    """The best that fits the time, for these training images and so many others. The user's settings stand."""

    def probe(backbone: Backbone) -> float:
        return (images.count + others) * backbone.flops / machine.rate

    def whole(backbone: Backbone, epochs: float) -> float:
        once = (min(images.count, FIT_IMAGES) + others) / machine.rate
        return backbone.flops * (once + 3 * epochs * images.count / machine.training_rate)

    is_small, asked = images.side <= SMALL_SIDE, _epochs_asked(config)
    ladder = FOR_SMALL_IMAGES if is_small else FOR_PHOTOGRAPHS
    usual = [x for x in ladder if x.scale == "small" and x.size <= USUAL_SIZE][-1]
    if config.image_size:  # only DINOv2 takes any size
        is_dinov2 = not is_small or config.image_size % 16 > 0
        usual = (ladder := [Backbone(is_dinov2, scale, config.image_size) for scale in WIDTHS])[0]
    if config.time:
        seconds = config.time - machine.fixed
        if probe(ladder[0]) > seconds:
            least = math.ceil(1.1 * (machine.fixed + probe(ladder[0])))
            raise InputError(f"No run on these images fits in {config.time:g} s here. Pass --time {least} or more.")
        tuning, limit = seconds - machine.tuning, f"{config.time:g} s"
    else:
        wanted = whole(usual, asked or 1) if asked or (is_small and asked != 0) else probe(usual)
        tuning = seconds = min(max(wanted, USUAL_SECONDS[0]), USUAL_SECONDS[1])
        limit = "a short wait (--time allows more)"
    reason = (
        f"It suits {'small images' if is_small else 'photographs'}, and is the best that fits "
        f"{images.count + others:,} of them into {limit} at this machine's {machine.rate / 1e9:,.0f} GFLOP/s."
    )

    least = asked or (2 if config.time or not is_small else 1)
    trainable = [x for x in ladder if whole(x, least) <= tuning and (x.size >= LEAST_TRAINED or config.image_size)]
    if asked or (asked != 0 and trainable and (is_small or trainable[-1] == ladder[-1])):
        backbone = trainable[-1] if trainable else usual
        return Choice(backbone, "whole", max(n for n in range(1, 6) if n == 1 or whole(backbone, n) <= tuning), reason)
    frozen = [x for x in ladder if probe(x) <= 0.85 * tuning]
    if config.time and asked != 0 and frozen and seconds > 4 * machine.tuning:
        return Choice(frozen[-1], "top", 1, reason)
    return Choice([ladder[0], *(x for x in ladder if probe(x) <= seconds)][-1], "head", 0, reason)


def _epochs_asked(config: TrainConfig) -> int | None:
    """At least so many; 0 for the head alone; None if the user leaves that open. A setting for steps asks for some."""
    if config.epochs is not None:
        return config.epochs
    of_steps = config.max_steps, config.augment, config.optimizer, config.learning_rate, config.schedule
    if any(of_steps) or config.freeze not in (None, "body") or config.fit_head is False:
        return 1
    return 0 if config.freeze else None


def settings(choice: Choice, machine: Machine, timed: bool) -> TrainConfig:
    """With `timed`, the count of steps is left open, to be measured."""
    backbone = choice.backbone
    common = TrainConfig(weights=backbone.weights, image_size=backbone.size, fit_head=True)
    if choice.depth == "head":
        return TrainConfig(epochs=0, max_steps=0, freeze="body").over(common)
    tuning = TrainConfig(epochs=None if timed else choice.epochs, dtype=machine.training_dtype)
    if choice.depth == "top":  # without augmentation, the frozen blocks' output is computed once
        tuning = TrainConfig(freeze=LAST_FROZEN, augment=Augment(), best_by="loss").over(tuning)
    return tuning.over(common)
