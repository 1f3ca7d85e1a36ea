"""The table of model names."""

from typing import Any

from jaxvision.errors import InputError, unknown
from jaxvision.models import alexnet, convnext, lenet, mobilenet, resnet, vgg, vit
from jaxvision.models.network import Family, Network
from jaxvision.models.options import checked, option_types

FAMILIES: dict[type, Family] = {
    lenet.LeNet: lenet.FAMILY,
    alexnet.AlexNet: alexnet.FAMILY,
    vgg.VGG: vgg.FAMILY,
    vit.ViT: vit.FAMILY,
    resnet.ResNet: resnet.FAMILY,
    convnext.ConvNeXt: convnext.FAMILY,
    mobilenet.MobileNet: mobilenet.FAMILY,
}
MODELS: dict[str, Network] = {name: model for family in FAMILIES.values() for name, model in family.presets.items()}


def create_model(name: str, /, **options: Any) -> Network:
    """Builds one of jaxvision's models as a Flax Linen module.

    It takes float images of shape `[batch, height, width, channels]`, where PyTorch has the channels second.

    Args:
        name: a name that `jaxvision models` lists.
        options: changes to that model, such as `num_classes`. `fast=False` gives plain `lax` operations.

    Examples:
        >>> model, images = jv.create_model("lenet5", num_classes=3), np.zeros((2, 32, 32, 1), np.float32)
        >>> variables = jax.jit(model.init)(jax.random.key(0), images)
        >>> jax.jit(model.apply)(variables, images).shape
        (2, 3)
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
