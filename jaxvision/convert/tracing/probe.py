"""A private copy of the user's module, and images that it accepts."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from jaxvision.convert.families import CONVERTERS
from jaxvision.errors import InputError, some

USUAL_SIZES = 224, 32, 28


def private_copy(module: Any) -> torch.nn.Module:
    """In evaluation mode and on the CPU, which has no TF32. The caller's module is never touched."""
    module = unwrapped(module)
    if any(tensor.is_meta or torch.nn.parameter.is_lazy(tensor) for tensor in module.parameters()):
        raise InputError("It has no weights yet. Load them into it, or run it once if its layers are lazy.")
    # Modules often keep activations for plots, and those cannot be copied while they are part of a graph.
    kept = [x for part in module.modules() for x in vars(part).values() if isinstance(x, torch.Tensor)]
    try:
        with torch.no_grad():
            probe = copy.deepcopy(module, {id(tensor): tensor.detach().cpu().clone() for tensor in kept})
    except (TypeError, RuntimeError) as error:
        raise InputError(f"It cannot be copied ({error}). Pass the network alone, without its trainer.") from error
    for theirs, ours in zip(module.parameters(), probe.parameters(), strict=True):
        for hook in (theirs._backward_hooks or {}).values():  # a copy loses these, and they change how it trains
            ours.register_hook(hook)
    return probe.cpu().eval()


def unwrapped(module: Any) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise InputError("This takes a torch.nn.Module. For a file, use load; for a state dict, save it first.")
    wrappers = torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel
    while isinstance(module, wrappers) or hasattr(module, "_orig_mod"):
        module = module.module if isinstance(module, wrappers) else module._orig_mod
    return module


def logits_of(result: Any, kind: type = torch.Tensor) -> Any:
    """The logits, also of a model that returns a tuple or a record."""
    if isinstance(result, Mapping):
        result = next((result[key] for key in ("logits", "pooler_output", *result) if key in result), None)
    if isinstance(result, tuple | list) and result:
        result = result[0]
    if not isinstance(result, kind):
        raise InputError(f"A classifier must return its logits as an array, not {type(result).__name__}.")
    return result


def as_returned(logits: torch.Tensor) -> list[torch.Tensor]:
    """The forms in which a classifier may return these logits."""
    return [logits, logits.sigmoid()] if logits.shape[1] == 1 else [logits, logits.log_softmax(1), logits.softmax(1)]


def output_of(module: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    """A row for each image."""
    with torch.autocast("cpu", enabled=False):
        output = logits_of(module(images.clone()))
    if output.shape[:1] != images.shape[:1]:
        raise ValueError(f"{len(images)} images gave an output of shape {list(output.shape)}")
    return output.reshape(len(images), -1)


def whole_output(module: torch.nn.Module, images: torch.Tensor) -> Any:
    with torch.autocast("cpu", enabled=False):
        return module(images.clone())


@dataclass(frozen=True)
class Probe:
    """The copy, with images for it and the way to call it."""

    module: torch.nn.Module
    images: torch.Tensor
    is_classifier: bool

    def __call__(self, images: torch.Tensor) -> Any:
        return (output_of if self.is_classifier else whole_output)(self.module, images)

    @property
    def pick(self) -> Callable[[Any], Any]:
        return logits_of if self.is_classifier else lambda output: output


def probe_for(module: torch.nn.Module, example: Any, size: int | None, is_classifier: bool = True) -> Probe:
    """With noise of the example's shape and some of its images, or else of the first size that the module accepts."""
    if example is not None:
        example = torch.as_tensor(example).detach().cpu()
        if not example.is_floating_point() or example.ndim != 4:
            raise InputError(
                "example must be floats of shape [batch, channels, height, width], as the module takes them, not "
                f"{example.dtype} of shape {list(example.shape)}."
            )
    shapes, failures = _likely_shapes(module, size) if example is None else [tuple(example.shape[1:])], []
    for shape in shapes:
        # Noise at three contrasts, so that even a global average tells the images apart.
        images = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
        images = images * torch.tensor([0.5, 1, 2]).view(3, 1, 1, 1)
        images = images if example is None else torch.cat([images, example[:2].float().contiguous()])
        images = images.to(next((x.dtype for x in module.parameters() if x.is_floating_point()), images.dtype))
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                (probe := Probe(module, images, is_classifier))(images)
            return probe
        except Exception as error:  # a user's forward pass may raise anything
            failures.append(error)
    raise InputError(
        f"Its forward pass fails on the CPU for images of shape {some(map(list, shapes))}, channels first "
        f"({failures[0]!s:.200}). Pass a batch that it accepts as example=, or its size as --image-size."
    ) from failures[0]


def _likely_shapes(module: Any, size: int | None) -> list[tuple[int, ...]]:
    """The size that the caller or the module states, or else the usual ones for a network that starts like this."""
    grouped = {id(part.weight) for part in module.modules() if isinstance(part, torch.nn.Conv2d) and part.groups > 1}
    kernels = [
        x.shape for key, x in module.named_parameters() if x.ndim == 4 and "weight" in key and id(x) not in grouped
    ]
    kernels.sort(key=lambda shape: shape[1] not in (1, 3))
    described = getattr(module, "pretrained_cfg", {}).get("input_size", [None])[-1]
    stated = [size, getattr(module, "image_size", None), described]
    usual = (converter.usual_sizes(module, kernels, stated) for converter in CONVERTERS.values() if kernels)
    sizes: list[Any] = [size, *next(filter(None, usual), stated), *([] if size else USUAL_SIZES)]
    sizes = list(dict.fromkeys(side for side in sizes if type(side) is int and 0 < side <= 8192))
    return [
        (channels, side, side) for channels in dict.fromkeys([*(x[1] for x in kernels[:1]), 3, 1]) for side in sizes
    ]
