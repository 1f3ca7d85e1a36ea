"""A model as data: named tensors, and a straight line of steps that each call one word of the vocabulary."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

Shape = tuple[int, ...]
_BY_TOKEN = ("dense", "layer_norm", "add", "multiply", "gelu", "nn.gelu", "relu", "dropout", "drop_path")
_ACTIVATIONS = ("relu", "nn.relu6", "nn.silu", "nn.hard_swish")
_FIRST = slice(None), 0
COLLECTIONS = ("params", "batch_stats", "buffers", "unused")


@dataclass(frozen=True)
class Ref:
    """The result of an earlier step, or one part of it."""

    step: int
    part: int | None = None


@dataclass(frozen=True)
class Var:
    """A tensor, by its collection and path: "params/layer1/0/conv1/kernel"."""

    path: str


@dataclass(frozen=True)
class Batch:
    """A multiple of the batch size."""

    times: int = 1


@dataclass(frozen=True)
class Train:
    """Whether the model is training."""


TRAIN = Train()
IMAGES = Ref(0)


class Call(NamedTuple):
    """One call of a module of the source."""

    path: str  # "layer1.0"; a second call is "layer1.0@1"
    kind: str  # its class
    target: str = ""  # what the line that made the call names its result


@dataclass(frozen=True)
class Step:
    """`word(*args, **options)`. An argument is a number, text, None, a slice, one of the above, or a tuple of them."""

    word: str
    args: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    scope: tuple[Call, ...] = ()  # outermost first, without the model itself
    target: str = ""  # what the source's line names its result
    has_rows: bool = field(default=False, repr=False)  # its first axis is the batch. Known only while tracing.

    def operands[Kind](self, kind: type[Kind]) -> Iterator[Kind]:
        return (leaf for leaf in leaves((self.args, tuple(self.options.values()))) if isinstance(leaf, kind))

    def mapped(self, change: Callable[[Any], Any]) -> "Step":
        options = {name: mapped(change, value) for name, value in self.options.items()}
        return replace(self, args=mapped(change, self.args), options=options)


class Tensor(NamedTuple):
    """A variable, and where it came from."""

    shape: Shape
    dtype: str  # "float", "int32" or "bool"
    keys: tuple[str, ...]  # in the source's state dict: several if it is tied, none if it is a computed constant
    axes: tuple[int, ...]  # ours, in terms of the source's
    frozen: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """The first step stands for the images, and the last gives the output."""

    name: str  # of the source's class
    input: Shape  # height, width, channels
    tensors: Mapping[str, Tensor]
    steps: tuple[Step, ...]
    stages: Mapping[str, int] = field(default_factory=dict)  # the step after which nothing else is needed of the images
    classes: int = 0  # none, unless it is a classifier
    heads: tuple[int, ...] = ()  # the steps that map features to classes
    untrainable: str = ""  # why it may only predict
    origin: Mapping[str, Any] | None = None  # the config from which a library builds the source

    @cached_property
    def varying(self) -> frozenset[int]:
        """The steps that depend on the images."""
        return frozenset(downstream(self.steps, {0}))

    @cached_property
    def first_token_only(self) -> frozenset[int]:
        """The steps that treat each token alone, and of whose result only the class token is ever read."""
        found, whole = set(), {len(self.steps) - 1}
        for number, step in reversed(list(enumerate(self.steps))):
            if number not in whole and step.word in _BY_TOKEN and number in self.varying:
                found.add(number)
            elif step.word != "index" or step.args[1:] not in (_FIRST, (*_FIRST, slice(None))):
                whole |= {ref.step for ref in step.operands(Ref)}
        return frozenset(found)

    @cached_property
    def activated_norms(self) -> frozenset[int]:
        """The BatchNorms whose result only the next step reads, where that is an activation of the same stage."""
        readers = Counter(ref.step for step in self.steps for ref in step.operands(Ref))
        return frozenset(
            number
            for number, (norm, after) in enumerate(pairwise(self.steps))
            if norm.word == "batch_norm" and readers[number] == 1 and number not in self.stages.values()
            if after.word in _ACTIVATIONS and after.args == (Ref(number),) and not after.options
        )

    @cached_property
    def _text(self) -> str:
        return repr([getattr(self, x.name) for x in fields(self)])

    def __repr__(self) -> str:
        return f"<{len(self.steps)} steps of {self.name!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple | slice):
        parts = argument if isinstance(argument, tuple) else (argument.start, argument.stop, argument.step)
        yield from (leaf for part in parts for leaf in leaves(part))
    else:
        yield argument


def mapped(change: Callable[[Any], Any], argument: Any) -> Any:
    """`argument` with `change` applied to each of its leaves."""
    if isinstance(argument, slice):
        return slice(*mapped(change, (argument.start, argument.stop, argument.step)))
    return tuple(mapped(change, part) for part in argument) if isinstance(argument, tuple) else change(argument)


def downstream(steps: tuple[Step, ...], sources: set[int]) -> set[int]:
    """`sources`, and the steps that depend on them."""
    found = set(sources)
    for index, step in enumerate(steps):
        if any(ref.step in found for ref in step.operands(Ref)):
            found.add(index)
    return found


def renumbered(step: Step, numbers: Mapping[int, int]) -> Step:
    return step.mapped(lambda leaf: Ref(numbers[leaf.step], leaf.part) if isinstance(leaf, Ref) else leaf)
