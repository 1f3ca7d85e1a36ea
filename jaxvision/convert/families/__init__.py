"""One file for each family: its keys in each library, its configs, and how to recognise it."""

from typing import Any

from jaxvision.convert.converter import Converter
from jaxvision.convert.families.alexnet import AlexNetConverter
from jaxvision.convert.families.convnext import ConvNeXtConverter
from jaxvision.convert.families.lenet import LeNetConverter
from jaxvision.convert.families.mobilenet import MobileNetConverter
from jaxvision.convert.families.resnet import ResNetConverter
from jaxvision.convert.families.vgg import VGGConverter
from jaxvision.convert.families.vit import ViTConverter
from jaxvision.errors import InputError

CONVERTERS: dict[type, Converter] = {
    converter.family: converter()
    for converter in (
        LeNetConverter,
        AlexNetConverter,
        VGGConverter,
        ViTConverter,
        ResNetConverter,
        ConvNeXtConverter,
        MobileNetConverter,
    )
}


def converter_of(model: Any) -> Converter:
    if type(model) not in CONVERTERS:
        raise InputError(f"{type(model).__name__} is not one of jaxvision's models, so it has no PyTorch twin.")
    return CONVERTERS[type(model)]


def any_family() -> str:
    """Their names, for a message."""
    *others, last = (family.__name__ for family in CONVERTERS)
    return f"a {', '.join(others)} or {last}"
