"""Holds a program against the module that it was traced from, on numbers that the trace never saw."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax.traverse_util import flatten_dict, unflatten_dict
from torch.utils._python_dispatch import TorchDispatchMode

from jaxvision import backend
from jaxvision.convert.closeness import magnitude, relative_error
from jaxvision.convert.tracing.capture import afresh, flattened
from jaxvision.convert.tracing.probe import Probe
from jaxvision.convert.tracing.tensors import Tensors
from jaxvision.convert.tracing.widening import Widened
from jaxvision.errors import InputError
from jaxvision.ported.draws import DRAWS, fixed_draws
from jaxvision.ported.model import Ported
from jaxvision.store.tensors import is_float, on_device

TOLERANCE = 1e-4  # in float32
TOLERANCE_64 = 1e-6  # most agree to 1e-12, but a deep network with random weights can amplify rounding
LEAST_SPREAD = 10  # times the tolerance, between the outputs for different images; with less, agreement proves nothing
_GAINS = 2**0.5, 1, 2, 0.5
_LARGEST = 1e6  # of an output; beyond it a softmax has become a choice, which one rounding can flip
ENDINGS = {"": lambda x: x, "softmax": jax.nn.softmax, "log_softmax": jax.nn.log_softmax, "sigmoid": jax.nn.sigmoid}


@dataclass(frozen=True)
class Finding:
    """One comparison."""

    error: float
    spread: float  # between the outputs for different images, relative to their size
    worst: str = "its output"


def variables_of(tensors: Tensors) -> dict[str, Any]:
    return unflatten_dict({path: on_device(array) for path, array in tensors.arrays().items()}, sep="/")


def with_random_weights(probe: Probe, tensors: Tensors) -> list[np.ndarray]:
    """The outputs, at the first scale of kernels at which they depend on the images and not on rounding."""
    noises = {}
    for gain in _GAINS:
        _randomise(tensors, gain)
        outputs, nudged = reference(probe, probe.images), reference(probe, probe.images * (1 + 2**-22))
        noises[gain] = max(
            (relative_error(*both) for both in zip(nudged, outputs, strict=True) if is_float(both[0])), default=0
        )
        is_tame = all(magnitude(x) < _LARGEST for x in outputs if is_float(x))
        if is_tame and spread_of(outputs) > LEAST_SPREAD * TOLERANCE and noises[gain] < TOLERANCE / 10:
            return outputs
    _randomise(tensors, min(noises, key=noises.__getitem__))
    return reference(probe, probe.images)


def _randomise(tensors: Tensors, gain: float) -> None:
    """Weights under which every layer matters, which an all-zero head or a tiny layer scale would prevent."""
    generator = torch.Generator().manual_seed(0)
    for path, tensor in tensors.sources.items():
        leaf, data = path.rpartition("/")[2], tensor.data
        if not path.startswith(("params/", "batch_stats/")):
            continue
        if leaf in ("scale", "var"):
            data.uniform_(0.5, 1, generator=generator)
        elif leaf == "kernel":
            bound = gain * (3 / data[0].numel()) ** 0.5
            data.uniform_(-bound, bound, generator=generator)
        elif leaf in ("bias", "mean") or data.abs().max() < 0.01:
            data.uniform_(-0.1, 0.1, generator=generator)
        else:  # it may be an exponent or a temperature, so it keeps its sign and size
            data.mul_(torch.empty_like(data).uniform_(0.8, 1.2, generator=generator))


def reference(probe: Probe, images: torch.Tensor) -> list[np.ndarray]:
    """The module's outputs in evaluation mode, channels last."""
    afresh(probe.module)
    with torch.no_grad(), torch.random.fork_rng([]):
        return [_last(x).numpy() for x in flattened(probe(images))[0]]


def differs_alone(probe: Probe, together: list[np.ndarray]) -> list[np.ndarray] | None:
    """The module's outputs for the first image alone, if they are not what it gives that image in a batch."""
    try:
        alone = reference(probe, probe.images[:1])
    except Exception:  # it takes no single image, so there is nothing to differ from
        return None
    pairs = [(x.ravel(), y[:1].ravel()) for x, y in zip(alone, together, strict=False) if y.ndim and is_float(y)]
    return None if all(relative_error(*both) <= TOLERANCE for both in pairs) else alone


def spread_of(outputs: list[np.ndarray]) -> float:
    if not all(np.isfinite(x).all() for x in outputs):
        return math.nan
    spreads = (magnitude(np.ptp(x, axis=0)) / (magnitude(x) or 1) for x in outputs if x.ndim and is_float(x))
    return max(spreads, default=0)


def predictor(model: Ported, ending: str) -> Callable[[Any, torch.Tensor, list[np.ndarray]], Finding]:
    """Compares in evaluation mode and float32, on the path that users run. It compiles once."""
    forward = backend.jit(lambda variables, x: jax.tree.leaves(ENDINGS[ending](model.apply(variables, x))))

    def compare(variables: Any, images: torch.Tensor, theirs: list[np.ndarray]) -> Finding:
        ours = forward(variables, _last(images).numpy())
        errors = [relative_error(np.asarray(x, float), y.astype(float)) for x, y in zip(ours, theirs, strict=True)]
        return Finding(max(errors), spread_of(theirs))

    return compare


def compare_training(probe: Probe, tensors: Tensors, model: Ported, ending: str) -> Finding:
    """One step in float64: outputs, the gradients of a random mixture of them, and the new running statistics.

    The batch has another size than in `predictor`. The module is left in float64.
    """
    images = probe.images[1:3].double()
    for tensor in (*probe.module.parameters(), *probe.module.buffers()):
        tensor.data = tensor.data.double() if tensor.is_floating_point() else tensor.data
    statistics = {path: x.numpy().copy() for path, x in tensors.sources.items() if path.startswith("batch_stats/")}
    trained = {path: x for path, x in tensors.sources.items() if path.startswith("params/") and x.requires_grad}
    probe.module.train()
    before = _memory(probe.module)
    try:
        with Widened(), _FixedDraws():
            outputs = [_last(x) for x in flattened(probe(images.requires_grad_()))[0]]
        random = np.random.default_rng(0)
        mixtures = [random.standard_normal(x.shape) for x in outputs]
        total = sum(((x * torch.tensor(m)).sum() for x, m in zip(outputs, mixtures, strict=True)), images.sum() * 0)
        grads = torch.autograd.grad(total, [images, *trained.values()], materialize_grads=True)
        remembered = _remembered(probe, images, before)
    except Exception as error:  # a user's forward pass may raise anything
        raise InputError(f"Its training step fails on the CPU in float64 ({error!s:.200}).") from error
    finally:
        probe.module.eval()
    if remembered:
        raise InputError(f"In training it changes {remembered} as it runs, which only BatchNorm may do.")
    arrays = {path: x for path, x in tensors.arrays().items() if not path.startswith("unused/")}
    theirs = {f"output {n}": x.detach().numpy() for n, x in enumerate(outputs)} | {"images": _last(grads[0]).numpy()}
    theirs |= {path: g.numpy().transpose(tensors.table[path].axes) for path, g in zip(trained, grads[1:], strict=True)}
    theirs |= {path: arrays[path] for path in statistics}
    arrays |= statistics

    def objective(params: Any, x: Any, others: Any) -> tuple[Any, dict[str, Any]]:
        call = partial(model.apply, train=True, mutable=["batch_stats"], rngs={"dropout": jax.random.key(0)})
        with fixed_draws():
            output, moved = call(unflatten_dict(params | others, sep="/"), x)
        ours = jax.tree.leaves(ENDINGS[ending](output))
        found = {f"output {n}": y for n, y in enumerate(ours)} | flatten_dict(moved, sep="/")
        return sum(jnp.vdot(y, m) for y, m in zip(ours, mixtures, strict=True) if y.shape == m.shape), found

    with jax.enable_x64(True):
        params = {path: arrays.pop(path) for path in trained}
        step = backend.jit(jax.grad(objective, (0, 1), has_aux=True))
        (gradients, by_images), ours = step(params, _last(images.detach()).numpy(), arrays)
    ours |= gradients | {"images": by_images}
    largest = max((magnitude(theirs[path]) for path in trained), default=0)
    errors = {
        name: relative_error(np.asarray(ours[name], float), x.astype(float), largest * (name in trained), floor=1e-6)
        for name, x in theirs.items()
    }
    worst = next(
        (name for name, error in errors.items() if not error <= TOLERANCE_64), max(errors, key=errors.__getitem__)
    )
    kinds = {"params": "the gradient of {}", "batch_stats": "the new {}", "images": "the gradient by the images"}
    key = "".join(tensors.table[worst].keys[:1]) if worst in tensors.table else ""
    spread = spread_of([x.detach().numpy() for x in outputs])
    return Finding(errors[worst], spread, kinds.get(worst.partition("/")[0], "its output").format(key))


def _memory(module: torch.nn.Module) -> dict[str, Any]:
    """All that a forward pass might change for the next one, but for BatchNorm's statistics."""
    found: dict[str, Any] = {key: x._version for key, x in module.named_parameters()}
    for path, part in module.named_modules():
        own = {name: x for name, x in vars(part).items() if isinstance(x, int | float)}
        own |= {name: x.detach().double().numpy().tobytes() for name, x in part.named_buffers(recurse=False)}
        statistics = ("running_mean", "running_var", "num_batches_tracked") if hasattr(part, "momentum") else ()
        found |= {f"{path}.{name}".lstrip("."): x for name, x in own.items() if name not in statistics}
    return found


def _remembered(probe: Probe, images: torch.Tensor, before: dict[str, Any]) -> str | None:
    """The name of something that changes with every step. What only notes the batch's shape changes just once."""
    once = _memory(probe.module)
    if once == before:
        return None
    statistics = {key: x.clone() for key, x in probe.module.named_buffers() if "running_" in key}
    with Widened(), torch.no_grad():
        probe(2 * images)
        twice = _memory(probe.module)
        for key, value in statistics.items():
            probe.module.get_buffer(key).copy_(value)
    return next((key for key in twice if twice[key] != once.get(key) and once.get(key) != before.get(key)), None)


class _FixedDraws(TorchDispatchMode):
    """Every kind of dropout ends in an operator that draws a mask. This keeps every value, and the scaling."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func._opname.removesuffix("_").removesuffix("_like")
        kind = {"rand": "uniform", "randn": "normal"}.get(name, name)
        if kind not in DRAWS:
            return result
        first, second = (*args[1:], *(0, 1)[len(args) - 1 :])[:2] if name in ("uniform", "normal") else (0, 1)
        return result.fill_(first + DRAWS[kind] * (second - first if kind == "uniform" else second))


def _last(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 2, 3, 1) if x.ndim == 4 else x
