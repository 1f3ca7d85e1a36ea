"""The table of model names."""

from typing import Any

from jaxvision.errors import InputError, unknown
from jaxvision.models.alexnet import AlexNet
from jaxvision.models.lenet import LeNet
from jaxvision.models.network import Network
from jaxvision.models.options import checked, option_types
from jaxvision.models.resnet import ResNet
from jaxvision.models.vgg import VGG
from jaxvision.models.vit import ViT

MODELS: dict[str, Network] = {
    "lenet5": LeNet(),
    "alexnet": AlexNet(),
    "alexnet_tv": AlexNet(image_size=224, channels=(64, 192, 384, 256, 256), variant="torchvision"),
    "vgg11": VGG(depths=(1, 1, 2, 2, 2)),
    "vgg13": VGG(depths=(2, 2, 2, 2, 2)),
    "vgg16": VGG(depths=(2, 2, 3, 3, 3)),
    "vgg19": VGG(depths=(2, 2, 4, 4, 4)),
    "vgg11_bn": VGG(depths=(1, 1, 2, 2, 2), batch_norm=True),
    "vgg13_bn": VGG(depths=(2, 2, 2, 2, 2), batch_norm=True),
    "vgg16_bn": VGG(depths=(2, 2, 3, 3, 3), batch_norm=True),
    "vgg19_bn": VGG(depths=(2, 2, 4, 4, 4), batch_norm=True),
    "vit_compact": ViT(
        num_classes=10,
        image_size=32,
        patch_size=4,
        width=128,
        depth=6,
        num_heads=4,
        mlp_width=256,
        pool="mean",
        positions="sincos",
    ),
    "vit_ti16": ViT(width=192, num_heads=3),
    "vit_s16": ViT(width=384, num_heads=6),
    "vit_b16": ViT(),
    "vit_b32": ViT(patch_size=32),
    "vit_l16": ViT(width=1024, depth=24, num_heads=16),
    "resnet18": ResNet(depths=(2, 2, 2, 2), bottleneck=False),
    "resnet34": ResNet(depths=(3, 4, 6, 3), bottleneck=False),
    "resnet50": ResNet(depths=(3, 4, 6, 3)),
    "resnet101": ResNet(depths=(3, 4, 23, 3)),
    "resnet152": ResNet(depths=(3, 8, 36, 3)),
}


def create_model(name: str, /, **options: Any) -> Network:
    """The Flax module called `name`, with `options` changed.

    >>> model = create_model("vit_b16", num_classes=10)
    >>> variables = model.init(key, images)  # images: float [batch, height, width, channels]
    >>> logits = model.apply(variables, images)
    """
    if name not in MODELS:
        raise unknown("model", name, MODELS)
    model = MODELS[name].clone(**checked(type(MODELS[name]), options))
    model.check_options()
    return model


def describe(model: Any) -> tuple[str, dict[str, Any]]:
    """The nearest name in the table and every defining option: `create_model(name, **options)` rebuilds it."""
    names = [name for name, preset in MODELS.items() if type(preset) is type(model)]
    if not names:
        raise InputError(f"{type(model).__name__} is not one of jaxvision's models, so it has no name to save.")
    options = {option: getattr(model, option) for option in option_types(type(model))}
    shared = option_types(Network)

    def distance(name: str) -> int:
        return sum(getattr(MODELS[name], key) != value for key, value in options.items() if key not in shared)

    return min(names, key=distance), options
