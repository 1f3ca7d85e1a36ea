"""Watches one forward pass of a PyTorch module, which shows what its weights cannot."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from jaxvision.convert.converter import Call, Trace
from jaxvision.errors import InputError

# Some of these equal ours on small activations, so no test on a few images could be trusted to expose them.
FOREIGN = ("relu6", "hardtanh", "leaky_relu", "prelu", "elu", "selu", "celu", "silu", "mish", "hardswish", "sigmoid")


class Recorder(TorchFunctionMode):
    """Notes each PyTorch function that is called inside it."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.keys, self.trace = {id(tensor): key for key, tensor in tensors.items()}, Trace()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor | tuple | list) and not isinstance(result, torch.Size):
            listed = args[0] if args and isinstance(args[0], list | tuple) else ()  # as torch.cat takes them
            self.trace.used |= {
                self.keys[id(x)]: None for x in (*listed, *args, *kwargs.values()) if id(x) in self.keys
            }
            shape = tuple(getattr(args[0], "shape", ())) if args else ()
            plain = [None if isinstance(x, torch.Tensor) else x for x in args[1:]]
            self.trace.calls.append(Call(getattr(func, "__name__", "").strip("_"), shape, tuple(plain), dict(kwargs)))
        return result


def refuse_foreign(trace: Trace) -> None:
    """Refuses by name what no model here does."""
    found = [call.name for call in trace.of(*FOREIGN) if not (call.name == "sigmoid" and call.shape[1:] in ((), (1,)))]
    found += ["the tanh form of GELU" for call in trace.of("gelu") if call.get(1, "approximate", "none") != "none"]
    found += [f"BatchNorm with eps={e}" for call in trace.of("batch_norm") if (e := call.get(7, "eps", 1e-5)) != 1e-5]
    if len(epsilons := {call.get(4, "eps", 1e-5) for call in trace.of("layer_norm")}) > 1:
        found.append(f"several LayerNorm epsilons, {sorted(epsilons)}")
    if found:
        raise InputError(f"Its forward pass uses {found[0]}, which jaxvision's models do not implement.")


def logits_of(result: Any, kind: type) -> Any:
    """The logits, also of a model that returns a tuple or a record."""
    if isinstance(result, Mapping):
        result = result.get("logits", next(iter(result.values()), None))
    if isinstance(result, tuple | list) and result:
        result = result[0]
    if not isinstance(result, kind):
        raise InputError(f"A model must return an array to be compared, not {type(result).__name__}.")
    return result


def as_returned(logits: torch.Tensor) -> list[torch.Tensor]:
    """The forms in which a classifier may return these logits."""
    return [logits, logits.sigmoid()] if logits.shape[1] == 1 else [logits, logits.log_softmax(1), logits.softmax(1)]


def output_of(module: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    """A row for each image."""
    with torch.autocast("cpu", enabled=False):
        output = logits_of(module(images.clone()), torch.Tensor)
    if output.shape[:1] != images.shape[:1]:
        raise ValueError(f"{len(images)} images gave an output of shape {list(output.shape)}")
    return output.reshape(len(images), -1)
