"""The models of the sweep. Their weights are random, so nothing is downloaded."""

from dataclasses import dataclass
from typing import Any

import timm
import torch
import torchvision
import transformers

TRANSFORMERS = {
    "ViTForImageClassification": {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768},
    "Dinov2ForImageClassification": {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518},
    "SwinForImageClassification": {},
    "ConvNextForImageClassification": {},
    "SiglipVisionModel": {},
}
CHOSEN = {
    "senet": "legacy_seresnet18",
    "levit": "levit_128s",
    "hieradet_sam2": "hieradet_small",
}  # smaller than they sound
# These timm families have no small member, so theirs is cut to two blocks.
SHORTENED = {name: {"depth": 2} for name in ("deepseek_vit", "gemma4_vit", "qwen3_vit")}


@dataclass(frozen=True)
class Entry:
    library: str
    family: str
    name: str
    small: bool  # the smallest of its family, which is compared in training too


def entries() -> list[Entry]:
    found = [Entry("transformers", name, name, True) for name in TRANSFORMERS]
    found += [Entry("timm", family, _smallest_in_timm(family), True) for family in timm.list_modules()]
    names = torchvision.models.list_models(torchvision.models)
    families = {name: torchvision.models.get_model_builder(name).__module__.rpartition(".")[2] for name in names}
    sizes = {name: next(iter(torchvision.models.get_model_weights(name))).meta["num_params"] for name in names}
    for name in sorted(names, key=sizes.__getitem__):
        smallest = min((other for other in names if families[other] == families[name]), key=sizes.__getitem__)
        found.append(Entry("torchvision", families[name], name, name == smallest))
    return found


def _smallest_in_timm(family: str) -> str:
    """By the words and numbers in its name, since building all 1,385 to count their weights takes minutes."""
    words = ["zepto", "atto", "pico", "nano", "xxs", "xs", "tiny", "_ti", "b0", "_t", "small", "_s", "18", "base"]
    return CHOSEN.get(family) or min(
        timm.list_models(module=family),
        key=lambda name: (
            next((n for n, word in enumerate(words) if word in name.removeprefix(family)), 99),
            len(name),
        ),
    )


def build(entry: Entry) -> tuple[torch.nn.Module, torch.Tensor]:
    """The module, and an example of its usual size."""
    torch.manual_seed(0)
    shape = 3, 224, 224
    module: Any
    if entry.library == "timm":
        module = timm.create_model(entry.name, **SHORTENED.get(entry.family, {}))
        shape = module.pretrained_cfg["input_size"]
    elif entry.library == "torchvision":
        module = torchvision.models.get_model(entry.name)
        shape = (3, 299, 299) if entry.name == "inception_v3" else shape
    else:
        kind = getattr(transformers, entry.name)
        module = kind(kind.config_class(**TRANSFORMERS[entry.name]))
    return module, torch.zeros(0, *shape)
