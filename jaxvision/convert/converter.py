"""What a family's file in `families` says of it, and the few types that it speaks in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from jaxvision.convert.description import Description
from jaxvision.errors import InputError
from jaxvision.models import Network
from jaxvision.store.tensors import State

# A Flax layer, then the start of its PyTorch keys. A weight that belongs to no layer has a row of its own.
Table = dict[str, str]
Renames = dict[str, str]  # the start of their key, then of ours; "{}" is a number
Options = dict[str, Any]
Names = Mapping[str, tuple[str, Options]]  # another library's name for a model, then ours and the options that differ
USE_MODULE = "Pass the module that they belong to (--module file.py:Class, or from_torch), and it is worked out."


@dataclass(frozen=True)
class Layout:
    """One library's keys, as changes to those of the family's table."""

    owner: str
    anchor: str  # a key that only this layout has
    renames: Renames = field(default_factory=dict)
    implied: Options = field(default_factory=dict)  # options that differ from our defaults
    asked: tuple[str, ...] = ()  # options that vary between its users, whatever the size
    heads: str = "fc|heads?|classifier"  # what the head's module may be called


@dataclass(frozen=True)
class Call:
    """One call of a PyTorch operator."""

    name: str
    shape: tuple[int, ...]  # of the first argument
    args: tuple[Any, ...]  # the others, in the order of its schema

    def get(self, position: int) -> Any:
        return self.args[position - 1]


@dataclass
class Trace:
    """One forward pass of a live module."""

    calls: list[Call] = field(default_factory=list)
    used: dict[str, None] = field(default_factory=dict)  # state-dict keys, in the order of their first use

    def of(self, *names: str) -> list[Call]:
        return [call for call in self.calls if call.name in names]

    @property
    def padding(self) -> int:
        """Of the first convolution."""
        first = self.of("conv2d")[0].get(4)
        return {"same": 2, "valid": 0}[first] if isinstance(first, str) else first[0]


@dataclass(frozen=True)
class Hints:
    """What is known of some weights besides themselves."""

    options: Options
    named: Network | None  # the model that the user named
    trace: Trace | None  # with one, the weights are in the order of the forward pass
    notes: list[str]  # what the user must be told; a matcher adds to it


@dataclass
class Match:
    """What weights show of their model, and what they cannot."""

    family: type
    state: State  # under the table's keys
    revealed: Options  # the options that shapes settle
    owner: str | None  # the library whose layout this is; None for a user's own names
    hidden: tuple[str, ...] = ()  # options that a standard size or a model's name settles
    asked: tuple[str, ...] = ()  # options that only the user can settle
    implied: Options = field(default_factory=dict)  # options that the layout settles
    notes: list[str] = field(default_factory=list)  # what the user must be told


class Converter:
    """A family needs `family`, `table` and `match`. The rest says which libraries have it, and what is special."""

    family: type[Network]
    assumes: str = "the standard form of every layer"  # what a name stands for, and no key or shape can show
    unshown: tuple[str, ...] = ()  # options that weights cannot show
    layouts: tuple[Layout, ...] = ()
    relatives: ClassVar[Mapping[str, str]] = {}  # a pattern for a key, and the variant that it gives away
    conventions: tuple[str, ...] = ()  # what `standardise` takes

    def table(self, model: Any) -> Table:
        """In the order of the forward pass, with a row for "head"."""
        raise NotImplementedError

    def match(self, state: State, layout: Layout | None, hints: Hints) -> Match | None:
        """Reads options from shapes. Without one of `layouts`, the weights may be another family's: then None."""
        raise NotImplementedError

    def standardise(self, state: State, model: Any, conventions: Options) -> State:
        """Folds the source's own conventions into the weights."""
        return state

    def resized(self, leaves: dict[tuple[str, ...], Any], old: Any, new: Any) -> dict[tuple[str, ...], Any]:
        """The variables that must change for another `image_size`, by their paths."""
        return {}

    # Live modules

    gain: float = 2**0.5  # at which random weights let every layer matter
    operators: str = ""  # PyTorch's that it may call, besides the common ones

    def usual_sizes(self, module: Any, kernels: Sequence[Sequence[int]], stated: list[Any]) -> list[Any]:
        """The image sizes to try if the module starts like one of this family. The first kernel reads the image."""
        return []

    def observe(self, trace: Trace) -> Options:
        """The options that the calls show. Verification has the last word on each."""
        return {}

    def highest_drop(self, revealed: Options) -> float:
        """The highest rate that any block has, as a share of `drop_path`."""
        return 1

    def takes_any_size(self, model: Any) -> bool:
        return False

    # Other libraries

    in_torchvision: ClassVar[Names] = {}
    # Matched exactly: timm has other architectures with these very keys and shapes that compute something else.
    in_timm: ClassVar[Names] = {}
    timm_options: ClassVar[Mapping[str, str]] = {}  # its `model_args` that are our options
    timm_rates: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # each of our rates, and those that together do the same
    timm_fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {"act_layer": ("relu",), "global_pool": ("avg", "fast")}
    in_transformers: tuple[str, ...] = ()  # its `model_type`s
    transformers_processor: str = ""
    transformers_settings: str = ""  # a pattern for those that `from_transformers` reads

    def from_timm(self, found: Description, arguments: Options) -> Description:
        """Takes out of `arguments` what the tables above do not cover."""
        return found

    def to_timm(self, model: Any) -> tuple[str, Options]:
        """An architecture, and the arguments that the tables above do not give."""
        raise InputError(f"timm has no {self.family.__name__}. Use --to torch.")

    def timm_state(self, state: State, model: Any) -> State:
        """A state dict under timm's keys."""
        return state

    def from_transformers(self, config: Options) -> Description:
        raise NotImplementedError
