"""Finding where a PyTorch module and a Flax one part."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxvision.backend import leave_room_for_torch
from jaxvision.convert.closeness import magnitude, relative_error
from jaxvision.convert.state_dicts import torch_keys
from jaxvision.errors import InputError, require_extra
from jaxvision.models import FAMILIES
from jaxvision.models.network import Network
from jaxvision.models.stages import Variables
from jaxvision.parity.report import Report, Stage
from jaxvision.ported.model import Ported

if TYPE_CHECKING:
    from jaxvision.parity.comparison import Outputs, Pair

STEPS = 20
# Training unasked is for models that take seconds over it: at most this many parameters, and activations in a batch.
SMALL = 5_000_000
CHAOS = (
    "Only one step is compared: over {steps}, rounding alone parts PyTorch from itself on this batch. "
    "More or larger images usually steady it."
)
FLOAT64_BYTES = 56  # of memory for each parameter, with both sides' copies and gradients; measured on VGG16


def compare(
    module: Any,
    model: nn.Module,
    variables: Variables,
    images: Any,
    mapping: Mapping[str, str] | None = None,
    *,
    train: bool = False,
    float64: bool = True,
    steps: int | None = None,
) -> Report:
    """Finds where a PyTorch module and a Flax one part: in float32, in float64 with gradients, then in training.

    An error is `max|ours - reference| / max|reference|`, for each stage.

    Args:
        module: any `torch.nn.Module`. It is copied, and runs on the CPU with dropout off.
        model: any Linen module.
        variables: the model's variables, converted from the module's weights.
        images: preprocessed floats, channels last. A `torch.Tensor` is taken to have its channels first.
        mapping: submodule paths, `{"features.0": "conv1"}`. Without one, submodules are paired by name and by value.
        train: whether BatchNorm uses the batch's statistics. It always does in the optimiser steps.
        float64: False stops after float32, which saves time and memory but misses faults under 1e-4.
        steps: how many optimiser steps to compare. The default is 20 for a small model and 0 for a large one.

    Examples:
        >>> module, images = torch_ref.create_model("lenet5"), torch.randn(2, 1, 32, 32)
        >>> classifier = jv.from_torch(module)
        >>> report = jv.compare(module, classifier.model, classifier.variables, images, steps=0)
        >>> report.ok, report.first_mismatch
        (True, None)
    """
    if (steps or 0) < 0:
        raise InputError(f"steps must be 0 or more, not {steps}.")
    pair = make_pair(module, model, variables, images, mapping)
    numbers = sum(leaf.size for leaf in jax.tree.leaves(variables))
    if float64 and FLOAT64_BYTES * numbers > psutil.virtual_memory().total:
        raise InputError(
            f"Comparing in float64 takes about {FLOAT64_BYTES * numbers / 1e9:.0f} GB, more than this machine has. "
            "Pass --no-float64 (in Python, float64=False)."
        )
    try:
        outputs, _ = pair.run(np.float32, train, gradients=False)
    except (RuntimeError, flax.errors.FlaxError) as error:
        side = (
            "Flax model" if isinstance(error, flax.errors.FlaxError | jax.errors.JaxRuntimeError) else "PyTorch module"
        )
        raise InputError(
            f"The {side} fails on images of shape {list(pair.images.shape)} (channels last): {error}"
        ) from error
    stages = [_stage(name, both, pair) for name, both in outputs.items()]
    logits = outputs[stages[-1].name].reference
    report = Report(stages, magnitude(np.ptp(logits, axis=0)) / (magnitude(logits) or 1), pair.bounds, notes=pair.notes)
    size = max(numbers, sum(x.ours.size for x in outputs.values()))
    del outputs
    if not float64 or any(stage.shapes[0] != stage.shapes[1] for stage in stages):
        return report

    try:
        with jax.enable_x64(True):
            outputs, gradients = pair.run(np.float64, train, gradients=True)
    except RuntimeError as error:
        if "double" not in str(error).lower():
            raise
        report.notes.append(f"Only float32 is compared, since the PyTorch module cannot run in float64: {error}")
        return report
    for stage in stages:
        stage.float64 = relative_error(outputs[stage.name].ours, outputs[stage.name].reference)
        stage.gradient = gradients.get(stage.name)

    if not report.ok or steps == 0:
        return report
    if steps is None and size > SMALL:
        report.notes.append(
            f"No optimiser steps were taken, since the model is large. Ask for them with steps={STEPS}."
        )
    elif reason := pair.why_not_trainable() if logits.ndim == 2 else "the output is not [batch, classes]":
        report.notes.append(f"No optimiser steps were taken: {reason}.")
    else:
        from jaxvision.parity.trajectory import follow, is_chaotic

        classes, steps, notes = logits.shape[1], steps or STEPS, list(report.notes)
        report.trajectory = follow(pair, classes, steps=steps)
        if not report.ok and is_chaotic(pair, classes, steps, noise=max(report.worst("float64"), 1e-15)):
            report.notes[:] = [*notes, CHAOS.format(steps=steps)]
            report.trajectory = follow(pair, classes, steps=1)
    return report


def make_pair(
    module: Any, model: nn.Module, variables: Variables, images: Any, mapping: Mapping[str, str] | None = None
) -> "Pair":
    """Checks `compare`'s arguments, and picks the closest way of comparing the two."""
    require_extra("torch", "torch", "Comparing with PyTorch")
    import torch

    import torch_ref
    from jaxvision.parity.by_program import Source, without_chance
    from jaxvision.parity.by_stage import Twins
    from jaxvision.parity.by_submodule import Port
    from jaxvision.parity.twins import repeatable

    leave_room_for_torch()
    if not (isinstance(module, torch.nn.Module) and isinstance(model, nn.Module) and isinstance(variables, Mapping)):
        raise InputError(
            "compare takes a PyTorch module, a Flax Linen module, its variables and images, in that order."
        )
    if variables and not {"params", "batch_stats"} & variables.keys():
        raise InputError('The variables have no "params". Pass all that `model.init` returns: {"params": ...}.')
    if isinstance(images, torch.Tensor):
        images = images.detach().cpu()
        images = images.movedim(1, -1) if images.ndim == 4 else images
        images = images.float() if images.is_floating_point() else images
    images = np.asarray(images)
    if not jnp.issubdtype(images.dtype, jnp.floating) or images.ndim < 2 or not images.size:
        raise InputError(f"Images must be a batch of preprocessed floats, not {images.dtype} {list(images.shape)}.")
    images = images.astype(np.float32)
    if not np.isfinite(images).all():
        raise InputError("The images hold NaN or infinity. Check their preprocessing.")
    if (images == images[:1]).all():  # two different inputs show that the outputs depend on them
        images = np.concatenate([images, np.random.default_rng(0).standard_normal(images[:1].shape, np.float32)])

    if isinstance(model, Ported):
        model = without_chance(model.clone(dtype=None, frozen=()))
        if mapping is None and model.num_classes and set(torch_keys(model).values()) <= module.state_dict().keys():
            return Source(module, model, variables, images)
    elif isinstance(model, Network):
        model = repeatable(model)
        is_twin = isinstance(module, torch_ref.Network) and type(module).__name__ == type(model).__name__
        if mapping is None and is_twin and type(model) in FAMILIES:
            return Twins(module, model, variables, images)
    return Port(module, model, variables, images, mapping=mapping)


def _stage(name: str, both: "Outputs", pair: "Pair") -> Stage:
    error = relative_error(both.ours, both.reference)
    hint = _diagnose(both.ours, both.reference, min(error / 100, 1e-4)) if error > pair.bounds.float32 else ""
    return Stage(
        name, both.torch_name, (both.reference.shape, both.ours.shape), pair.parameters(name), error, hint=hint
    )


def _diagnose(ours: np.ndarray, reference: np.ndarray, bound: float) -> str:
    """Names the kind of difference, where the values show it."""
    if not (np.isfinite(ours).all() and np.isfinite(reference).all()):
        return "Some values are not finite."
    if relative_error(np.sort(ours, axis=None), np.sort(reference, axis=None)) <= bound:
        return "The values are the same but in another order: check the layout."
    if ours.ndim == 2 and relative_error(*(x - x.mean(1, keepdims=True) for x in (ours, reference))) <= bound:
        return "Each row differs by a constant, as logits do from log-probabilities."
    return ""
