"""Converts a live module into a hand-written family, if that computes and trains exactly as the module does."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from jaxvision.classifier import Classifier
from jaxvision.convert.closeness import relative_error
from jaxvision.convert.converter import Match, Trace
from jaxvision.convert.families import CONVERTERS
from jaxvision.convert.live import behaviour
from jaxvision.convert.live.calls import calls_of, refuse_foreign
from jaxvision.convert.readers.checkpoints import clean_keys
from jaxvision.convert.recognise import INTERFACE, REGULARISERS, Weights, describing, match, settle
from jaxvision.convert.tracing.capture import Capture
from jaxvision.convert.tracing.probe import Probe, as_returned
from jaxvision.convert.tracing.verify import LEAST_SPREAD, TOLERANCE, reference, spread_of
from jaxvision.errors import InputError, some
from jaxvision.store.tensors import State, is_float

log = logging.getLogger(__name__)


def as_family(probe: Probe, capture: Capture | None, name: str | None, options: dict[str, Any], exact: bool) -> Weights:
    """Compares twice: with the module's own weights, and with random ones, in training and at other sizes too.

    Unless `exact`, the result may have weights that the module lacks, and train those that it holds still.
    """
    module, images = probe.module, probe.images
    if images.shape[2] != images.shape[3]:
        raise InputError("That model takes square images. Pass a square example.")
    tensors = state_of(module)
    trace = calls_of(capture, tensors) if capture else Trace()  # TorchScript shows no calls
    used = [*trace.used] or [*tensors]

    def matched(state: State) -> Match:
        return match({key: state[key] for key in used}, name, options, trace)

    own = arrays(tensors)
    found = matched(own)
    refuse_foreign(trace, converter := CONVERTERS[found.family])
    if exact:
        _require_same_parameters(module, found, {key: own[key] for key in used})
    declared = dict(getattr(module, "options", {})) if type(module).__module__.startswith("torch_ref.") else {}
    declared = {key: value for key, value in declared.items() if key not in (*INTERFACE, *found.revealed)}
    stated = declared or (converter.observe(trace) if trace.of("conv2d") else {})
    stated |= describing(found, options) | {"image_size": images.shape[-1]}
    if not np.isfinite(expected := reference(probe, images)[0]).all():
        raise InputError("Its output is not finite, so nothing can be verified. Check its weights for NaN.")

    try:
        _randomise(tensors, converter.gain)
        random, wanted = matched(arrays(tensors)), reference(probe, images)[0]
        if not spread_of([wanted]) > LEAST_SPREAD * TOLERANCE:
            raise InputError(
                "Its output hardly depends on its input, so nothing can be verified. Check its forward pass."
            )
        _verify(settle(random, name, stated), images, wanted)
        neutral = bool(options.keys() & set(REGULARISERS))  # the caller has chosen the port's dropout
        step = behaviour.training_step(module, images[:3], neutral=neutral)
        stated = behaviour.observed_rates(step, found.family, converter.highest_drop(found.revealed)) | stated
        twin = behaviour.twin_of((port := settle(random, name, stated)), images.dtype)
        behaviour.require_same_training(step, twin, neutral=neutral)
        behaviour.require_same_sizes(module, twin, port.model)
        del step, twin, port, random
    finally:
        for key, tensor in tensors.items():
            tensor.data.copy_(torch.from_numpy(own[key]))
    error = _verify(result := settle(found, name, stated), images, expected)
    if unused := [key for key in own if key not in used and is_float(own[key])]:
        log.warning("Skipped %s: the forward pass does not use them.", some(unused))
    log.info("Verified against the module, in evaluation and in training: relative error %.1e.", error)
    return result


def state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return clean_keys({key: x for key, x in module.state_dict(keep_vars=True).items() if isinstance(x, torch.Tensor)})


def arrays(tensors: Mapping[str, torch.Tensor]) -> State:
    return {key: tensor.detach().numpy().copy() for key, tensor in tensors.items()}


def _require_same_parameters(module: torch.nn.Module, found: Match, used: State) -> None:
    parameters = [x for _, x in module.named_parameters(remove_duplicate=False)]
    if len(set(map(id, parameters))) < len(parameters) or not all(x.requires_grad for x in parameters):
        raise InputError("It has tied or frozen parameters.")
    if any(x._backward_hooks for x in parameters):
        raise InputError("It has hooks on its gradients.")
    if sum(x.size for x in found.state.values()) != sum(x.size for x in used.values() if is_float(x)):
        raise InputError("It has layers without a bias.")


def _randomise(tensors: Mapping[str, torch.Tensor], gain: float) -> None:
    """Weights under which every layer matters and no activation dies out."""
    generator = torch.Generator().manual_seed(0)
    for key, tensor in tensors.items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim == 1 and key.endswith(("weight", "running_var")):
            tensor.data.uniform_(0.5, 1, generator=generator)
        else:
            bound = gain * (3 / tensor[0].numel()) ** 0.5 if key.endswith("weight") else 0.1
            tensor.data.uniform_(-bound, bound, generator=generator)


def _verify(weights: Weights, images: torch.Tensor, theirs: np.ndarray) -> float:
    """The relative error, for whichever of logits, log-probabilities and probabilities the module returns."""
    classifier = Classifier(weights.model, weights.variables)
    ours = (classifier.features if weights.headless else classifier)(images.permute(0, 2, 3, 1).numpy())
    forms = as_returned(torch.tensor(np.asarray(ours), dtype=torch.float64))
    if not (error := min((relative_error(form, theirs) for form in forms), default=math.inf)) <= TOLERANCE:
        raise InputError(
            f"Its weights fit jaxvision's {weights.model.title}, but its output differs by {error:.1e}, over the "
            f"{TOLERANCE:.0e} allowed, so its forward pass does something else, such as another stride, padding, "
            "pooling or scaling of the input."
        )
    return error
