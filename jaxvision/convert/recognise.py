"""From a state dict to a model and its variables. What the weights do not show is asked for, never guessed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxvision.convert.converter import USE_MODULE, Converter, Hints, Layout, Match, Trace
from jaxvision.convert.description import relative
from jaxvision.convert.families import CONVERTERS, any_family
from jaxvision.convert.readers.checkpoints import drop_bookkeeping
from jaxvision.convert.renaming import from_layout
from jaxvision.convert.state_dicts import to_variables, torch_shapes
from jaxvision.convert.state_layers import shape_of
from jaxvision.errors import InputError, some
from jaxvision.models import MODELS, Network, create_model, describe
from jaxvision.models.network import RUN_OPTIONS
from jaxvision.store.tensors import State, check_shapes, on_device, refuse_integers

INTERFACE = ("num_classes", "in_channels", "image_size")  # free to differ between members that share a name
PORTED = "ported"  # as a model's name, it asks for a program even where a hand-written family would do
REGULARISERS = ("dropout", "attention_dropout", "drop_path")  # rates that change nothing in evaluation
WAIVE = (
    "That changes no prediction. To take that model regardless, state the rates to train with: --option dropout=0, or "
    "for a ResNet --option drop_path=0 (in Python, keyword arguments)."
)


@dataclass(frozen=True)
class Weights:
    """A model and its variables. A source without a head has one of zeros here, which must be replaced."""

    model: Network
    variables: dict[str, Any]
    headless: bool = False
    notes: tuple[str, ...] = ()  # what the user must be told of the conversion


def match(state: State, name: str | None, options: dict[str, Any], trace: Trace | None = None) -> Match:
    """Finds the family and renames the tensors. With a `trace`, they are in the order of the forward pass."""
    hints = Hints(options, create_model(name) if name else None, trace, [])
    state = drop_bookkeeping(state, hints.notes)
    for pattern, variant in (pair for converter in CONVERTERS.values() for pair in converter.relatives.items()):
        if key := next(filter(re.compile(pattern).search, state), None):
            raise relative(f"{variant} (they hold {key})")
    refuse_integers(state)
    if trace:  # a dense layer that ran without a bias equals one with a bias of zeros
        dense = [key for key in state if key.endswith("weight") and state[key].ndim == 2]
        biases = {key.removesuffix("weight") + "bias": np.zeros(len(state[key]), np.float32) for key in dense}
        state |= {key: zeros for key, zeros in biases.items() if key not in state}
    for converter, layout, renamed in _readings(state, hints.notes):
        if found := converter.match(renamed, layout, hints):
            return replace(found, notes=hints.notes)
    raise InputError(f"These are not the weights of {any_family()}. They hold {some(state)}. {USE_MODULE}")


def _readings(state: State, notes: list[str]) -> Iterator[tuple[Converter, Layout | None, State]]:
    """The weights in a library's layout if they have one, and then as they are, for each family."""
    for converter in CONVERTERS.values():
        for layout in converter.layouts:
            if renamed := from_layout(state, layout, notes):
                yield converter, layout, renamed
    yield from ((converter, None, state) for converter in CONVERTERS.values())


def conventions_in(options: dict[str, Any]) -> dict[str, Any]:
    """Those that say how a source computed, and are no model's options."""
    return {key: value for key, value in options.items() if any(key in x.conventions for x in CONVERTERS.values())}


def describing(found: Match, options: dict[str, Any]) -> dict[str, Any]:
    """The options that say what the source is, without those that ask for a change to what its weights show."""
    changes = {"num_classes", *RUN_OPTIONS, *(key for key in INTERFACE if key in found.revealed)}
    return {key: value for key, value in options.items() if key not in changes}


def settle(found: Match, name: str | None, options: dict[str, Any]) -> Weights:
    """Builds the model from what the weights show, the model's `name` and the `options` stated for it."""
    converter, conventions = CONVERTERS[found.family], conventions_in(found.implied | options)
    for key in conventions.keys() - set(converter.conventions):
        raise InputError(f"{key} does not apply to a {found.family.__name__}, whose weights these are.")
    preset = _preset(found, name, options)
    settled = found.implied | found.revealed | options
    head = converter.table(found.family(**found.revealed))["head"]
    state, headless = found.state, not found.state.keys() & {head + "weight", head + "bias"}
    if headless or "num_classes" not in options:
        settled["num_classes"] = (
            found.implied.get("num_classes", 1) if headless else shape_of(state, head + "weight", 2)[0]
        )
    model = create_model(preset, **{key: value for key, value in settled.items() if key not in conventions})
    shapes = torch_shapes(model)
    if headless:
        state = state | {head + leaf: np.zeros(shapes[head + leaf], np.float32) for leaf in ("weight", "bias")}
    check_shapes(state, shapes)
    notes = list(found.notes)
    if assumed := [key for key in converter.unshown if key not in options]:
        values = ", ".join(f"{key}={getattr(model, key)}" for key in assumed)
        notes.append(f"The weights do not show every option. Took the defaults of {name or 'their layout'}: {values}.")
    state = converter.standardise(state, model, conventions)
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
    converter = CONVERTERS[found.family]
    stated = {key: value for key, value in (found.implied | options).items() if key in converter.unshown}
    nearest, differing = _nearest(found, None)
    asked = _missing(found, options, differing, named=True)
    unshown = {key: getattr(MODELS[nearest], key) for key in converter.unshown if key not in asked}
    values = [f"{key}={value}" for key, value in (unshown | stated).items()]
    return InputError(
        f"These weights have the keys and shapes of jaxvision's {found.family.__name__}, but without a config those "
        f"do not show what it computes. If it is the standard one, pass {_flags(found, options)} (in Python, "
        f"model={nearest!r} and keyword arguments). That assumes {'; '.join([converter.assumes, *values])}. "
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
