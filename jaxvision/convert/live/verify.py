"""Converting a live PyTorch module, and verifying the result against its own forward pass."""

import copy
import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from jaxvision.classifier import Classifier
from jaxvision.convert.converter import Match, Trace
from jaxvision.convert.description import Description
from jaxvision.convert.families import CONVERTERS, any_family
from jaxvision.convert.heads import head_name, without_deep_head
from jaxvision.convert.libraries import timm as timm_config
from jaxvision.convert.libraries import transformers as transformers_config
from jaxvision.convert.live import behaviour
from jaxvision.convert.live.behaviour import TOLERANCE
from jaxvision.convert.live.recorder import (
    Recorder,
    as_returned,
    output_of,
    refuse_foreign,
)
from jaxvision.convert.readers.checkpoints import clean_keys, drop_bookkeeping
from jaxvision.convert.recognise import INTERFACE, REGULARISERS, Weights, describing, match, settle
from jaxvision.errors import InputError, some
from jaxvision.store.tensors import State, check_shapes, is_float

log = logging.getLogger(__name__)

LEAST_SPREAD = 10 * TOLERANCE  # between the outputs for different images; with less, agreement would prove nothing


@torch.inference_mode(False)  # which also records gradients, whatever the caller has switched off
def convert_module(
    module: torch.nn.Module,
    weights: State | None,
    name: str | None,
    options: dict[str, Any],
    example: Any,
    new_head: bool,
) -> tuple[Weights, Description]:
    """Converts `module`, or a copy of it that holds `weights`.

    It is compared twice. Its own weights show that these very numbers arrived. Random ones show that the two are
    the same function, which an all-zero head or a barely trained block would hide, in training and at other sizes too.
    With `new_head`, a head of several modules is left out.
    """
    probe = _private_copy(module)
    doubles = _arrays({key: x for key, x in probe.state_dict().items() if getattr(x, "dtype", None) == torch.float64})
    tensors = clean_keys(probe.float().state_dict(keep_vars=True))
    if weights is not None:
        _fill(tensors, weights)
    classes = _cut_head(probe, new_head)
    tensors = clean_keys(probe.state_dict(keep_vars=True))
    doubles = {key: value for key, value in doubles.items() if key in probe.state_dict()}
    own = _arrays(tensors) | (clean_keys(doubles) if weights is None else {})  # JAX keeps float64 where it is enabled
    images, trace, expected = _first_pass(probe, tensors, options, example)
    refuse_foreign(trace)
    used = [*trace.used] or [*own]  # TorchScript shows no calls
    if unused := [key for key in own if key not in used and is_float(own[key])]:
        log.warning("Skipped %s: the forward pass does not use them.", some(unused))

    def matched(state: State) -> Match:
        found = match({key: state[key] for key in used}, name, options, trace)
        found.implied |= {"num_classes": classes} if classes else {}
        return found

    found = matched(own)
    converter = CONVERTERS[found.family]
    declared = dict(getattr(probe, "options", {})) if type(probe).__module__.startswith("torch_ref.") else {}
    declared = {key: value for key, value in declared.items() if key not in (*INTERFACE, *found.revealed)}
    stated = declared or (converter.observe(trace) if trace.of("conv2d") else {})
    stated |= describing(found, options) | {"image_size": images.shape[-1]}
    if not np.isfinite(expected).all():
        raise InputError("Its output is not finite, so nothing can be verified. Check its weights for NaN.")

    _randomise(tensors, converter.gain)
    random, wanted = matched(_arrays(tensors)), _run(probe, images)
    if not np.ptp(wanted, axis=0).max() > LEAST_SPREAD * np.abs(wanted).max():
        raise InputError("Its output hardly depends on its input, so nothing can be verified. Check its forward pass.")
    neutral = bool(options.keys() & set(REGULARISERS))  # the caller has chosen the port's dropout
    least = math.inf
    for candidate in converter.candidates(found, stated):
        error = _error(settle(random, name, candidate), images, wanted)
        if error <= TOLERANCE:
            step = behaviour.training_step(probe, images[:3], neutral=neutral)
            candidate = behaviour.observed_rates(step, found.family) | candidate
            twin = behaviour.twin_of(port := settle(random, name, candidate))
            behaviour.require_same_training(step, twin, neutral=neutral)
            behaviour.require_same_sizes(probe, twin, port.model)
            del step, twin, port
            result = settle(found, name, candidate)
            if (error := _error(result, images, expected)) <= TOLERANCE:
                log.info("Verified against the module, in evaluation and in training: relative error %.1e.", error)
                return result, _carried(probe, result)
        least = min(least, error)
    raise InputError(
        f"Its weights fit jaxvision's {found.family.__name__}, but its output differs by {least:.1e}, over the "
        f"{TOLERANCE:.0e} allowed, so its forward pass does something else, such as another stride, padding, pooling "
        "or scaling of the input. Check any options that you passed; jaxvision.compare finds where two models part."
    )


def _private_copy(module: Any) -> torch.nn.Module:
    """In evaluation mode and on the CPU, which has no TF32. The caller's module is never touched."""
    if not isinstance(module, torch.nn.Module):
        raise InputError("from_torch takes a torch.nn.Module. For a file, use load; for a state dict, save it first.")
    wrappers = torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel
    while isinstance(module, wrappers) or hasattr(module, "_orig_mod"):
        module = module.module if isinstance(module, wrappers) else module._orig_mod
    if any(tensor.is_meta or torch.nn.parameter.is_lazy(tensor) for tensor in module.parameters()):
        raise InputError("It has no weights yet. Load them into it, or run it once if its layers are lazy.")
    # Modules often keep activations for plots, and those cannot be copied while they are part of a graph.
    kept = [x for part in module.modules() for x in vars(part).values() if isinstance(x, torch.Tensor)]
    try:
        with torch.no_grad():
            probe = copy.deepcopy(module, {id(tensor): tensor.detach().cpu().clone() for tensor in kept})
    except (TypeError, RuntimeError) as error:
        raise InputError(f"It cannot be copied ({error}). Pass the network alone, without its trainer.") from error
    return probe.cpu().eval()


def _cut_head(probe: torch.nn.Module, new_head: bool) -> int | None:
    """Takes off a head that is about to be replaced and is more than one layer. Returns its count of classes."""
    state: Any = {key: x for key, x in probe.state_dict().items() if torch.is_tensor(x)}  # only shapes are read
    _, classes = without_deep_head(state, new_head)
    head = probe.get_submodule(name) if new_head and (name := head_name(state)) else None
    dense = [part for part in head.modules() if isinstance(part, torch.nn.Linear)] if head is not None else []
    if not (dense and (classes or isinstance(head, torch.nn.Sequential))):
        return None
    probe.set_submodule(str(name), torch.nn.Flatten())
    return classes or dense[-1].out_features


def _arrays(tensors: Mapping[str, Any]) -> State:
    return {key: tensor.detach().numpy().copy() for key, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}


def _fill(tensors: Mapping[str, torch.Tensor], weights: State) -> None:
    """A strict `load_state_dict` that looks past the prefix under which a trainer kept the module."""
    wanted = {key: tuple(value.shape) for key, value in drop_bookkeeping(_arrays(tensors), []).items()}
    notes: list[str] = []
    weights, longest = drop_bookkeeping(weights, notes), max(wanted, key=len, default="")
    prefix = min((key.removesuffix(longest) for key in weights if key.endswith(longest)), key=len, default="")
    weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    check_shapes(weights, wanted)
    for note in notes:
        log.warning(note)
    for key, value in weights.items():
        tensors[key].data.copy_(torch.from_numpy(value.astype(np.float32)))


def _randomise(tensors: Mapping[str, torch.Tensor], gain: float) -> None:
    """Weights under which every layer matters and no activation dies out."""
    generator = torch.Generator().manual_seed(0)
    for key, tensor in tensors.items():
        if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
            continue
        if tensor.ndim == 1 and key.endswith(("weight", "running_var")):
            tensor.data.uniform_(0.5, 1, generator=generator)
        else:
            bound = gain * (3 / tensor[0].numel()) ** 0.5 if key.endswith("weight") else 0.1
            tensor.data.uniform_(-bound, bound, generator=generator)


def _first_pass(
    probe: torch.nn.Module, tensors: Mapping[str, torch.Tensor], options: dict[str, Any], example: Any
) -> tuple[torch.Tensor, Trace, np.ndarray]:
    """Images that the module accepts, the calls that it makes on them, and its output."""
    grouped = {id(part.weight) for part in probe.modules() if isinstance(part, torch.nn.Conv2d) and part.groups > 1}
    kernels = [x.shape for x in tensors.values() if getattr(x, "ndim", 0) == 4 and id(x) not in grouped]
    if not kernels:
        raise InputError(f"It has no convolution, so it is not {any_family()}.")
    kernels.sort(key=lambda shape: shape[1])
    first = kernels[0]
    if example is not None:
        example = torch.as_tensor(example).detach().cpu()
        if not example.is_floating_point() or example.shape[1:] != (first[1], *example.shape[-1:] * 2):
            raise InputError(
                f"example must be floats of shape [batch, {first[1]}, side, side], as the module takes them, not "
                f"{example.dtype} of shape {list(example.shape)}."
            )
    sizes = [example.shape[-1]] if example is not None else _likely_sizes(probe, kernels, options)
    failures = []
    for size in sizes:
        # Noise at three contrasts, so that even a global average tells the images apart.
        images = torch.randn(3, first[1], size, size, generator=torch.Generator().manual_seed(0))
        images = images * torch.tensor([0.5, 1, 2]).view(3, 1, 1, 1)
        images = images if example is None else torch.cat([images, example[:4].float().contiguous()])
        recorder = Recorder(tensors)
        try:
            return images, recorder.trace, _run(probe, images, recorder)
        except Exception as error:  # a user's forward pass may raise anything
            failures.append(error)
    raise InputError(
        f"Its forward pass fails on the CPU for images of {some(sizes)} pixels ({failures[0]!s:.200}). Pass an input "
        "that it accepts as example=, or its size as --image-size."
    ) from failures[0]


def _likely_sizes(probe: torch.nn.Module, kernels: list[torch.Size], options: dict[str, Any]) -> list[int]:
    """The size that the caller or the module states, then the usual ones for a network that starts like this."""
    shape = getattr(probe, "pretrained_cfg", {}).get("input_size", [None])
    stated = [options.get("image_size"), getattr(probe, "image_size", None), shape[-1]]
    usual = (converter.usual_sizes(probe, kernels, stated) for converter in CONVERTERS.values())
    sizes = next(filter(None, usual), [*stated, 224])
    return list(dict.fromkeys(size for size in sizes if type(size) is int and 0 < size <= 8192)) or [224]


def _run(probe: torch.nn.Module, images: torch.Tensor, recorder: Recorder | None = None) -> np.ndarray:
    with torch.no_grad(), torch.random.fork_rng([]), recorder or nullcontext():
        return output_of(probe, images).double().numpy()


def _error(weights: Weights, images: torch.Tensor, theirs: np.ndarray) -> float:
    """The relative error, for whichever of logits, log-probabilities and probabilities the module returns."""
    classifier = Classifier(weights.model, weights.variables)
    ours = (classifier.features if weights.headless else classifier)(images.permute(0, 2, 3, 1).numpy())
    if ours.shape != theirs.shape or not np.isfinite(np.asarray(ours)).all():
        return math.inf
    logits = torch.tensor(np.asarray(ours), dtype=torch.float64)
    error = min(np.abs(form.numpy() - theirs).max() for form in as_returned(logits))
    return float(error / max(np.abs(theirs).max(), 1e-30))


def _carried(probe: Any, weights: Weights) -> Description:
    """The preprocessing and class names that timm's and transformers' modules keep with them."""
    model, library = weights.model, type(probe).__module__.partition(".")[0]
    preprocess = names = size = None
    settings = getattr(probe, "pretrained_cfg", {})
    if library == "timm" and len(settings.get("mean", ())) == model.in_channels:
        size = settings["input_size"][-1] if getattr(probe, "dynamic_img_size", False) else None
        preprocess = timm_config.read_preprocess(settings, model.clone(image_size=size or model.image_size))
        names = timm_config.read_names(settings, model.num_classes)
    elif library == "transformers":
        names = transformers_config.read_names(probe.config.id2label)
    names = names if names and len(names) == model.num_classes else None
    return Description(preprocess=preprocess, class_names=names, image_size=size)
