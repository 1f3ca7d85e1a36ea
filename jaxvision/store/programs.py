"""A ported model's program as JSON. Reading checks every field, and can name nothing outside the vocabulary."""

import inspect
import math
import re
from typing import Any

from jaxvision.errors import InputError
from jaxvision.models.stages import output_shape
from jaxvision.ported.model import Ported
from jaxvision.ported.program import COLLECTIONS, TRAIN, Batch, Call, Program, Ref, Step, Tensor, Train, Var
from jaxvision.ported.vocabulary import LARGEST_SIDE, TABLED, WORDS

# Far past any published model, and small enough that a bad program is refused before it is compiled.
MOST_STEPS = MOST_TENSORS = 20_000
MOST_ITEMS = 4096  # of one list of arguments
LARGEST_NUMBER = 1 << 31
_PATH = re.compile(rf"({'|'.join(COLLECTIONS)})(/[^/]{{1,200}}){{1,64}}", re.DOTALL)


def to_json(program: Program) -> dict[str, Any]:
    def step(step: Step) -> dict[str, Any]:
        options = {name: _write(value) for name, value in step.options.items()}
        scope = [":".join(call) for call in step.scope]
        return {"word": step.word, "args": _write(step.args), "options": options, "scope": scope, "target": step.target}

    plain = {name: getattr(program, name) for name in ("name", "input", "stages", "classes", "heads", "untrainable")}
    tensors = {path: tensor._asdict() for path, tensor in program.tensors.items()}
    return plain | {"origin": program.origin, "tensors": tensors, "steps": list(map(step, program.steps))}


def _write(value: Any) -> Any:
    match value:
        case tuple():
            return list(map(_write, value))
        case slice():
            return {"slice": _write((value.start, value.stop, value.step))}
        case Ref():
            return {"step": value.step} | ({} if value.part is None else {"part": value.part})
        case Var():
            return {"tensor": value.path}
        case Batch():
            return {"batch": value.times}
        case Train():
            return {"train": True}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
    return value


def from_json(document: dict[str, Any]) -> Ported:
    """The model, once its steps are known to fit together."""
    try:
        model = Ported.of(_program(document))
        shape = output_shape(model)
        _require(not model.program.classes or shape == (1, model.program.classes), "a row of logits as its output")
    except Exception as error:  # a library's function may raise anything for arguments that do not fit
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise InputError(f"Its program is damaged: {cause:.200}. Copy it again, or port the model anew.") from error
    return model


def _require(condition: Any, wanted: str) -> None:
    if not condition:
        raise ValueError(f"it must have {wanted}")


def _whole(value: Any, low: int = 0, high: int = LARGEST_NUMBER) -> int:
    _require(type(value) is int and low <= value <= high, f"a whole number from {low} to {high:,}, not {value!r:.40}")
    return value


def _text(value: Any) -> str:
    _require(isinstance(value, str) and len(value) <= 2000, f"short text, not {value!r:.40}")
    return value


def _program(document: dict[str, Any]) -> Program:
    _require(2 <= len(document["steps"]) <= MOST_STEPS, f"2 to {MOST_STEPS:,} steps")
    _require(len(document["tensors"]) <= MOST_TENSORS, f"at most {MOST_TENSORS:,} tensors")
    _require(isinstance(document["origin"], dict | None), "an object or null as its origin")
    tensors = {path: _tensor(path, **fields) for path, fields in document["tensors"].items()}
    steps = Step("images"), *(_step(n, tensors, **fields) for n, fields in enumerate(document["steps"][1:], start=1))
    stages = {_text(name): _whole(step, 1, len(steps) - 1) for name, step in document["stages"].items()}
    _require(
        list(stages.values()) == sorted(set(stages.values())) and not stages.keys() & {"head", "(rest)"},
        "its stages in order",
    )
    heads = tuple(_whole(step, 1, len(steps) - 1) for step in document["heads"])
    for step in (steps[number] for number in heads):
        _require(step.word in ("dense", "conv") and isinstance(step.args[1], Var), "heads that are linear maps")
    height, width, channels = (_whole(side, 1, LARGEST_SIDE) for side in document["input"])
    rest = _whole(document["classes"]), heads, _text(document["untrainable"]), document["origin"]
    return Program(_text(document["name"]), (height, width, channels), tensors, steps, stages, *rest)


def _tensor(path: str, shape: Any, dtype: Any, keys: Any, axes: Any, frozen: Any) -> Tensor:
    _require(_PATH.fullmatch(path), f"paths that start with a collection, not {path!r:.40}")
    _require(
        dtype in ("float", "int32", "bool") and frozen in (False, path.startswith("params/")),
        f"a known kind of tensor at {path}",
    )
    _require(len(shape) <= 16 and sorted(map(_whole, axes)) == list(range(len(shape))), f"each axis once at {path}")
    return Tensor(tuple(map(_whole, shape)), dtype, tuple(map(_text, keys)), tuple(axes), frozen)


def _step(number: int, tensors: Any, word: Any, args: Any, options: Any, scope: Any, target: Any) -> Step:
    _require(word in WORDS, f"only words that this release knows, not {word!r:.40}")
    _require(isinstance(args, list) and len(scope) <= 64, f"lists of arguments and of modules in step {number}")
    _require(word != "jnp.einsum" or len(args) <= 9, f"at most 8 factors in step {number}")
    known = inspect.signature(WORDS[word].function).parameters
    _require(all(name in known for name in options), f"only options of {word} in step {number}")

    def read(value: Any, depth: int = 0, largest: int = LARGEST_SIDE if word in TABLED else LARGEST_NUMBER) -> Any:
        match value:
            case list():
                _require(depth < 4 and len(value) <= MOST_ITEMS, f"shorter lists in step {number}")
                return tuple(read(item, depth + 1, largest) for item in value)
            case {"slice": [_, _, _] as ends}:
                return slice(*read(ends, depth))
            case {"step": step}:
                part = value.get("part")
                return Ref(_whole(step, 0, number - 1), part if part is None else _whole(part))
            case {"tensor": path}:
                _require(path in tensors and not path.startswith("unused/"), f"the tensor {path!r:.80}")
                return Var(path)
            case {"batch": times}:
                return Batch(_whole(times, -largest, largest))
            case {"train": True}:
                return TRAIN
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case float():
                _require(word != "resize" or abs(value) <= 64, f"a smaller scale in step {number}")
                return value
            case None | bool():
                return value
            case str():
                return _text(value)
        return _whole(value, -largest, largest)

    options = {name: read(x, largest=LARGEST_NUMBER) if name == "groups" else read(x) for name, x in options.items()}
    calls = tuple(Call(*_text(call).rsplit(":", 2)) for call in scope)
    step = Step(word, read(args), options, calls, _text(target))
    if WORDS[word].form is not None and WORDS[word].form != "special":  # printed, these would be Python's arithmetic
        _require(any(isinstance(x, Ref | Var) for x in step.args), f"an array among the arguments of step {number}")
    return step
