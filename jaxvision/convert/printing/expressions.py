"""One step as a Python expression."""

import inspect
from typing import Any

from jaxvision.convert.printing.text import NO_DEFAULT, Hole, Label, Use, joined, literal
from jaxvision.ported.program import Batch, Ref, Shape, Step, Train, Var
from jaxvision.ported.vocabulary import WORDS

ATOM = 9
_BINDING = {"+": 3, "-": 3, "**": 7} | dict.fromkeys(("*", "/", "//", "%", "@"), 4)  # comparisons have 2
# What a number among a word's arguments is called if it becomes a field. Other words' numbers are part of their form.
_HINTS = dict.fromkeys(("reshape", "jnp.broadcast_to", "jnp.split", "jnp.full", "jnp.tile", "noise", "resize"), "size")
_HINTS |= dict.fromkeys(("multiply", "divide", "add", "subtract", "power", "leaky_relu", "clamp"), "factor")
_HINTS |= dict.fromkeys(("max_pool", "avg_pool", "adaptive_avg_pool"), "window")
_HINTS |= {"jnp.roll": "shift", "jnp.pad": "margin", "dropout": "dropout", "drop_path": "drop_path"}
_FORM = ("axis", "keepdims", "train", "along", "mode", "method")


def argument(value: Any, hint: str = "", needs: int = 0) -> list[Any]:
    match value:
        case Ref():
            return [Use(value, needs)]
        case Var():
            return [Use(value.path, needs)]
        case Train():
            return ["train"]
        case Batch():
            return ["batch"] if value.times == 1 else ["batch * ", Hole("copies", value.times)]
        case tuple():
            return ["(", *joined(argument(item, hint) for item in value), "," * (len(value) == 1), ")"]
        case slice():
            ends = [[] if end is None else argument(end, "size") for end in (value.start, value.stop, value.step)]
            return [*ends[0], ":", *ends[1], *([":", *ends[2]] if ends[2] else [])]
    if hint and isinstance(value, int | float) and (hint == "factor" or value not in (-1, 0)) and needs <= 7:
        return [Hole(hint, round(value, 7) if hint == "drop_path" else value)]
    return [f"({literal(value)})" if needs > 7 else literal(value)]


def keywords(step: Step) -> list[Any]:
    """Options at their defaults are holes too, so that calls with and without them are alike."""
    parts: list[Any] = []
    is_ours = WORDS[step.word].function.__module__.startswith("jaxvision.layers")
    for name, parameter in list(inspect.signature(WORDS[step.word].function).parameters.items())[len(step.args) :]:
        value, default = step.options.get(name, NO_DEFAULT), parameter.default
        default = NO_DEFAULT if default is parameter.empty or not is_ours else default
        if name in _FORM and value is not NO_DEFAULT:
            parts += [", " if name == "train" and default is NO_DEFAULT else f", {name}=", *argument(value)]
        elif name not in _FORM and (
            value is not NO_DEFAULT or (default is not NO_DEFAULT and name not in ("mask", "bias", "observer"))
        ):
            parts.append(Hole(name, default if value is NO_DEFAULT else value, name, default))
    return parts


def expression(step: Step) -> tuple[list[Any], int]:
    """Its parts, and how tightly it binds."""
    word, form, hint = step.word, WORDS[step.word].form, _HINTS.get(step.word, "")
    first, *rest = step.args or [()]
    if form is None:
        return [f"{word}(", *joined(argument(x, hint) for x in step.args), *keywords(step), ")"], ATOM
    if form == "method":
        if word == "astype":
            kind = {"float": "float", "bool": "bool"}.get(str(rest[0]), "jnp.int32")
            return [*argument(first, needs=ATOM), f".astype({kind})"], ATOM
        given = joined(argument(x, hint) for x in (rest[0] if word in ("reshape", "transpose") and rest[0] else rest))
        return [*argument(first, needs=ATOM), f".{word}(", *given, *keywords(step), ")"], ATOM
    if form != "special":
        binding = _BINDING.get(form, 2)
        left = argument(first, hint, binding + (binding in (2, 7)))
        return [*left, f" {form} ", *argument(rest[0], hint, min(binding + 1, 7))], binding
    match word:
        case "index":
            return [*argument(first, needs=ATOM), "[", *(joined(map(argument, rest)) or ["..."]), "]"], ATOM
        case "update" | "accumulate":
            place = joined(map(argument, rest[1:])) or ["..."]
            return [
                *argument(first, needs=ATOM),
                ".at[",
                *place,
                "].set(" if word == "update" else "].add(",
                *argument(rest[0]),
                ")",
            ], ATOM
        case "either":
            return [*argument(rest[0], needs=2), " if ", *argument(first), " else ", *argument(rest[1], needs=2)], 1
        case "dict":
            pairs = ([literal(key), ": ", *argument(value)] for key, value in zip(first, rest, strict=True))
            return ["{", *joined(pairs), "}"], ATOM
    return (["[", *joined(map(argument, step.args)), "]"] if word == "list" else argument(step.args)), ATOM


def constructor(step: Step, kernel: Shape, label: str) -> list[Any]:
    """The layer that holds a step's weights and does what it does. `kernel` is the shape of the first."""
    layer, (first, bias) = WORDS[step.word].layer, (*step.args[1:], None)[:2]
    assert layer is not None
    parts: list[Any] = [f"{layer.__name__}("]
    if step.word.endswith("norm"):
        parts += [part for part in keywords(step) if isinstance(part, Hole)]
        parts.append(Hole("use_scale", first is not None, "use_scale", True))
    else:
        is_transposed = step.word == "conv_transpose"
        parts.append(Hole("features", kernel[2] * step.options.get("groups", 1) if is_transposed else kernel[-1]))
        if step.word != "dense":
            parts += [", ", Hole("kernel_size", kernel[0] if kernel[0] == kernel[1] else kernel[:2]), *keywords(step)]
    return [*parts, Hole("use_bias", bias is not None, "use_bias", True), ", name=", Label(label), ")"]
