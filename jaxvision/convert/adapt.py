"""Changing weights on load: another class count, image size or number of input channels."""

import logging
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from jaxvision.convert.families import converter_of
from jaxvision.convert.recognise import INTERFACE, Weights
from jaxvision.data.preprocess import Preprocess
from jaxvision.errors import InputError
from jaxvision.models import Network, create_model, describe
from jaxvision.models.network import RUN_OPTIONS
from jaxvision.models.options import checked
from jaxvision.models.stages import flax_shapes, output_shape
from jaxvision.ported.heads import with_new_head
from jaxvision.ported.model import Ported

log = logging.getLogger(__name__)
_NEW_HEAD = "Made a new head for %d classes. It answers at random until it is trained."


def adapt(weights: Weights, changes: dict[str, Any], new_head: bool) -> Weights:
    """`weights` for the model with `changes` made to its options."""
    old = weights.model
    if weights.headless and not new_head:
        raise InputError("These weights have no head. Ask for a new one with --num-classes (in Python, num_classes=).")
    if isinstance(old, Ported):
        return _adapt_port(old, weights.variables, changes, new_head)
    name, options = describe(old)
    new = create_model(name, **options | changes)
    leaves = flatten_dict(weights.variables)
    if new_head:
        kernel = leaves["params", "head", "kernel"]
        features = np.zeros(len(kernel), kernel.dtype)
        head = jax.jit(lambda: new.make_head().init(jax.random.key(0), features))()["params"]
        leaves |= {("params", "head", leaf): value for leaf, value in head.items()}
        log.warning(_NEW_HEAD, new.num_classes)
    if new.in_channels != old.in_channels:
        first = ("params", *next(iter(converter_of(new).table(new))).split("/"), "kernel")
        leaves[first] = _for_channels(leaves[first], new.in_channels)
        log.warning("Adapted the first convolution from %d input channels to %d.", old.in_channels, new.in_channels)
    if new.image_size != old.image_size:
        leaves |= converter_of(new).resized(leaves, old, new)
    if {path: leaf.shape for path, leaf in leaves.items()} != flax_shapes(new):
        fixed = [
            key for key in options if options[key] != getattr(new, key) and key not in ("num_classes", "in_channels")
        ]
        raise InputError(
            f"The weights have shapes for {', '.join(f'{key}={options[key]}' for key in fixed)}, and cannot be adapted "
            f"to {', '.join(f'{key}={getattr(new, key)}' for key in fixed)}. Leave that as it is."
        )
    return Weights(new, unflatten_dict(leaves))


def _adapt_port(old: Ported, variables: dict[str, Any], changes: dict[str, Any], new_head: bool) -> Weights:
    """A program is proven as it was traced, so only its head and the way that it runs can change."""
    running = checked(Network, {key: value for key, value in changes.items() if key in RUN_OPTIONS})
    for key, value in changes.items():
        if key not in (*running, "num_classes") and value != getattr(old, key, None):
            was = f"with {key}={getattr(old, key)}" if key in INTERFACE else f"without an option {key}"
            raise InputError(
                f"{old.title} was traced and proven {was}, and cannot take {key}={value}. Leave that out, or convert "
                "its source again with it."
            )
    if not new_head:
        return Weights(old.clone(**running), variables)
    classes = checked(Network, {"num_classes": changes.get("num_classes", old.num_classes)})["num_classes"]
    program, variables = with_new_head(old.program, variables, classes)
    try:
        fits = output_shape(new := Ported.of(program)) == (1, classes)
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise InputError(f"What follows its head needs {old.num_classes} classes. Give the module its new head first.")
    log.warning(_NEW_HEAD, classes)
    return Weights(new.clone(**running), variables)


def _for_channels(kernel: Float[Array, "h w inputs outputs"], channels: int) -> Float[Array, "h w inputs2 outputs"]:
    """Either way, a grey image gets the same response as that image repeated three times."""
    if {kernel.shape[2], channels} != {1, 3}:
        raise InputError(f"Weights for {kernel.shape[2]} input channels cannot take {channels}. Only 1 and 3 convert.")
    return kernel.sum(2, keepdims=True) if channels == 1 else jnp.repeat(kernel / 3, 3, axis=2)


def adapt_preprocess(preprocess: Preprocess, model: Network) -> Preprocess:
    """The same share of the image and the same statistics, at the model's size and number of channels."""
    if preprocess.channels != model.in_channels:
        mean, std = ((float(np.mean(values)),) * model.in_channels for values in (preprocess.mean, preprocess.std))
        preprocess = replace(preprocess, mean=mean, std=std)
    if preprocess.size == model.image_size:
        return preprocess

    def scaled(length: Any) -> Any:
        if isinstance(length, tuple):
            return tuple(map(scaled, length))
        return length and length * model.image_size // preprocess.size

    crop = preprocess.crop and min(scaled(preprocess.crop), model.image_size)
    return replace(
        preprocess, size=model.image_size, resize=scaled(preprocess.resize), crop=crop, pad=scaled(preprocess.pad)
    )
