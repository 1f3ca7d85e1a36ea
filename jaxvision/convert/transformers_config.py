"""transformers' `config.json` and `preprocessor_config.json`. An absent setting has transformers' default."""

from typing import Any

from jaxvision.convert import description as d
from jaxvision.convert.documents import field
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError
from jaxvision.models import create_model

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2},
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 224 / 256},
}


def read_config(config: dict[str, Any], processor: dict[str, Any] | None) -> d.Description:
    d.require(config, {"model_type": ("vit", "resnet"), "problem_type": ("single_label_classification",)})
    d.require(config, {"auto_map": (), "quantization_config": (), "pruned_heads": ({},)})
    is_vit = config["model_type"] == "vit"
    name, options = _vit(config) if is_vit else _resnet(config)
    options["in_channels"] = config.get("num_channels", 3)
    channels = create_model(name, **options).in_channels
    preprocess = None if processor is None else _preprocess(processor, "ViT" if is_vit else "ConvNext", channels)
    if preprocess and not is_vit:
        options["image_size"] = preprocess.size
    return d.Description(name, options, preprocess, read_names(config.get("id2label")))


def read_names(labels: Any) -> list[str] | None:
    """None for the placeholders that transformers makes up."""
    names = d.names_by_index("id2label", labels or [])
    return None if names == [f"LABEL_{index}" for index in range(len(names))] else names


def _vit(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    d.require(config, {"hidden_act": ("gelu", "gelu_python"), "qkv_bias": (True,)})
    width, mlp_width = field(config, "hidden_size", int, 768), config.get("intermediate_size", 3072)
    return "vit_b16", {
        "width": width,
        "mlp_width": None if mlp_width == 4 * width else mlp_width,
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        "eps": config.get("layer_norm_eps", 1e-12),
        "pool": "cls",
        "image_size": d.square("image_size", config.get("image_size", 224)),
        "patch_size": d.square("patch_size", config.get("patch_size", 16)),
        "attention_dropout": config.get("attention_probs_dropout_prob", 0.0),
        "dropout": config.get("hidden_dropout_prob", 0.0),
    }


def _resnet(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    d.require(config, {"hidden_act": ("relu",), "layer_type": ("bottleneck", "basic")})
    d.require(config, {"downsample_in_first_stage": (False,)})
    bottleneck, width = config.get("layer_type") != "basic", field(config, "embedding_size", int, 64)
    d.require(config, {"hidden_sizes": ([(4 if bottleneck else 1) * width << group for group in range(4)],)})
    if bottleneck:
        d.require(config, {"downsample_in_bottleneck": (False,)})
    return "resnet50", {"depths": config.get("depths", [3, 4, 6, 3]), "bottleneck": bottleneck, "width": width}


def _preprocess(stated: dict[str, Any], default: str, channels: int) -> Preprocess:
    """What the processor's Pillow back end does."""
    title = str(stated.get("image_processor_type") or stated.get("feature_extractor_type") or default)
    kind = title.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    if kind not in PROCESSORS:
        raise d.unsupported("image_processor_type", title, PROCESSORS)
    settings = PROCESSORS[kind] | {key: value for key, value in stated.items() if value is not None}
    d.require(settings, {"do_resize": (True,), "do_pad": (False,), "resample": tuple(range(len(FILTERS)))})
    side = _side("size", settings["size"])
    keeps_ratio = isinstance(settings["size"], dict) and "shortest_edge" in settings["size"]
    resize: int | tuple[int, int] = side if keeps_ratio else (side, side)
    if kind == "ConvNext":
        d.require(settings, {"do_center_crop": (False,)})
        resize = int(side / d.share("crop_pct", settings["crop_pct"])) if side < 384 else (side, side)
    elif settings.get("do_center_crop"):
        side = _side("crop_size", settings.get("crop_size"))
    elif keeps_ratio:
        raise d.unsupported("size", settings["size"], ["a square"])

    normalises = settings.get("do_normalize", True)
    mean = d.per_channel("image_mean", settings.get("image_mean", 0.5) if normalises else 0, channels)
    std = d.per_channel("image_std", settings.get("image_std", 0.5) if normalises else 1, channels)
    (factor,) = d.per_channel("rescale_factor", settings.get("rescale_factor", 1 / 255), 1)
    top = 255 * factor if settings.get("do_rescale", True) else 255  # what white becomes before it is normalised
    if top <= 0:
        raise InputError("The config's rescale_factor must be positive. Repair it.")
    mean, std = (tuple(value / top for value in values) for values in (mean, std))
    return Preprocess(side, mean, std, resize, interpolation=FILTERS[int(settings["resample"])], crop_rounding="down")


def _side(name: str, size: Any) -> int:
    if isinstance(size, dict):
        size = {key: value for key, value in size.items() if value is not None}
        size = list(size.values()) if size.keys() == {"height", "width"} else size
        size = size["shortest_edge"] if isinstance(size, dict) and size.keys() == {"shortest_edge"} else size
    return d.square(name, size)
