"""timm's `config.json`, read and written."""

import math
import re
from typing import Any

from jaxvision.convert import description as d
from jaxvision.data.imagenet import imagenet_names
from jaxvision.data.preprocess import UNSTATED, Preprocess
from jaxvision.errors import InputError
from jaxvision.models import MODELS, Network, create_model, describe
from jaxvision.models.resnet import ResNet
from jaxvision.models.vgg import VGG
from jaxvision.models.vit import ViT
from jaxvision.store.json_fields import field

VIT_SIZES = {
    "tiny": ("vit_ti16", {}),
    "small": ("vit_s16", {}),
    "base": ("vit_b16", {}),
    "large": ("vit_l16", {}),
    "huge": ("vit_l16", {"width": 1280, "depth": 32}),
}
VITS = (
    "vit_tiny_patch16_224 vit_tiny_patch16_384 vit_small_patch32_224 vit_small_patch32_384 vit_small_patch16_224 "
    "vit_small_patch16_384 vit_small_patch8_224 vit_base_patch32_224 vit_base_patch32_384 vit_base_patch16_224 "
    "vit_base_patch16_384 vit_base_patch8_224 vit_large_patch32_224 vit_large_patch32_384 vit_large_patch16_224 "
    "vit_large_patch16_384 vit_large_patch14_224 vit_huge_patch14_224 deit_tiny_patch16_224 deit_small_patch16_224 "
    "deit_base_patch16_224 deit_base_patch16_384"
)


def _vit(architecture: str) -> tuple[str, dict[str, Any]]:
    _, size, patch, side = architecture.split("_")
    name, options = VIT_SIZES[size]
    return name, options | {"patch_size": int(patch.removeprefix("patch")), "image_size": int(side)}


# Matched exactly: timm has other architectures with these very keys and shapes that compute something else.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name, model in MODELS.items() if isinstance(model, VGG | ResNet)},
    "resnet26": ("resnet50", {"depths": (2, 2, 2, 2)}),
    "resnet200": ("resnet152", {"depths": (3, 24, 36, 3)}),
    **{architecture: _vit(architecture) for architecture in VITS.split()},
}
# timm's `model_args`: those that are our options, those that must keep their default, and those that change no logit.
ARGUMENTS: dict[type, dict[str, str]] = {
    ViT: {"embed_dim": "width", "depth": "depth", "num_heads": "num_heads", "patch_size": "patch_size"},
    ResNet: {"layers": "depths"},
    VGG: {},
}
FIXED: dict[str, tuple[Any, ...]] = {
    "qkv_bias": (True,),
    "class_token": (True,),
    "act_layer": ("gelu",),
    "output_stride": (32,),
}
FIXED |= dict.fromkeys(("no_embed_class", "pre_norm", "qk_norm", "reg_tokens", "avg_down"), (False,))
HARMLESS = re.compile("num_classes|in_chans|global_pool|weight_init|fix_init|zero_init_last")
# Each of our rates, and timm's that together do the same. Those default to 0.
RATES: dict[type, dict[str, tuple[str, ...]]] = {
    ViT: {
        "dropout": ("pos_drop_rate", "proj_drop_rate"),
        "attention_dropout": ("attn_drop_rate",),
        "drop_path": ("drop_path_rate",),
    },
    ResNet: {"drop_path": ("drop_path_rate",)},
    VGG: {"dropout": ("drop_rate",)},
}
MEAN_POOL = {"global_pool": "avg", "pool_include_prefix": True}  # the mean of all tokens, and then `fc_norm`


def read_config(config: dict[str, Any], *, preprocess: bool = True) -> d.Description:
    architecture = field(config, "architecture", str)
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"Its architecture is timm's {architecture!r:.80}, which jaxvision does not implement. It has plain VGG, "
            "ResNet, ViT and DeiT, such as vgg16, resnet50 and vit_base_patch16_224."
        )
    name, options = ARCHITECTURES[architecture]
    family, settings = type(MODELS[name]), field(config, "pretrained_cfg", dict, config)
    arguments = {key: value for key, value in field(config, "model_args", dict, {}).items() if value is not None}
    shape = field(settings, "input_size", list | tuple, [3, *[options.get("image_size", 224)] * 2])
    options = options | {"in_channels": arguments.get("in_chans", shape[0] if shape else None)}
    dynamic = family is ViT and arguments.pop("dynamic_img_size", False)  # it resamples its positions for each image
    stated = arguments.pop("img_size", None) if family is ViT else None
    options["image_size"] = d.square("input_size", shape[1:] if stated is None else stated)
    if "patch_size" in arguments:
        arguments["patch_size"] = d.square("patch_size", arguments["patch_size"])
    rates = {key: arguments.pop(key) for key in list(arguments) if re.fullmatch(r"(\w+_)?drop_\w*rate", key)}
    for ours, theirs in RATES[family].items():
        if all(rates.get(key, 0) == rates.get(theirs[0], 0) for key in theirs):
            options[ours] = [rates.pop(key, 0.0) for key in theirs][0]  # noqa: RUF015
    options |= {ours: arguments.pop(theirs) for theirs, ours in ARGUMENTS[family].items() if theirs in arguments}

    pooling = {"global_pool": config.get("global_pool") or None} | arguments
    mean_pool = family is ViT and all(pooling.get(key) == value for key, value in MEAN_POOL.items())
    if mean_pool:
        options["pool"] = "mean"
        del arguments["pool_include_prefix"]
    else:
        d.require(pooling, {"global_pool": ("token",) if family is ViT else ("avg", "fast")})
    if family is ViT:
        ratio, options = arguments.pop("mlp_ratio", 4), describe(create_model(name, **options))[1]
        width = options["width"]
        if not isinstance(ratio, int | float) or not 0 < ratio < 1000:
            raise d.unsupported("mlp_ratio", ratio)
        options |= {"mlp_width": None if int(width * ratio) == 4 * width else int(width * ratio)}
    d.require(arguments, FIXED | ({} if family is ViT else {"act_layer": ("relu",)}))
    for key, value in arguments.items():
        if key not in FIXED and not HARMLESS.fullmatch(key):
            raise d.unsupported(key, value)
    d.require(settings, {"label_offset": (0,)})
    options.pop("num_classes", None)
    if count := field(config, "num_classes", int, field(settings, "num_classes", int, None)):
        options["num_classes"] = count
    model = create_model(name, **options)
    if family is VGG and model.image_size >= 256:  # timm slides its hidden layers over a larger map
        raise d.unsupported("input_size", shape, ["a VGG below 256 pixels"])
    if dynamic:
        model = create_model(name, **options | {"image_size": d.square("input_size", shape[1:])})
        options = {key: value for key, value in options.items() if stated or key != "image_size"}
    return d.Description(
        name,
        options,
        read_preprocess(settings, model) if preprocess and "mean" in settings else None,
        read_names(settings | config, count),
        {"fc_norm.": "norm."} if mean_pool else {},
        model.image_size if dynamic else None,
        ", ".join(f"{key}={rate!r:.20}" for key, rate in rates.items() if rate),
    )


def read_preprocess(settings: dict[str, Any], model: Network) -> Preprocess:
    """What `timm.data.create_transform` does for evaluation."""
    d.require(settings, {"crop_mode": ("center", "squash"), "crop_border_pixels": (0,)})
    side = math.floor(model.image_size / d.share("crop_pct", settings.get("crop_pct") or 0.875))
    return Preprocess(
        model.image_size,
        d.per_channel("mean", settings.get("mean"), model.in_channels),
        d.per_channel("std", settings.get("std"), model.in_channels),
        resize=(side, side) if settings.get("crop_mode") == "squash" else side,
        interpolation=field(settings, "interpolation", str, "bicubic"),
    )


def read_names(settings: dict[str, Any], count: int | None) -> list[str] | None:
    if labels := settings.get("label_names") or settings.get("labels"):
        described = field(settings, "label_descriptions", dict, {})
        names = d.names_by_index("label_names", labels)
        return [str(described.get(name, name)) if re.fullmatch(r"n\d{8}", name) else name for name in names]
    return imagenet_names() if count == 1000 and "in1k" in str(settings.get("tag")) else None


def write_config(model: Network, preprocess: Preprocess | None, class_names: Any) -> dict[str, Any]:
    """The config from which timm builds the same function. Refuses a model that it cannot build."""
    architecture, arguments = architecture_for(model)
    config = {"architecture": architecture, "num_classes": model.num_classes, "model_args": arguments}
    config |= {"label_names": list(class_names)} if class_names else {}
    settings: dict[str, Any] = {"input_size": [model.in_channels, model.image_size, model.image_size]}
    settings |= {"num_classes": model.num_classes, "fixed_input_size": isinstance(model, ViT)}
    return config | {"pretrained_cfg": settings | (_write_preprocess(preprocess) if preprocess else {})}


def architecture_for(model: Network) -> tuple[str, dict[str, Any]]:
    """A name and arguments for `timm.create_model`."""
    name, options = describe(model)
    arguments: dict[str, Any] = {"in_chans": model.in_channels}
    fixed = {VGG: ("depths", "channels", "hidden", "batch_norm"), ResNet: ("width", "bottleneck"), ViT: ("eps",)}
    if type(model) not in fixed:
        raise InputError(f"timm has no {type(model).__name__}. Use --to torch.")
    if isinstance(model, ResNet) and model.bottleneck != getattr(MODELS[name], "bottleneck", None):
        name = "resnet50" if model.bottleneck else "resnet18"
    beyond = [key for key in fixed[type(model)] if options[key] != getattr(MODELS[name], key)]
    if beyond := beyond + ["image_size"] * (isinstance(model, VGG) and model.image_size >= 256):
        raise InputError(
            f"timm cannot build a {type(model).__name__} with {beyond[0]}={options[beyond[0]]}. Use --to torch."
        )
    if isinstance(model, ViT):
        size = next((size for size, (preset, _) in VIT_SIZES.items() if preset == name), "base")
        architecture = f"vit_{size}_patch{model.patch_size}_224"
        architecture = architecture if architecture in ARCHITECTURES else f"vit_{size}_patch16_224"
        arguments |= {"img_size": model.image_size} | (MEAN_POOL if model.pool == "mean" else {})
        if model.mlp_width:  # timm truncates the product
            arguments["mlp_ratio"] = math.nextafter(model.mlp_width / model.width, math.inf)
        name = architecture
    arguments |= {key: options[ours] for ours, keys in RATES[type(model)].items() for key in keys if options[ours]}
    return name, arguments | {theirs: options[ours] for theirs, ours in ARGUMENTS[type(model)].items()}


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
