"""Holds a live module against the port's PyTorch twin where one pass in evaluation mode cannot tell them apart.

That is in training, and at other image sizes. The parity suite holds the twin to the port.
"""

import copy
import random
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jaxvision.convert.families import converter_of
from jaxvision.convert.recognise import REGULARISERS, WAIVE, Weights
from jaxvision.convert.tracing.probe import as_returned, output_of
from jaxvision.convert.tracing.verify import TOLERANCE
from jaxvision.convert.twins import to_twin
from jaxvision.errors import InputError, some

# Of the whole gradient's length. Rounding flips a few ReLUs, while a path that is cut off changes far more.
GRADIENT_TOLERANCE = 1e-2


class _KeepAll(TorchDispatchMode):
    """Every kind of dropout ends in one operator that draws a mask. This notes the draw, and keeps every value.

    With `neutral`, the mask also undoes the scaling that follows it.
    """

    def __init__(self, neutral: bool) -> None:
        super().__init__()
        self.neutral, self.masks = neutral, list[tuple[float, tuple[int, ...]]]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.bernoulli_.float:
            return func(*args, **kwargs or {})
        mask, keep = args[0], args[1] if len(args) > 1 else 0.5
        if keep < 1:
            self.masks.append((round(1 - keep, 6), tuple(mask.shape)))
        return mask.fill_(keep if self.neutral else 1)


@dataclass(frozen=True)
class Step:
    """One forward pass in training mode."""

    images: torch.Tensor
    output: torch.Tensor
    masks: list[tuple[float, tuple[int, ...]]]  # the rate and the shape of each
    statistics: torch.Tensor  # the size of each running mean and variance afterwards, sorted

    def gradient(self, output: torch.Tensor) -> torch.Tensor:
        """By the images, of a fixed mixture of `output`."""
        if not output.requires_grad:
            return torch.zeros_like(self.images)
        mixture = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        return torch.autograd.grad(output, self.images, mixture, materialize_grads=True)[0]


def training_step(module: torch.nn.Module, images: torch.Tensor, *, neutral: bool) -> Step:
    """Leaves `module` in evaluation mode, with the statistics that it had."""
    buffers = {key: x for key, x in module.named_buffers() if key.endswith(("running_mean", "running_var"))}
    before, chance = copy.deepcopy(buffers), _generators()
    with torch.random.fork_rng([]), _KeepAll(neutral) as mode:
        images = images.clone().requires_grad_()
        module.train()
        try:
            output = output_of(module, images)
        except Exception as error:  # a user's forward pass may raise anything
            raise InputError(
                f"Its forward pass fails in training mode ({error!s:.200}), so it cannot be shown to train as the "
                "port would. Pass the network alone, without what it adds for training."
            ) from error
        if _generators() != chance:
            raise InputError(
                "In training it draws random numbers for something other than dropout, which jaxvision's models do "
                "not. Switch that off in the module; it changes no prediction."
            )
    module.eval()
    sizes = torch.tensor(sorted(float(x.abs().sum()) for x in buffers.values()))
    for key, value in before.items():
        buffers[key].data.copy_(value)
    return Step(images, output, mode.masks, sizes)


def observed_rates(step: Step, family: type, highest_drop: float) -> dict[str, float]:
    """Our rates that come closest to the module's masks."""
    found = {rate: 0.0 for rate in REGULARISERS if hasattr(family, rate)}
    for rate, shape in step.masks:
        is_attention = "attention_dropout" in found and len(shape) > 2 and shape[-1] == shape[-2]
        name = "drop_path" if np.prod(shape) == len(step.images) else "attention_dropout" if is_attention else "dropout"
        if name in found:
            found[name] = max(found[name], round(rate / highest_drop, 5) if name == "drop_path" else rate)
    return found


def twin_of(weights: Weights, dtype: torch.dtype) -> torch.nn.Module:
    twin = to_twin(weights.model, weights.variables).to(dtype)
    if weights.headless:
        twin.set_submodule(converter_of(weights.model).table(weights.model)["head"].rstrip("."), torch.nn.Identity())
    return twin


def require_same_training(theirs: Step, twin: torch.nn.Module, *, neutral: bool) -> None:
    """Compares dropout unless `neutral`, then running statistics, outputs and gradients."""
    ours = training_step(twin, theirs.images.detach(), neutral=neutral)
    our_masks, their_masks = (Counter((rate, np.prod(shape)) for rate, shape in x.masks) for x in (ours, theirs))
    if not neutral and our_masks != their_masks:
        rates = some(dict.fromkeys(rate for rate, _ in (their_masks - our_masks) + (our_masks - their_masks)))
        raise InputError(f"Its dropout, at rate {rates}, is not where jaxvision's model has any or all of it. {WAIVE}")
    if ours.statistics.shape != theirs.statistics.shape or _error(ours.statistics, theirs.statistics) > TOLERANCE:
        raise InputError(
            "Its BatchNorm statistics move otherwise in training than jaxvision's, which have a momentum of 0.1 and "
            "are not frozen. Give the module's BatchNorm layers that momentum; it changes no prediction."
        )
    output = min(as_returned(ours.output), key=lambda form: _error(form, theirs.output))
    if not (error := _error(output, theirs.output)) <= TOLERANCE:
        advice = "Remove what it does only in training." if neutral or not theirs.masks else WAIVE
        raise InputError(f"In training mode its output differs from the port's by {error:.1e}. {advice}")
    wanted, found = ours.gradient(output), theirs.gradient(theirs.output)
    if not (found - wanted).norm() <= GRADIENT_TOLERANCE * wanted.norm():
        raise InputError(
            "Its gradients differ from the port's, as they do behind detach or no_grad. Remove that from the module, "
            "and hold layers still with --freeze instead."
        )


def require_same_sizes(module: torch.nn.Module, twin: torch.nn.Module, model: Any) -> None:
    """Where the port takes images of any size, the module must compute the same for those that it takes too.

    Between them, the sizes make each pool's input odd and even, and the last map smaller and larger than usual.
    """
    if not converter_of(model).takes_any_size(model):
        return
    side = max(model.image_size, 64)
    for size in (side - 1, side - 1), (side + 31, side + 31), (63, 123):
        images = torch.randn(1, model.in_channels, *size, generator=torch.Generator().manual_seed(0))
        images = images.to(next(twin.parameters()).dtype)
        with torch.no_grad():
            try:
                theirs = output_of(module, images)
            except Exception:  # it computes nothing at this size
                continue
            error = min(_error(form, theirs) for form in as_returned(twin(images)))
        if not error <= TOLERANCE:
            raise InputError(
                f"It equals jaxvision's {type(model).__name__} at {model.image_size} pixels, but differs by "
                f"{error:.1e} at {size[0]} x {size[1]}, as pools with ceil_mode or a fixed window do. Give the module "
                f"standard pools, which compute the same at {model.image_size} pixels."
            )


def _error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    if ours.shape != theirs.shape or not theirs.numel():
        return 0 if ours.shape == theirs.shape else np.inf
    return float((ours - theirs).detach().abs().max() / theirs.detach().abs().max().clamp(min=1e-30))


def _generators() -> tuple[Any, ...]:
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), repr(np.random.get_state()[1:3])
