"""Converting a live PyTorch module: into a hand-written family where one is exact, and else into a program."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch

from jaxvision.convert.description import Description
from jaxvision.convert.libraries import timm as timm_config
from jaxvision.convert.libraries import transformers as transformers_config
from jaxvision.convert.live.family import as_family, state_of
from jaxvision.convert.readers.checkpoints import drop_bookkeeping
from jaxvision.convert.recognise import INTERFACE, PORTED, Weights
from jaxvision.convert.tracing.porting import Port, capture_evaluation, prove, trace
from jaxvision.convert.tracing.probe import private_copy, probe_for
from jaxvision.errors import InputError
from jaxvision.models.network import RUN_OPTIONS
from jaxvision.ported.model import Ported
from jaxvision.store.tensors import State, check_shapes, widened

log = logging.getLogger(__name__)


@torch.inference_mode(False)  # which also records gradients, whatever the caller has switched off
def convert_module(
    module: torch.nn.Module, weights: State | None, name: str | None, options: dict[str, Any], example: Any
) -> tuple[Weights, Description]:
    """Converts `module`, or a copy of it that holds `weights`. A name or a family's option insists on a family."""
    module = _copy(module)
    if weights is not None:
        _fill(state_of(module), weights)
    probe = probe_for(module, example, options.get("image_size"))
    capture = None if isinstance(module, torch.jit.ScriptModule) else capture_evaluation(probe)
    if name != PORTED and (name or capture is None or options.keys() - {*INTERFACE, *RUN_OPTIONS}):
        try:
            result = as_family(probe, capture, name, options, exact=False)
        except InputError as error:
            advice = "Leave out --model and that model's options" if capture else "Pass it as it was before TorchScript"
            raise InputError(f"{error} {advice}, and it is ported as it is.") from error
        return result, _carried(module, result)
    if name != PORTED:
        with suppress(InputError):
            result = as_family(probe, capture, None, options, exact=True)
            return result, _carried(module, result)
    port = prove(probe, trace(probe, capture))
    is_backbone = type(module).__module__.startswith("timm.") and not module.num_classes
    model = Ported.of(replace(port.model.program, heads=())) if is_backbone else port.model
    result = Weights(model, port.variables, headless=is_backbone)
    return result, _carried(module, result)


@torch.inference_mode(False)
def port_module(module: torch.nn.Module, example: Any) -> Port:
    """Any image model, with any tree of outputs."""
    probe = probe_for(_copy(module), example, None, is_classifier=False)
    return prove(probe, trace(probe))


def _copy(module: torch.nn.Module) -> torch.nn.Module:
    """In float32, unless it has float64 and JAX has that enabled."""
    module = private_copy(module)
    is_double = any(x.dtype == torch.float64 for x in module.parameters())
    return module if is_double and jax.config.jax_enable_x64 else module.float()  # type: ignore[attr-defined]


def _fill(tensors: Mapping[str, torch.Tensor], weights: State) -> None:
    """A strict `load_state_dict` that looks past the prefix under which a trainer kept the module."""
    wanted = {key: tuple(value.shape) for key, value in drop_bookkeeping(dict(tensors), []).items()}  # type: ignore[arg-type]
    notes: list[str] = []
    weights, longest = drop_bookkeeping(weights, notes), max(wanted, key=len, default="")
    prefix = min((key.removesuffix(longest) for key in weights if key.endswith(longest)), key=len, default="")
    weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    check_shapes(weights, wanted)
    for note in notes:
        log.warning(note)
    for key, value in weights.items():
        tensors[key].data.copy_(torch.from_numpy(np.array(widened(value))))


def _carried(module: Any, weights: Weights) -> Description:
    """The preprocessing and class names that timm's and transformers' modules keep with them."""
    model, library = weights.model, type(module).__module__.partition(".")[0]
    preprocess = names = size = None
    settings = getattr(module, "pretrained_cfg", {})
    height, width, channels = model.input_shape
    if library == "timm" and len(settings.get("mean", ())) == channels and height == width:
        is_dynamic = getattr(module, "dynamic_img_size", False) and not isinstance(model, Ported)
        size = settings["input_size"][-1] if is_dynamic else None
        preprocess = timm_config.read_preprocess(settings, size or height, channels)
        names = timm_config.read_names(settings, model.num_classes)
    elif library == "transformers":
        names = transformers_config.read_names(module.config.id2label)
    names = names if names and len(names) == model.num_classes else None
    return Description(preprocess=preprocess, class_names=names, image_size=size)
