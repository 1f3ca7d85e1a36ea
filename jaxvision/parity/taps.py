"""Recording the output of every submodule of any PyTorch or Linen module.

A submodule goes by its path: `blocks.0.mlp` in PyTorch, `blocks_0/mlp` in Flax. Its second call is `relu#2`.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import torch
from flax.traverse_util import flatten_dict
from jaxtyping import Array

from jaxvision.convert.tracing.probe import logits_of
from jaxvision.models.stages import Variables

OUTPUT = "(output)"
TRAIN_SWITCHES = {"train": True, "training": True, "is_training": True, "use_running_average": False}  # in training


def torch_taps(module: torch.nn.Module, images: torch.Tensor) -> dict[str, torch.Tensor]:
    """Each submodule's output, in the order that they finish."""
    taps: dict[str, torch.Tensor] = {}

    def hook(path: str, layer: torch.nn.Module, args: Any, result: Any) -> Any:
        x = result[0] if type(result) is tuple and result else result
        if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
            return None
        taps[_unused(path, taps)] = x
        # What follows may work in place, and must not reach the recorded tensor.
        return x.clone() if x is result else (x.clone(), *result[1:])

    hooks = [layer.register_forward_hook(partial(hook, path)) for path, layer in module.named_modules() if path]
    result = module(images)
    for handle in hooks:
        handle.remove()
    return taps | {OUTPUT: logits_of(result, torch.Tensor)}


def flax_taps(
    model: nn.Module, variables: Variables, images: Array, shifts: Mapping[str, Array], stages: bool
) -> OrderedDict[str, Array]:
    """Each submodule's output plus its entry in `shifts`, whose gradient is therefore that output's gradient.

    With `stages`, the stages of a jaxvision model stand in for its top-level submodules.
    """
    order: list[str] = []

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        x, path = method(*args, **kwargs), context.module.path if context.module.scope else ()
        staged = stages and context.method_name == "stage"
        called = context.method_name == "__call__" and len(path) > stages and not isinstance(context.module, nn.Dropout)
        if not ((staged or called) and isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)):
            return x
        order.append(name := _unused(args[0] if staged else "/".join(path), order))
        x = x + shifts[name] if name in shifts else x
        context.module.sow("taps", f"#{name}", x)  # unlike a list, a collection can leave `nn.remat`
        return x

    with nn.intercept_methods(intercept):
        result, state = model.apply(variables, images, mutable=["taps", "batch_stats", "intermediates"])
    sown = {path[-1][1:]: values[0] for path, values in flatten_dict(state.get("taps", {})).items()}
    return OrderedDict(
        [*((name, sown[name]) for name in order if name in sown), (OUTPUT, logits_of(result, jax.Array))]
    )


def train_switches(model: nn.Module, train: bool) -> dict[str, bool]:
    """The arguments, among those in common use, that put this model in training or evaluation mode."""
    accepted = inspect.signature(model.__call__).parameters
    return {name: value == train for name, value in TRAIN_SWITCHES.items() if name in accepted}


@contextmanager
def flax_mode(model: nn.Module, train: bool) -> Iterator[None]:
    """Traces `model` in the given mode, without dropout or TF32, and wholly in float64 if that is enabled."""
    switches = train_switches(model, train)
    if "deterministic" in inspect.signature(model.__call__).parameters:
        switches["deterministic"] = True

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module  # a copy that `apply` bound, so changing it leaves the user's model alone
        if jax.config.jax_enable_x64 and getattr(layer, "dtype", None) in (jnp.float32, "float32"):  # type: ignore[attr-defined]
            object.__setattr__(layer, "dtype", jnp.float64)
        if isinstance(layer, nn.Dropout) and context.method_name == "__call__":
            return args[0] if args else kwargs["inputs"]
        outermost = context.method_name == "__call__" and not layer.path and len(args) == 1
        return method(*args, **kwargs | switches if outermost else kwargs)

    with nn.intercept_methods(intercept), jax.default_matmul_precision("highest"):
        yield


def _unused(name: str, taken: Container[str]) -> str:
    return next(new for n in count(1) if (new := name if n == 1 else f"{name}#{n}") not in taken)
