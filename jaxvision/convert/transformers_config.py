"""transformers' `config.json` and `preprocessor_config.json`. An absent setting has transformers' default."""

import re
from typing import Any

from jaxvision.convert import description as d
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError
from jaxvision.models import create_model
from jaxvision.store.json_fields import field

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2},
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 224 / 256},
}
# Settings that are read below, then those that only describe the model, or that concern its outputs' form or text.
KNOWN = re.compile(
    "model_type|problem_type|auto_map|quantization_config|pruned_heads|num_channels|id2label|hidden_act|qkv_bias"
    "|hidden_sizes?|intermediate_size|num_hidden_layers|num_attention_heads|layer_norm_eps|image_size|patch_size"
    "|attention_probs_dropout_prob|hidden_dropout_prob|layer_type|downsample_in_(first_stage|bottleneck)"
    "|embedding_size|depths|is_causal|is_decoder|add_cross_attention"
    "|_.*|architectures|transformers_version|(torch_)?dtype|label2id|num_labels|finetuning_task|initializer_range"
    "|encoder_stride|pooler_(act|output_size)|out_(features|indices)|stage_names|attn_implementation|use_cache"
    "|output_.*|return_dict.*|torchscript|use_bfloat16|tf_legacy_loss|gradient_checkpointing|chunk_size_feed_forward"
    "|tie_(word_embeddings|encoder_decoder)|is_encoder_decoder|(max|min)_length|do_sample|early_stopping|top_[kp]"
    "|num_(beams|beam_groups|return_sequences)|temperature|typical_p|.*_penalty|.*ngram_size|remove_invalid_values"
)
KNOWN_TO_PROCESSORS = re.compile(
    "(image_processor|feature_extractor)_type|do_(resize|center_crop|rescale|normalize|pad)|size|resample|crop_size"
    "|crop_pct|rescale_factor|image_(mean|std)|default_to_square"
    "|_.*|processor_class|do_convert_rgb|(input_)?data_format|device|return_tensors|disable_grouping"
)


def read_config(config: dict[str, Any], processor: dict[str, Any] | None) -> d.Description:
    d.require(config, {"model_type": ("vit", "resnet"), "problem_type": ("single_label_classification",)})
    d.require(config, {"auto_map": (), "quantization_config": (), "pruned_heads": ({},)})
    d.require(config, dict.fromkeys(("is_causal", "is_decoder", "add_cross_attention"), (False,)))
    d.refuse_unknown(config, KNOWN)
    is_vit = config["model_type"] == "vit"
    name, options = _vit(config) if is_vit else _resnet(config)
    options["in_channels"] = config.get("num_channels", 3)
    channels = create_model(name, **options).in_channels
    preprocess = None if processor is None else _preprocess(processor, "ViT" if is_vit else "ConvNext", channels)
    if preprocess and not is_vit:
        options["image_size"] = preprocess.size
    # Ours has dropout after the GELU too.
    unported = f"hidden_dropout_prob={rate!r:.20}" if (rate := config.get("hidden_dropout_prob")) and is_vit else ""
    return d.Description(name, options, preprocess, read_names(config.get("id2label")), unported=unported)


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
