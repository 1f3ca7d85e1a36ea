"""From a state dict to a model and its variables. What the weights do not show is asked for, never guessed."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxvision.convert.attention import CONVENTIONS, looks_like_vit, match_own_vit, standardise
from jaxvision.convert.chains import match_chain
from jaxvision.convert.checkpoints import drop_bookkeeping
from jaxvision.convert.heads import adopt_head
from jaxvision.convert.layouts import BLOCK, Layout, from_layout
from jaxvision.convert.matching import USE_MODULE, Match, shape_of
from jaxvision.convert.tables import layer_table, to_variables, torch_shapes
from jaxvision.convert.variants import refuse_marked, refuse_other_resnet
from jaxvision.errors import InputError, some
from jaxvision.models import MODELS, Network, create_model, describe
from jaxvision.models.alexnet import AlexNet
from jaxvision.models.lenet import LeNet
from jaxvision.models.network import RUN_OPTIONS
from jaxvision.models.resnet import ResNet
from jaxvision.models.vgg import VGG
from jaxvision.models.vit import ViT
from jaxvision.store.tensors import State, check_shapes, on_device, refuse_integers

INTERFACE = ("num_classes", "in_channels", "image_size")  # free to differ between members that share a name
REGULARISERS = ("dropout", "attention_dropout", "drop_path")  # rates that change nothing in evaluation
WAIVE = (
    "That changes no prediction. To load it regardless, state the rates to train with: --option dropout=0, or for a "
    "ResNet --option drop_path=0 (in Python, keyword arguments)."
)
# By width and depth, as torchvision, timm and transformers all have them. ViT-H breaks the rule of 64 per head.
STANDARD_HEADS = {(192, 12): 3, (384, 12): 6, (768, 12): 12, (1024, 24): 16, (1280, 32): 16}
UNSHOWN = {LeNet: ("activation", "pool", "padding"), AlexNet: ("variant", "lrn"), ViT: ("num_heads", "eps", "pool")}
# What a model's name stands for, and no key or shape can show.
ASSUMED = {
    LeNet: "that every convolution has stride 1",
    AlexNet: "ReLU, the standard strides and 3x3 max pools",
    VGG: "ReLU, convolutions padded by 1, and 2x2 max pools that round down",
    ViT: "pre-norm blocks with the exact GELU and standard attention",
    ResNet: "ReLU, a max pool after the stem, plain strides on the 3x3 convolutions, and no dilation",
}


@dataclass(frozen=True)
class Weights:
    """A model and its variables. A source without a head has one of zeros here, which must be replaced."""

    model: Network
    variables: dict[str, Any]
    headless: bool = False
    notes: tuple[str, ...] = ()  # what the user must be told of the conversion


def match(state: State, name: str | None, options: dict[str, Any], *, traced: bool = False) -> Match:
    """Finds the family and renames the tensors. `traced` says that they are in the order of the forward pass."""
    notes: list[str] = []
    state = drop_bookkeeping(state, notes)
    refuse_marked(state)
    refuse_integers(state)
    if traced:  # a dense layer that ran without a bias equals one with a bias of zeros
        dense = [key for key in state if key.endswith("weight") and state[key].ndim == 2]
        biases = {key.removesuffix("weight") + "bias": np.zeros(len(state[key]), np.float32) for key in dense}
        state |= {key: zeros for key, zeros in biases.items() if key not in state}
    layout, state = from_layout(state, notes)
    if layout is None and looks_like_vit(state):
        layout, state = match_own_vit(state, traced)
    if layout is None or layout.family not in (ViT, ResNet):
        found = match_chain(state, options, name and create_model(name), traced)
    else:
        found = (_vit if layout.family is ViT else _resnet)(state, layout, notes)
    return replace(found, notes=notes)


def describing(found: Match, options: dict[str, Any]) -> dict[str, Any]:
    """The options that say what the source is, without those that ask for a change to what its weights show."""
    changes = {"num_classes", *RUN_OPTIONS, *(key for key in INTERFACE if key in found.revealed)}
    return {key: value for key, value in options.items() if key not in changes}


def settle(found: Match, name: str | None, options: dict[str, Any]) -> Weights:
    """Builds the model from what the weights show, the model's `name` and the `options` stated for it."""
    conventions = {key: value for key, value in (found.implied | options).items() if key in CONVENTIONS}
    if conventions and found.family is not ViT:
        raise InputError(
            f"{next(iter(conventions))} applies to a ViT, but these are a {found.family.__name__}'s weights."
        )
    preset = _preset(found, name, options)
    settled = found.implied | found.revealed | options
    head = layer_table(found.family())["head"]
    state, headless = found.state, head + "weight" not in found.state
    if headless or "num_classes" not in options:
        settled["num_classes"] = (
            found.implied.get("num_classes", 1) if headless else shape_of(state, head + "weight", 2)[0]
        )
    model = create_model(preset, **{key: value for key, value in settled.items() if key not in CONVENTIONS})
    shapes = torch_shapes(model)
    if headless:
        state = state | {head + leaf: np.zeros(shapes[head + leaf], np.float32) for leaf in ("weight", "bias")}
    check_shapes(state, shapes)
    notes = list(found.notes)
    if assumed := [key for key in UNSHOWN.get(found.family, ()) if key not in options]:
        values = ", ".join(f"{key}={getattr(model, key)}" for key in assumed)
        notes.append(f"The weights do not show every option. Took the defaults of {name or 'their layout'}: {values}.")
    if isinstance(model, ViT):
        state = standardise(state, model, conventions)
    return Weights(model, to_variables(model, state, on_device), headless, tuple(notes))


def _preset(found: Match, name: str | None, options: dict[str, Any]) -> str:
    """The name whose defaults apply. Refuses if they would be a guess, or if the weights contradict the name."""
    nearest, differing = _nearest(found, name)
    # Shapes settle widths. But another depth may be a file with a part missing, and a nearer name a mix-up.
    is_nearest = len(differing) <= len(_nearest(found, None)[1])
    contrary = {key: value for key, value in differing.items() if key.startswith("depth") or not is_nearest}
    if name and (unstated := {key: value for key, value in contrary.items() if key not in options}):
        actual = ", ".join(f"{key}={value}" for key, value in unstated.items())
        raise InputError(
            f"The weights' shapes do not fit {name}: they have {actual}. Pass {_flags(found, options)} instead."
        )
    if missing := _missing(found, options, differing, named=bool(name)):
        flags = " ".join(f"--option {key}=..." for key in missing)
        raise InputError(
            f"These are the weights of a {found.family.__name__}, but they do not show its {', '.join(missing)}. "
            f"Pass {flags} (in Python, keyword arguments). Or: {USE_MODULE}"
        )
    standard = name or (found.owner and not differing)
    return name or (nearest if standard else next(key for key, m in MODELS.items() if m == found.family()))


def ask_for_name(found: Match, options: dict[str, Any]) -> InputError:
    """The error for weights that come with neither a config, a name nor a module. It proposes the likeliest name."""
    stated = {key: value for key, value in (found.implied | options).items() if key in UNSHOWN.get(found.family, ())}
    nearest, differing = _nearest(found, None)
    asked = _missing(found, options, differing, named=True)
    unshown = {key: getattr(MODELS[nearest], key) for key in UNSHOWN.get(found.family, ()) if key not in asked}
    values = [f"{key}={value}" for key, value in (unshown | stated).items()]
    return InputError(
        f"These weights have the keys and shapes of jaxvision's {found.family.__name__}, but without a config those "
        f"do not show what it computes. If it is the standard one, pass {_flags(found, options)} (in Python, "
        f"model={nearest!r} and keyword arguments). That assumes {'; '.join([ASSUMED[found.family], *values])}. "
        f"Or: {USE_MODULE}"
    )


def _nearest(found: Match, name: str | None) -> tuple[str, dict[str, Any]]:
    """The name that the shapes come closest to, and the options in which they differ from `name` or else from it."""
    shown = {key: value for key, value in found.revealed.items() if key not in INTERFACE}
    nearest = describe(found.family(**shown))[0]
    named = create_model(name or nearest)
    if type(named) is not found.family:
        raise InputError(f"These are the weights of a {found.family.__name__}, not of {name}. Pass --model {nearest}.")
    return nearest, {key: value for key, value in shown.items() if getattr(named, key) != value}


def _missing(found: Match, options: dict[str, Any], differing: dict[str, Any], *, named: bool) -> list[str]:
    """The options that must still be stated. A name settles the hidden ones, but no count of heads at another width."""
    settled = named or (found.owner and not differing)
    hidden = [key for key in found.hidden if not settled or (key == "num_heads" and "width" in differing)]
    known = found.implied.keys() | found.revealed.keys() if found.owner else set()
    return [
        key
        for key in dict.fromkeys([*found.asked, *hidden])
        if key not in options and (key in found.asked or key not in known)
    ]


def _flags(found: Match, options: dict[str, Any]) -> str:
    """Flags that load these weights, in every command."""
    nearest, differing = _nearest(found, None)
    values = {key: ",".join(map(str, np.ravel(x))) for key, x in differing.items() if key.startswith("depth")}
    values |= dict.fromkeys(_missing(found, options, differing, named=True), "...")
    return " ".join([f"--model {nearest}", *(f"--option {key}={value}" for key, value in values.items())])


def _vit(state: State, layout: Layout, notes: list[str]) -> Match:
    width, in_channels, patch_size, _ = shape_of(state, "conv_proj.weight", 4)
    depth = _count(state, BLOCK + "ln_1.weight")
    mlp_width = shape_of(state, BLOCK.format(0) + "mlp.0.weight", 2)[0]
    revealed: dict[str, Any] = {"in_channels": in_channels, "patch_size": patch_size, "width": width, "depth": depth}
    revealed["mlp_width"] = None if mlp_width == 4 * width else mlp_width
    implied, hidden = dict(layout.implied), ["num_heads"]
    if "encoder.pos_embedding" in state:
        tokens = shape_of(state, "encoder.pos_embedding", 3)[1]
        if (grid := math.isqrt(tokens - 1)) ** 2 != tokens - 1:
            raise InputError(
                f"Its {tokens} positions are not one class token and a square grid, as jaxvision's ViT has."
            )
        revealed |= {"positions": "learned", "image_size": grid * patch_size}
    else:  # either the table is fixed and was never saved, or the file is incomplete
        hidden += ["positions", "image_size"]
    if layout.owner and not layout.asked and mlp_width == 4 * width and (width, depth) in STANDARD_HEADS:
        implied["num_heads"] = STANDARD_HEADS[width, depth]
    if unused := [key for key in state if re.match(r"(vit\.)?(pooler\.dense\.|embeddings\.mask_token)", key)]:
        notes.append(f"Skipped {some(unused)}: classification does not use them.")
    state = adopt_head({key: value for key, value in state.items() if key not in unused}, "heads.head.", notes)
    return Match(ViT, state, revealed, layout.owner or None, tuple(hidden), layout.asked, implied)


def _resnet(state: State, layout: Layout, notes: list[str]) -> Match:
    refuse_other_resnet(state)
    width, in_channels, _, _ = shape_of(state, "conv1.weight", 4)
    depths = tuple(_count(state, f"layer{group}.{{}}.conv1.weight") for group in (1, 2, 3, 4))
    revealed = {
        "in_channels": in_channels,
        "width": width,
        "depths": depths,
        "bottleneck": "layer1.0.conv3.weight" in state,
    }
    return Match(ResNet, adopt_head(state, "fc.", notes), revealed, layout.owner)


def _count(state: State, pattern: str) -> int:
    """How many numbered blocks there are. At least one, so that a missing block is named later."""
    return next(n for n in range(1, len(state) + 2) if pattern.format(n) not in state)
