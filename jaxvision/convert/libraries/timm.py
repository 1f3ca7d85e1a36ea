"""timm's `config.json`, read and written."""

import math
import re
from dataclasses import replace
from typing import Any

from jaxvision.convert import description as d
from jaxvision.convert.families import CONVERTERS, converter_of
from jaxvision.data.imagenet import imagenet_names
from jaxvision.data.preprocess import UNSTATED, Preprocess
from jaxvision.errors import InputError
from jaxvision.models import Network, create_model
from jaxvision.ported.model import Ported
from jaxvision.store.json_fields import field

HARMLESS = ("num_classes", "in_chans", "weight_init", "fix_init", "zero_init_last")  # among its `model_args`


def read_config(config: dict[str, Any], *, preprocess: bool = True) -> d.Description:
    architecture = field(config, "architecture", str)
    converter = next((converter for converter in CONVERTERS.values() if architecture in converter.in_timm), None)
    if converter is None:
        raise d.unsupported("architecture", architecture)
    name, options = converter.in_timm[architecture]
    settings = field(config, "pretrained_cfg", dict, config)
    d.require(settings, {"label_offset": (0,)})
    arguments = {"global_pool": config.get("global_pool") or None}
    arguments |= {key: value for key, value in field(config, "model_args", dict, {}).items() if value is not None}
    shape = field(settings, "input_size", list | tuple, [3, *[options.get("image_size", 224)] * 2])
    options = options | {
        "image_size": d.square("input_size", shape[1:]),
        "in_channels": arguments.get("in_chans", shape[0]),
    }
    options |= {ours: arguments.pop(theirs) for theirs, ours in converter.timm_options.items() if theirs in arguments}
    rates = {key: arguments.pop(key) for key in list(arguments) if re.fullmatch(r"(\w+_)?drop_\w*rate", key)}
    for ours, theirs in converter.timm_rates.items():
        if all(rates.get(key, 0) == rates.get(theirs[0], 0) for key in theirs):
            options[ours] = rates.get(theirs[0], 0.0)
            rates = {key: rate for key, rate in rates.items() if key not in theirs}

    found = converter.from_timm(d.Description(name, options), arguments)
    d.require(arguments, dict(converter.timm_fixed))
    for key in arguments.keys() - {*converter.timm_fixed, *HARMLESS}:
        raise d.unsupported(key, arguments[key])
    options = {key: value for key, value in found.options.items() if key != "num_classes"}
    if count := field(config, "num_classes", int, field(settings, "num_classes", int, None)):
        options["num_classes"] = count
    model = create_model(name, **options | ({"image_size": found.image_size} if found.image_size else {}))
    return replace(
        found,
        options=options,
        preprocess=read_preprocess(settings, *model.input_shape[1:]) if preprocess and "mean" in settings else None,
        class_names=read_names(settings | config, count),
        unported=", ".join(f"{key}={rate!r:.20}" for key, rate in rates.items() if rate),
    )


def read_surroundings(config: dict[str, Any], size: int | None, *, preprocess: bool) -> tuple[d.Description, int, int]:
    """For a model that timm builds: its preprocessing and class names, its image size and its count of classes."""
    settings = field(config, "pretrained_cfg", dict, config)
    d.require(settings, {"label_offset": (0,)})
    channels, *sides = field(settings, "input_size", list, [3, 224, 224])
    size = size or d.square("input_size", sides)
    count = field(config, "num_classes", int, field(settings, "num_classes", int, 1000))
    found = read_preprocess(settings, size, channels) if preprocess and "mean" in settings else None
    return d.Description(preprocess=found, class_names=read_names(settings | config, count)), size, count


def read_preprocess(settings: dict[str, Any], size: int, channels: int) -> Preprocess:
    """What `timm.data.create_transform` does for evaluation."""
    d.require(settings, {"crop_mode": ("center", "squash"), "crop_border_pixels": (0,)})
    side = math.floor(size / d.share("crop_pct", settings.get("crop_pct") or 0.875))
    return Preprocess(
        size,
        d.per_channel("mean", settings.get("mean"), channels),
        d.per_channel("std", settings.get("std"), channels),
        resize=(side, side) if settings.get("crop_mode") == "squash" else side,
        interpolation=field(settings, "interpolation", str, "bicubic"),
    )


def read_names(settings: dict[str, Any], count: int | None) -> list[str] | None:
    if labels := settings.get("label_names") or settings.get("labels"):
        described = field(settings, "label_descriptions", dict, {})
        names = d.names_by_index("label_names", labels)
        return [str(described.get(name, name)) if re.fullmatch(r"n\d{8}", name) else name for name in names]
    return imagenet_names() if count == 1000 and "in1k" in str(settings.get("tag")) else None


def write_config(model: Network, preprocess: Preprocess, class_names: Any) -> dict[str, Any]:
    """The config from which timm builds the same function. Refuses a model that it cannot build."""
    architecture, arguments = architecture_for(model)
    config = {"architecture": architecture, "num_classes": model.num_classes, "model_args": arguments}
    config |= {"label_names": list(class_names)} if class_names else {}
    settings: dict[str, Any] = {"input_size": [model.in_channels, model.image_size, model.image_size]}
    if isinstance(model, Ported):
        is_fixed = bool((model.program.origin or {}).get("fixed_input_size"))
    else:
        is_fixed = not converter_of(model).takes_any_size(model)
    settings |= {"num_classes": model.num_classes, "fixed_input_size": is_fixed}
    return config | {"pretrained_cfg": settings | _write_preprocess(preprocess)}


def architecture_for(model: Network) -> tuple[str, dict[str, Any]]:
    """A name and arguments for `timm.create_model`."""
    if isinstance(model, Ported):
        if "architecture" not in (origin := model.program.origin or {}):
            raise InputError("This port did not come from a timm repository, so timm cannot build it. Use --to torch.")
        return origin["architecture"], origin["model_args"]
    converter = converter_of(model)
    architecture, arguments = converter.to_timm(model)
    ours = {**converter.timm_options, **{key: rate for rate, keys in converter.timm_rates.items() for key in keys}}
    values = {theirs: value for theirs, option in ours.items() if (value := getattr(model, option))}
    return architecture, {"in_chans": model.in_channels} | arguments | values


def _write_preprocess(preprocess: Preprocess) -> dict[str, Any]:
    resize = preprocess.resize or (preprocess.side, preprocess.side)
    height, width = (resize, resize) if isinstance(resize, int) else resize
    obstacles = {
        "adds a border": preprocess.pad,
        "is not square": height != width,
        f"takes every image through {preprocess.side} pixels": preprocess.side != preprocess.inner,
        "rescales images of over 8 bits": preprocess.levels not in (None, UNSTATED["levels"]),
        "has a background other than white": preprocess.background not in (None, UNSTATED["background"]),
    }
    if found := [obstacle for obstacle, present in obstacles.items() if present]:
        raise InputError(
            f"timm's config cannot express this model's preprocessing, which {found[0]}. Name a .safetensors file as "
            "the destination to get the weights alone, or use --to torch."
        )
    size, side = preprocess.size, height
    exact = math.floor(size / (size / side)) == side
    return {
        "mean": preprocess.mean,
        "std": preprocess.std,
        "interpolation": preprocess.interpolation,
        "crop_mode": "center" if isinstance(resize, int) else "squash",
        "crop_pct": size / side if exact else math.nextafter(size / side, 0),  # timm divides by it and rounds down
    }
