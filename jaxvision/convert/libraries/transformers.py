"""transformers' `config.json` and `preprocessor_config.json`. An absent setting has transformers' default."""

from dataclasses import replace
from typing import Any

from jaxvision.convert import description as d
from jaxvision.convert.families import CONVERTERS
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError
from jaxvision.models import create_model
from jaxvision.store.json_fields import field

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_CROPPED = {"default_to_square": False, "do_center_crop": True, "crop_size": 224}
_CLIP = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2},
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 224 / 256},
    "Siglip": {"size": 224, "resample": 3},
    "Beit": {"size": 224, "resample": 3},
    **dict.fromkeys(("MobileNetV1", "MobileNetV2"), _CROPPED | {"size": 256, "resample": 2}),
    **dict.fromkeys(("Bit", "CLIP"), _CROPPED | _CLIP | {"size": 224, "resample": 3}),
}
# Settings that are read below, then those that only describe the model, or that concern its outputs' form or text.
KNOWN = (
    "model_type|problem_type|auto_map|quantization_config|pruned_heads|num_channels|id2label|is_causal|is_decoder"
    "|add_cross_attention|_.*|architectures|transformers_version|(torch_)?dtype|label2id|num_labels|finetuning_task"
    "|initializer_range|image_size|out_(features|indices)|stage_names|attn_implementation|use_cache"
    "|output_.*|return_dict.*|torchscript|use_bfloat16|tf_legacy_loss|gradient_checkpointing|chunk_size_feed_forward"
    "|tie_(word_embeddings|encoder_decoder)|is_encoder_decoder|(max|min)_length|do_sample|early_stopping|top_[kp]"
    "|num_(beams|beam_groups|return_sequences)|temperature|typical_p|.*_penalty|.*ngram_size|remove_invalid_values"
)
KNOWN_TO_PROCESSORS = (
    "(image_processor|feature_extractor)_type|do_(resize|center_crop|rescale|normalize|pad)|size|resample|crop_size"
    "|crop_pct|rescale_factor|image_(mean|std)|default_to_square"
    "|_.*|processor_class|do_convert_rgb|(input_)?data_format|device|return_tensors|disable_grouping"
    "|(do_)?reduce_labels"
)


def read_config(config: dict[str, Any], processor: dict[str, Any] | None) -> d.Description:
    converters = {kind: converter for converter in CONVERTERS.values() for kind in converter.in_transformers}
    if (converter := converters.get(str(config["model_type"]))) is None:
        raise d.unsupported("model_type", config["model_type"], converters)
    d.require(config, {"problem_type": ("single_label_classification",)})
    d.require(config, {"auto_map": (), "quantization_config": (), "pruned_heads": ({},)})
    d.require(config, dict.fromkeys(("is_causal", "is_decoder", "add_cross_attention"), (False,)))
    d.refuse_unknown(config, f"{KNOWN}|{converter.transformers_settings}")
    found = converter.from_transformers(config)
    options = found.options | {"in_channels": config.get("num_channels", 3)}
    channels = create_model(str(found.name), **options).in_channels
    preprocess = None if processor is None else _preprocess(processor, converter.transformers_processor, channels)
    options = ({"image_size": preprocess.size} if preprocess else {}) | options
    return replace(found, options=options, preprocess=preprocess, class_names=read_names(config.get("id2label")))


def read_surroundings(
    config: dict[str, Any], processor: dict[str, Any] | None, size: int | None
) -> tuple[d.Description, int, int]:
    """For a model that transformers builds: its preprocessing and class names, image size and count of classes."""
    vision = field(config, "vision_config", dict, config)
    found = None if processor is None else _preprocess(processor, "ViT", field(vision, "num_channels", int, 3))
    labels = field(config, "id2label", dict, {})
    size = size or (found.size if found else d.square("image_size", vision.get("image_size", 224)))
    count = len(labels) or field(config, "num_labels", int, 2)
    return d.Description(preprocess=found, class_names=read_names(labels)), size, count


def read_names(labels: Any) -> list[str] | None:
    """None for the placeholders that transformers makes up."""
    names = d.names_by_index("id2label", labels or [])
    return None if names == [f"LABEL_{index}" for index in range(len(names))] else names


def _preprocess(stated: dict[str, Any], default: str, channels: int) -> Preprocess:
    """What the processor's Pillow back end does."""
    title = str(stated.get("image_processor_type") or stated.get("feature_extractor_type") or default)
    kind = title.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    if kind not in PROCESSORS:
        raise d.unsupported("image_processor_type", title, PROCESSORS)
    d.refuse_unknown(stated, KNOWN_TO_PROCESSORS)
    # A null replaces the default, and a null switch is off.
    settings = PROCESSORS[kind] | {
        key: bool(x) if key.startswith(("do_", "default")) else x for key, x in stated.items()
    }
    d.require(settings, {"do_resize": (True,), "do_pad": (False,)})
    if settings["resample"] not in range(len(FILTERS)):
        raise d.unsupported("resample", settings["resample"], range(len(FILTERS)))
    side, size = _side("size", settings["size"]), settings["size"]
    keeps_ratio = bool(size.get("shortest_edge")) if isinstance(size, dict) else False
    keeps_ratio |= isinstance(size, int) and not settings.get("default_to_square", kind != "ConvNext")
    resize: int | tuple[int, int] = side if keeps_ratio else (side, side)
    if kind == "ConvNext":
        d.require(settings, {"do_center_crop": (False,)})
        if not keeps_ratio:
            raise d.unsupported("size", size, ["a shortest edge"])
        resize = int(side / d.share("crop_pct", settings["crop_pct"])) if side < 384 else (side, side)
    elif settings.get("do_center_crop"):
        side = _side("crop_size", settings.get("crop_size"))
    elif keeps_ratio:
        raise d.unsupported("size", {"shortest_edge": side}, ["a square, as with default_to_square, or a centre crop"])

    normalises = settings.get("do_normalize", True)
    mean = d.per_channel("image_mean", settings.get("image_mean", 0.5) if normalises else 0, channels)
    std = d.per_channel("image_std", settings.get("image_std", 0.5) if normalises else 1, channels)
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    top = 255 * d.per_channel("rescale_factor", factor, 1)[0]  # what white becomes before it is normalised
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
